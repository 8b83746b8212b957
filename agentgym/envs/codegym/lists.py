"""Families whose input is a list."""

import itertools
from random import Random
from typing import Any

from agentgym.envs.codegym.contract import Call, Problem, item
from agentgym.gym.tools import tool


class BinarySearch(Problem):
    question = "A hidden list of numbers is sorted. How many of them are less than the target?"

    def __init__(self, rng: Random) -> None:
        self.numbers = sorted(rng.sample(range(2000), rng.randrange(100, 400)))
        self.target = rng.randrange(2000)

    def observe(self) -> dict[str, Any]:
        return {"length": len(self.numbers), "target": self.target}

    @tool
    def middle(self, low: int, high: int) -> int:
        """The index half-way between two others, rounded down."""
        return (low + high) // 2

    @tool
    def read(self, index: int) -> int:
        """The number at an index, counted from 0."""
        return item(self.numbers, index)

    def answer(self) -> int:
        return sum(number < self.target for number in self.numbers)

    @staticmethod
    def solve(call: Call) -> int:
        seen = call("observe")
        low = 0
        high = seen["length"]
        while low < high:
            middle = call("middle", low=low, high=high)
            if call("read", index=middle) < seen["target"]:
                low = middle + 1
            else:
                high = middle
        return low


class MergeIntervals(Problem):
    question = "Hidden intervals lie on a line, and may overlap. What length do they cover in all?"

    def __init__(self, rng: Random) -> None:
        starts = [rng.randrange(100) for _ in range(rng.randrange(7, 13))]
        self.intervals = [(start, start + rng.randrange(1, 20)) for start in starts]

    def observe(self) -> dict[str, Any]:
        return {"intervals": len(self.intervals)}

    @tool
    def sort_by_start(self) -> str:
        """Put the intervals in the order of their starts."""
        self.intervals.sort()
        return "Sorted."

    @tool
    def merge_with_next(self, index: int) -> bool:
        """Join the interval at an index, counted from 0, with the next one if they meet. Says whether they did."""
        start, end = item(self.intervals, index)
        next_start, next_end = item(self.intervals, index + 1)
        if max(start, next_start) > min(end, next_end):
            return False
        self.intervals[index : index + 2] = [(min(start, next_start), max(end, next_end))]
        return True

    @tool
    def length(self, index: int) -> int:
        """The length of the interval at an index, counted from 0."""
        start, end = item(self.intervals, index)
        return end - start

    def answer(self) -> int:
        return len({point for start, end in self.intervals for point in range(start, end)})

    @staticmethod
    def solve(call: Call) -> int:
        count = call("observe")["intervals"]
        call("sort_by_start")
        last = 0
        for _ in range(count - 1):
            if not call("merge_with_next", index=last):
                last += 1
        return sum(call("length", index=index) for index in range(last + 1))


class LargestSum(Problem):
    question = "What is the largest sum of one or more neighbouring numbers in a hidden list?"

    def __init__(self, rng: Random) -> None:
        self.numbers = [rng.randrange(-50, 50) for _ in range(rng.randrange(10, 18))]
        self.running = 0

    def observe(self) -> dict[str, Any]:
        return {"length": len(self.numbers), "running_sum": self.running}

    @tool
    def add(self, index: int) -> int:
        """Add the number at an index, counted from 0, to the running sum, and return that sum."""
        self.running += item(self.numbers, index)
        return self.running

    @tool
    def clear(self) -> int:
        """Set the running sum to 0."""
        self.running = 0
        return self.running

    def answer(self) -> int:
        spans = itertools.combinations(range(len(self.numbers) + 1), 2)
        return max(sum(self.numbers[start:end]) for start, end in spans)

    @staticmethod
    def solve(call: Call) -> int:
        sums: list[int] = []
        for index in range(call("observe")["length"]):
            sums.append(call("add", index=index))
            if sums[-1] < 0:
                call("clear")
        return max(sums)


class Inversions(Problem):
    question = "In how many pairs of a hidden list's numbers, as it stands at the start, does the larger come first?"

    def __init__(self, rng: Random) -> None:
        self.numbers = rng.sample(range(100), rng.randrange(5, 8))

    def observe(self) -> dict[str, Any]:
        return {"length": len(self.numbers)}

    @tool
    def exceeds_next(self, index: int) -> bool:
        """Whether the number at an index, counted from 0, is larger than the next one."""
        return item(self.numbers, index) > item(self.numbers, index + 1)

    @tool
    def swap_with_next(self, index: int) -> str:
        """Swap the number at an index, counted from 0, with the next one."""
        self.numbers[index : index + 2] = [item(self.numbers, index + 1), item(self.numbers, index)]
        return "Swapped."

    def answer(self) -> int:
        return sum(first > second for first, second in itertools.combinations(self.numbers, 2))

    @staticmethod
    def solve(call: Call) -> int:
        swaps = 0
        for last in range(call("observe")["length"] - 1):
            index = last
            while index >= 0 and call("exceeds_next", index=index):
                call("swap_with_next", index=index)
                swaps += 1
                index -= 1
        return swaps


class Brackets(Problem):
    question = "In a hidden text of balanced brackets, add up the distances from each ( to the ) that closes it."

    def __init__(self, rng: Random) -> None:
        self.text = ""
        for _ in range(rng.randrange(4, 10)):
            place = rng.randrange(len(self.text) + 1)
            self.text = f"{self.text[:place]}(){self.text[place:]}"
        self.stack: list[int] = []

    def observe(self) -> dict[str, Any]:
        return {"length": len(self.text), "stack": self.stack}

    @tool
    def read(self, index: int) -> str:
        """The character at an index, counted from 0."""
        return item(self.text, index)

    @tool
    def push(self, number: int) -> str:
        """Put a number on the stack."""
        self.stack.append(number)
        return "Pushed."

    @tool
    def pop(self) -> int:
        """Take the top number off the stack."""
        return self.stack.pop()

    def answer(self) -> int:
        return sum(index if character == ")" else -index for index, character in enumerate(self.text))

    @staticmethod
    def solve(call: Call) -> int:
        total = 0
        for index in range(call("observe")["length"]):
            if call("read", index=index) == "(":
                call("push", number=index)
            else:
                total += index - call("pop")
        return total
