"""One vLLM server: its routes, and which of our weights it holds."""

import asyncio
import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from agentgym.base.errors import ConfigError, InfrastructureError, describe
from agentgym.core.completion import Completion
from agentgym.core.images.tokens import has_images
from agentgym.models.policy import Request
from agentgym.models.served.failures import Failure, read_body, read_failure
from agentgym.models.served.http import Unavailable, send
from agentgym.models.served.pictures import FEWER_PICTURES, is_about_pictures
from agentgym.models.served.vllm_pictures import SAME_OPTIONS, PictureWriter, check_prompt

_LORA_FLAGS = (
    "Start it with --enable-lora, a --max-lora-rank of model.lora_rank, and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
)
EXPERT_FLAGS = "An adapter on routed experts also needs --enable-mixed-moe-lora-format."
_RELOAD_FLAGS = "Start vLLM 0.32 or later with VLLM_SERVER_DEV_MODE=1, or train an adapter with model.lora_rank."
_SHARED = "It must find the weights at the same path as the trainer: put --out on a file system that they share."
# A parameter that is not sent takes the server's default, which may come from the model's generation config.
_WHOLE_VOCABULARY = {
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_HEALTH_SECONDS = 2.0
_PICTURES_ROUTE = "/inference/v1/generate"
_PICTURES_FLAGS = "To sample with pictures, start vLLM 0.32 or later with --enable-scale-out."


@dataclass(frozen=True)
class Weights:
    """One version of the trained weights, in a folder that the servers can read."""

    name: str
    """Never used for other weights, since the server's prefix cache goes by an adapter's name."""
    version: int
    folder: Path
    adapter: bool
    stacked_experts: bool = False
    """Whether an adapter has LoRA weights for routed experts, in PEFT's layout of one stack for all of them."""
    has_vision: bool = False
    """Whether the model reads pictures."""


class VllmServer:
    def __init__(self, url: str, client: httpx.AsyncClient, pictures: PictureWriter | None = None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._client = client
        self._pictures = pictures
        self.model = ""
        """The name that it serves the base model under."""
        self.source = ""
        """Where it loaded the base model from."""
        self.context_length: int | None = None
        self.load = 0
        """Requests in flight."""
        self._held: set[str] = set()
        self._loading = asyncio.Lock()

    async def _call(self, route: str, body: dict[str, Any] | None = None) -> httpx.Response:
        try:
            response, failure = await send(self._client, self.url + route, body)
        except Unavailable as error:
            raise Unavailable(f"{self.url}{route}: {error}", error.wait) from error
        if failure and route == _PICTURES_ROUTE and (failure.status == 403 or failure.message == "Not Found"):
            raise ConfigError(f"{self.url}{route} answered {failure} - {_PICTURES_FLAGS}")
        if failure and failure.status in (401, 403):
            raise ConfigError(f"{self.url} refused the key. Set VLLM_API_KEY to its --api-key.")
        return response

    def _check(self, response: httpx.Response, remedy: str) -> None:
        if failure := read_failure(response):
            raise ConfigError(f"{self.url}{response.url.path} answered {failure} - {remedy}")

    async def _call_dev_route(self, route: str, body: dict[str, Any] | None = None) -> httpx.Response:
        """Call a route that the server has only in development mode."""
        response = await self._call(route, body)
        self._check(response, _RELOAD_FLAGS)
        return response

    async def identify(self) -> None:
        """Ask the server which model it serves."""
        remedy = "engine.urls must name vLLM servers."
        response = await self._call("/v1/models")
        self._check(response, remedy)
        try:
            card = next(card for card in response.json()["data"] if not card.get("parent"))
            self.model = card["id"]
            self.source = card["root"]
            self.context_length = card["max_model_len"]
        except (ValueError, LookupError, TypeError, AttributeError, StopIteration):
            raise ConfigError(f"{self.url} does not list its models as vLLM does. {remedy}") from None

    async def check_alive(self) -> None:
        """The time limit is short, since a server that hangs would hold up the others."""
        try:
            async with asyncio.timeout(_HEALTH_SECONDS):
                await self._call("/health")
        except TimeoutError:
            raise Unavailable(f"{self.url} does not answer.") from None

    async def hold(self, weights: Weights) -> None:
        """Load the weights, unless the server has them."""
        async with self._loading:
            if weights.name in self._held:
                return
            if weights.adapter:
                await self._load_adapter(weights)
            else:
                await self._reload(weights)
            self._held.add(weights.name)

    async def _load_adapter(self, weights: Weights) -> None:
        body: dict[str, Any] = {"lora_name": weights.name, "lora_path": str(weights.folder)}
        remedy = f"{_LORA_FLAGS} {_SHARED}"
        if weights.stacked_experts:
            body["is_3d_lora_weight"] = True
            remedy = f"{remedy} {EXPERT_FLAGS}"
        try:
            response = await self._call("/v1/load_lora_adapter", body)
        except Unavailable as error:  # an adapter that the model cannot take gets a 500
            raise Unavailable(f"{error} - {remedy}", error.wait) from error
        if "already been loaded" not in response.text:  # the reply to an earlier try was lost
            self._check(response, remedy)

    async def _reload(self, weights: Weights) -> None:
        self._held.clear()
        # First, so that a server that cannot be told apart from its restart is refused with its weights untouched.
        await self._call_dev_route("/update_weight_version", {"new_version": "changing"})
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(weights.folder)}}
        try:
            await self._call_dev_route("/collective_rpc", call)
        except Unavailable as error:
            raise Unavailable(f"{error} - {_SHARED}", error.wait) from error
        reset = await self._call_dev_route("/reset_prefix_cache", {})
        if not reset.json()["success"]:
            raise Unavailable(f"{self.url} kept its prefix cache, as it does while it serves another client.")
        if weights.has_vision:  # or it would count on the features that the old weights made of each picture
            await self._call_dev_route("/reset_encoder_cache", {})
        await self._call_dev_route("/update_weight_version", {"new_version": weights.name})

    async def drop(self, weights: Weights) -> None:
        if weights.adapter and weights.name in self._held:
            with contextlib.suppress(Unavailable):  # a server that is away will come back without it
                await self._call("/v1/unload_lora_adapter", {"lora_name": weights.name})
        self._held.discard(weights.name)

    async def complete(self, request: Request, weights: Weights | None) -> Completion:
        """Try a request once. Without `weights`, the server uses whatever it has."""
        self.load += 1
        try:
            if weights:
                await self.hold(weights)
            response = await self._call(*self._route_and_body(request, weights))
            if weights and await self._lost(weights, response):
                self._held.discard(weights.name)
                raise Unavailable(f"{self.url} lost this run's weights: it restarted, or another run uses it.")
        finally:
            self.load -= 1
        return self._completion(request, response, weights.version if weights else 0)

    async def _lost(self, weights: Weights, response: httpx.Response) -> bool:
        if weights.adapter:
            return response.status_code == 404
        # After a restart it would serve the weights that it was started with, and nothing in a reply would show it.
        info = await self._call_dev_route("/weight_info")
        return bool(info.json()["weight_version"] != weights.name)

    def _route_and_body(self, request: Request, weights: Weights | None) -> tuple[str, dict[str, Any]]:
        body = {"model": weights.name if weights and weights.adapter else self.model, "return_token_ids": True}
        sampling = _WHOLE_VOCABULARY | {
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "seed": request.seed,
            "stop": list(request.stop_strings),
            "stop_token_ids": sorted(request.stop_ids),
            "ignore_eos": True,  # only our own ids end a reply
            "skip_special_tokens": False,
            "logprobs": 0,
        }
        if not has_images(request.tokens):
            return "/v1/completions", {**body, **sampling, "prompt": list(request.tokens)}
        if self._pictures is None:
            raise ConfigError("A prompt holds a picture, and the model reads only text. Choose one that sees.")
        return _PICTURES_ROUTE, {**body, **self._pictures.prompt_fields(request.tokens), "sampling_params": sampling}

    def _completion(self, request: Request, response: httpx.Response, version: int) -> Completion:
        body = read_body(response)
        shows_pictures = has_images(request.tokens)
        if not isinstance(body, dict) or not body.get("choices"):
            if failure := read_failure(response):
                refusal = f"{self.url} refused a request: {failure}"
                raise _with_pictures(refusal, failure) if shows_pictures else InfrastructureError(refusal)
            raise Unavailable(f"{self.url} sent no completion.")
        try:
            [choice] = body["choices"]
            reason = choice["finish_reason"]
            if reason not in ("stop", "length"):
                raise Unavailable(f'{self.url} ended a reply with "{reason}".')
            if shows_pictures:
                check_prompt(self.url, request.tokens, body["prompt_token_ids"])
                reported = [entry["logprob"] for entry in choice["logprobs"]["content"]]
            else:
                reported = choice["logprobs"]["token_logprobs"]
            pairs = zip(choice["token_ids"], reported, strict=True)
            tokens, logprobs = zip(*pairs, strict=True)  # a reply with no tokens fails here too
            return Completion(tokens, tuple(map(float, logprobs)), reason, version)
        except ConfigError:
            raise
        except (ValueError, LookupError, TypeError) as error:
            raise InfrastructureError(
                f"{self.url} did not return an id and a log-prob for each token ({describe(error)}). Upgrade vLLM."
            ) from error


def _with_pictures(refusal: str, failure: Failure) -> Exception:
    """The error for a refused request that holds pictures."""
    if failure.takes_no_pictures or "At most 0 image" in failure.message:
        return ConfigError(f"{refusal} - Serve the trainer's model, and allow it pictures in --limit-mm-per-prompt.")
    if failure.too_long:  # we keep within its limit, by our own count
        return ConfigError(f"{refusal} - It makes more tokens of the pictures than the trainer does. {SAME_OPTIONS}")
    return InfrastructureError(f"{refusal} - {FEWER_PICTURES}" if is_about_pictures(failure) else refusal)
