"""An environment made of Python functions, a task file and a reward."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from agentgym.base.concurrency import GivenUp, Raised, call_limited, is_async, run_sync
from agentgym.base.errors import (
    AgentGymError,
    ConfigError,
    ForkError,
    InfrastructureError,
    UnusableModel,
    describe,
    suggest,
    warn_once,
)
from agentgym.base.isolation import call_isolated
from agentgym.base.validation import Seconds, validate, whole_number
from agentgym.core.images.content import join_parts
from agentgym.core.messages import (
    Action,
    Message,
    ToolCall,
    observation_info,
    observation_text,
    with_content,
    with_text,
)
from agentgym.core.observations import MIN_OBSERVATION_CHARS, bound
from agentgym.core.tasks import Data, Task, load_tasks
from agentgym.gym import grading
from agentgym.gym.env import Env, Info, Start, Step, not_running, opening, tasks_of
from agentgym.gym.forking import refuse_wrong_thread
from agentgym.gym.players.user import SimulatedUser, load_conversations, simulated_user
from agentgym.gym.steps import read_start
from agentgym.gym.tool_setup import Setup, check_subclass, outcome_rewards, own_grade, split_tools, tools_by_name
from agentgym.gym.tools import Tool
from agentgym.gym.tools.episode_state import call_in_worker, where_the_state_is
from agentgym.gym.tools.offer import Offer, listed_tools, tool_names
from agentgym.gym.tools.results import call_for_text
from agentgym.rewards import exact


class ToolEnv(Env):
    """The agent calls tools until it writes text with no call, which is its final answer.

    Functions passed as `tools` must be stateless. For state, subclass: mark methods with
    `@agentgym.tool`, start each episode in `setup`, and score it in `grade`. All of these may use
    `self.task` and `self.np_random`, and may keep the episode's state in attributes of their own, which a fork
    copies. A subclass that defines `__init__` must call `super().__init__(**options)`.

    With a `user`, text with no call goes to that model, whose reply is the observation. The episode is graded when the
    user ends the conversation, and the answer is then the agent's last text.

    A reward, `success` or `grade` that has a parameter named `transcript` is given the episode's messages so far.

    Args:
        tools: Functions, sync or async, or the tool objects of LangChain or smolagents. A parameter annotated `Task` is
            filled in and hidden. A task that has a `tools` field offers only the tools that it names.
        data: A task file, `hf:NAME[:CONFIG]:SPLIT`, or a list of rows.
        reward: A function `reward(answer, task)`, or a dict of them by name. By default `grade` is used.
            To use both, give the word "grade" as one of the dict's values.
        turn_reward: A function `turn_reward(call, result, task)` that scores every call, or a dict of them by name.
        success: A function `success(answer, task)`. By default an outcome reward of at least 1 is a success.
        oracle: A function `oracle(task)` that gives the actions of a reference solution.
        system_prompt: Instructions that come before the tools' descriptions.
        examples: Worked turns shown before the task.
        heldout: The share of tasks to hold out, or a second task file.
        prompt_field: The column that holds the prompt, if it is neither `prompt` nor `question`.
        max_turns: The number of turns after which the episode is truncated without being graded.
        max_calls: The most calls that are run in one turn, in order. The agent is warned if it made more.
        max_observation_chars: The length above which an observation loses its middle.
        tool_timeout: Seconds before a call is given up, or None for no limit.
        reward_timeout: Seconds before a reward function counts as failed, or None for no limit.
        isolation: "thread" abandons a call at its time limit, and "process" kills it.
        reward_floors: The cheap strategies that are known to score, each with the reason, for `check`.
        user: The model that plays the user: a role, a model's name or folder, an endpoint's table, or a function
            `(messages, tools)`. It is told the task's `goal` and `persona`. A task's prompt is its first message, and
            without one it writes its own.
        user_tools: The tools that the user has and the agent does not: functions, or the names of marked methods.
        user_prompt: A function `user_prompt(task)` that gives the user's instructions in place of ours. They must tell
            it to end with `###STOP###`.
        user_sampling: The user's `temperature` (0 by default) and `max_tokens` (1,024).

    Attributes:
        task (Task): The task of the present episode.
        np_random (numpy.random.Generator): The episode's seeded random generator, which a fork copies.
        max_turns (int): The checked value of the argument. `max_calls`, `max_observation_chars`, `tool_timeout`,
            `reward_timeout` and `isolation` are kept under their names too.
    """

    shared: ClassVar[Sequence[str]] = ("_setup",)
    _gym_user: SimulatedUser | None = None
    _grades_at_turn_limit = False  # for tasks whose result is the state that is left, and not an answer

    def __init_subclass__(cls, **kwargs: Any) -> None:
        for name in ("fork", "close", "oracle", "random_action"):
            if inspect.isfunction(vars(cls).get(name)):
                setattr(cls, name, where_the_state_is(vars(cls)[name]))
        super().__init_subclass__(**kwargs)

    def __init__(
        self,
        tools: Sequence[Any] = (),
        data: Data | None = None,
        reward: grading.Rewards | None = None,
        *,
        turn_reward: grading.Rewards | None = None,
        success: Callable[[str, Task], Any] | None = None,
        oracle: Callable[[Task], Iterable[Action]] | None = None,
        system_prompt: str | None = None,
        examples: Sequence[Message | Mapping[str, Any]] | None = None,
        heldout: float | Data | None = None,
        prompt_field: str | None = None,
        max_turns: int = 8,
        max_calls: int = 8,
        max_observation_chars: int = 4000,
        tool_timeout: float | None = 30.0,
        reward_timeout: float | None = 60.0,
        isolation: Literal["thread", "process"] = "thread",
        reward_floors: Mapping[str, str] | None = None,
        user: Any = None,
        user_tools: Sequence[Any] = (),
        user_prompt: Callable[[Task], str] | None = None,
        user_sampling: Mapping[str, Any] | None = None,
    ) -> None:
        self.max_turns = validate("max_turns", max_turns, whole_number(1))
        self.max_calls = validate("max_calls", max_calls, whole_number(1))
        self.max_observation_chars = validate(
            "max_observation_chars", max_observation_chars, whole_number(MIN_OBSERVATION_CHARS)
        )
        self.tool_timeout = validate("tool_timeout", tool_timeout, Seconds)
        self.reward_timeout = validate("reward_timeout", reward_timeout, Seconds)
        if isolation not in ("thread", "process"):
            raise ConfigError(f'There is no isolation "{isolation}". {suggest(str(isolation), ["thread", "process"])}')
        self.isolation = isolation
        agent_tools, of_user = split_tools(tools_by_name(type(self), ToolEnv, tools), user_tools)
        self._setup = Setup(
            tools=agent_tools,
            user_tools=of_user,
            reward=outcome_rewards(reward),
            turn_reward=grading.by_name(turn_reward, "turn_reward", "turn"),
            success=success,
            oracle=oracle,
        )
        check_subclass(self, ToolEnv, self._setup)
        self.tools = [tool.schema for tool in self._setup.tools.values()]
        if any(tool.shows_images for tool in self._setup.tools.values()):
            self.shows_images = True
        if user is not None:
            self._gym_user = simulated_user(user, of_user, user_prompt, user_sampling)
        elif user_tools or user_prompt or user_sampling:
            raise ConfigError("The environment has settings for a user, and no user. Name its model with user=MODEL.")
        if system_prompt is not None:
            self.system_prompt = system_prompt
        if examples is not None:
            self.examples = tuple(map(Message.from_dict, examples))
        if data is not None and user is not None and prompt_field is None:
            self.tasks = load_conversations(data, heldout)
        elif data is not None:
            self.tasks = load_tasks(data, heldout=heldout, prompt_field=prompt_field)
        elif type(self) is ToolEnv:
            raise ConfigError('This environment has no tasks. Pass data="tasks.jsonl" (in a recipe: env.data=...).')
        elif heldout is not None or prompt_field is not None:
            unused = "prompt_field" if heldout is None else "heldout"
            warn_once(f"{unused} has no effect, because this environment sets its own tasks. Leave it out.")
        if data is not None:
            default = [exact] if self._setup.uses_grade and type(self).grade is ToolEnv.grade else []
            grading.check_answers([*default, *self._setup.reward.values()], load_tasks(self.tasks))
        if reward_floors is not None:
            self.reward_floors = reward_floors
        self._running = False
        self._abandoned = False  # whether a method that timed out is still running, and so may change the state
        self._turn = 0
        self._answer: str | None = None
        self._turn_rewards: dict[str, float] = {}
        self._transcript: list[Message] = []  # empty unless a grading function reads it
        self._whole_offer = self._last_offer = Offer((), ())  # what any task may have, and what the last episode had

    def setup(self, task: Task) -> Any:
        """Make an episode's state. It may be async, and may return a prompt to use in place of the task's.

        That is text, or a `Message` with pictures. A picture by itself is shown with the task's own prompt.
        """

    def grade(self, answer: str) -> Any:
        """Return the outcome reward, as a number or a dict of numbers by name. It may be async.

        By default the reward is `agentgym.rewards.exact`, which is 1 if the answer is the task's `answer`.
        """
        return exact(answer, self.task)

    def finish(self, answer: str = "") -> None:
        """End the episode after the present call, and grade `answer`. Call it from inside a tool."""
        self._answer = str(answer)

    def add_reward(self, name: str, value: float) -> None:
        """Add `value` to this turn's reward called `name`. Call it from inside a tool."""
        self._turn_rewards[name] = self._turn_rewards.get(name, 0.0) + grading.finite(name, value)

    def oracle(self) -> Action:
        """This turn's action from the `oracle` argument. A subclass may override it."""
        if self._setup.oracle is None:
            return super().oracle()
        actions = list(self._setup.oracle(self.task))
        return actions[min(self._turn, len(actions) - 1)]

    async def areset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        """Pick the task and call `setup`. A subclass overrides `setup`, and not this."""
        if not hasattr(self, "_setup"):
            raise ConfigError(f"{type(self).__name__}.__init__ must call super().__init__(**options).")
        if self._abandoned:
            raise AgentGymError("A tool that was given up may still change this environment. Make a new one.")
        prompt, info = await super().areset(seed=seed, options=options)
        self._turn = 0
        self._answer = None
        self._gave_up = False
        self._fork_fault = None
        try:
            self._offer_the_tasks_tools()
            own_prompt = await self._call_setup()
        finally:
            self._last_offer = self._present_offer()
        first = _first_message(read_start(prompt, info), own_prompt)
        prompt = first.content
        if self._gym_user:
            user_seed = int(self.np_random.integers(2**32))
            prompt = await self._gym_user.open(self.task, prompt, user_seed, self._run_calls_of_user)
            first = with_text(first, prompt)
        if first.images:
            info |= observation_info([first])
        self._running = True
        if self._setup.reads_transcript(self.grade):
            instructions, earlier = opening(self)
            system = [Message("system", instructions)] if instructions else []
            self._transcript = [*system, *earlier, first]
        return prompt, info

    def _present_offer(self) -> Offer:
        return Offer(tuple(self.tools), tuple(self.examples))

    def _offer_the_tasks_tools(self) -> None:
        """What an episode withheld comes back for the next. What was set between episodes stays."""
        self._whole_offer = self._whole_offer.with_changes(self._last_offer, self._present_offer())
        names = listed_tools(tasks_of(self), self._setup.tools).get(self.task.id)
        offer = self._whole_offer if names is None else self._whole_offer.only(names)
        self.tools = list(offer.tools)
        if offer.examples != tuple(self.examples):
            self.examples = offer.examples

    async def _call_setup(self) -> Any:
        if type(self).setup is ToolEnv.setup:
            return None
        thread = None if is_async(self.setup) else self._thread
        try:
            return await call_limited(functools.partial(self.setup, self.task), None, thread)
        except Raised as raised:
            raise raised.error from raised.error.__cause__

    async def astep(self, action: Action) -> Step:
        """Run the calls of an action in order. An action with no call goes to the user, or is the final answer."""
        message = Message.from_action(action)
        if not self._running:
            raise not_running()
        self._running = False  # stays so if this step fails or is cancelled half-way
        self._turn += 1
        self._turn_rewards = {}
        if message.tool_calls:
            replies = await self._run_calls(message.tool_calls, self._offered_tools)
        else:
            replies = await self._take_text(message.content)
        replies = bound(replies, self.max_observation_chars)
        self._last_offer = self._present_offer()
        if self._transcript:
            self._transcript += [message, *replies]
        with self._grader() as grader:
            for call, reply in zip(message.tool_calls, replies, strict=False):
                scores = await grader.score(self._setup.turn_reward, call, reply.content, self.task)
                for name, value in scores.items():
                    self.add_reward(name, value)
        answer = None if self._abandoned else self._answer
        terminated = answer is not None
        truncated = not terminated and (self._abandoned or self._turn >= self.max_turns)
        info: Info = {**observation_info(replies), "turn_rewards": dict(self._turn_rewards)}
        if self._gym_user and not message.tool_calls:
            info["unseen"] = self._gym_user.unseen
        if answer is not None:
            info |= await self._outcome(answer)
        elif truncated and self._grades_at_turn_limit and not self._abandoned:
            info |= await self._outcome("")
        elif truncated:
            info |= {"outcome_rewards": {}, "success": False}
        else:
            self._running = True
        if self._fork_fault is not None:
            raise InfrastructureError(self._fork_fault)
        reward = math.fsum([*info["turn_rewards"].values(), *info.get("outcome_rewards", {}).values()])
        return observation_text(replies), reward, terminated, truncated, info

    def fork(self) -> Self:
        """Copy the episode. Raises `ForkError` if a tool that timed out may still be changing it."""
        return run_sync(ToolEnv.afork(self)) if is_async(self.setup) else self._copy()

    async def afork(self) -> Self:
        """The async form of `fork`. The copy is made where `setup` ran, since what it opened may insist on that."""
        return await self._thread.run(self._copy) if self.blocking and not is_async(self.setup) else self._copy()

    def _copy(self) -> Self:
        if self._abandoned:
            raise ForkError("A tool that was given up may still change this episode, so it cannot be forked.")
        return super().fork()

    @contextlib.contextmanager
    def _grader(self) -> Iterator[grading.Grader]:
        self._grading = True
        try:
            yield grading.Grader(self.reward_timeout, self._thread, self._transcript)
        finally:
            self._grading = False

    async def _outcome(self, answer: str) -> Info:
        with self._grader() as grader:
            outcome: dict[str, float] = {}
            for name, function in self._setup.reward.items():
                if function is own_grade:
                    scores = await grader.score({name: self.grade}, answer)
                else:
                    scores = await grader.score({name: function}, answer, self.task)
                outcome |= {key: outcome.get(key, 0.0) + value for key, value in scores.items()}
            success = await grader.success(self._setup.success, outcome, answer, self.task)
        return {"outcome_rewards": outcome, "success": success}

    @property
    def _gym_user_name(self) -> str | None:
        return self._gym_user.speaker.model._name() if self._gym_user else None

    @property
    def _gym_seconds_waited(self) -> float:
        return self._gym_user.speaker.seconds if self._gym_user else 0.0

    async def _take_text(self, text: str) -> list[Message]:
        user = self._gym_user
        replies = [Message("user", await user.answer(text, self._run_calls_of_user))] if user else []
        if self._answer is None and (user is None or user.has_left):
            self._answer = text
        return replies

    async def _run_calls_of_user(self, calls: Sequence[ToolCall]) -> list[Message]:
        replies = await self._run_calls(calls, lambda: self._setup.user_tools)
        if self._abandoned:
            raise InfrastructureError(f"A tool of the user's is still running: {replies[-1].content}")
        return bound(replies, self.max_observation_chars)

    def _offered_tools(self) -> dict[str, Tool]:
        return {name: self._setup.tools[name] for name in tool_names(self.tools) if name in self._setup.tools}

    async def _run_calls(self, calls: Sequence[ToolCall], offered: Callable[[], Mapping[str, Tool]]) -> list[Message]:
        """The offer is read for each call, since the one before may have changed it."""
        replies = []
        for call in calls[: self.max_calls]:
            result, error = await self._run(call, offered())
            shown = result if isinstance(result, Message) else Message("tool", f"Error: {result}" if error else result)
            refuse_wrong_thread(call.name, result if isinstance(result, str) else "")
            # Text with a lone surrogate, as from a badly decoded file, can be neither tokenised nor printed.
            body = shown.content.encode(errors="replace").decode()
            replies.append(replace(shown, role="tool", content=body, call_id=call.id, error=error))
            if self._answer is not None or self._abandoned:
                return replies
        if len(calls) > self.max_calls:
            replies[0] = replace(replies[0], warning=f"Only the first {self.max_calls} of {len(calls)} calls ran.")
        return replies

    async def _run(self, call: ToolCall, offered: Mapping[str, Tool]) -> tuple[str | Message, str | None]:
        """The result, and the kind of failure if it failed."""
        if call.error:
            return f"could not read the call: {call.error}", "malformed"
        if call.name not in offered:
            return f'there is no tool "{call.name}". {suggest(call.name, offered)}', "unknown_tool"
        tool = offered[call.name]
        try:
            args, kwargs = tool.bind(call.arguments, self.task)
        except AgentGymError as error:
            return str(error), "arguments"
        try:
            return await self._invoke(tool, args, kwargs), None
        except GivenUp as given_up:
            self._gave_up = True
            self._abandoned = tool.is_method and given_up.running
            return f"{tool.name} timed out after {self.tool_timeout:g} s.", "timeout"
        except Raised as raised:
            if isinstance(raised.error, InfrastructureError | UnusableModel):
                raise raised.error from raised.error.__cause__
            return f"{tool.name} failed: {describe(raised.error)}", "raised"

    async def _invoke(self, tool: Tool, args: list[Any], kwargs: dict[str, Any]) -> str | Message:
        call = functools.partial(call_for_text, tool.name, self.max_observation_chars, tool.function, args, kwargs)
        if self.isolation == "process" and tool.is_method:
            result = await call_in_worker(self, call, self.tool_timeout)
        elif self.isolation == "process":
            result = await call_isolated(call, self.tool_timeout)
        else:
            bound_call = functools.partial(call, self) if tool.is_method else call
            result = await call_limited(bound_call, self.tool_timeout, None if tool.is_async else self._thread)
        return result if isinstance(result, Message) else str(result)


def _first_message(of_task: Message, of_setup: Any) -> Message:
    """What `setup` returned, with the task's own text or pictures if it gave none."""
    if of_setup is None:
        return of_task
    own = read_start(of_setup, {})
    if not own.images:
        return with_text(of_task, own.content)
    if own.content:
        return own
    if of_task.image_spans:
        return with_content(of_task, join_parts([*own.images, *of_task.parts]))
    return replace(of_task, images=[*of_task.images, *own.images])
