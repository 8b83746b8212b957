import random
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, pstdev
from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from agentgym.core.replies import marked_answers
from agentgym.seams import Attempt, Message, Needs, Node, Share, StepResult, Tree, Turn, gather

Grams = Counter[tuple[str, ...]]


@dataclass(frozen=True)
class _Step:
    history: Grams
    state: Grams
    action: str
    reply: Message
    discounted_return: float


@dataclass
class JitRL:
    """JitRL learns while it is evaluated, with no gradient, from the returns of similar steps that it remembers.

        similarity = 0.3 * J1(history) + 0.7 * J4(state)
        A(a) = (Q(a) - V) / the largest positive Q - V
        score(a) = probability(a) + min(1 + episodes / 100, 1.5) * A(a)

    Jn is the Jaccard overlap of word n-grams. The neighbours are the remembered steps above 0.98, filled up to
    `neighbours` from those above a bar that falls from 0.95 to 0.85 over 20 turns. With none, the model's own reply is
    played. Q(a) is their mean return after the action a, and V is the mean of all N of them. A remembered action with
    Q > 0 joins the model's candidates. A candidate that no neighbour took gets Q = V + alpha / N with a chance that
    falls as a good action becomes certain, and otherwise 0. V is then the mean of Q over the actions.

    Source: arXiv 2601.18510.

    Provenance: the authors' code.

    Checked against: the authors' code, for the similarity and the scores.

    Where we differ: they have a model summarise states and score steps. Our state is the latest observation, our
    history is the task and the actions so far, and the rewards are the environment's. Their model states its
    probabilities, and ours are shares of `draws`. Memory grows between rounds, and is shared by all tasks. Their code
    drops every word with a symbol in it, which leaves nothing of a grid, so by default we keep symbols. The
    details of `rule="logits"` and the bound on the memory are ours. It is meant for evaluation: a training run's
    checkpoints do not hold its memory.

    Args:
        candidates: How many of the model's most frequent actions are compared.
        draws: How many replies are sampled to find them. At temperature 0 they are all the same.
        rule: "probabilities" plays the best score, as their code does. "logits" follows their abstract, and draws an
            action with the weight probability * exp(factor * A). An action from memory then counts as drawn once.
        gamma: The discount from one turn to the next.
        neighbours: The number of steps that the near matches are filled up to.
        alpha: The bonus of an action that has not been tried.
        exploration_rate: The exponent on the confidence in a remembered action.
        words: "all" counts each symbol as a word. "alphanumeric" is their rule.
        capacity: The most steps that are remembered. The oldest are forgotten first.
    """

    candidates: PositiveInt = 3
    draws: PositiveInt = 6
    rule: Literal["probabilities", "logits"] = "probabilities"
    gamma: Share = 0.5
    neighbours: PositiveInt = 10
    alpha: NonNegativeFloat = 1.0
    exploration_rate: NonNegativeFloat = 0.65
    words: Literal["all", "alphanumeric"] = "all"
    capacity: PositiveInt = 10_000
    episodes: int = field(init=False, default=0)
    _memory: deque[_Step] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._memory = deque(maxlen=self.capacity)

    @property
    def needs(self) -> Needs:
        return Needs(observe=self.remember)

    async def __call__(self, attempt: Attempt) -> StepResult:
        assert attempt.prompt is not None
        near = self._near(attempt.prompt, _moves(attempt.turns))
        if not near:
            return await attempt.step(await attempt.act())
        drawn = await gather([attempt.act(["candidate", number]) for number in range(self.draws)])
        actions = [_action(turn) for turn in drawn]
        proposed = {action: count / self.draws for action, count in Counter(actions).most_common(self.candidates)}
        returns = [(step.action, step.discounted_return) for step in near]
        generator = random.Random(attempt.seed(["choice"]))
        chosen = self._choose(self.scores(proposed, returns, generator.random), proposed, generator)
        if chosen in actions:
            turn = drawn[actions.index(chosen)]
        else:
            turn = attempt.write(next(step.reply for step in near if step.action == chosen))
        attempt.drafts += [each for each in drawn if each is not turn]
        return await attempt.step(turn)

    def remember(self, trees: Sequence[Tree]) -> None:
        for episode in (episode for tree in trees for episode in tree.scored if episode.turns):
            assert episode.prompt is not None
            moves = _moves(episode.turns)
            returns = [move.reward for move in moves]
            returns[-1] += episode.outcome
            for index in reversed(range(len(moves) - 1)):
                returns[index] += self.gamma * returns[index + 1]
            for index, move in enumerate(moves):
                history, state = self._situation(episode.prompt, moves[:index])
                reply = replace(move.action.messages[0], reasoning="")
                self._memory.append(_Step(history, state, _action(move), reply, returns[index]))
            self.episodes += 1

    def scores(
        self, proposed: Mapping[str, float], returns: Sequence[tuple[str, float]], draw: Callable[[], float]
    ) -> dict[str, float]:
        """The score of each candidate, from the model's probabilities and the neighbours' actions and returns."""
        values = {action: fmean(own) for action, own in _by_action(returns).items()}
        probabilities = dict(proposed)
        for action, value in values.items():
            if value > 0:
                probabilities.setdefault(action, 0.0)
        baseline = fmean(value for _, value in returns)
        if untried := [action for action in proposed if action not in values]:
            chance = self.chance_to_explore(returns)
            for action in untried:
                values[action] = baseline + self.alpha / len(returns) if draw() < chance else 0.0
            baseline = fmean(values.values())
        if max(values.values()) == min(values.values()):
            return probabilities  # the baseline's rounding must not be scaled up
        gaps = {action: value - baseline for action, value in values.items()}
        scale = max(gaps.values()) if max(gaps.values()) > 0 else -min(gaps.values())
        factor = min(1 + self.episodes / 100, 1.5)
        return {action: probability + factor * gaps[action] / scale for action, probability in probabilities.items()}

    def chance_to_explore(self, returns: Sequence[tuple[str, float]]) -> float:
        confidence = 0.0
        for own in _by_action(returns).values():
            mean = fmean(own)
            if len(own) >= 2 and mean > 0:
                steady = mean / (1 + pstdev(own) / mean)
                confidence = max(confidence, steady**self.exploration_rate * max(len(own) / 4, 1))
        return min(max(1 / (1 + confidence), 0.05), 0.8)

    def grams(self, text: str, size: int) -> Grams:
        """The text's word n-grams, or its single words if it is too short to have any."""
        if self.words == "all":
            words = re.findall(r"\w+|\S", text.lower())
        else:
            words = [word for word in text.lower().split() if word.isalnum()]
        size = size if len(words) >= size else 1
        return Counter(tuple(words[start : start + size]) for start in range(len(words) - size + 1))

    def _choose(self, scores: Mapping[str, float], proposed: Mapping[str, float], generator: random.Random) -> str:
        if self.rule == "probabilities":
            return max(scores, key=scores.__getitem__)
        bonuses = np.array([score - proposed.get(action, 0.0) for action, score in scores.items()])
        priors = np.array([proposed.get(action, 1 / self.draws) for action in scores])
        weights = priors * np.exp(bonuses - bonuses.max())
        return generator.choices(list(scores), weights.tolist())[0]

    def _situation(self, prompt: Node, moves: Sequence[Turn]) -> tuple[Grams, Grams]:
        """The history and the state after these moves."""
        task = prompt.messages[-1:]
        seen = moves[-1].observation.messages if moves and moves[-1].observation else task
        history = "\n".join([_words_of(task), *map(_action, moves)])
        return self.grams(history, 1), self.grams(_words_of(seen), 4)

    def _near(self, prompt: Node, moves: Sequence[Turn]) -> list[_Step]:
        history, state = self._situation(prompt, moves)
        bar = 0.95 - 0.1 * min(len(moves), 20) / 20
        found = []
        for step in reversed(self._memory):  # so that the latest wins a tie
            of_state = 0.7 * overlap(state, step.state)
            if of_state + 0.3 > bar and (similarity := of_state + 0.3 * overlap(history, step.history)) > bar:
                found.append((similarity, step))
        found.sort(key=lambda pair: -pair[0])
        count = max(self.neighbours, sum(similarity > 0.98 for similarity, _ in found))
        return [step for _, step in found[:count]]


def overlap(first: Grams, second: Grams) -> float:
    """The Jaccard overlap of two multisets, which is 0 if either is empty."""
    common = sum(min(first[gram], second[gram]) for gram in first.keys() & second.keys())
    return common / (first.total() + second.total() - common) if common else 0.0


def _by_action(returns: Sequence[tuple[str, float]]) -> dict[str, list[float]]:
    grouped = defaultdict(list)
    for action, value in returns:
        grouped[action].append(value)
    return grouped


def _moves(turns: Sequence[Turn]) -> list[Turn]:
    return [turn for turn in turns if not turn.summary]


def _action(turn: Turn) -> str:
    """Replies that make the same calls, or mark the same answer, are one action whatever else they say."""
    [message] = turn.action.messages
    if message.tool_calls:
        calls = [replace(call, arguments=dict(sorted(call.arguments.items()))) for call in message.tool_calls]
        return " ".join(map(str, calls))
    said = [message.content, *marked_answers(message.content)][-1]
    return " ".join(said.split())


def _words_of(messages: Sequence[Message]) -> str:
    """A picture counts as one word."""
    pictures = [image.digest for message in messages for image in message.images]
    return "\n".join([*(message.text for message in messages), *pictures])
