"""Household-v0, and the reading of commands that it shares with ALFWorld-v0."""

import json
import random
import re

import numpy as np
import pytest

import agentgym
from agentgym import ToolCall
from agentgym.envs.household import env as household
from agentgym.envs.household.commands import read_command
from agentgym.envs.household.planner import next_command
from agentgym.envs.household.world import Goal, State

DIFFICULTIES = [1, 2, 3, 4, 5]
KITCHEN = {
    "cabinet 1": (),
    "cabinet 2": ("egg 3",),
    "countertop 1": ("egg 1", "egg 2", "fork 1"),
    "fridge 1": ("apple 1",),
    "microwave 1": (),
    "sinkbasin 1": (),
}
BEDROOM = {"bed 1": ("book 1", "pillow 1"), "desk 1": ("desklamp 1",)}
TAKE_EGG = ["go to countertop 1", "take egg 1 from countertop 1"]


@pytest.fixture
def staged(monkeypatch):
    """An episode in a room that the test lays out."""

    def start(contents, *goal, **options):
        monkeypatch.setattr(household, "generate", lambda *task: (State(contents), Goal(*goal)))
        env = agentgym.make("Household-v0", **{"max_turns": 99} | options)
        env.reset(seed=0)
        return env

    return start


def play(env, commands):
    return [env.step(command) for command in commands]


def finish(env):
    """The oracle's commands, each with its step."""
    turns = []
    while not turns or "success" not in turns[-1][1][4]:
        turns.append((command := env.oracle(), env.step(command)))
    return turns


def transcript_meets_task(prompt, commands):
    """Judges from the words alone."""
    task, log = prompt.rpartition("Your task is to: ")[2], "\n".join(commands)
    if look := re.match(r"look at some (\w+)", task):
        return bool(re.search(rf"take {look[1]} \d+ from [^\n]*\n(go to .*\n|open .*\n)*use desklamp 1$", log))
    how, thing, place = re.match(r"put (some|two|a \w+) (\w+) in (?:one )?(\w+)", task).groups()
    puts = re.findall(rf"put ({thing} \d+) in/on ({place} \d+)", log)
    if how == "two":
        return len(set(puts)) == 2 and puts[0][1] == puts[1][1]
    treatment = {"a clean": "clean {} with sinkbasin", "a hot": "heat {} with microwave", "a cool": "cool {} with fr"}
    return treatment.get(how, "take {} from").format(puts[-1][0]) in log


@pytest.mark.parametrize("difficulty", DIFFICULTIES)
def test_the_oracle_wins_200_seeds_of_all_six_types(difficulty):
    env, types = agentgym.make("Household-v0", difficulty=difficulty), set()
    for seed in range(200):
        prompt, _ = env.reset(seed=seed)
        commands, steps = zip(*finish(env), strict=True)
        assert steps[-1][4]["success"]
        assert transcript_meets_task(prompt, commands), (prompt, commands)
        assert sum(step[1] for step in steps) == pytest.approx(1.2)
        types.add(env.task["task_type"])
    assert len(types) == 6


@pytest.mark.parametrize("difficulty", [1, 2, 4])
def test_the_oracle_wins_after_any_wandering_and_no_reward_is_paid_twice(difficulty):
    env = agentgym.make("Household-v0", difficulty=difficulty, max_turns=200)
    for seed in range(60):
        env.reset(seed=seed)
        rng, steps = np.random.default_rng(seed), []
        while len(steps) < 100 and not (steps and steps[-1][2]):
            steps.append(env.step(env.oracle() if rng.random() < 0.1 else env.random_action(rng)))
        steps += [] if steps[-1][2] else [step for _, step in finish(env)]
        assert steps[-1][4]["success"]
        assert not any(step[4]["messages"][0]["error"] for step in steps)
        assert sum(step[1] for step in steps) == pytest.approx(1.2)


def test_the_oracle_gathers_two_things_that_were_put_in_different_cabinets(staged):
    env = staged(KITCHEN | {"cabinet 2": ()}, "pick2", "egg", "cabinet")
    play(env, [*TAKE_EGG, "go to cabinet 1", "open cabinet 1", "put egg 1 in/on cabinet 1", "go to countertop 1"])
    steps = play(env, ["take egg 2", "go to cabinet 2", "open cabinet 2", "put egg 2 in/on cabinet 2"])
    assert not steps[-1][2]
    assert [command for command, _ in finish(env)] == [
        "take egg 2 from cabinet 2",
        "go to cabinet 1",
        "put egg 2 in/on cabinet 1",
    ]


