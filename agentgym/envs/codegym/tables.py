"""Families that are solved by filling a table."""

import functools
import itertools
from random import Random
from string import ascii_lowercase
from typing import Any

from agentgym.envs.codegym.contract import Call, Problem, item
from agentgym.gym.tools import tool


class EditDistance(Problem):
    question = (
        "What is the least cost of editing one hidden word into another? Adding or removing a letter has the gap cost, "
        "and replacing one costs the distance between the two letters in the alphabet."
    )

    def __init__(self, rng: Random) -> None:
        self.first = rng.choices(ascii_lowercase, k=rng.randrange(2, 5))
        self.second = rng.choices(ascii_lowercase, k=rng.randrange(3, 5))
        self.gap = rng.randrange(3, 10)
        self.cells = {(row, 0): row * self.gap for row in range(len(self.first) + 1)}
        self.cells |= {(0, column): column * self.gap for column in range(len(self.second) + 1)}

    def observe(self) -> dict[str, Any]:
        return {"first_length": len(self.first), "second_length": len(self.second), "gap_cost": self.gap}

    @tool
    def replacement_cost(self, row: int, column: int) -> int:
        """The cost of replacing the first word's letter `row` by the second's letter `column`, both counted from 1."""
        if not (1 <= row <= len(self.first) and 1 <= column <= len(self.second)):
            raise IndexError(f"row goes from 1 to {len(self.first)}, and column from 1 to {len(self.second)}")
        return abs(ord(self.first[row - 1]) - ord(self.second[column - 1]))

    @tool
    def fill(self, row: int, column: int, replacement_cost: int) -> int:
        """Store and return the least cost for the first `row` and `column` letters. Row 0 and column 0 are given."""
        above, left, diagonal = (row - 1, column), (row, column - 1), (row - 1, column - 1)
        if not self.cells.keys() >= {above, left, diagonal}:
            raise ValueError("the cells above, to the left and between those two must be filled first")
        by_gap = min(self.cells[above], self.cells[left]) + self.gap
        self.cells[row, column] = min(by_gap, self.cells[diagonal] + replacement_cost)
        return self.cells[row, column]

    def answer(self) -> int:
        @functools.cache
        def cost(first: str, second: str) -> int:
            if not (first and second):
                return self.gap * len(first + second)
            replaced = cost(first[1:], second[1:]) + abs(ord(first[0]) - ord(second[0]))
            return min(replaced, cost(first[1:], second) + self.gap, cost(first, second[1:]) + self.gap)

        return cost("".join(self.first), "".join(self.second))

    @staticmethod
    def solve(call: Call) -> int:
        seen = call("observe")
        least = 0
        for row in range(1, seen["first_length"] + 1):
            for column in range(1, seen["second_length"] + 1):
                cost = call("replacement_cost", row=row, column=column)
                least = call("fill", row=row, column=column, replacement_cost=cost)
        return least


class CoinChange(Problem):
    question = "In how many ways can an amount be paid with hidden kinds of coin, if their order does not matter?"

    def __init__(self, rng: Random) -> None:
        self.coins = rng.sample(range(2, 20), rng.randrange(4, 8))
        self.amount = rng.randrange(25, 50)
        self.table = [1] + [0] * self.amount

    def observe(self) -> dict[str, Any]:
        return {"kinds": len(self.coins), "amount": self.amount}

    @tool
    def coin(self, index: int) -> int:
        """The value of the kind of coin at an index, counted from 0."""
        return item(self.coins, index)

    @tool
    def allow(self, value: int) -> str:
        """Add a kind of coin of this value to those that may be used. At first there are none."""
        if value < 1:
            raise ValueError("a coin is worth at least 1")
        for amount in range(value, len(self.table)):
            self.table[amount] += self.table[amount - value]
        return "Allowed."

    @tool
    def ways(self, amount: int) -> int:
        """The number of ways to pay an amount with the coins that are allowed."""
        return item(self.table, amount)

    def answer(self) -> int:
        @functools.cache
        def ways(amount: int, kinds: int) -> int:
            if kinds == 0:
                return int(amount == 0)
            return sum(ways(rest, kinds - 1) for rest in range(amount, -1, -self.coins[kinds - 1]))

        return ways(self.amount, len(self.coins))

    @staticmethod
    def solve(call: Call) -> int:
        seen = call("observe")
        for index in range(seen["kinds"]):
            call("allow", value=call("coin", index=index))
        return int(call("ways", amount=seen["amount"]))


class Knapsack(Problem):
    question = "What is the most value that fits in a bag, if each of some hidden things may be packed once?"

    def __init__(self, rng: Random) -> None:
        self.things = [(rng.randrange(2, 12), rng.randrange(1, 40)) for _ in range(rng.randrange(4, 8))]
        self.capacity = rng.randrange(12, 25)
        self.table = [0] * (self.capacity + 1)

    def observe(self) -> dict[str, Any]:
        return {"things": len(self.things), "capacity": self.capacity}

    @tool
    def thing(self, index: int) -> dict[str, int]:
        """The weight and value of the thing at an index, counted from 0."""
        weight, value = item(self.things, index)
        return {"weight": weight, "value": value}

    @tool
    def consider(self, weight: int, value: int) -> str:
        """Add a thing to those that may be packed. At first there are none."""
        if weight < 1:
            raise ValueError("a thing weighs at least 1")
        for room in reversed(range(weight, len(self.table))):
            self.table[room] = max(self.table[room], self.table[room - weight] + value)
        return "Considered."

    @tool
    def best(self, capacity: int) -> int:
        """The most value that fits in a capacity, from the things that have been considered."""
        return item(self.table, capacity)

    def answer(self) -> int:
        sizes = range(len(self.things) + 1)
        bags = [bag for size in sizes for bag in itertools.combinations(self.things, size)]
        fitting = [bag for bag in bags if sum(weight for weight, _ in bag) <= self.capacity]
        return max(sum(value for _, value in bag) for bag in fitting)

    @staticmethod
    def solve(call: Call) -> int:
        seen = call("observe")
        for index in range(seen["things"]):
            call("consider", **call("thing", index=index))
        return int(call("best", capacity=seen["capacity"]))
