"""Methods for agents that search, read or ask other models, on scripted episodes of their real environments."""

import itertools
import json
import re
from dataclasses import replace

import numpy as np
import pytest

import agentgym
from agentgym import ConfigError, Message, ToolCall
from agentgym.methods.matching import best_matching
from agentgym.plugins.catalogue import presets
from tests.support.search_agents_runners import methods_and_run, routed
from tests.support.trees import credit, methods, tree

# "Where was Haden's mentor born?" The mentor is Babek, who was born in Beijing.
TASK = "Haden"


def search(query, thought="Hm."):
    return f"<think>{thought}</think><search>{query}</search>"


def answer(text, thought="Hm."):
    return f"<think>{thought}</think><answer>{text}</answer>"


DIRECT = [search("Haden"), search("Babek"), answer("Beijing")]
REPEATS = [search("Haden"), search("Haden"), search("Babek"), answer("Beijing")]


def played(preset, scripts, env_options=None, **rollout):
    """A group with an episode for each list of actions, in the preset's environment, and the task."""
    env = presets()[preset]["env"]
    options = ({"id": env} if isinstance(env, str) else env) | (env_options or {})
    id = options.pop("id")

    def play(script):
        actions = iter(script)
        return agentgym.collect(id, lambda messages, tools: next(actions), tasks=[TASK], env_options=options, **rollout)

    trees = [play(script)[0] for script in scripts]
    group = replace(trees[0], episodes=tuple(each.episodes[0] for each in trees))
    return group, agentgym.make(id, **options).tasks.by_id(TASK)


def credited(preset, scripts, env_options=None, fields=None, **keys):
    group, task = played(preset, scripts, env_options)
    task = agentgym.Task(task.id, task.prompt, {**task, **(fields or {})})
    chosen, _ = methods_and_run([task], preset=preset, **keys)
    return credit(chosen, [group])[0].episodes


def rewards(episodes):
    return pytest.approx([episode.reward for episode in episodes])


def between(tag, messages):
    return re.search(rf"<{tag}>\n(.*?)\n</{tag}>", messages[1].content, re.S)[1]


def ask(model, question):
    return ToolCall("ask", {"model": model, "question": question})


def test_router_r1_prefers_the_cheap_way_to_a_right_answer():
    cheap = [ask("small", "Haden"), ask("small", "Babek"), "Beijing"]
    dear = [ask("large", "Haden's mentor"), "Beijing"]
    unknown = [ask("huge", "Haden"), *cheap]
    episodes = credited("router-r1", [cheap, dear, [*dear[:1], "Lyon"], unknown])
    assert [episode.scores["outcome"] for episode in episodes] == [1, 1, 0, 1]
    assert rewards(episodes) == [1, 0.5, 0, -1]
    assert rewards(credited("router-r1", [cheap[:1] * 5])) == [-1]  # it never answers


def test_router_r1s_window_holds_earlier_steps_whatever_the_order_of_their_groups():
    groups = [replace(tree(map(routed, costs)), seed=seed) for seed, costs in enumerate([[0, 0], [100, 100]])]
    states = []
    for order in (groups, groups[::-1]):
        chosen, run = methods_and_run([], preset="router-r1", rewards={"router_r1": {"window": 5}})
        for group in order:
            assert rewards(chosen.score([group])[0].episodes) == [0.75, 0.75]
        states.append(chosen.state())
        run.step += 1
        assert rewards(chosen.score([tree([routed(4)])])[0].episodes) == [0.5 + 0.5 * 0.8]
        run.step += 1
        chosen.score([tree([replace(routed(9), replayed="train")])])
        run.step += 1
        chosen.score([tree([routed(1)])])
        assert chosen.state()["rewards.router_r1"]["earlier"] == [0, 0, 10, 10, 2]
    assert states[0] == states[1]


def verdict(**changes):
    return json.dumps({"plan": 0.5, "planned": 2, "done": 2, "covered": 2, "partial": 0.5, "reasoning": 0.8} | changes)


def test_search_p1_pays_for_a_short_path_and_for_a_near_miss():
    requests = []

    def judge(messages, tools):
        requests.append(messages)
        return verdict()

    near = [search("Haden"), search("Babek"), "<answer>China</answer>"]
    episodes = credited("search-p1", [DIRECT, REPEATS, near, [answer("Beijing")]], models={"judge": judge})
    assert rewards(episodes) == [1, 0.3 * 2 / 3 + 0.7, 0.3 + 0.6 * (0.4 + 0.16), 0.7]
    assert between("reference_steps", requests[0]) == "Look up Haden.\nLook up Babek."


@pytest.mark.parametrize("counts", [{"done": 3, "covered": 0}, {"done": 0, "covered": 3}])
def test_search_p1_pays_nothing_more_when_the_judge_counts_a_step_twice(counts):
    models = {"judge": lambda messages, tools: verdict(plan=1, **counts)}
    assert rewards(credited("search-p1", [REPEATS], models=models)) == [0.3 * 2 / 3 + 0.7]


