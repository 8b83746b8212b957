import re
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import PositiveInt

from agentgym.methods.judging import ask
from agentgym.methods.rewards.reasoning import played_text
from agentgym.methods.rewards.unpaid import unpaid
from agentgym.seams import ModelOption, RunContext, Tree, gather, quoted


@dataclass(frozen=True)
class LLMProxy:
    """A judge is told what behaviour is wanted, in words or by examples, and says whether a whole episode shows it.

        R = 10 if the first word of its reply is yes, and 0 if it is no

    An episode with no turn gets 0.

    Source: arXiv 2303.00001.

    Provenance: the authors' code.

    Checked against: cases worked out from a description of that code.

    Where we differ: any other first word is an error. The wording of the prompt and the default question are ours.

    Args:
        judge: The model that judges.
        description: The wanted behaviour, in words.
        good_examples: Episodes, as text, for which the answer is yes.
        bad_examples: Episodes for which it is no.
        question: What the judge is asked about each episode.
        weight: The reward for a yes. With 0 the verdict is only kept in the episode's `scores`.
        keep_rewards: Whether the environment's rewards still count. Otherwise they move to `scores`.
        max_tokens: The most tokens in the judge's reply.
    """

    judge: ModelOption = "judge"
    description: str = ""
    good_examples: Sequence[str] = ()
    bad_examples: Sequence[str] = ()
    question: str = "Did the assistant do what was wanted?"
    weight: float = 10.0
    keep_rewards: bool = False
    max_tokens: PositiveInt = 1024

    async def __call__(self, tree: Tree, run: RunContext) -> Tree:
        shown = [played_text(episode) for episode in tree.episodes]
        distinct = [text for text in dict.fromkeys(shown) if text is not None]
        verdicts = await gather([self._verdict(text) for text in distinct])
        by_text: dict[str | None, float] = dict(zip(distinct, verdicts, strict=True))
        by_text[None] = 0.0  # an episode with no turn
        if self.weight and not self.keep_rewards:
            tree = unpaid(tree)
        return tree.with_rewards("llm_proxy", [by_text[text] for text in shown], self.weight)

    async def _verdict(self, episode: str) -> float:
        return await ask(self.judge, self._request(episode), _read_verdict, max_tokens=self.max_tokens)

    def _request(self, episode: str) -> str:
        parts = [self.description] if self.description else []
        for examples, answer in ((self.good_examples, "Yes"), (self.bad_examples, "No")):
            parts += [f"{quoted('example', example)}\n{self.question} {answer}." for example in examples]
        return "\n\n".join([*parts, episode, f"{self.question} Begin your reply with Yes or No."])


def _read_verdict(reply: str) -> float | None:
    first = re.search(r"\w+", reply.lower())
    return {"yes": 1.0, "no": 0.0}.get(first[0]) if first else None
