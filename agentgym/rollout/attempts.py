"""One try at an episode: its environment, its turns so far, and the moves that a sampler can make with them."""

import asyncio
import time
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from agentgym.agents.model_agent import ModelAgent
from agentgym.agents.scripted import ScriptedAgent
from agentgym.base.errors import ConfigError, InfrastructureError
from agentgym.base.seeds import derive_seed
from agentgym.core.messages import Action, ChatRequest, Message, Schema, observation_info, observation_text
from agentgym.core.tree import Ending, Episode, Node, Turn, Usage
from agentgym.gym.env import Env, opening
from agentgym.gym.players.seating import Seating
from agentgym.gym.snapshots import Snapshot, close_env
from agentgym.gym.steps import StepResult, read_request, read_start, read_step
from agentgym.gym.token_counter import offering
from agentgym.gym.wrappers import innermost
from agentgym.models.served.endpoint import ContextFull
from agentgym.rollout.contexts import History
from agentgym.rollout.requests import as_reply, cut_at_stop, history, new_messages, stopping_at
from agentgym.rollout.task_setup import TaskSetup


class Attempt:
    """`agentgym.seams.Attempt` describes the part of this that samplers use."""

    def __init__(self, setup: TaskSetup, branch: str, subtree: int, guidance: str, preface: str = "") -> None:
        self.prompt: Node | None = None
        self.turns: list[Turn] = []
        self.drafts: list[Turn] = []
        self.fits = True
        self.gave_up = False
        """Whether a tool call was given up at its time limit. Such a call must never be run again."""
        self._setup = setup
        self._agent = setup.agent
        self._branch = branch
        self._subtree = subtree
        self._guidance = "\n\n".join(filter(None, [setup.guidance, guidance]))
        self._preface = preface
        self._env: Env | None = None
        self._requested: Node | None = None  # the next context, if the environment keeps the history itself
        self._rewritten: Node | None = None  # the next context, if it is not the last observation
        self._seat: str | None = None
        self._max_tokens = setup.settings.max_turn_tokens
        self._stop: Sequence[str] = ()

    @property
    def env(self) -> Env:
        assert self._env is not None
        return self._env

    @property
    def grading(self) -> bool:
        return self._env is not None and innermost(self._env)._grading

    @property
    def seconds_waited(self) -> float:
        """The time that the environment has spent waiting for its own models."""
        return innermost(self._env)._gym_seconds_waited if self._env is not None else 0.0

    @property
    def steps(self) -> int:
        return sum(not turn.summary for turn in self.turns) if self._may_write_notes else len(self.turns)

    @property
    def _may_write_notes(self) -> bool:
        return bool(self._setup.manage_context or self._setup.scaffold)

    @property
    def limit(self) -> int:
        most = self._setup.settings.max_context_tokens
        return min(most, self._agent.context_length or most)

    @property
    def context(self) -> Node:
        assert self.prompt is not None
        last_observation = self.turns[-1].observation if self.turns else None
        return self._requested or self._rewritten or last_observation or self.prompt

    @property
    def room(self) -> int:
        """The most tokens that the next action may have."""
        return min(self._max_tokens, self.limit - self.context.length)

    @property
    def has_too_many_images(self) -> bool:
        nodes = [self.prompt, *(turn.observation for turn in self.turns)]
        count = sum(len(message.images) for node in nodes if node for message in node.messages)
        return count > self._setup.settings.max_images

    @property
    def has_tokens(self) -> bool:
        return isinstance(self._agent, ModelAgent)

    def here(self) -> Snapshot:
        assert self.prompt is not None
        return Snapshot(self.prompt, tuple(self.turns), self.env, self._rewritten)

    def episode(self, ending: Ending, **fields: Any) -> Episode:
        if seating := self._seating:
            fields |= {"seat": seating.own_seat, "payoffs": seating.payoffs}
        was_given = any(turn.given or turn.action.given for turn in self.turns)
        if was_given or self._setup.guidance:
            fields |= {"guided": True}
        # The note shows the episode to the task sampler, which must not take other help for the effect of its own.
        has_other_help = was_given or self._preface or self._guidance != self._setup.guidance
        if self._setup.guidance and not has_other_help:
            fields |= {"notes": {"guidance": self._setup.guidance}}
        return Episode(
            self.prompt,
            tuple(self.turns),
            ending=ending,
            subtree=self._subtree,
            drafts=tuple(self.drafts),
            user=self._setup.user,
            **fields,
        )

    async def act(self, label: Sequence[int | str] = ()) -> Turn:
        return await self._timed(self._agent.act(self.context, self.env, self.seed(label), self.room))

    async def complete(self, beginning: str) -> Turn:
        agent = self._model_agent()
        return await self._timed(agent.complete(self.context, beginning, self.env, self.seed(), self.room))

    async def ask(
        self, messages: Sequence[Message], tools: Sequence[Schema] = (), max_tokens: int | None = None
    ) -> Turn:
        if isinstance(self._agent, ScriptedAgent) and not self._agent.reads_context:
            raise ConfigError(
                "This scaffold writes prompts of its own, which the oracle and the random agent cannot read. "
                "Name a model, or remove rollout.scaffold."
            )
        if self._setup.manage_context:
            raise ConfigError("This scaffold writes its own prompts, so rollout.context has no effect. Remove it.")
        prompt = self._agent.prompt(messages, tools)
        room = min(self._max_tokens, max_tokens or self._max_tokens, self.limit - prompt.length)
        if room < 1:
            raise ContextFull("The prompt is longer than rollout.max_context_tokens.")
        offering = Env()
        offering.tools = tools
        return await self._timed(self._agent.act(prompt, offering, self.seed(), room))

    async def act_again(self, action: Node, kept: int) -> Turn:
        return await self._timed(self._model_agent().resume(action, kept, self.env, self.seed(), self.room))

    def write(self, action: Action, *, given: bool = False) -> Turn:
        message = Message.from_action(action)
        if self.has_tokens:
            node = self._model_agent().chat.written(self.context, message, self.env.tools)
        else:
            node = Node(self.context, "action", (message,), message.text, stop_reason="stop")
            if self._agent.remote:  # so that the episode's other tokens are still counted
                node = replace(node, reported_usage=Usage(0, 0))
        return Turn(node, seat=self._seat, given=given)

    def splice(self, context: Node, reasoning: Node | None, call: Node) -> Node:
        if not self.has_tokens:
            return replace(call, parent=context)
        return self._model_agent().splice(context, reasoning, call, self.env)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._model_agent().chat.template.decode(tokens)

    async def step(self, turn: Turn) -> StepResult:
        began = time.perf_counter()
        self.turns.append(turn)  # kept even if the step never returns
        result = await self._send(turn)
        self._rewritten = None
        observation = self._observe_next_seat(result) if self._change_seat() else self._observe(turn.action, result)
        seconds = time.perf_counter() - began
        self.turns[-1] = Turn(
            turn.action,
            observation,
            {} if turn.given else result.turn_rewards,
            turn.policy_seconds,
            seconds,
            seat=turn.seat,
            unseen=result.unseen,
            notes={**turn.notes, **result.notes},
            sent=turn.sent,
            given=turn.given,
        )
        return result

    async def prepare_context(self, tools_changed: bool) -> None:
        """Rewrite what the agent is to see next, if a context plug-in or new tools ask for that."""
        manager = self._setup.manage_context
        own_turns = self._own_turns() if manager or tools_changed else []
        if not own_turns:
            return
        context = self.context
        tools = self.env.tools if tools_changed else context.path()[0].tools
        seen = History(context, own_turns, tools, self.limit, self._max_tokens, self._agent, self._take_summary_turn)
        self._rewritten = await seen.managed_by(manager)
        self.fits = self._rewritten.length < self.limit

    async def _take_summary_turn(self, request: Node, max_tokens: int) -> Turn:
        without_tools = Env()
        turn = await self._timed(self._agent.act(request, without_tools, self.seed(), max_tokens))
        self.turns.append(replace(turn, summary=True))
        return turn

    async def go_to(self, snapshot: Snapshot | None) -> None:
        self.prompt = snapshot.prompt if snapshot else None
        self.turns = list(snapshot.turns) if snapshot else []
        self.fits = True
        self._requested = None
        self._rewritten = snapshot.context if snapshot else None
        await self.close()
        try:
            async with asyncio.timeout(self._setup.settings.episode_timeout) as limit:
                if snapshot is not None and snapshot.env is not None:
                    self._env = await snapshot.env.afork()
                else:
                    self._env = await self._setup.make_env()
                    await self._reset()
                self._change_seat()
        except TimeoutError as error:
            if not limit.expired():
                raise
            raise InfrastructureError("The environment did not start within rollout.episode_timeout.") from error

    async def close(self) -> None:
        env = self._env
        self._env = None
        if env is not None:
            self.gave_up |= innermost(env)._gave_up
            await close_env(env)

    @property
    def _seating(self) -> Seating | None:
        return innermost(self._env)._gym_seating if self._setup.seating and self._env is not None else None

    def _change_seat(self) -> bool:
        """Take the seat that the environment last addressed, and return whether that is another one."""
        seating = self._seating
        if seating is None or seating.seat == self._seat:
            return False
        self._seat = seating.seat
        self._agent = self._setup.agent_at(seating.seat)
        return True

    def _own_turns(self) -> list[Turn]:
        return [turn for turn in self.turns if turn.seat == self._seat]

    def _observe_next_seat(self, result: StepResult) -> Node | None:
        """The observation goes below that seat's own last action, or begins its conversation."""
        if moves := [turn for turn in self._own_turns() if not turn.summary]:
            return self._observe(moves[-1].action, result)
        prompt = self._opening(read_start(observation_text(result.messages), observation_info(result.messages)))
        self.fits = prompt.length < self.limit
        return prompt

    def _opening(self, observation: Message) -> Node:
        instructions, earlier = opening(self.env)
        instructions = "\n\n".join(filter(None, [self._preface, instructions]))
        system = [Message("system", instructions)] if instructions else []
        return self._setup.prompt([*system, *earlier, observation], self.env.tools, self._seat)

    def _model_agent(self) -> ModelAgent:
        if not isinstance(self._agent, ModelAgent):
            raise ConfigError('This sampler needs a model\'s tokens, and the agent gives text. Use sampler="chain".')
        return self._agent

    def seed(self, label: Sequence[int | str] = ()) -> int:
        return derive_seed(self._setup.seed, self._branch, len(self.turns), *label)

    async def _timed(self, acting: Awaitable[Node]) -> Turn:
        began = time.perf_counter()
        action = await acting
        if self._seat and action.usage and (role := self._setup.second_policy_at(self._seat)):
            role.count(action.usage)
        if self._stop:
            action = cut_at_stop(action, self._stop)
        return Turn(action, policy_seconds=time.perf_counter() - began, seat=self._seat)

    async def _reset(self) -> None:
        """Start the task, and replay the turns that are already there."""
        env = self.env
        setup = self._setup
        with offering(self._count_tokens if self.has_tokens else None):
            observation, info = await env.areset(seed=setup.seed, options={"task": setup.task})
        if not hasattr(env, "task") or getattr(env.task, "id", None) != setup.task:
            # Otherwise held-out tasks would be trained on, with nothing to show it.
            raise ConfigError("reset() ignored the task it was given. Call super().reset(seed=seed, options=options).")
        first = read_start(observation, info)
        request = read_request(info) if isinstance(info, Mapping) else None
        setup.user = innermost(env)._gym_user_name
        setup.seating = innermost(env)._gym_seating
        self._change_seat()
        adds_text = bool(self._guidance or self._preface)
        if adds_text and (setup.manage_context or len(setup.learners) > 1):
            raise ConfigError('Guidance cannot be used in self-play or with rollout.context. Use sampler="chain".')
        if setup.scaffold and (self._guidance or request is not None or len(setup.learners) > 1):
            raise ConfigError("A scaffold cannot be used with guidance, a program or self-play. Remove one of them.")
        if request is None:
            guided = replace(first, content=f"{first.content}\n\n{self._guidance}")
            prompt = self._opening(guided if self._guidance else first)
        elif setup.manage_context:
            raise ConfigError("A program keeps its own history, so rollout.context would have no effect. Remove it.")
        elif adds_text:
            raise ConfigError('A program writes its own prompts, so it cannot be given guidance. Use sampler="chain".')
        else:
            prompt = self._follow(request)
        began_alike = self.prompt in (None, prompt)
        self.prompt = prompt
        setup.fields = env.task
        if not (began_alike and await self._replay()):
            raise InfrastructureError("A replay took another course than the episode. Set replayable = False.")

    async def _replay(self) -> bool:
        """Take the recorded actions again, and return whether each drew the recorded observation."""
        for index, turn in enumerate(self.turns):
            if turn.summary:
                continue
            if self._requested is not None and history(self._requested) != history(turn.action.parent):
                return False
            result = await self._send(turn)
            assert turn.observation is not None
            if result.request is None:
                recorded = turn.observation.messages
                begins_a_seat = turn.observation.kind == "prompt"
                alike = not result.ended and result.messages == (recorded[-1:] if begins_a_seat else recorded)
            else:
                alike = new_messages(result.request, index) == turn.observation.messages
                self._follow(result.request, turn.observation if result.request.after == index else None)
            if not alike:
                return False
        return True

    def _observe(self, action: Node, result: StepResult) -> Node | None:
        """Of an observation that leaves no room for a reply, only the text is kept."""
        if result.ended and not any(message.text or message.images for message in result.messages):
            return None
        if result.request is not None:
            node = self._follow(result.request)
            messages = new_messages(result.request, len(self.turns) - 1)
        elif self._requested is not None:  # a program's output, which no model reads
            return _text_only(action, result.messages)
        else:
            messages = result.messages
            node = self._agent.observe(action, messages)
        self.fits = node.length < self.limit
        return node if self.fits and node.parent is action else _text_only(action, messages)

    def _follow(self, request: ChatRequest, recorded: Node | None = None) -> Node:
        """Move to a request's context: below the tokens of the action that it follows, or at a new root."""
        most = self._setup.settings.max_turn_tokens
        self._max_tokens = min(most, request.max_tokens or most)
        self._agent = stopping_at(self._setup.agent, request.stop)
        self._stop = request.stop
        if request.after is None:
            self._requested = self._setup.prompt(request.messages, request.tools)
        else:
            self._requested = recorded or self._agent.observe(self.turns[request.after].action, request.messages)
        return self._requested

    def _count_tokens(self, request: ChatRequest) -> int:
        """The length of the context that `_follow` would move to."""
        if request.after is None:
            return self._agent.prompt(request.messages, request.tools).length
        return self._agent.observe(self.turns[request.after].action, request.messages).length

    async def _send(self, turn: Turn) -> StepResult:
        message = turn.action.messages[0] if self._requested is None else as_reply(turn.action, self._stop)
        if turn.sent is not None:
            message = replace(message, content=turn.sent)
        whole = message.tool_calls or self.env.reads_reasoning
        return read_step(await self.env.astep(message if whole else message.content))


def _text_only(action: Node, messages: tuple[Message, ...]) -> Node:
    return Node(action, "observation", messages, observation_text(messages))
