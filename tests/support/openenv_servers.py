"""Servers built with the real `openenv` package, one for each shape of action."""

import base64
import os
from typing import Literal

os.environ["FASTMCP_CHECK_FOR_UPDATES"] = "off"

from fastmcp import FastMCP
from fastmcp.utilities.types import Image
from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Say(Action):
    message: str


class Heard(Observation):
    text: str


class Echo(Environment):
    """Takes one session at a time, as an OpenEnv server does by default."""

    state = State()

    def reset(self, seed=None, word=None):
        self.word = word or f"word{seed}"
        return Heard(text=f"Say {self.word}")

    def step(self, action):
        won = action.message == self.word
        return Heard(text=f"You said {action.message}", reward=1 if won else -0.25, done=won)


class Move(Action):
    """Walk along a line."""

    direction: Literal["left", "right"]
    steps: int = 1


class Place(Observation):
    position: int
    goal: int


class Line(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None):
        self.position, self.goal = 0, 2 + seed % 3
        return Place(position=0, goal=self.goal, metadata={"hidden": "not for the agent"})

    def step(self, action):
        if action.steps > 9:
            raise ValueError("too far")
        self.position += action.steps if action.direction == "right" else -action.steps
        won = self.position == self.goal
        return Place(position=self.position, goal=self.goal, done=won, reward=won or None)


class Adder(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        server = FastMCP("adder")

        @server.tool(name="add-up")
        def add(a: int, b: int) -> int:
            """Add two numbers."""
            return a + b

        super().__init__(server)

    def reset(self, seed=None, **options):
        return Observation(metadata={"task": "Make 5."})

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        if getattr(getattr(observation, "result", None), "data", None) == 5:
            observation.done, observation.reward = True, 1
        return observation

    def _step_impl(self, action, **options):
        raise NotImplementedError


class View(Observation):
    page: str
    screenshot: object


class Screen(Environment):
    """Shows as its screenshot whatever `reset` was given."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, screenshot=None):
        self.screenshot = screenshot
        return View(page="home", screenshot=screenshot)

    def step(self, action):
        return View(page=action.message, screenshot=self.screenshot)


class Camera(Adder):
    def __init__(self):
        server = FastMCP("camera")

        @server.tool
        def develop(data: str) -> Image:
            """Show a picture."""
            return Image(data=base64.b64decode(data), format="png")

        MCPEnvironment.__init__(self, server)


def app(name):
    env, action, observation, sessions = {
        "echo": (Echo, Say, Heard, 1),
        "line": (Line, Move, Place, 16),
        "adder": (Adder, CallToolAction, CallToolObservation, 4),
        "screen": (Screen, Say, View, 4),
        "camera": (Camera, CallToolAction, CallToolObservation, 4),
    }[name]
    return create_fastapi_app(env, action, observation, sessions)
