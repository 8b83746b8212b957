import re
from collections.abc import Sequence

from agentgym.methods.rewards.unpaid import unpaid
from agentgym.methods.searching import evidence_names, texts_in
from agentgym.methods.steps import taken_turns
from agentgym.seams import ConfigError, Episode, RunContext, Share, Tree

_ASCII_WORD = re.compile(r"[a-z0-9_]+|[\u4e00-\u9fff]")
_WORD = re.compile(r"[^\W\u4e00-\u9fff]+|[\u4e00-\u9fff]")


def longtrace_rl(
    tree: Tree, run: RunContext, *, ratio: Share = 0.3, entities_field: str = "entities", whole_words: bool = True
) -> Tree:
    """LongTraceRL ranks a group's right answers by how much of the chain of reasoning they name.

        coverage = the share of the task's entities that the policy's replies name
        R = (1 - ratio) + ratio * coverage / max(coverage), or 0 if wrong

    The maximum is over the whole group, wrong episodes included, and the quotient is 0 if that is. Case and punctuation
    are ignored, and hidden reasoning is not read. R replaces the environment's rewards. A right answer that lists every
    name in the prompt earns the most too, so keep replies short or add a penalty on length. `LongContext-v0` makes
    tasks for this reward.

    Source: arXiv 2605.31584.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Where we differ: a name counts only as whole words, in any script. The environment decides what is right, and not a
    model. A task with no list of entities has the titles of its evidence.

    Args:
        ratio: The share of a right answer's reward that depends on its coverage.
        entities_field: The task's field that lists the entities on the way to its answer.
        whole_words: With false, "Tal" is found in "total" and only ASCII and Chinese count, as in the authors' code.
    """
    task = run.task(tree.task)
    entities = texts_in(task, entities_field) or evidence_names(task)
    if not entities:
        raise ConfigError(f'rewards.longtrace_rl: task {task.id} has no "{entities_field}" or "evidence". List either.')
    coverage = [_coverage(episode, entities, whole_words) for episode in tree.episodes]
    most = max(coverage) or 1.0
    pairs = zip(tree.episodes, coverage, strict=True)
    rewards = [1 - ratio + ratio * own / most if episode.success else 0.0 for episode, own in pairs]
    return unpaid(tree).with_rewards("longtrace_rl", rewards).with_rewards("coverage", coverage, weight=0)


def _coverage(episode: Episode, entities: Sequence[str], whole_words: bool) -> float:
    def plain(text: str) -> str:
        if whole_words:
            return f" {' '.join(_WORD.findall(text.lower()))} "
        return " ".join(_ASCII_WORD.findall(text.lower()))

    said = plain("\n".join(turn.action.messages[0].text for turn in taken_turns(episode)))
    names = [plain(entity) for entity in entities]
    return sum(bool(name.strip()) and name in said for name in names) / len(names)
