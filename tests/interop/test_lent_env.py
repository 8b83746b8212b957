"""Another trainer decides when the episodes of a lent environment begin and end."""

import asyncio

import agentgym
from agentgym.interop.other_trainers.lent_env import LentEnv


async def test_episodes_that_overlap_each_ask_the_judge_of_their_own_environment():
    kind = LentEnv("verl", "Lookup-v0", None, {"judge": lambda messages, tools: "YES"})
    harsh = LentEnv("verl", "Lookup-v0", None, {"judge": lambda messages, tools: "NO"})

    async def verdict(lent):
        with lent.in_play():
            await asyncio.sleep(0)  # the other episodes begin
            return (await agentgym.Model("judge").chat("Is it right?")).content

    assert await asyncio.gather(*map(verdict, [kind, harsh, kind, harsh])) == ["YES", "NO", "YES", "NO"]
