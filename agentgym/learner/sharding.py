"""A language model whose weights, gradients and optimiser state are spread over the ranks by FSDP2."""

import copy
import enum
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from agentgym.learner.ranks import Ranks
from agentgym.models.local.language_model import LanguageModel
from agentgym.models.local.weights.saving import weights_to_save
from agentgym.models.local.weights.shards import Shards, layers_of, replace_weights

T = TypeVar("T")


class _Pass(enum.IntEnum):
    """What a rank wants to do next. The lowest that any rank wants comes first."""

    WITHOUT_GRADIENT = 0
    WITH_GRADIENT = 1
    NONE = 2


class _Root(nn.Module):
    """One forward pass round the body and every chunk of the head, whose number differs from rank to rank."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


def _with_weights(model: LanguageModel, make: Callable[[str, Tensor], Tensor]) -> LanguageModel:
    """A copy of the model in which each weight is what `make` gives for its name and value."""
    weights = model.module.named_parameters()
    replacements = {id(old): nn.Parameter(make(name, old), old.requires_grad) for name, old in weights}
    return copy.deepcopy(model, replacements)


def _empty(weight: Tensor) -> Tensor:
    return torch.empty(weight.shape, dtype=weight.dtype, device="meta")


class ShardedModel(LanguageModel):
    """Takes over the module of a loaded model. All ranks must call the same methods, in the same order.

    A weight that was cut while it loaded has this rank's part as its `shard`. The others are cut here.
    """

    def __init__(self, model: LanguageModel, ranks: Ranks) -> None:
        vars(self).update(vars(model))
        self._ranks = ranks
        self._shards = Shards(self.device)
        self._shell = _with_weights(model, lambda _, weight: _empty(weight))
        parts: dict[nn.Parameter, nn.Parameter] = {}

        def set_aside(weight: Any) -> nn.Parameter:
            empty = nn.Parameter(_empty(weight), weight.requires_grad)
            part = weight.shard if hasattr(weight, "shard") else self._shards.part_of(weight)
            parts[empty] = nn.Parameter(part, weight.requires_grad)
            return empty

        replace_weights(self.module, set_aside)
        by_name = {name: parts[empty] for name, empty in self.module.named_parameters(remove_duplicate=False)}
        self._root: Any = _Root(self.module)
        # Ranks meet pictures at different times, so the vision tower's layers cannot be units of their own.
        for unit in (*layers_of(self._base.get_decoder() if self.vision else self.module), self._root):
            fully_shard(unit, mesh=self._shards.mesh)
            assert isinstance(unit, FSDPModule)
            # A loss is already divided by the whole step's counts, so the ranks' gradients add up.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        self._root.load_state_dict(
            {f"module.{name}": part for name, part in by_name.items()}, strict=False, assign=True
        )

    def one_pass(self, compute: Callable[[], T]) -> T:
        self._wait_for(_Pass.WITH_GRADIENT if torch.is_grad_enabled() else _Pass.WITHOUT_GRADIENT)
        return self._run(compute)

    def end_passes(self) -> None:
        self._wait_for(_Pass.NONE)

    def _wait_for(self, wanted: _Pass) -> None:
        """Every rank takes part in every pass, so join in the others' with idle ones until they agree on this kind."""
        while (chosen := min(self._ranks.gather(wanted))) != wanted:
            with torch.set_grad_enabled(chosen == _Pass.WITH_GRADIENT):
                logits = self._run(lambda: self.logits(self.run_row([0, 0])[0]))
                if logits.requires_grad:
                    (0 * logits.sum()).backward()

    def _run(self, compute: Callable[[], T]) -> T:
        result: T = self._root(compute)
        if not torch.is_grad_enabled():
            self._root.reshard()  # which is otherwise left to the backward pass
        return result

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def like(self, weight: Tensor, values: Tensor) -> Tensor:
        return self._shards.part_of(values) if isinstance(weight, DTensor) else super().like(weight, values)

    @torch.no_grad()
    def assign(self, weights: Mapping[str, Tensor]) -> None:
        for name, own in self.trained.items():
            own.copy_(self._shards.part_of(weights[name]))

    def snapshot(self) -> LanguageModel:
        """It is sharded too, and shares the parts of the frozen weights."""
        model = self._copy({})
        copies: dict[str, Any] = dict(model.module.named_parameters())
        for name, weight in self.module.named_parameters():
            copies[name].shard = weight.detach().clone() if weight.requires_grad else weight.detach()
        return ShardedModel(model, self._ranks)

    def whole_snapshot(self, *, first_rank_only: bool = False) -> LanguageModel:
        keeps = self._ranks.rank == 0 or not first_rank_only
        wholes = ((name, self.whole(weight.detach())) for name, weight in self.module.named_parameters())
        return self._copy({name: weight for name, weight in wholes if keeps})

    def gathered(self) -> LanguageModel:
        return self._copy(self.on_host(weights_to_save(self.module)))

    def _copy(self, weights: Mapping[str, Tensor]) -> LanguageModel:
        """An ordinary model with these weights. Its other ones are empty."""
        model = _with_weights(self._shell, weights.get)
        model.version = self.version
        model.head = copy.deepcopy(self.head)
        return model

    def on_host(self, tensors: Any) -> dict[str, Tensor]:
        wholes = ((name, self.whole(tensor.detach())) for name, tensor in tensors.items())
        return {name: tensor.cpu() for name, tensor in wholes if dist.get_rank() == 0}
