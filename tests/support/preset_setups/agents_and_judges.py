import json
import re

import agentgym


def annotator(messages, tools):
    """Makes a subtask of every two turns, and notes the last result."""
    request = messages[-1].content
    if count := re.search(r"Split these (\d+) turns", request):
        ends = sorted({*range(2, int(count[1]), 2), int(count[1])})
        return json.dumps([{"subtask": f"Get to {end}.", "last_turn": end} for end in ends])
    return f"Saw {request.split('Result:')[1].strip().splitlines()[0]}"


def judge(messages, tools):
    """Answers each kind of request by the parity of its bytes."""
    request = messages[-1].content
    odd = sum(request.encode()) % 2
    if "[[tie]]" in request:
        return "[[A]]" if odd else "[[B]]"
    verdicts = {"score": odd / 2, "facts": ["A fact."], "supported": bool(odd), "grade": "right" if odd else "wrong"}
    return f"{'Yes' if odd else 'No'} {json.dumps(verdicts)}"


def judged(model, folder):
    return {"models.judge": judge, "sampler.samples": 4}


def zyn(model, folder):
    return {"models.judge": model, "sampler.samples": 2, "tasks_per_step": 2}


def _questions():
    rows = [{"prompt": f"Say {number}", "answer": number, "passages": ["A fact."]} for number in range(4)]
    agentgym.register("Questions-v0", agentgym.ToolEnv, data=rows, heldout=0)
    return "Questions-v0"


def knowrl(model, folder):
    return judged(model, folder) | {"env": _questions()}


def par(model, folder):
    pairs = folder / "pairs.jsonl"
    pairs.write_text(json.dumps({"prompt": "Say 1", "chosen": "1", "rejected": "No"}) + "\n")
    if not (folder / "reward").exists():
        recipe = {"model": model, "preset": "reward-model", "episodes": str(pairs), "steps": 1, "tasks_per_step": 1}
        agentgym.train(recipe, out=folder / "reward", progress=False)
    options = {"rewards.par.references": 2, "rewards.par.max_tokens": 3, "rollout.max_turns": 1}
    return {"env": _questions(), "models.reward": str(folder / "reward" / "model"), "tasks_per_step": 2, **options}


def step_hrl(model, folder):
    if not (folder / "expert").exists():
        agentgym.evaluate("Parity-v0", "oracle", out=folder / "expert", progress=False)
    return {"episodes": str(folder / "expert"), "models.annotator": annotator, "tasks_per_step": 1}


def step_hrl_offline(model, folder):
    return step_hrl(model, folder) | {"auxiliary.step_hrl_offline.critic_steps": 1}


def judge_pairs(model, folder):
    """A model that never gives a verdict earns the same every time, so the entropy is what there is to train on."""
    return {"env": "JudgePairs-v0", "sampler.samples": 2, "tasks_per_step": 1, "auxiliary.entropy": True}


SETUPS = {
    "step-hrl": step_hrl,
    "step-hrl-offline": step_hrl_offline,
    **dict.fromkeys(["rm-r1", "j1", "j1-pointwise", "br-rm"], judge_pairs),
    **dict.fromkeys(["llm-proxy", "reasoning-arena", "trust-grpo"], judged),
    "zyn": zyn,
    "par": par,
    "knowrl": knowrl,
}
