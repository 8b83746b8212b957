"""Log-probs of chosen tokens, without ever holding the logits of a whole batch."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def token_logprobs(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    sources: Sequence[int],
    targets: Sequence[int],
    temperatures: Sequence[float],
    chunk: int,
) -> tuple[Tensor, Tensor]:
    """The log-prob of each target given `hidden[source]`, and that distribution's entropy (no gradient).

    A distribution is made once however many rows read it. At most `chunk` exist at a time: if there
    are more, each chunk is made again in the backward pass instead of being kept.
    """
    distinct, which = np.unique(np.column_stack([sources, temperatures]), axis=0, return_inverse=True)
    which = which.reshape(-1)
    order = np.argsort(which, kind="stable")
    sorted_which, sorted_targets = which[order], np.asarray(targets)[order]

    def on_device(values: np.ndarray) -> Tensor:
        return torch.as_tensor(values.astype(np.int64), device=hidden.device)

    def score(states: Tensor, scale: list[float], rows: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        logits = head(states)
        logprobs = torch.log_softmax(logits / logits.new_tensor(scale)[:, None], dim=-1)
        with torch.no_grad():
            entropy = torch.special.entr(logprobs.exp()).sum(-1)
        return logprobs[rows, tokens], entropy[rows]

    parts = []
    recompute = len(distinct) > chunk and torch.is_grad_enabled()
    for number, states in enumerate(hidden[on_device(distinct[:, 0])].split(chunk)):
        first = number * chunk
        low, high = np.searchsorted(sorted_which, [first, first + chunk])
        scale = distinct[first : first + chunk, 1].tolist()
        arguments = (states, scale, on_device(sorted_which[low:high] - first), on_device(sorted_targets[low:high]))
        parts.append(checkpoint(score, *arguments, use_reentrant=False) if recompute else score(*arguments))
    restore = on_device(np.argsort(order))
    return torch.cat([part[0] for part in parts])[restore], torch.cat([part[1] for part in parts])[restore]
