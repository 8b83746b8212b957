"""The taskset `agentgym-verifiers`, which gives verifiers any environment of agentgym.

verifiers finds a taskset by the name of a top-level package, which is why this one stands apart.
"""

from agentgym.base.errors import require_extra

require_extra("verifiers", "The taskset agentgym-verifiers", "verifiers")

from agentgym.interop.verifiers.taskset import AgentGymEnv, AgentGymHarness, AgentGymTaskset  # noqa: E402

__all__ = ["AgentGymEnv", "AgentGymHarness", "AgentGymTaskset"]