def test_the_oracle_does_not_know_what_is_in_places_not_yet_seen():
    env, rng = agentgym.make("Household-v0", difficulty=4), random.Random(0)
    for seed in range(60):
        env.reset(seed=seed)
        ended = False
        while not ended:
            state, goal = env._state, env._goal
            unseen = [place for place in state.contents if place not in state.seen]
            others = [place for place in unseen if not place.startswith(goal.place)]
            moved = dict(zip(others, rng.sample([state.contents[place] for place in others], len(others)), strict=True))
            worlds = [state._replace(contents=state.contents | c) for c in ({}, moved, dict.fromkeys(unseen, ()))]
            assert len({next_command(world, goal) for world in worlds}) == 1
            ended = env.step(env.oracle())[2]


def test_the_smallest_rooms_are_never_on_both_sides_of_the_split():
    env = agentgym.make("Household-v0", task_types="pick2")  # the type with the fewest distinct rooms
    rooms = {"train": set(), "heldout": set()}
    for task in [*env.tasks[:1500], *env.tasks[-500:]]:
        prompt, _ = env.reset(options={"task": task.id})
        rooms[task.split].add((prompt, str(env._state.contents)))
    assert len(rooms["heldout"]) > 450
    assert rooms["train"].isdisjoint(rooms["heldout"])


@pytest.mark.parametrize(("difficulty", "fewest", "most"), [(1, 3, 4), (5, 20, 32)])
def test_rooms_have_the_stated_size(difficulty, fewest, most):
    env = agentgym.make("Household-v0", difficulty=difficulty)
    sizes = [sum(c.startswith("go to") for c in env.reset(seed=seed)[1]["admissible_commands"]) for seed in range(100)]
    assert (min(sizes), max(sizes)) == (fewest, most)


def test_a_closed_receptacle_hides_and_keeps_what_it_holds(staged):
    env = staged(KITCHEN, "pick", "apple", "countertop")
    steps = play(env, ["go to fridge 1", "take apple 1 from fridge 1", "examine fridge 1", "look"])
    assert "apple" not in str(steps)
    assert env.step("open fridge 1")[:2] == ("In the fridge 1, you see apple 1.", pytest.approx(0.1))
    assert env.step("take apple 1 from fridge 1")[4]["admissible_commands"][5:] == [
        "close fridge 1",
        "put apple 1 in/on fridge 1",
        "cool apple 1 with fridge 1",
        "examine apple 1",
        "examine fridge 1",
        "look",
        "inventory",
    ]


def test_cooling_undoes_heating_and_only_the_treated_thing_counts(staged):
    env = staged(KITCHEN, "heat", "egg", "sinkbasin")
    heat, deliver = ["go to microwave 1", "heat egg 1 with microwave 1"], ["go to sinkbasin 1", "put egg in sinkbasin"]
    play(env, [*TAKE_EGG, *heat, "go to fridge 1", "cool egg 1 with fridge 1"])
    assert env.step("examine egg 1")[0] == "The egg 1 is cool."
    assert not play(env, deliver)[-1][2]
    play(env, ["take egg 1", *heat, "go to countertop 1", "put egg 1 on countertop 1", "take egg 2"])
    assert not play(env, deliver)[-1][2]
    assert play(env, [*TAKE_EGG, "go to sinkbasin 1", "move egg 1 to sinkbasin 1"])[-1][1:3] == (1, True)


def test_looking_needs_the_right_thing_in_hand_at_the_lit_lamp(staged):
    env = staged(BEDROOM, "look", "book", "desklamp")
    steps = play(env, ["go to bed 1", "take pillow 1", "go to desk 1", "use desklamp 1", "put pillow 1 on desk 1"])
    assert env.step("take desklamp 1")[0] == "Nothing happens. You cannot take that."
    steps += play(env, ["go to bed 1", "take book 1", "go to desk 1"])
    assert [step[2] for step in steps] == [False] * 7 + [True]


