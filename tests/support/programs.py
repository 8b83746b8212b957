"""Plays a program against a real tokenizer and a scripted policy, so that a test can read every token."""

import agentgym
from agentgym.agents.model_agent import ModelAgent
from agentgym.base.concurrency import run_sync
from agentgym.chat.chat import Chat
from agentgym.methods.samplers.chain import ChainSampler
from agentgym.rollout.collector import Collector
from agentgym.rollout.settings import RolloutSettings
from tests.support import models

DATA = [{"prompt": "Go.", "answer": "x"}]
PARAMETERS = {"type": "object", "properties": {"a": {}, "b": {}}}
# Qwen3's form, with spacing that no template would write.
TWO_CALLS = (
    '<think>hm</think>Both.<tool_call>{"name":"echo",  "arguments":{"b":"é","a":1}}</tool_call>'
    '<tool_call>{"name":"echo","arguments":{}}</tool_call><|im_end|>'
)
BROKEN_CALL = '<tool_call>{"name":"echo", "arguments":{"a":</tool_call><|im_end|>'


def play_in_tokens(program, *replies, template="qwen3"):
    """The episode, the policy's requests, and the text of each request's tokens."""
    tokenizer = models.tokenizer(template)
    policy = models.ScriptedPolicy(tokenizer, *replies)
    collector = Collector(
        lambda: agentgym.ProgramEnv(program, DATA, timeout=60),
        ModelAgent(Chat(tokenizer), policy),
        ChainSampler(1),
        RolloutSettings(retries=0),
    )
    [tree] = run_sync(collector.collect(["0"]))
    [episode] = tree.episodes
    assert episode.success, episode.error or episode.messages()[-1].content
    return episode, policy.requests, [tokenizer.decode(request.tokens) for request in policy.requests]


def play_in_text(program, agent=lambda messages, tools: "x"):
    [tree] = agentgym.collect(lambda: agentgym.ProgramEnv(program, DATA, timeout=60), agent, retries=0)
    [episode] = tree.episodes
    assert episode.success, episode.error or episode.messages()[-1].content
    return episode


def is_one_sequence(episode):
    """Whether every reply is in the context of the last."""
    path = episode.turns[-1].action.path()
    return len(episode.turns) > 1 and all(turn.action in path for turn in episode.turns)


def results(*texts):
    """What Qwen3's template writes between a reply with calls and the next reply."""
    responses = "".join(f"\n<tool_response>\n{text}\n</tool_response>" for text in texts)
    return f"\n<|im_start|>user{responses}<|im_end|>\n<|im_start|>assistant\n"
