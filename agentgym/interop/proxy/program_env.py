"""The user's own agent as an environment: each of its chat requests is an observation, and an action is the reply."""

import asyncio
import copy
import functools
import json
import math
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from agentgym.base.access import Access
from agentgym.base.errors import ConfigError, InfrastructureError, require_extra, suggest, warn_once
from agentgym.base.validation import Seconds, Switch, validate
from agentgym.core.messages import Action, ChatRequest, Message, observation_entry, observation_text
from agentgym.core.tasks import Data, Task, load_tasks, prompt_as_text, task_images
from agentgym.gym import grading
from agentgym.gym.env import Env, Info, Start, Step, not_running
from agentgym.gym.token_counter import TokenCounter, offered_counter
from agentgym.interop.proxy.chat_history import History
from agentgym.interop.proxy.programs import Exit, ProgramInput, ProgramSource, read_program
from agentgym.interop.proxy.protocol import as_sent
from agentgym.interop.proxy.server import MAX_REQUEST_BYTES, PendingRequest, Proxy
from agentgym.interop.web import running

_CHARS_PER_TOKEN = 4


class ProgramEnv(Env):
    """Runs your own agent program on each task, with the model under training behind its client.

    The program may use OpenAI's chat completions or Responses API, or Anthropic's Messages API. Each request that it
    makes is an observation, and the model's action is the reply. When the program ends, its output is graded. If it
    crashes after a reply or passes `timeout`, the episode fails with no reward.
    The program runs with your own rights and in no sandbox. This class needs the `serve` extra.

    Args:
        program: A command, which reads the prompt from standard input or as an argument `"{prompt}"` and prints
            its answer. It finds the model through `OPENAI_BASE_URL` and `OPENAI_API_KEY`, or `ANTHROPIC_BASE_URL`
            and `ANTHROPIC_API_KEY`. The program may also be
            `function(prompt, base_url, api_key)`, sync or async, which returns the answer, or such a function's
            import path, as in `"agent.py:run"`. If the tasks have pictures, a function gets them as its keyword
            `images`, and a command finds their paths as JSON in `AGENTGYM_IMAGES`.
        data: A task file, `hf:NAME[:CONFIG]:SPLIT`, a list of rows, or another environment's `tasks`.
        reward: `reward(output, task)`, or a dict of them by name. The default is an exact match with `answer`.
        success: `success(output, task)`. By default an outcome reward of at least 1 is a success.
        fields: The task's fields that the program may see: keywords of a function, or JSON in `AGENTGYM_FIELDS`.
        keep_env: Environment variables that a command gets although they look like API keys.
        replayable: Whether the same replies always make the program do the same, and running it again is harmless.
            Tree samplers need this.
        shows_images: Whether the program sends pictures of its own, so that a model is checked for that at the start.
        heldout: The share of tasks to hold out, or a second task file.
        prompt_field: The column that holds the prompt, if not `prompt` or `question`.
        timeout: Seconds that the program may work without making a request or ending, or None.
        reward_timeout: Seconds before a reward function counts as failed, or None.
    """

    forkable = False
    """A running program cannot be copied. Set `replayable` to let samplers branch."""
    blocking = False
    """Steps only wait for the program, so they run on the event loop."""
    reads_reasoning = True
    """The program gets the model's reasoning, in the form that its API has for that."""

    def __init__(
        self,
        program: ProgramSource,
        data: Data,
        reward: grading.Rewards | None = None,
        *,
        success: Callable[[str, Task], Any] | None = None,
        fields: Sequence[str] = (),
        keep_env: Sequence[str] = (),
        replayable: bool = False,
        shows_images: bool = False,
        heldout: float | Data | None = None,
        prompt_field: str | None = None,
        timeout: float | None = 600.0,
        reward_timeout: float | None = 60.0,
    ) -> None:
        require_extra("serve", "Running your own agent", "uvicorn")
        self._fields = _names("fields", fields)
        self.tasks = tasks = load_tasks(data, heldout=heldout, prompt_field=prompt_field)
        has_images = any(map(task_images, tasks))
        self._program = read_program(program, self._fields, _names("keep_env", keep_env), has_images)
        self.shows_images = validate("shows_images", shows_images, Switch)
        self._reward = grading.by_name(reward or "exact", "reward", "outcome")
        self._success = success
        self.replayable = validate("replayable", replayable, Switch)
        self.timeout = validate("timeout", timeout, Seconds)
        self.reward_timeout = validate("reward_timeout", reward_timeout, Seconds)
        grading.check_answers(self._reward.values(), tasks)
        self._shown(tasks[0])
        self._run: asyncio.Task[Exit] | None = None
        self._waiting: PendingRequest | None = None

    async def areset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        """Start the program on a task, and return its first request as the observation."""
        await self.aclose()
        _, info = await super().areset(seed=seed, options=options)
        self._history = History()
        self._proxy = Proxy(functools.partial(_count_tokens, self._history, offered_counter()))
        self._gave_up = False
        self._run = asyncio.create_task(self._serve(self._proxy, self.task))
        event = await self._next()
        if event is None:
            raise InfrastructureError(f"The program made no request in {self.timeout:g} s. {self._program.advice}")
        if isinstance(event, Exit):
            how = event.crash or f"ended. {self._program.advice}"
            raise ConfigError(f"On task {self.task.id}, before its first request, the program {how}")
        observation, asked = self._observe(event)
        of_task = {key: value for key, value in info.items() if key not in ("messages", "images")}
        return observation, of_task | asked  # the model sees only what the program sends

    async def astep(self, action: Action) -> Step:
        """Give the program the action as its reply, and wait for its next request or its end."""
        message = Message.from_action(action)
        waiting, self._waiting = self._waiting, None
        if waiting is None:
            raise not_running()
        reply = self._history.add(waiting.asked.request, as_sent(message, waiting.asked), waiting.api.as_read_back)
        waiting.answer(waiting.api.write(reply, waiting.asked, len(self._history)))
        event = await self._next()
        if isinstance(event, PendingRequest):
            observation, info = self._observe(event)
            return observation, 0.0, False, False, info
        if event is None:
            return _failure(f"The program made no request for {self.timeout:g} s.", "timeout")
        if event.crash is not None:
            return _failure(f"The program {event.crash}", "raised")
        info = await self._grade(event.output, [*waiting.asked.request.messages, message])
        return event.output, math.fsum(info["outcome_rewards"].values()), True, False, info

    async def aclose(self) -> None:
        """Stop the program and its server. A sync function cannot be stopped, but its further requests fail."""
        self._waiting = None
        run, self._run = self._run, None
        if run is None or run.done():
            return
        if run.get_loop() is not asyncio.get_running_loop():  # begun with areset, and ended with the sync close
            run.get_loop().call_soon_threadsafe(run.cancel)
            return
        run.cancel()
        await asyncio.wait([run])

    def _shown(self, task: Task) -> dict[str, Any]:
        for name in self._fields:
            if name not in task:
                raise ConfigError(f'fields: task {task.id} has no "{name}". {suggest(name, task)}')
        return {name: copy.deepcopy(task[name]) for name in self._fields}  # episodes share their task

    async def _serve(self, proxy: Proxy, task: Task) -> Exit:
        key = f"sk-agentgym-{secrets.token_hex(16)}"
        access = Access(token=key, max_bytes=MAX_REQUEST_BYTES)
        try:
            async with running(proxy, access, error_body=proxy.error_body) as url:
                try:
                    given = ProgramInput(prompt_as_text(task), self._shown(task), f"{url}/v1", key, task_images(task))
                    return await self._program.run(given)
                finally:
                    proxy.close()  # before the server stops, since that waits for every open request
        finally:
            proxy.close()

    async def _next(self) -> PendingRequest | Exit | None:
        """The program's next request, or its end, or None if it is too slow."""
        assert self._run is not None
        try:
            async with asyncio.timeout(self.timeout):
                waiting = await self._proxy.next()
        except TimeoutError:
            self._gave_up = not self._program.killable
            await self.aclose()
            return None
        if waiting is not None:
            return waiting
        ended = await self._run
        if self._proxy.unsupported and (ended.crash or not self._history):
            raise ConfigError(f"The program stopped after a request was refused. {self._proxy.unsupported}")
        return ended

    def _observe(self, waiting: PendingRequest) -> tuple[str, Info]:
        self._waiting = waiting
        self.tools = waiting.asked.request.tools
        return self._history.observe(waiting.asked.request)

    async def _grade(self, output: str, transcript: Sequence[Message]) -> Info:
        """The transcript is the program's last request, with its reply."""
        grader = grading.Grader(self.reward_timeout, self._thread, transcript)
        self._grading = True
        try:
            outcome = await grader.score(self._reward, output, self.task)
            success = await grader.success(self._success, outcome, output, self.task)
        finally:
            self._grading = False
        return {"outcome_rewards": outcome, "success": success}


def _count_tokens(history: History, counter: TokenCounter | None, request: ChatRequest) -> int:
    if counter is not None:
        return counter(history.place(request))
    warn_once(
        "The program asked for a count of tokens, and the agent has no tokenizer here. It is given an estimate of "
        f"one token for every {_CHARS_PER_TOKEN} characters, without pictures. A local model gives exact counts."
    )
    text = observation_text(request.messages) + "".join(map(json.dumps, request.tools))
    return math.ceil(len(text) / _CHARS_PER_TOKEN)


def _names(option: str, names: object) -> list[str]:
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{option} must be a list of names.")
    return list(names)


def _failure(text: str, kind: str) -> Step:
    """A step that counts as the agent's failure, since a program's crash or hang follows from what it was told."""
    entry = observation_entry(Message("user", text, error=kind))
    return text, 0.0, kind == "raised", kind == "timeout", {"messages": [entry], "success": False}
