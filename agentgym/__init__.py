"""A gym for multi-turn LLM agents: tool environments that fork, trained on one token tree."""

import importlib
from typing import TYPE_CHECKING, Any

from agentgym import envs as _built_in_envs  # noqa: F401  (registers them)
from agentgym import rewards as rewards
from agentgym.base.errors import AgentGymError, ConfigError, ForkError, InfrastructureError
from agentgym.chat.tool_format import ToolFormat
from agentgym.core.images.image import Image
from agentgym.core.messages import Message, ToolCall
from agentgym.core.tasks import Task, load_tasks
from agentgym.core.tree import Episode, Tree
from agentgym.core.tree_files import read_trees
from agentgym.gym.env import Env
from agentgym.gym.players.multiplayer import MultiplayerEnv
from agentgym.gym.registry import list_envs, make, register
from agentgym.gym.tool_env import ToolEnv
from agentgym.gym.tools import tool
from agentgym.gym.wrappers import fork
from agentgym.sandboxes.spec import SandboxEnded

if TYPE_CHECKING:
    from agentgym.agents.judge import Judge
    from agentgym.agents.roles.model import Model
    from agentgym.chat.parsing import parse_reply
    from agentgym.envs.sandbox_env import SandboxEnv
    from agentgym.evaluation.blame.blame import blame
    from agentgym.evaluation.compare import compare
    from agentgym.evaluation.doctor import doctor
    from agentgym.evaluation.evaluate import evaluate
    from agentgym.evaluation.explain import explain
    from agentgym.evaluation.frames import read_episodes
    from agentgym.evaluation.replay.regrade import regrade
    from agentgym.evaluation.report.report import report
    from agentgym.gym.check.check import check
    from agentgym.interop.inspect.env import InspectEnv
    from agentgym.interop.mcp.env import McpEnv
    from agentgym.interop.openenv.remote_env import RemoteEnv
    from agentgym.interop.openenv.serve import serve
    from agentgym.interop.other_trainers.trl import for_trl
    from agentgym.interop.other_trainers.verl import for_verl
    from agentgym.interop.proxy.program_env import ProgramEnv
    from agentgym.interop.verifiers.env import VerifiersEnv
    from agentgym.models.merge import merge
    from agentgym.rollout.collect import collect
    from agentgym.rollout.terminal.play import play
    from agentgym.sandboxes.backends import make_sandbox
    from agentgym.trainers.sweep import sweep
    from agentgym.trainers.train import train
    from agentgym.viewer.export import export
    from agentgym.viewer.view import view

__version__ = "0.1.0"
__all__ = [
    "AgentGymError",
    "ConfigError",
    "Env",
    "Episode",
    "ForkError",
    "Image",
    "InfrastructureError",
    "InspectEnv",
    "Judge",
    "McpEnv",
    "Message",
    "Model",
    "MultiplayerEnv",
    "ProgramEnv",
    "RemoteEnv",
    "SandboxEnded",
    "SandboxEnv",
    "Task",
    "ToolCall",
    "ToolEnv",
    "ToolFormat",
    "Tree",
    "VerifiersEnv",
    "blame",
    "check",
    "collect",
    "compare",
    "doctor",
    "evaluate",
    "explain",
    "export",
    "for_trl",
    "for_verl",
    "fork",
    "list_envs",
    "load_tasks",
    "make",
    "make_sandbox",
    "merge",
    "parse_reply",
    "play",
    "read_episodes",
    "read_trees",
    "register",
    "regrade",
    "report",
    "serve",
    "sweep",
    "tool",
    "train",
    "view",
]

# Loaded on first use, to keep `import agentgym` quick.
_LAZY = {
    "SandboxEnv": "envs.sandbox_env",
    "blame": "evaluation.blame.blame",
    "explain": "evaluation.explain",
    "doctor": "evaluation.doctor",
    "evaluate": "evaluation.evaluate",
    "make_sandbox": "sandboxes.backends",
    "check": "gym.check.check",
    "collect": "rollout.collect",
    "play": "rollout.terminal.play",
    "parse_reply": "chat.parsing",
    "train": "trainers.train",
    "sweep": "trainers.sweep",
    "regrade": "evaluation.replay.regrade",
    "read_episodes": "evaluation.frames",
    "report": "evaluation.report.report",
    "merge": "models.merge",
    "compare": "evaluation.compare",
    "Judge": "agents.judge",
    "Model": "agents.roles.model",
    "view": "viewer.view",
    "export": "viewer.export",
    "for_trl": "interop.other_trainers.trl",
    "for_verl": "interop.other_trainers.verl",
    "serve": "interop.openenv.serve",
    "RemoteEnv": "interop.openenv.remote_env",
    "InspectEnv": "interop.inspect.env",
    "McpEnv": "interop.mcp.env",
    "ProgramEnv": "interop.proxy.program_env",
    "VerifiersEnv": "interop.verifiers.env",
}

if not TYPE_CHECKING:  # a type checker should still flag a misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'agentgym' has no attribute {name!r}")
        return getattr(importlib.import_module(f"agentgym.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})
