"""The built-in environments. Each module is imported only when its environment is made."""

from agentgym.core.registry import publish_to_gymnasium, register

for _id, _factory in {
    "GuessNumber-v0": "agentgym.envs.guess_number:GuessNumber",
    "Lookup-v0": "agentgym.envs.lookup:Lookup",
}.items():
    register(_id, _factory)
    publish_to_gymnasium(_id)
