"""Tokens that a model is to score, each in its own context."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from agentgym.base.errors import ConfigError
from agentgym.core.batch import Kind
from agentgym.core.images.tokens import model_inputs
from agentgym.core.tree import Node


@dataclass(eq=False, kw_only=True)
class TokenRow:
    """Apart from `paths`, the lists have an entry for each scored token."""

    paths: list[list[int]] = field(default_factory=list)
    """The model's inputs. There are several only if the history was rewritten between turns."""
    places: list[tuple[int, int]] = field(default_factory=list)
    """The path and position whose output predicts the token."""
    tokens: list[int] = field(default_factory=list)
    kinds: list[int] = field(default_factory=list)
    bundle: Hashable = None
    """Rows that have the same bundle are always handed over together."""


def continuation_row(context: list[int], tokens: list[int]) -> TokenRow:
    """Some tokens that follow a context, which must not be empty."""
    return TokenRow(
        paths=[[*context, *tokens[:-1]]] if tokens else [],
        places=[(0, len(context) - 1 + offset) for offset in range(len(tokens))],
        tokens=tokens,
        kinds=[Kind.ACTION] * len(tokens),
    )


def node_row(node: Node) -> TokenRow:
    """The tokens of an action or an observation, after those of the nodes above it."""
    assert node.parent is not None
    if node.image_spans:
        raise ConfigError(
            "An observation that holds a picture cannot be scored, since no model writes one. Leave it out."
        )
    return continuation_row(model_inputs(node.parent), list(node.tokens))


def bundles_of(rows: Sequence[TokenRow]) -> list[list[int]]:
    """The indices of the rows that belong together. A row that has no bundle stands alone."""
    bundles: dict[Hashable, list[int]] = {}
    for index, row in enumerate(rows):
        bundles.setdefault(row if row.bundle is None else row.bundle, []).append(index)
    return list(bundles.values())
