"""Ordinary Inspect tasks, and their results under Inspect's own runner with a scripted model."""

import json
from pathlib import Path

from inspect_ai import Task, task
from inspect_ai.agent import react
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageAssistant, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, choice, includes, match, mean, model_graded_qa, scorer, value_to_float
from inspect_ai.solver import basic_agent, generate, multiple_choice, self_critique, system_message, use_tools
from inspect_ai.tool import ToolError, bash, tool
from inspect_ai.util import sandbox, store

from tests.support.inspect_scripts import COMPARED, grade, play


@tool
def add():
    async def execute(a: int, b: int):
        """Add two numbers.

        Args:
            a: The first number.
            b: The second number.
        """
        if a < 0:
            raise ToolError("a is negative")
        return a + b

    return execute


@tool
def deposit():
    async def execute(amount: int):
        """Put money in the account, and return the balance.

        Args:
            amount: How much to put in.
        """
        store().set("balance", store().get("balance", 0) + amount)
        return store().get("balance")

    return execute


@scorer(metrics=[mean()])
def balance():
    async def score(state, target):
        return Score(value=state.store.get("balance", 0) / int(target.text))

    return score


@scorer(metrics={"*": [mean()]})
def manner():
    async def score(state, target):
        return Score(value={"short": len(state.output.completion) < 3, "messages": len(state.messages), "tone": "P"})

    return score


@scorer(metrics=[mean()])
def file_holds_target():
    async def score(state, target):
        return Score(value=(await sandbox().read_file("out.txt")).strip() == target.text)

    return score


def sums():
    """The scripted model reads its moves from the prompt."""
    return [
        Sample('add {"a": 2, "b": 3} | ANSWER', target="5"),
        Sample('add {"a": -1, "b": 3} | add {"a": "x"} | nothing {} | add {"a": 4, "b": 5} | ANSWER', target="9"),
        Sample('add {"a": 400, "b": 5} | ANSWER', target="7"),
    ]


def submissions():
    return [
        Sample('add {"a": 2, "b": 3} | submit {"answer": "5"}', target="5"),
        Sample('Let me think. | submit {"answer": "1"} | submit {"answer": "9"}', target="9"),
        Sample('submit {"answer": "1"} | submit {"answer": "2"} | submit {"answer": "7"}', target="7"),
    ]


@task
def with_tools(instructions="Use the tool."):
    return Task(sums(), solver=[system_message(instructions), use_tools(add()), generate()], scorer=match())


@task
def reacting():
    return Task(submissions(), solver=react(tools=[add()], attempts=2), scorer=includes())


@task
def basic():
    return Task(submissions(), solver=basic_agent(tools=[add()], max_attempts=2), scorer=includes())


@task
def choosing():
    samples = [Sample("Which is red?", choices=["Grass", "Blood"], target=key, id=f"is-{key}") for key in "AB"]
    return Task(samples, solver=multiple_choice(), scorer=choice())


@task
def banking():
    samples = [Sample(" | ".join(['deposit {"amount": 2}'] * count + ["ANSWER"]), target="8") for count in (1, 3, 4)]
    return Task(samples, solver=[use_tools(deposit()), generate()], scorer=balance())


@task
def limited():
    return Task(banking().dataset, solver=[use_tools(deposit()), generate()], scorer=balance(), message_limit=6)


@task
def many_scores():
    return Task(sums(), solver=[use_tools(add()), generate()], scorer=[match(), manner(), match("begin")])


@task
def graded():
    return Task(sums(), solver=[use_tools(add()), generate()], scorer=model_graded_qa(partial_credit=True))


@task
def critical():
    return Task([Sample("5 | 6", target="5")], solver=[generate(), self_critique()], scorer=includes())


@task
def in_a_shell():
    prompt = 'bash {"command": "cat in.txt >> out.txt; cat out.txt"} | ANSWER'
    samples = [Sample(prompt, target="one", files={"in.txt": word}) for word in ("one", "two")]
    return Task(samples, solver=[use_tools(bash()), generate()], scorer=file_holds_target(), sandbox="local")


def mock(script, seen):
    def reply(messages, tools, tool_choice, config):
        texts = [f"Error: {each.error.message}" if getattr(each, "error", None) else each.text for each in messages]
        said = [[message.role, text] for message, text in zip(messages, texts, strict=True)]
        seen.append([said, [each.name for each in tools]])
        move = script(said)
        if isinstance(move, str):
            output = ModelOutput.from_message(ChatMessageAssistant(content=move))
        else:
            output = ModelOutput.for_tool_call("mockllm", *move, content="")
        output.usage = ModelUsage()  # or the mock counts tokens with a vocabulary that it downloads
        return output

    return get_model("mockllm/model", custom_outputs=reply)


def numbers(scores):
    flat = {}
    for name, score in scores.items():
        if isinstance(score.value, dict):
            flat |= {f"{name}/{key}": value for key, value in score.value.items()}
        else:
            flat[name] = score.value
    return {name: value_to_float()(value) for name, value in flat.items()}


def under_inspect(name):
    import inspect_ai

    seen = []
    roles = {"grader": mock(grade, [])}
    [log] = inspect_ai.eval(globals()[name](), mock(play, seen), model_roles=roles, display="none", ctl_server=False)
    assert log.status == "success", log.error
    return {
        "scores": {str(sample.id): numbers(sample.scores) for sample in log.samples},
        "limited": [str(sample.id) for sample in log.samples if sample.limit],
        "seen": seen,
    }


def write_results(file):
    Path(file).write_text(json.dumps({name: under_inspect(name) for name in COMPARED}))
