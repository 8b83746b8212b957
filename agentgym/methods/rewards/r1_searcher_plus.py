import re
from dataclasses import dataclass, replace

from pydantic import NonNegativeFloat, PositiveInt

from agentgym.core.messages import ToolCall
from agentgym.core.words import same_words, words
from agentgym.methods.judging import ask, json_objects
from agentgym.methods.rewards.unpaid import unpaid
from agentgym.methods.searching import result_of, searches
from agentgym.methods.steps import taken_turns
from agentgym.seams import (
    ConfigError,
    Episode,
    Message,
    ModelOption,
    Needs,
    RecipeInfo,
    RunContext,
    Task,
    Tree,
    gather,
    quoted,
    with_needs,
)

_FORM = (
    "Write a short solution to the question, as someone would who knows the facts in these documents by heart. "
    "Put each fact that it recalls between <internal> and </internal>, and mention no document and no search. "
    'Reply with one JSON object, like {"solution": the reasoning, "answer": as few words as possible}.'
)
_PROTOCOL_TAG = re.compile(r"</?(?:think|search|information|answer)>")


def _check_groups(recipe: RecipeInfo) -> None:
    if recipe.group_size == 1:
        raise ConfigError(
            "rewards.r1_searcher_plus compares a task's episodes, and each has one. Raise sampler.samples."
        )


@with_needs(Needs(check_recipe=_check_groups))
def r1_searcher_plus(
    tree: Tree, run: RunContext, *, bonus: NonNegativeFloat = 0.5, format_weight: NonNegativeFloat = 0.1
) -> Tree:
    """R1-Searcher++ pays a bonus to the right answers that searched least, so that what is known is not looked up.

        R = right + format_weight * format + bonus * fewest

    `right` and `format` are 1 or 0. `fewest` is 1 for the right episodes with the fewest searches, unless all the right
    episodes of the group searched equally often. R replaces the environment's rewards. The search environment needs
    `notes=true`. The reward `memorise` is the method's other half.

    Source: arXiv 2505.17005.

    Provenance: the paper, of which only the figure of the method was read.

    Checked against: cases worked out from the formula.

    Where we differ: the form of the bonus and both weights are our own. The preset standardises returns over the step's
    turns, where REINFORCE++ does so over its tokens. The paper first imitates episodes that mark recalled facts, and we
    supply none. You can give your own to a first stage.

    Args:
        bonus: What searching least earns.
        format_weight: What good form earns.
    """
    episodes = tree.episodes
    counts = {len(searches(episode)) for episode in episodes if episode.success}
    least = min(counts) if len(counts) > 1 else None
    fewest = [episode.success and len(searches(episode)) == least for episode in episodes]
    formats = [result_of(episode).well_formed for episode in episodes]
    tree = unpaid(tree).with_rewards("answer", [episode.success for episode in episodes])
    return tree.with_rewards("format", formats, format_weight).with_rewards("fewest_searches", fewest, bonus)


@dataclass(frozen=True)
class Memorise:
    """R1-Searcher++'s memorising turns what a right episode looked up into a solution that recalls it.

    A rewriter is given the question and the documents that the episode retrieved, and writes a solution with no search.
    If its answer is right, it becomes one of the episode's `rewrites`, which the loss `imitate_rewrites` trains on.
    Episodes that retrieved the same documents have one rewrite between them. No reward changes, and the score
    "rewritten" says which episodes have one. The search environment needs `notes=true`.

    Source: arXiv 2505.17005.

    Provenance: the paper, of which only the figure of the method was read.

    Checked against: cases with a scripted rewriter.

    Where we differ: the rewriter is prompted, in words of our own. It is our choice that only right episodes are
    rewritten, that only right rewrites are kept, and how much they weigh.

    Args:
        rewriter: The model that rewrites.
        max_tokens: The most tokens in its reply.
    """

    rewriter: ModelOption = "rewriter"
    max_tokens: PositiveInt = 512

    @property
    def needs(self) -> Needs:
        return Needs(check_recipe=_check_loss)

    async def __call__(self, tree: Tree, run: RunContext) -> Tree:
        first_with: dict[str, Episode] = {}  # by the documents
        for episode in tree.episodes:
            is_trained = episode.replayed != "baseline" and not episode.set_aside
            if episode.success and is_trained and (documents := _documents(episode)):
                first_with.setdefault(documents, episode)
        task = run.task(tree.task)
        jobs = [self._rewritten(episode, documents, task, run) for documents, episode in first_with.items()]
        rewritten = dict(zip(first_with.values(), await gather(jobs), strict=True))
        episodes = tuple(rewritten.get(episode, episode) for episode in tree.episodes)
        have_one = [bool(episode.rewrites) for episode in episodes]
        return replace(tree, episodes=episodes).with_rewards("rewritten", have_one, weight=0)

    async def _rewritten(self, episode: Episode, documents: str, task: Task, run: RunContext) -> Episode:
        request = "\n".join([quoted("question", task.prompt), quoted("documents", documents), "", _FORM])
        solution, answer = await ask(self.rewriter, request, _read_solution, max_tokens=self.max_tokens)
        is_right = any(same_words(words(answer), words(accepted)) for accepted in task["answers"])
        if not is_right or _PROTOCOL_TAG.search(solution + answer):
            return episode
        nodes = await run.models["policy"].tokenize([_reply(episode, solution, answer)], after=episode.prompt)
        return replace(episode, rewrites=(*episode.rewrites, *nodes))


def _documents(episode: Episode) -> str:
    results = [turn.observation for turn in searches(episode) if turn.observation and turn.notes["passages"]]
    return "\n".join(message.content for result in results for message in result.messages)


def _read_solution(reply: str) -> tuple[str, str] | None:
    for found in reversed(json_objects(reply)):
        if isinstance(found.get("solution"), str) and isinstance(found.get("answer"), str | int | float):
            return found["solution"].strip(), str(found["answer"]).strip()
    return None


def _reply(episode: Episode, solution: str, answer: str) -> Message:
    """The solution in the environment's protocol, with its reasoning where the policy puts its own."""
    assert episode.prompt is not None
    thinks = any(turn.action.messages[0].reasoning for turn in taken_turns(episode))
    if episode.prompt.tools:
        calls = [ToolCall("answer", {"text": answer})]
        return Message("assistant", "", calls, reasoning=solution) if thinks else Message("assistant", solution, calls)
    tagged = f"<answer>{answer}</answer>"
    if thinks:
        return Message("assistant", tagged, reasoning=solution)
    return Message("assistant", f"<think>{solution}</think>\n{tagged}")


def _check_loss(recipe: RecipeInfo) -> None:
    if not any(loss.needs.rewrites for loss in [*recipe.plugins["policy_loss"], *recipe.plugins["auxiliary"]]):
        raise ConfigError(
            "rewards.memorise writes replies that no loss trains on. Add auxiliary.imitate_rewrites=true."
        )