def test_search_p1_takes_the_agents_own_plan_if_that_scores_higher_and_shows_the_judge_its_thoughts():
    def judge(messages, tools):
        assert (between("reference_steps", messages), between("thoughts_1", messages)) == ("a\nb\nc\nd", "My plan")
        return verdict(covered=1)

    script = [Message("assistant", "<search>Haden</search>", reasoning="My plan"), *DIRECT[1:]]
    episodes = credited("search-p1", [script], fields={"reference_steps": list("abcd")}, models={"judge": judge})
    assert rewards(episodes) == [0.3 * 0.5 + 0.7]


@pytest.mark.parametrize("preset", ["search-p1", "deepresearch-r1", "rare"])
@pytest.mark.parametrize("reply", ["Perhaps.", verdict(plan=7)])
def test_a_judge_that_cannot_be_read_is_an_error(preset, reply):
    script = [*DIRECT[:2], answer("Peking", "<evidence>Babek</evidence>")]
    [episode] = credited(preset, [script], models={"judge": lambda messages, tools: reply})
    assert "cannot be read" in episode.error


def test_r1_searcher_plus_pays_only_the_right_answer_that_searched_least():
    keys = {"rewards": {"memorise": False}, "advantage": "grpo"}
    wrong = ["<answer>Lyon</answer>"]
    assert rewards(credited("r1-searcher-plus", [DIRECT, REPEATS, wrong], **keys)) == [1.6, 1.1, 0]
    assert rewards(credited("r1-searcher-plus", [DIRECT, DIRECT, wrong], **keys)) == [1.1, 1.1, 0]


ROWS = [{"question": "Which river runs through Lima?", "answer": "Rimac"}]


async def searches_then_answers(runner):
    """A sampler that writes the actions of a right episode twice, and those of a wrong one."""

    def following(script):
        async def take_turn(attempt):
            action = script[len(attempt.turns)]
            if attempt.env.tools:
                name, text = re.search(r"<(search|answer)>(.*?)<", action).groups()
                action = ToolCall(name, {"query" if name == "search" else "text": text})
            return await attempt.step(attempt.write(action))

        return take_turn

    scripts = [[search("Lima"), answer(text)] for text in ("Rimac", "Rimac", "Nile")]
    return [await runner.run(str(number), take_turn=following(script)) for number, script in enumerate(scripts)]


@pytest.mark.slow
@pytest.mark.parametrize(("protocol", "recalled"), [("search-r1", "Rimac"), ("tools", "Rimac"), ("search-r1", "Nile")])
def test_memorising_teaches_a_right_answer_with_no_search(protocol, recalled, tiny_model, tmp_path):
    def rewriter(messages, tools):
        assert "lies on the Rimac" in between("documents", messages)
        return json.dumps({"solution": "<internal>Lima is on it.</internal>", "answer": recalled})

    corpus = tmp_path / "corpus.jsonl"
    corpus.write_text(json.dumps({"title": "Lima", "text": "Lima lies on the Rimac."}))
    recipe = {"model": tiny_model, "preset": "r1-searcher-plus", "models.rewriter": rewriter, "eval.tasks": 0}
    recipe |= {"env": {"data": ROWS, "corpus": str(corpus), "heldout": 0, "protocol": protocol, "system_prompt": "Go."}}
    recipe |= {"sampler": f"{__name__}:searches_then_answers", "steps": 3, "tasks_per_step": 1}
    run = agentgym.train(recipe, {"update.learning_rate": 1e-2}, out=tmp_path / "run", progress=False)
    losses = [line["loss/imitate_rewrites"] for line in run.metrics if line["step"]]
    episodes = next(agentgym.read_trees(run.path)).episodes
    assert run.metrics[-1]["success_rate"] == pytest.approx(2 / 3)
    if recalled == "Nile":
        assert (losses, [episode.rewrites for episode in episodes]) == ([0, 0, 0], [()] * 3)
        return
    assert losses[0] > losses[1] > losses[2] > 0
    assert [len(episode.rewrites) for episode in episodes] == [1, 0, 0]
    [reply] = episodes[0].rewrites
    assert reply.parent is episodes[0].prompt
    assert re.search("Lima is on it.*answer.*Rimac", reply.text, re.S)


def test_deepresearch_r1_asks_the_judge_once_about_each_answer_that_does_not_match():
    asked = []

    def judge(messages, tools):
        asked.append(between("answer", messages))
        return "No doubt the same city: **Yes**." if asked[-1] == "Peking" else "No"

    scripts = [[answer(text)] for text in ("Beijing", "Peking", "Peking", "x" * 600)]
    scripts += [["<answer>Peking</answer>"], [*DIRECT[:2], answer("")], ["Hm."] * 4]
    keys = {"models": {"judge": judge}, "rewards": {"deepresearch_r1": {"structure": 0.1, "retrieval": 0.05}}}
    episodes = credited("deepresearch-r1", scripts, fields={"level": "L2"}, **keys)
    assert rewards(episodes) == [1, 1, 1, 0.2, 0.9, 0.15, 0]
    assert sorted(asked) == ["Peking", "x" * 500]
    assert [episode.scores["right_L2"] for episode in episodes] == [1, 1, 1, 0, 1, 0, 0]
    assert [episode.success for episode in episodes] == [True] + [False] * 6


