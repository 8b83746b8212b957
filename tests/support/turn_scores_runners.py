"""For each file of vectors on methods that judge turns, a function of its name that computes a case."""

from tests.support.judged_trees import ScriptedLearner, last_reply, said, with_run
from tests.support.trees import credit, methods, tree


def prorag_advantage(params, inputs):
    columns = zip(inputs["outcomes"], inputs["step_scores"], inputs["tokens"], strict=True)
    episodes = [said([""] * len(own), reward=reward, scores=own, lengths=lengths) for reward, own, lengths in columns]
    size = params["group_size"]
    trees = [tree(episodes[start : start + size]) for start in range(0, len(episodes), size)]
    advantage = {"name": "prorag", "score": "given", "step_weight": params["step_weight"], "well_formed": 0}
    credited = credit(methods(advantage=advantage), trees)
    return {"advantages": [episode.advantages for each in credited for episode in each.episodes]}


def rlanything_advantage(params, inputs):
    votes = inputs["votes"]
    unsaid = {f"{e}.{t}": iter(own) for e, turns in enumerate(votes) for t, own in enumerate(turns)}

    async def judge(messages, tools):
        return {1: "Vote: +1", -1: "Vote: -1", 0: "I cannot say."}[next(unsaid[last_reply(messages)])]

    chosen, surroundings = with_run(
        models={"judge": {"name": "not/loaded", "train": True}},
        rewards={"turn_votes": {"votes": len(votes[0][0])}},
        advantage={"name": "rlanything", "single": "reward"},
    )
    surroundings.roles.by_name["judge"].provide(ScriptedLearner(judge))
    episodes = [
        said([f"{e}.{t}" for t in range(len(votes[e]))], outcome > 0) for e, outcome in enumerate(inputs["outcomes"])
    ]
    [credited] = credit(chosen, [tree(episodes)])
    own = credited.episodes[: len(episodes)]
    of_judge = (episode.advantages[0] for episode in credited.episodes[len(episodes) :])
    return {
        "advantages": [episode.advantages or [0] * len(episode.turns) for episode in own],
        "judge_advantages": [[[next(of_judge, 0) for _ in turn] for turn in turns] for turns in votes],
    }


def reasoning_pattern(params, inputs):
    group = tree(said([text], success=True) for text in inputs["texts"])
    [scored] = methods(rewards={"reasoning_pattern": params}).score([group])
    return {"rewards": [episode.reward for episode in scored.episodes]}
