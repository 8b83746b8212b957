"""For each file of vectors on methods with several roles, a function of its name that computes a case."""

from collections import Counter
from dataclasses import replace
from fractions import Fraction

from agentgym import Episode, Task
from agentgym.core.tree import Turn
from tests.support.trees import action, credit, methods, observation, prompt, scored, tree


def magrpo(params, inputs):
    root = prompt()
    episodes = []

    def grow(node, above):
        """The actions of a node, and the same for those below it."""
        actions = []
        children = []
        for index, reward in enumerate(node["rewards"]):
            actions.append(action(above[-1].observation if above else root))
            turns = (*above, Turn(actions[-1], observation(actions[-1]), {"team": reward}))
            if node["children"] and node["children"][index]:
                children.append(grow(node["children"][index], turns))
            else:
                episodes.append(Episode(root, turns))
        return actions, children

    shape = grow(inputs["tree"], ())
    chosen = methods(advantage={"name": "magrpo", **params})
    [credited] = credit(chosen, [tree(episodes)])
    returns = chosen.assign_credit.advantage.returns(credited)
    trained = Counter()
    for episode in credited.episodes:
        trained.update({turn.action: share for turn, share in zip(episode.turns, episode.advantages, strict=True)})

    def read(actions, children):
        return {
            "returns": [returns[each] for each in actions],
            "advantages": [trained[each] for each in actions],
            "children": [read(*child) for child in children],
        }

    return {"tree": read(*shape)}


def absolute_zero(params, inputs):
    chosen = methods(preset="absolute-zero")
    run = chosen.score.rewards[0].keywords["run"]

    async def play(tasks, attempts, seed):
        rate = Fraction(tasks[0]["puzzle"]["rate"]).limit_denominator(1000)
        return [tree(replace(scored(0), success=index < rate.numerator) for index in range(rate.denominator))]

    run._play = play
    trees = []
    cases = zip(inputs["solve_rates"], inputs["well_formed"], inputs["tokens"], strict=True)
    for number, (rate, well_formed, tokens) in enumerate(cases):
        run._tasks[str(number)] = Task(number, "", {"role": params["role"], "kind": "deduction"})
        root = prompt()
        turn = Turn(action(root, [2] * tokens), notes={"well_formed": well_formed, "puzzle": {"rate": rate}})
        trees.append(replace(tree([Episode(root, (turn,), success=rate == 1)]), task=str(number)))
    episodes = [each.episodes[0] for each in credit(chosen, trees)]
    return {"rewards": [each.reward for each in episodes], "advantages": [each.advantages[0] for each in episodes]}