def test_rare_pays_for_quoting_the_evidence_and_not_for_quoting_everything():
    def judge(messages, tools):
        gold = between("gold_passages", messages)
        assert re.findall(r'"(\w+)"', gold) == ["Haden", "Babek"]
        return "Yes" if all(line in gold for line in between("quotation", messages).splitlines()) else "No"

    def quoting(*sentences):
        return answer("Beijing", "".join(f"<evidence>{sentence}</evidence>" for sentence in sentences))

    needed = ["Mentor: Babek.", "Babek was born in Beijing."]
    endings = [quoting(*needed), quoting(*needed, "Hatos was born in Leeds."), quoting()]
    scripts = [*([*DIRECT[:2], ending] for ending in endings), [DIRECT[0], quoting(*needed)]]
    assert rewards(credited("rare", scripts, models={"judge": judge})) == [1.5, 1, 1, 1]
    with pytest.raises(ConfigError, match='no "evidence"'):
        credited("rare", [DIRECT], fields={"evidence": []}, models={"judge": judge})


def test_lets_blames_a_repeated_search_and_spares_a_good_one_that_grpo_treats_alike():
    strays = [search("Haden"), search("Rimik"), answer("Lyon")]
    scripts = [REPEATS, strays, ["<answer>Beijing</answer>"], [answer("Beijing city")]]
    repeats, strayed, *_ = episodes = credited("lets", scripts, {"top_k": 1})
    assert rewards(episodes) == [1, 0.1, 0, 0.1 + 0.9 * 2 / 3]
    assert [episode.notes["lets_steps"] for episode in episodes] == [[1, 0, 1], [1, 0], [], []]
    plain = credited("lets", scripts, {"top_k": 1}, advantage="grpo")
    good, bad = (episode.advantages[0] for episode in plain[:2])
    third = 0.1 / 3**0.5
    assert repeats.advantages == pytest.approx(good * np.array([1 + third, 1 - 2 * third, 1 + third, 1]), rel=1e-5)
    assert strayed.advantages[0] > strayed.advantages[2] == bad > strayed.advantages[1]


def test_lets_takes_a_second_empty_search_for_a_repeat_and_a_cut_episode_for_bad_form():
    empty = [search("Quux"), search("Quux"), answer("Beijing")]
    assert credited("lets", [empty])[0].notes["lets_steps"] == [1, 0]
    group, _ = played("lets", [DIRECT], max_turns=1)
    with_no_turn = replace(group.episodes[0], turns=())
    [cut] = credit(methods(preset="lets"), [tree([*group.episodes, with_no_turn])])
    assert [(episode.reward, episode.advantages) for episode in cut.episodes] == [(0, (0,)), (0, ())]


def test_matching_finds_the_largest_total_of_all_ways_to_pair():
    rng = np.random.default_rng(0)
    for _ in range(100):
        table = rng.choice([0, 0, 0.2, 1 / 3, 0.5, 1], size=rng.integers(0, 5, size=2))
        wide = table if table.shape[0] <= table.shape[1] else table.T
        ways = itertools.permutations(range(wide.shape[1]), len(wide))
        pairs = best_matching(table)
        assert len({row for row, _ in pairs}) == len({column for _, column in pairs}) == len(wide)
        best = max(sum(wide[pair] for pair in enumerate(way)) for way in ways)
        assert sum(table[pair] for pair in pairs) == pytest.approx(best)


def test_longtrace_rl_ranks_right_answers_by_the_whole_names_that_they_give():
    replies = ["Haden, then Babek.", "Haden, then Babekian.", "I guess."]
    scripts = [[f"{reply} <answer>Beijing</answer>"] for reply in replies]
    scripts.append([Message("assistant", "<answer>Beijing</answer>", reasoning="Haden, then Babek.")])
    scripts.append(["Haden, then Babek. <answer>Lyon</answer>"])
    assert rewards(credited("longtrace-rl", scripts)) == [1, 0.85, 0.7, 0.7, 0]
    with pytest.raises(ConfigError, match="list of texts"):
        credited("longtrace-rl", scripts[:1], fields={"entities": "Haden"})


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({"preset": "lets", "rewards.lets_rewards": False}, "Add rewards.lets_rewards"),
        ({"preset": "r1-searcher-plus"}, "models.rewriter"),
        ({"preset": "r1-searcher-plus", "rewards.memorise": False, "sampler.samples": 1}, "Raise sampler.samples"),
        ({"env": "Search-v1", "rewards.memorise": True, "models.rewriter": verdict}, "Add auxiliary.imitate_rewrites"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(keys, remedy):
    with pytest.raises(ConfigError, match=remedy):
        methods_and_run([], **keys)


@pytest.mark.parametrize(("preset", "remedy"), [("lets", "env.notes=true"), ("router-r1", "env=Router-v0")])
def test_episodes_without_the_notes_are_refused(preset, remedy):
    group, _ = played("lets", [DIRECT], {"notes": False})
    with pytest.raises(ConfigError, match=remedy):
        methods(preset=preset).score([group])
