"""Prompts with pictures, in the form that vLLM's route for tokens takes them.

The server wants one mark for each picture, and writes the picture's tokens itself. It sends back the prompt that it
made, which must be ours to the token.
"""

import functools
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agentgym.base.errors import ConfigError
from agentgym.chat.images.processor import ImageProcessor
from agentgym.core.images.image import Image
from agentgym.core.images.tokens import ImageToken, plain_ids

SAME_OPTIONS = (
    "Start it with --mm-processor-kwargs set to the JSON of model.image_options, such as "
    "'{\"do_image_splitting\": false}', or leave out both."
)


@dataclass(frozen=True)
class PictureWriter:
    images: ImageProcessor
    tokenizer: Any

    def prompt_fields(self, tokens: Sequence[int]) -> dict[str, Any]:
        """The fields of a request that hold these tokens."""
        pictures: list[ImageToken] = []
        texts: list[list[int]] = [[]]
        is_inside = False  # the tiles of one picture have ordinary tokens between them
        for token in tokens:
            if isinstance(token, ImageToken):
                is_inside = token.index < token.count - 1
                if not is_inside:
                    pictures.append(token)
                    texts.append([])
            elif not is_inside:
                texts[-1].append(token)
        for number, picture in enumerate(pictures):
            place = self.tokenizer.convert_ids_to_tokens(picture.id)
            opening, *_, closing = self.images.shape(picture.image).text.split(place)
            texts[number] = self._without_end(texts[number], opening)
            texts[number + 1] = self._without_start(texts[number + 1], closing)
        mark = self.tokenizer.convert_tokens_to_ids(self.images.mark)
        return {
            "token_ids": [*texts[0], *(token for text in texts[1:] for token in (mark, *text))],
            "content_parts": [{"type": "image_url", "url": _as_seen(picture.image).url} for picture in pictures],
        }

    def _without_end(self, tokens: list[int], text: str) -> list[int]:
        """A token may reach beyond the text, as Gemma's for several line breaks do. The rest of it is encoded again."""
        for cut in range(len(tokens), -1, -1):
            if (end := self._decode(tokens[cut:])).endswith(text):
                return tokens[:cut] + self._encode(end.removesuffix(text))
        raise _not_written(text)

    def _without_start(self, tokens: list[int], text: str) -> list[int]:
        for cut in range(len(tokens) + 1):
            if (start := self._decode(tokens[:cut])).startswith(text):
                return self._encode(start.removeprefix(text)) + tokens[cut:]
        raise _not_written(text)

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False)) if text else []


def check_prompt(url: str, ours: Sequence[int], served: Sequence[int]) -> None:
    if list(served) == plain_ids(ours):
        return
    places = [token for token in ours if isinstance(token, ImageToken)]
    count = served.count(places[0].id)
    if count != len(places):
        raise ConfigError(
            f"{url} makes {count} tokens of a prompt's pictures, and the trainer makes {len(places)}. {SAME_OPTIONS}"
        )
    raise ConfigError(
        f"{url} writes other tokens around a picture than the trainer does. Check that it serves the trainer's model, "
        "with the same image settings. Otherwise sample with engine=local."
    )


@functools.lru_cache(maxsize=256)
def _as_seen(image: Image) -> Image:
    """The server has its own way with transparency and 16-bit grey, so it gets those as the trainer sees them."""
    import PIL.Image

    header = PIL.Image.open(io.BytesIO(image))
    is_plain = image.format == "jpeg" or (header.mode == "RGB" and not header.has_transparency_data)
    return image if is_plain else Image(image.open())


def _not_written(text: str) -> ConfigError:
    return ConfigError(f"A picture's tokens lack the {text!r} that its model writes there. Sample with engine=local.")
