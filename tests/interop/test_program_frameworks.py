"""Programs that are written with other makers' frameworks, evaluated and trained through the proxy."""

import json
import string
import sys

import pytest

import agentgym
from tests.support.programs import BROKEN_CALL, DATA, TWO_CALLS, is_one_sequence, play_in_tokens, results

pytestmark = pytest.mark.slow

# Neither names a server or a key. Each has one reply whole and one streamed, and prints both.
AGENTS_SDK = """
import asyncio, sys
import agents

agents.set_trace_processors([])  # so that nothing is uploaded even if the next line would fail
assert type(agents.trace("any")).__name__ == "NoOpTrace"

async def main():
    agent = agents.Agent(name="Talker", instructions="Be brief.")
    first = await agents.Runner.run(agent, sys.stdin.read())
    second = agents.Runner.run_streamed(agent, [*first.to_input_list(), {"role": "user", "content": "More."}])
    async for _ in second.stream_events():
        pass
    print(ascii(first.final_output + second.final_output))

asyncio.run(main())
"""
ANTHROPIC = """
import sys
import anthropic

client = anthropic.Anthropic()
options = {"model": "m", "max_tokens": 500, "system": "Be brief."}
messages = [{"role": "user", "content": sys.stdin.read()}]
first = client.messages.create(messages=messages, **options)
messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": "More."}]
with client.messages.stream(messages=messages, **options) as stream:
    print(ascii(first.content[0].text + "".join(stream.text_stream)))
"""


@pytest.mark.parametrize("code", [AGENTS_SDK, ANTHROPIC], ids=["Agents SDK", "anthropic"])
def test_a_command_that_knows_nothing_of_the_proxy_trains_on_the_tokens_that_were_sampled(code, tiny_model, tmp_path):
    rewards = iter([0, 1])
    program = [sys.executable, "-c", code]
    agentgym.register("Own-v0", agentgym.ProgramEnv, program=program, data=DATA, reward=lambda *_: next(rewards))
    recipe = {"model": tiny_model, "env": "Own-v0", "steps": 1, "tasks_per_step": 1}
    # A random model seldom ends a reply, and the Agents SDK raises at one that was cut short.
    keys = {"sampler": {"name": "chain", "samples": 2}, "rollout.stop": list(string.ascii_lowercase)}
    run = agentgym.train(recipe, keys, out=tmp_path / "run", progress=False)
    [tree] = agentgym.read_trees(run.path)
    assert sorted(episode.reward for episode in tree.episodes) == [0, 1]
    assert all(is_one_sequence(episode) and not episode.turns[-1].errors for episode in tree.episodes)
    assert run.metrics[-1]["logprob_gap"] < 1e-3
    assert run.metrics[-1]["grad_norm"] > 0


def echo(a: int = 0, b: str = "") -> str:
    """Say it."""
    return f"{a}{b}"


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("chained", [False, True], ids=["items", "previous_response_id"])
def test_the_agents_sdk_keeps_reasoning_and_good_and_bad_calls_in_one_sequence(stream, chained):
    import openai

    import agents

    async def run(prompt, base_url, api_key):
        agent = agents.Agent(name="Caller", instructions="RULES", tools=[agents.function_tool(echo)])
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client), tracing_disabled=True)
            options = {"run_config": config, "auto_previous_response_id": chained}
            if not stream:
                return (await agents.Runner.run(agent, prompt, **options)).final_output
            result = agents.Runner.run_streamed(agent, prompt, **options)
            assert [event async for event in result.stream_events()]
            return result.final_output

    bad_arguments = f"<tool_call>{json.dumps({'name': 'echo', 'arguments': '{'})}</tool_call><|im_end|>"
    episode, _, texts = play_in_tokens(run, TWO_CALLS, bad_arguments, "x<|im_end|>")
    assert texts[1] == texts[0] + TWO_CALLS + results("1é", "0")
    assert is_one_sequence(episode)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("responses", [False, True], ids=["chat completions", "responses"])
def test_langchain_keeps_one_sequence_in_either_of_openais_apis(stream, responses):
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI
    from langsmith import tracing_context

    def run(prompt, base_url, api_key):
        options = {"use_responses_api": responses, "streaming": stream}
        model = ChatOpenAI(model="m", base_url=base_url, api_key=api_key, **options).bind_tools([echo])
        messages = [HumanMessage(prompt)]
        with tracing_context(enabled=False):
            for _ in range(2):
                reply = model.invoke(messages)
                calls = [*reply.tool_calls, *reply.invalid_tool_calls]
                messages += [reply, *(ToolMessage("done", tool_call_id=call["id"]) for call in calls)]
            return model.invoke(messages).text

    episode, _, texts = play_in_tokens(run, TWO_CALLS, BROKEN_CALL, "x<|im_end|>")
    assert texts[1] == texts[0] + TWO_CALLS + results("done", "done")
    assert is_one_sequence(episode)
