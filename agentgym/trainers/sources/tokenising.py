"""Writes stored episodes in the policy's tokens."""

from collections.abc import Sequence
from dataclasses import replace

from agentgym.chat.chat import Chat
from agentgym.core.messages import Schema
from agentgym.core.tree import Node, Tree


def tokenised(tree: Tree, chat: Chat, tools: Sequence[Schema], context_limit: int) -> Tree:
    """The tree without its sampled log-probs, and without the turns beyond the context limit.

    Args:
        tools: The tools that its prompts offer.
    """
    made: dict[Node, Node] = {}
    same_tokenizer: dict[Node, bool] = {}
    episodes = []
    for episode in tree.episodes:
        prompt = episode.prompt
        assert prompt is not None
        if prompt not in same_tokenizer:
            same_tokenizer[prompt] = bool(prompt.tokens) and prompt.tokens == chat.prompt(prompt.messages, tools).tokens
        for last in episode.nodes():
            for node in last.path():
                if node not in made:
                    parent = made[node.parent] if node.parent else None
                    offered = node.path()[0].tools if prompt.tools else tools  # a request for a summary offers none
                    made[node] = _convert(node, parent, chat, offered, same_tokenizer[prompt])
        turns = [
            replace(turn, action=made[turn.action], observation=turn.observation and made[turn.observation])
            for turn in episode.turns
            if made[turn.action].length <= context_limit
        ]
        as_played = replace(episode, drafts=(), rewrites=(), advantages=None)
        episodes.append(replace(as_played, prompt=made[prompt], turns=tuple(turns)))
    return replace(tree, episodes=tuple(episodes))


def _convert(node: Node, parent: Node | None, chat: Chat, tools: Sequence[Schema], same_tokenizer: bool) -> Node:
    """Ids that this tokenizer produced stay as they were sampled. Any other node is written from its messages.

    So is one with a picture, which may take more or fewer tokens under the present settings.
    """
    if same_tokenizer and node.tokens and not any(message.images for message in node.messages):
        return replace(node, parent=parent, logprobs=(), source=None, reused=0)
    if parent is None:
        return chat.prompt(node.messages, node.tools or tools)
    if node.kind == "action":
        return chat.written(parent, node.messages[0], tools)
    return chat.observation(parent, node.messages)
