"""MiniWoB++ (Liu et al. 2018, arXiv 1802.08802): small tasks on web pages."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import Field

from agentgym.base.concurrency import in_thread
from agentgym.base.errors import ConfigError, require_extra, suggest
from agentgym.base.validation import validate, whole_number
from agentgym.core.images.image import Image
from agentgym.core.messages import Action, Message, ToolCall
from agentgym.core.tasks import Task
from agentgym.envs.miniwob.page import Key, Page
from agentgym.envs.miniwob.programs import find_programs
from agentgym.envs.miniwob.solutions import SOLUTIONS, Move
from agentgym.envs.miniwob.tasks import inexact_pages, page_files, read_pages, tasks_for
from agentgym.envs.miniwob.window import HEIGHT, WIDTH, Window
from agentgym.gym.env import Start, Step
from agentgym.gym.tool_env import ToolEnv
from agentgym.gym.tools import tool

X: TypeAlias = Annotated[int, Field(ge=0, lt=WIDTH)]
Y: TypeAlias = Annotated[int, Field(ge=0, lt=HEIGHT)]
Text: TypeAlias = Annotated[str, Field(max_length=1000)]
_Threshold: TypeAlias = Annotated[float, Field(gt=0, le=1, description="a number above 0, up to 1")]

_OBSERVATIONS = ("text", "image", "both")
_TOOLS_WITH_REFS = ("click", "fill")
_ACTION_SECONDS = 0.5  # on the page's clock; long enough for a menu to open
_UNFINISHED = -1.0  # the page's own raw reward when its time is up


class MiniWoB(ToolEnv):
    """The agent follows a page's instruction, and earns 1 if the page's raw reward reaches `threshold`.

    Args:
        pages: Names such as "click-button", as a list or with commas, or "all". By default those with an oracle.
        observation: "text" lists the page's elements, "image" is a screenshot, and "both" gives both.
        threshold: The least raw reward that is a success.
        browsers: The most browsers that this process runs at once. Each holds the windows of many episodes.
        max_turns: The episode is then truncated.
    """

    forkable = False

    def __init__(
        self,
        pages: str | Sequence[str] | None = None,
        observation: Literal["text", "image", "both"] = "text",
        threshold: float = 1.0,
        browsers: int = 2,
        max_turns: int = 12,
        **options: Any,
    ) -> None:
        require_extra("miniwob", "MiniWoB-v0", "miniwob", "selenium")
        if observation not in _OBSERVATIONS:
            raise ConfigError(f'There is no observation "{observation}". {suggest(str(observation), _OBSERVATIONS)}')
        if options.keys() & {"data", "heldout"}:
            raise ConfigError("MiniWoB makes its own tasks. Choose among them with pages=...")
        if options.get("isolation") == "process":
            raise ConfigError("A browser's window cannot be sent to another process. Leave isolation out.")
        options.setdefault("tool_timeout", None)  # a busy machine is not the agent's fault
        options.setdefault("reward_timeout", None)
        options.setdefault("max_observation_chars", 8000)
        options.setdefault(
            "system_prompt",
            f"Use the tools to do what the web page asks. The page is {WIDTH} pixels wide and {HEIGHT} high.",
        )
        super().__init__(max_turns=max_turns, **options)
        self.pages = read_pages(list(SOLUTIONS) if pages is None else pages)
        self.observation = observation
        self.threshold = validate("threshold", threshold, _Threshold)
        self.browsers = validate("browsers", browsers, whole_number(1))
        self.tasks = tasks_for(self.pages)
        self.shows_images = observation != "text"
        if observation == "image":
            self.tools = [schema for schema in self.tools if schema["function"]["name"] not in _TOOLS_WITH_REFS]
        inexact = inexact_pages(self.pages, observation)
        self.replayable = not inexact
        self._fork_advice = (
            f'With observation="{observation}", these pages do not repeat byte for byte: {", ".join(inexact)}. '
            "Leave them out of pages to branch by replay."
        )
        self._programs = find_programs()
        self._window = Window(self._programs, self.browsers)

    async def areset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        if self._window.closed:  # not in `setup`, whose thread may begin after the episode was cancelled and closed
            self._window = Window(self._programs, self.browsers)
        return await super().areset(seed=seed, options=options)

    def setup(self, task: Task) -> Any:
        self._page = Page(self._window, page_files()[task["page"]], task["seed"])
        self._view = self._page.view_after(_ACTION_SECONDS)
        return self._shown(self._view.instruction)

    async def astep(self, action: Action) -> Step:
        observation, reward, terminated, truncated, info = await super().astep(action)
        if terminated or truncated:
            info["episode_scores"] = {"raw_reward": self._raw_reward}
        return observation, reward, terminated, truncated, info

    def grade(self, answer: str) -> bool:
        return bool(self._raw_reward >= self.threshold)

    def close(self) -> None:
        self._window.close()

    async def aclose(self) -> None:
        await in_thread(self._window.close)  # the episode's own thread may still be waiting for the browser

    @tool
    def click(self, ref: int) -> Any:
        """Click the element with this number."""
        self._page.click(ref)
        return self._after()

    @tool
    def fill(self, ref: int, text: Text) -> Any:
        """Replace the text of the field with this number, or choose an option of a drop-down list."""
        self._page.fill(ref, text)
        return self._after()

    @tool
    def click_at(self, x: X, y: Y) -> Any:
        """Click a point, in pixels from the top left."""
        self._page.click_at(x, y)
        return self._after()

    @tool
    def type_text(self, text: Text) -> Any:
        """Type into the focused field, or choose an option of the focused drop-down list."""
        self._page.type_text(text)
        return self._after()

    @tool
    def press(self, key: Key) -> Any:
        """Press a key."""
        self._page.press(key)
        return self._after()

    @tool
    def scroll(self, x: X, y: Y, pixels: Annotated[int, Field(ge=-10_000, le=10_000)]) -> Any:
        """Scroll down what is at a point. Negative pixels scroll up."""
        self._page.scroll(x, y, pixels)
        return self._after()

    @tool
    def drag(self, x: X, y: Y, to_x: X, to_y: Y) -> Any:
        """Drag the mouse from one point to another."""
        self._page.drag(x, y, to_x, to_y)
        return self._after()

    @tool
    def wait(self, seconds: Annotated[float, Field(gt=0, le=10)]) -> Any:
        """Let time pass on the page."""
        return self._after(seconds)

    def oracle(self) -> Action:
        solution = SOLUTIONS.get(self.task["page"])
        if solution is None:
            raise NotImplementedError(f"{self.task['page']} has no scripted solution. These do: {', '.join(SOLUTIONS)}")
        try:
            move = solution(self._view)
        except LookupError:  # another agent's moves have taken away what the solution needs
            return "I cannot finish this."
        if self.observation == "image":
            return _without_refs(move)
        if move.text is None:
            return ToolCall("click", {"ref": move.element.ref})
        return ToolCall("fill", {"ref": move.element.ref, "text": move.text})

    def random_action(self, rng: np.random.Generator) -> Action:
        """Half are clicks on a listed element, since a made-up ref is seldom on the page."""
        if self.observation == "image" or not self._view.elements or rng.random() < 0.5:
            return super().random_action(rng)
        element = self._view.elements[rng.integers(len(self._view.elements))]
        return ToolCall("click", {"ref": element.ref})

    @property
    def _raw_reward(self) -> float:
        return _UNFINISHED if self._view.raw_reward is None else float(self._view.raw_reward)

    def _after(self, seconds: float = _ACTION_SECONDS) -> str | Message:
        earlier = self._view
        self._view = self._page.view_after(seconds)
        if self._view.raw_reward is not None:
            self.finish()
            return "The page has ended the task."
        return self._shown("" if self._view.instruction == earlier.instruction else self._view.instruction)

    def _shown(self, instruction: str) -> str | Message:
        listing = "" if self.observation == "image" else self._view.listing()
        text = "\n".join(filter(None, [instruction, listing]))
        return Message("user", text, images=[Image(self._page.screenshot())]) if self.shows_images else text


def _without_refs(move: Move) -> ToolCall:
    element = move.element
    if move.text is None or "focused" not in element.states:
        return ToolCall("click_at", {"x": element.x, "y": element.y})
    if element.value and element.kind != "select":
        return ToolCall("press", {"key": "Backspace"})
    return ToolCall("type_text", {"text": move.text})