@pytest.mark.parametrize(
    ("before", "command", "reason", "error"),
    [
        ([], "go to sofa 1", "There is no place called sofa 1.", "illegal"),
        ([], "take egg 1 from countertop 1", "Go to the countertop 1 first.", "illegal"),
        ([], "go to cabinet", "go to cabinet 1, or go to cabinet 2.", "malformed"),
        ([], "I am not sure.", "such as: go to cabinet 1", "malformed"),
        ([], ToolCall("look"), "such as: go to cabinet 1", "malformed"),
        (TAKE_EGG, "go to countertop 1", "You are there already.", "illegal"),
        (TAKE_EGG, "open countertop 1", "It has no door.", "illegal"),
        (TAKE_EGG, "take fork 1", "Put down the egg 1 first.", "illegal"),
        (TAKE_EGG, "take apple 1", "You see no apple 1 here.", "illegal"),
        (TAKE_EGG, "put fork 1 on countertop 1", "You are not holding the fork 1.", "illegal"),
        (TAKE_EGG, "heat egg 1", "That takes a microwave.", "illegal"),
        (TAKE_EGG, "slice egg 1", "You cannot slice here.", "illegal"),
        ([*TAKE_EGG, "go to fridge 1"], "put egg 1 in fridge 1", "The fridge 1 is closed.", "illegal"),
        ([*TAKE_EGG, "go to fridge 1"], "close fridge 1", "It is closed already.", "illegal"),
    ],
)
def test_a_refused_command_is_explained_and_changes_nothing(staged, before, command, reason, error):
    env = staged(KITCHEN, "clean", "egg", "fridge")
    offered = play(env, [*before, "look"])[-1][4]["admissible_commands"]
    text, reward, _, _, info = env.step(command)
    assert text.endswith(reason)
    assert (reward, info["messages"][0]["error"], info["admissible_commands"]) == (0, error, offered)


def test_commands_can_be_shown_and_the_turn_limit_truncates(staged):
    env = staged(BEDROOM, "look", "book", "desklamp", show_commands=True, max_turns=2)
    assert env.step("go to desk 1")[0] == (
        "On the desk 1, you see desklamp 1.\nYou can: go to bed 1, use desklamp 1, examine desk 1, look, inventory."
    )
    text, _, terminated, truncated, info = env.step("inventory")
    assert (text, terminated, truncated, info["success"]) == ("You are carrying nothing.", False, True, False)
    with pytest.raises(agentgym.AgentGymError, match="reset"):
        env.step("look")


@pytest.mark.parametrize(
    "reply",
    [
        "put soapbar 2 in/on countertop 1",
        "move soapbar 2 to countertop 1",
        "> Put the soap bar 2 on the counter top 1.",
        "PLACE SOAPBAR_2 INTO COUNTERTOP1!",
        "Thought: I could go to shelf 1, but no.\nAction: put soapbar 2 in countertop 1",
        "**Action 3:** `move soapbar 2 to countertop 1`",
        "Action:\nput soapbar 2 on countertop 1\nObservation: Done.\nAction: look",
        "<think>Action: go to shelf 1</think>\n<action>put soapbar 2 in/on countertop 1</action>",
        "I did `open drawer 1`, so now `put soapbar 2 on countertop 1`. Then I can open shelf 1.",
        "Here it is:\n```text\nput soapbar 2 on countertop 1\n```",
        "1. Put soapbar 2 on countertop 1\n2. Go to shelf 1",
        '{"thought": "go to shelf 1 later", "action": "put soapbar 2 on countertop 1"}',
        "\\boxed{put soapbar 2 on countertop 1}",
        "I took it, so I will put the soapbar 2 on countertop 1 and then take stock.",
    ],
)
def test_commands_are_read_as_models_write_them(reply):
    assert read_command(reply) == ("put", "soapbar 2", "countertop 1")


@pytest.mark.parametrize("reply", ["", "I should look for it.", "<think>go to shelf 1", "go to", "open \u0663"])
def test_a_reply_that_commits_to_nothing_is_not_a_command(reply):
    assert read_command(reply) is None


def test_every_command_of_the_real_walkthroughs_is_read(benchmark_file):
    lines = benchmark_file("alfworld/walkthroughs.jsonl").read_text().splitlines()
    commands = [command for line in lines for command in json.loads(line)["commands"]]
    assert len(commands) > 150
    for command in commands:
        names = re.findall(r"[a-z]+ \d+", command)
        assert read_command(f"Action: {command.title()}.") == (command.split()[0], *names, "")[:3]


@pytest.mark.parametrize("piece", ["go to ", "take a 1 ", "[", "*", " ", "action:", "action: ", "9", "</think>", "\n"])
def test_a_huge_reply_is_still_read(piece):
    assert read_command(f"{piece * 100_000}\ngo to shelf 1") == ("go", "shelf 1", "")


