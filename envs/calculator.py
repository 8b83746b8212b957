"""Grade-school word problems (GSM8K) with a calculator. Pass the file as `data`, or set AGENTGYM_DATA."""

import re
from typing import Literal

import agentgym


def calculate(a: float, op: Literal["+", "-", "*", "/"], b: float) -> str:
    """Apply one operation to two numbers."""
    if not (abs(a) <= 1e12 and abs(b) <= 1e12):
        raise ValueError("operands must be between -1e12 and 1e12")
    return f"{a / b if op == '/' else {'+': a + b, '-': a - b, '*': a * b}[op]:.15g}"


def correct(answer: str, task: agentgym.Task) -> bool:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", answer.replace(",", ""))
    return bool(numbers) and float(numbers[-1]) == float(task["answer"].split("####")[-1].replace(",", ""))


agentgym.register("Calculator-v0", agentgym.ToolEnv, tools=[calculate], data="gsm8k/test.jsonl", reward=correct)
