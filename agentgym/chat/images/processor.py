"""A model's own image processor, with the text that its family writes for each picture."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from agentgym.base.errors import ConfigError, InfrastructureError, describe
from agentgym.chat.images.entries import Entry, forms
from agentgym.chat.images.families import FAMILIES
from agentgym.core.images.image import Image
from agentgym.core.messages import Message
from agentgym.core.tree import Span

Render = Callable[[list[Entry]], str]


class Shape(NamedTuple):
    """What a picture of some size becomes."""

    text: str
    grid: tuple[int, int] | None
    """The rows and columns of its tokens, for a model whose positions follow them."""


@dataclass(frozen=True)
class NoVision:
    """Stands in for the processor of a model that cannot be shown pictures."""

    reason: str = "it reads only text"
    remedy: str = "Choose a vision-language model, such as HuggingFaceTB/SmolVLM-256M-Instruct"

    def refusal(self, name: str) -> ConfigError:
        return ConfigError(
            f"The model {name} cannot be shown this environment's pictures: {self.reason}. {self.remedy}."
        )

    def write(self, render: Render, entries: list[Entry], messages: Sequence[Message]) -> tuple[str, list[Span]]:
        return render(entries), []

    def filled(self, tokens: Sequence[int], pictures: Sequence[Span]) -> tuple[Span, ...]:
        return ()


class ImageProcessor:
    def __init__(self, processor: Any, config: Any, tokenizer: Any) -> None:
        self._processor = processor
        self._config = config
        self._spell = tokenizer.convert_ids_to_tokens
        self._shapes: dict[tuple[int, int], Shape] = {}
        family = FAMILIES[config.model_type]
        self.mark = family.mark(config, self._spell)
        """The token that the chat template writes for a picture."""
        self._before, self._after = family.around(config, self._spell)
        self.marked = self._before + self.mark + self._after
        """All that it writes."""

    def pixels(self, image: Image) -> Mapping[str, Any]:
        """The tensors that the vision tower reads."""
        options = FAMILIES[self._config.model_type].options
        try:
            made: Mapping[str, Any] = self._processor([image.open()], return_tensors="pt", **options)
        except (ValueError, ZeroDivisionError) as error:
            width, height = image.size
            raise InfrastructureError(
                f"The model cannot read a picture of {width} x {height} pixels ({describe(error)}). Resize it."
            ) from error
        return made

    def shape(self, image: Image) -> Shape:
        if image.size not in self._shapes:
            made = self.pixels(image)
            grid = None
            if "image_grid_thw" in made:
                _, rows, columns = (made["image_grid_thw"][0] // self._config.vision_config.spatial_merge_size).tolist()
                grid = (rows, columns)
            text = FAMILIES[self._config.model_type].written(self._config, self._spell, made)
            self._shapes[image.size] = Shape(text, grid)
        return self._shapes[image.size]

    def write(self, render: Render, entries: list[Entry], messages: Sequence[Message]) -> tuple[str, list[Span]]:
        """The rendered entries with the messages' pictures written out, and the characters that each takes."""
        images = images_in(messages)
        if not images:
            return render(entries), []
        for form in forms(entries, self.marked):
            with contextlib.suppress(ConfigError):
                text = render(form)
                if text.count(self.mark) == len(images):
                    break
        else:
            raise ConfigError("The model's chat template does not show pictures. Give its own as model.chat_template.")
        return self._expand(text, images)

    def _expand(self, text: str, images: Sequence[Image]) -> tuple[str, list[Span]]:
        expanded, *pieces = text.split(self.mark)
        spans = []
        for image, piece in zip(images, pieces, strict=True):
            written = self.shape(image).text
            spans.append((len(expanded) - len(self._before), len(expanded) + len(written) + len(self._after)))
            expanded += written + piece
        return expanded, spans

    def filled(self, tokens: Sequence[int], pictures: Sequence[Span]) -> tuple[Span, ...]:
        """Of each picture's tokens, the stretch from the first to the last that its features fill."""
        spans = []
        for start, end in pictures:
            places = [place for place in range(start, end) if tokens[place] == self._config.image_token_id]
            spans.append((places[0], places[-1] + 1))
        return tuple(spans)


def images_in(messages: Sequence[Message]) -> list[Image]:
    return [image for message in messages for image in message.images]