def test_garbled_commands_in_any_state_get_an_answer(staged):
    verbs = ["go to", "open", "close", "take", "put", "heat", "clean", "use", "examine", "help", "slice", "\ud800"]
    names = ["egg", "egg 1", "fork 1", "fridge", "fridge 1", "countertop 1", "desklamp 1", "moon 99", "\u0663\0", ""]
    env, rng = staged(KITCHEN | BEDROOM, "pick2", "apple", "bed", max_turns=9999), np.random.default_rng(0)
    errors = set()
    for _ in range(2000):
        env.step(env.random_action(rng))
        reply = " ".join(words[rng.integers(len(words))] for words in (verbs, names, ["from", "with", "in", ""], names))
        text, _, terminated, _, info = env.step(reply)
        assert (bool(text), terminated) == (True, False)
        errors.add(info["messages"][0]["error"])
    assert errors == {None, "malformed", "illegal"}


def test_task_types_choose_the_tasks():
    env = agentgym.make("Household-v0", task_types=["cool", "look"])
    tasks = [env.reset(seed=seed)[0].rpartition("to: ")[2] for seed in range(20)]
    assert {task[:10] for task in tasks} == {"put a cool", "look at so"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"difficulty": 6}, "from 1 to 5"),
        ({"task_types": "heet"}, 'Did you mean "heat"'),
        ({"task_types": []}, "one or more of"),
        ({"task_types": 3}, "one or more of"),
        ({"show_commands": "no"}, "true or false"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(agentgym.ConfigError, match=message):
        agentgym.make("Household-v0", **options)


@pytest.mark.slow
def test_the_hardest_rooms_keep_the_contract():
    report = agentgym.check("Household-v0", difficulty=5, show_commands=True, episodes=2)
    assert report.passed, str(report)


@pytest.mark.parametrize(
    ("reply", "command"),
    [
        ("Go to fridge 1 and open fridge 1", ("go", "fridge 1", "")),
        ("I checked shelf 1 and found nothing. So go back to fridge 1", ("go", "fridge 1", "")),
        ("I checked shelf 1 and will now open fridge 1", ("open", "fridge 1", "")),
        ("take the hot plate 1", ("take", "plate 1", "")),
        ("put down plate 1", ("put", "plate 1", "")),
    ],
)
def test_everyday_wording_is_read(reply, command):
    assert read_command(reply) == command


@pytest.mark.parametrize("difficulty", [1, 5])
def test_rooms_like_alfworlds_are_won_and_told_in_its_words(difficulty):
    listing = r"(nothing|(a [a-z]+ \d+, )*(and )?a [a-z]+ \d+)"
    place = rf"(On the \w+ \d+, you see {listing}|The \w+ \d+ is (closed|open\. In it, you see {listing}))\."
    sentences = [
        rf"You arrive at loc \d+\. {place}",
        rf"You arrive at (?!loc)\w+ \d+\. {place}",
        rf"You open the \w+ \d+\. {place}",
        r"You pick up the \w+ \d+ from the \w+ \d+\.",
        r"You put the \w+ \d+ in/on the \w+ \d+\.",
        r"You move the \w+ \d+ to the \w+ \d+\.",
        r"You (clean|heat|cool) the \w+ \d+ using the \w+ \d+\.",
        r"You turn on the desklamp 1\.",
        r"Nothing happens\.",
    ]
    env = agentgym.make("Household-v0", difficulty=difficulty, like_alfworld=True)
    used = set()
    for seed in range(100):
        prompt, _ = env.reset(seed=seed)
        assert re.search(rf"Looking quickly around you, you see {listing}\.\n\nYour task is to: ", prompt)
        steps = [step for _, step in finish(env)]
        assert steps[-1][4]["success"]
        for observation, *_ in steps:
            [sentence] = [sentence for sentence in sentences if re.fullmatch(sentence, observation)]
            used.add(sentence)
    assert used >= set(sentences[:-1])


def test_in_an_untidy_room_the_oracle_searches_everywhere_and_passes_what_it_cannot_reach(monkeypatch):
    contents = {"cabinet 2": (), "cabinet 1": ("pillow 1",), "safe 1": (), "shelf 2": (), "shelf 1": (), "sofa 1": ()}
    state = State(contents, is_tidy=False, doorless=frozenset({"cabinet 2"}), blocked=frozenset({"shelf 2"}))
    monkeypatch.setattr(household, "generate", lambda *task: (state, Goal("pick", "pillow", "shelf")))
    env = agentgym.make("Household-v0", like_alfworld=True)
    env.reset(seed=0)
    commands, steps = zip(*finish(env), strict=True)
    assert steps[0][0] == "Nothing happens."
    assert commands == (
        "go to shelf 2",
        "go to shelf 1",
        "go to sofa 1",
        "go to safe 1",
        "open safe 1",
        "go to cabinet 2",
        "go to cabinet 1",
        "open cabinet 1",
        "take pillow 1 from cabinet 1",
        "go to shelf 1",
        "put pillow 1 in/on shelf 1",
    )
