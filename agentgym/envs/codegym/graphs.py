"""Families whose input is a graph."""

import itertools
from random import Random
from typing import Any

from agentgym.envs.codegym.contract import Call, Problem, item
from agentgym.gym.tools import tool


def _connected_edges(rng: Random, nodes: int, extra: int) -> list[tuple[int, int, int]]:
    """Edges as (weight, node, node), in no order."""
    pairs = {(rng.randrange(node), node) for node in range(1, nodes)}
    pairs.update(rng.sample(list(itertools.combinations(range(nodes), 2)), extra))
    edges = [(rng.randrange(1, 30), first, second) for first, second in sorted(pairs)]
    rng.shuffle(edges)
    return edges


class Reachability(Problem):
    question = "Add up the numbers of the nodes that can be reached from node 0 of a hidden directed graph."

    def __init__(self, rng: Random) -> None:
        nodes = rng.randrange(10, 14)
        self.links = [sorted(rng.sample(range(nodes), rng.randrange(1, 3))) for _ in range(nodes)]
        self.queue = [0]
        self.queued = {0}

    def observe(self) -> dict[str, Any]:
        return {"nodes": len(self.links), "queue": self.queue}

    @tool
    def dequeue(self) -> int | str:
        """Take the first node off the queue."""
        return self.queue.pop(0) if self.queue else "The queue is empty."

    @tool
    def enqueue_neighbours(self, node: int) -> int:
        """Queue the nodes that a node points to, unless they have been queued before. Says how many were new."""
        new = [other for other in item(self.links, node) if other not in self.queued]
        self.queue += new
        self.queued.update(new)
        return len(new)

    def answer(self) -> int:
        reached = {0}
        for _ in self.links:
            reached |= {other for node in reached for other in self.links[node]}
        return sum(reached)

    @staticmethod
    def solve(call: Call) -> int:
        waiting = len(call("observe")["queue"])
        total = 0
        while waiting:
            node = call("dequeue")
            total += node
            waiting += call("enqueue_neighbours", node=node) - 1
        return total


class ShortestPath(Problem):
    question = "How long is the shortest path from node 0 to the goal, in a hidden graph with weighted edges?"

    def __init__(self, rng: Random) -> None:
        self.nodes = rng.randrange(8, 14)
        self.edges = _connected_edges(rng, self.nodes, 5)
        self.distances = {0: 0}
        self.settled: set[int] = set()

    def observe(self) -> dict[str, Any]:
        return {"nodes": self.nodes, "goal": self.nodes - 1}

    @tool
    def settle_nearest(self) -> dict[str, int]:
        """Settle the unsettled node with the least known distance. At first only node 0 has a known distance."""
        known = [(distance, node) for node, distance in self.distances.items() if node not in self.settled]
        if not known:
            raise ValueError("no unsettled node has a known distance")
        distance, node = min(known)
        self.settled.add(node)
        return {"node": node, "distance": distance}

    @tool
    def relax(self, node: int) -> str:
        """Lower the known distances of a settled node's neighbours, where the way through that node is shorter."""
        if node not in self.settled:
            raise ValueError(f"node {node} is not settled")
        for weight, first, second in self.edges:
            if node in (first, second):
                other = second if node == first else first
                through = self.distances[node] + weight
                self.distances[other] = min(through, self.distances.get(other, through))
        return "Relaxed."

    def answer(self) -> int:
        longer_than_any = sum(weight for weight, _, _ in self.edges)
        distances = [0] + [longer_than_any] * (self.nodes - 1)
        for weight, first, second in self.edges * self.nodes:
            distances[first] = min(distances[first], distances[second] + weight)
            distances[second] = min(distances[second], distances[first] + weight)
        return distances[-1]

    @staticmethod
    def solve(call: Call) -> int:
        goal = call("observe")["goal"]
        nearest = call("settle_nearest")
        while nearest["node"] != goal:
            call("relax", node=nearest["node"])
            nearest = call("settle_nearest")
        return int(nearest["distance"])


class SpanningTree(Problem):
    question = "What is the least total weight of edges that connect all the nodes of a hidden graph?"

    def __init__(self, rng: Random) -> None:
        nodes = rng.randrange(6, 10)
        self.edges = _connected_edges(rng, nodes, 5)
        self.groups = list(range(nodes))

    def observe(self) -> dict[str, Any]:
        return {"nodes": len(self.groups), "edges_left": len(self.edges)}

    @tool
    def take_lightest(self) -> dict[str, int]:
        """Take away the lightest edge that is left."""
        if not self.edges:
            raise ValueError("no edge is left")
        self.edges.sort()
        weight, first, second = self.edges.pop(0)
        return {"weight": weight, "first": first, "second": second}

    @tool
    def join(self, first: int, second: int) -> bool:
        """Join the groups of two nodes, and say whether they were apart. Each node begins in a group of its own."""
        kept = item(self.groups, first)
        dropped = item(self.groups, second)
        self.groups = [kept if group == dropped else group for group in self.groups]
        return kept != dropped

    def answer(self) -> int:
        reached = {0}
        total = 0
        while len(reached) < len(self.groups):
            weight, first, second = min(edge for edge in self.edges if (edge[1] in reached) != (edge[2] in reached))
            reached |= {first, second}
            total += weight
        return total

    @staticmethod
    def solve(call: Call) -> int:
        groups = call("observe")["nodes"]
        total = 0
        while groups > 1:
            edge = call("take_lightest")
            if call("join", first=edge["first"], second=edge["second"]):
                total += edge["weight"]
                groups -= 1
        return total


class HeaviestBranch(Problem):
    question = "What is the largest total weight of the nodes on a path from the root of a hidden tree to a leaf?"

    def __init__(self, rng: Random) -> None:
        self.weights = [rng.randrange(1, 30) for _ in range(rng.randrange(6, 14))]
        self.parents = {node: rng.randrange(node) for node in range(1, len(self.weights))}

    def observe(self) -> dict[str, Any]:
        return {"root": 0}

    @tool
    def children(self, node: int) -> list[int]:
        """The nodes directly below a node."""
        item(self.weights, node)
        return [child for child, parent in self.parents.items() if parent == node]

    @tool
    def weight(self, node: int) -> int:
        """A node's own weight."""
        return item(self.weights, node)

    def answer(self) -> int:
        totals = list(self.weights)
        for node, parent in self.parents.items():  # a parent comes before its children
            totals[node] += totals[parent]
        return max(totals)

    @staticmethod
    def solve(call: Call) -> int:
        def heaviest(node: int) -> int:
            own: int = call("weight", node=node)
            return own + max(map(heaviest, call("children", node=node)), default=0)

        return heaviest(call("observe")["root"])
