import re
from dataclasses import dataclass

from pydantic import NonNegativeFloat, PositiveInt

from agentgym.methods.judging import yes_or_no
from agentgym.methods.searching import evidence_names, result_of
from agentgym.methods.steps import taken_turns
from agentgym.seams import ConfigError, Episode, ModelOption, RunContext, Task, Tree, gather, quoted

_QUOTATION = re.compile(r"<evidence>((?:(?!<evidence>).)*?)</evidence>", re.DOTALL)
_QUESTION = (
    "Does the quotation give every fact from the gold passages that the question needs, and nothing that is not in "
    "those passages?"
)


@dataclass(frozen=True)
class RARE:
    """RARE pays for picking out the helpful information from a noisy context, beside the outcome.

        R = outcome + weight * rationale

    The agent quotes what it relies on between `<evidence>` and `</evidence>`, in any of its turns. The rationale is 1
    if a judge finds that all its quotations together give the task's evidence and nothing else, so that quoting
    everything fails. It is 0 with no judge asked if nothing was quoted, or if some evidence was never retrieved.

    The search environment needs `notes=true`, and supplies the noise: `distractors` adds random documents,
    `distractor_corpus` hard negatives, and `examples` unrelated chat history.

    Source: arXiv 2601.07226.

    Provenance: the abstract, with constants of ours.

    Checked against: cases with a scripted judge.

    Where we differ: the abstract gives no formula, so this one is all our own, as are the tags and the judge's prompt.

    Args:
        judge: The model that judges.
        weight: The factor on the rationale.
        max_tokens: The most tokens in the judge's reply.
    """

    judge: ModelOption = "judge"
    weight: NonNegativeFloat = 0.5
    max_tokens: PositiveInt = 1024

    async def __call__(self, tree: Tree, run: RunContext) -> Tree:
        task = run.task(tree.task)
        requests = [_request(episode, task) for episode in tree.episodes]
        if not evidence_names(task):
            raise ConfigError(f'rewards.rare needs to know what helps, and task {task.id} has no "evidence". List it.')
        distinct = list(dict.fromkeys(filter(None, requests)))
        verdicts = await gather([yes_or_no(self.judge, request, max_tokens=self.max_tokens) for request in distinct])
        passed = {request for request, verdict in zip(distinct, verdicts, strict=True) if verdict}
        return tree.with_rewards("rationale", [request in passed for request in requests], self.weight)


def _request(episode: Episode, task: Task) -> str | None:
    result = result_of(episode)
    replies = [turn.action.messages[0] for turn in taken_turns(episode)]
    written = [text for reply in replies for text in (reply.reasoning, reply.content)]
    quotation = "\n".join(found for text in written for found in _QUOTATION.findall(text)).strip()
    if not (quotation and result.evidence) or result.evidence_missing:
        return None
    gold = quoted("gold_passages", "\n\n".join(result.evidence))
    return "\n".join([quoted("question", task.prompt), gold, quoted("quotation", quotation), "", _QUESTION])
