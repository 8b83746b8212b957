"""`BabyAI-v0`, against minigrid itself."""

import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

import agentgym
from agentgym.envs.adapters.babyai import read_move

THEIR_NAMES = {
    "turn left": "left",
    "turn right": "right",
    "go forward": "forward",
    "pick up": "pickup",
    "drop": "drop",
    "toggle": "toggle",
}


def started(seed=0, **options):
    """Our environment, its first observation and info, and minigrid's own on the same seed."""
    env = agentgym.make("BabyAI-v0", **options)
    first, info = env.reset(seed=seed)
    theirs = gymnasium.make(env.level).unwrapped
    theirs.reset(seed=info["level_seed"])
    return env, first, info, theirs


def finish_by_oracle(env):
    for _ in range(3000):
        *_, terminated, truncated, info = env.step(env.oracle())
        if terminated or truncated:
            return info["success"]


@pytest.mark.parametrize(
    ("level", "oracle_share", "ending"),
    [("PutNextLocalS5N3", 1, "win"), ("GoToObjS6", 0.5, "win"), ("OpenRedBlueDoorsDebug", 0, "failure")],
)
def test_rewards_and_endings_are_minigrid_s_on_the_same_moves(level, oracle_share, ending):
    env, first, _, theirs = started(level=level)
    rng = np.random.default_rng(0)
    assert f"Your mission: {theirs.mission}." in first
    terminated = truncated = False
    while not (terminated or truncated):
        move = env.oracle() if rng.random() < oracle_share else env.random_action(rng)
        _, reward, terminated, truncated, info = env.step(move)
        assert (reward, terminated, truncated) == theirs.step(theirs.actions[THEIR_NAMES[move]])[1:4]
    assert terminated
    assert info["success"] is (ending == "win")


def test_a_reply_with_no_move_costs_a_step_and_the_level_s_limit_truncates():
    env, _, _, theirs = started(level="GoToObjS4")
    steps = [env.step("Hello.") for _ in range(theirs.max_steps)]
    assert [step[3] for step in steps] == [False] * 15 + [True]
    assert steps[0][4]["messages"][0]["error"] == "malformed"
    assert steps[-1][4]["success"] is False


def test_the_text_tells_what_is_in_view_and_nothing_behind_a_wall_or_the_agent():
    env = agentgym.make("BabyAI-v0", level="OneRoomS8")
    env.reset(seed=0)
    from minigrid.core.grid import Grid
    from minigrid.core.world_object import Ball, Box, Door, Key

    world = env._world
    world.grid = Grid(8, 8)
    world.grid.wall_rect(0, 0, 8, 8)
    world.grid.horz_wall(0, 2)
    things = {(3, 2): Door("red", is_locked=True), (4, 4): Ball("blue"), (2, 1): Box("grey"), (2, 6): Key("green")}
    for place, thing in things.items():
        world.grid.set(*place, thing)
    world.agent_pos = (2, 5)
    world.agent_dir = 0  # east, so that a left turn faces north
    world.carrying = Key("yellow")
    assert env.step("turn left")[0].splitlines() == [
        "You see a wall 2 steps left.",
        "You see a blue ball 1 step forward and 2 steps right.",
        "You see a wall 3 steps forward.",
        "You see a locked red door 3 steps forward and 1 step right.",
        "You carry a yellow key.",
    ]


@pytest.mark.slow
def test_the_picture_is_minigrid_s_own_of_the_agent_s_view():
    env, first, info, theirs = started(observation="image")
    assert np.array_equal(info["images"][0].open(), theirs.get_frame(agent_pov=True))
    text, *_, info = env.step("turn right")
    theirs.step(theirs.actions.right)
    assert np.array_equal(info["images"][0].open(), theirs.get_frame(agent_pov=True))
    assert "You see" not in first + text


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("left", 0),
        ("Turn right.", 1),
        ("move_forward", 2),
        ("Turn to the left.", 0),
        ("step forward", 2),
        ("Action: step forward", 2),
        ("pickup", 3),
        ("The key is 2 steps left, so I will pick up the ball on my right", 3),
        ("I need to pick up the ball.\nAction: left", 0),
        ("Go forward to pick up the ball.", 2),
        ("Turn left, then go forward.", 0),
        ("<think>drop</think>I can't go forward. **toggle** is better than to drop it.", 5),
        ("I see a box 1 step forward.", None),
        ("turn left, turn right or go forward?", None),
    ],
)
def test_reads_the_move_that_a_reply_commits_to(reply, number):
    assert read_move(reply) == number


@pytest.mark.slow
@pytest.mark.parametrize(
    "level", ["GoToObjMazeS4R2", "UnlockLocal", "OpenTwoDoors", "PickupLoc", "PutNextS5N2Carrying"]
)
def test_the_oracle_finishes_what_another_agent_began(level):
    for seed in range(4):
        env = agentgym.make("BabyAI-v0", level=level)
        view, _ = env.reset(seed=seed)
        rng = np.random.default_rng(seed)
        for _ in range(12):
            move = env.random_action(rng)
            destroys_a_box = move == "toggle" and "box 1 step forward." in view
            if not destroys_a_box and not env.fork().step(move)[2]:
                view, *_ = env.step(move)
        assert finish_by_oracle(env), seed


def test_the_oracle_goes_on_after_a_box_is_opened_where_minigrid_s_bot_gives_up():
    env, *_ = started(level="GoToRedBallGrey", seed=1)
    rng = np.random.default_rng(0)
    view = ""
    while "box 1 step forward." not in view:
        view, *_ = env.step(rng.choice(["turn left", "turn right", "go forward"]))
    assert "box 1 step forward." not in env.step("toggle")[0]
    assert finish_by_oracle(env)


@pytest.mark.slow
def test_every_level_starts_and_all_but_one_have_an_oracle():
    agentgym.make("BabyAI-v0")
    without = []
    for name in {spec.name for spec in gymnasium.registry.values() if spec.id.startswith("BabyAI-")}:
        env = agentgym.make("BabyAI-v0", level=name.removeprefix("BabyAI-"))
        env.reset(seed=0)
        try:
            assert env.oracle() in THEIR_NAMES, name
        except NotImplementedError:
            without.append(name)
    assert without == ["BabyAI-KeyInBox"]


def test_no_heldout_layout_is_trained_on_even_where_there_are_few():
    env = agentgym.make("BabyAI-v0", level="GoToObjS4")
    layouts = {"train": set(), "heldout": set()}
    for split, seen in layouts.items():
        for seed in range(30):
            env.reset(seed=seed, options={"split": split})
            seen.add(env._world.grid.encode().tobytes())
    assert not layouts["train"] & layouts["heldout"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": "GotoLocal"}, 'Did you mean "GoToLocal"'),
        ({"level": "MiniGrid-Empty-5x5-v0"}, "BabyAI has no level"),
        ({"observation": "picture"}, "observation='picture'"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(agentgym.ConfigError, match=message):
        agentgym.make("BabyAI-v0", **options)


@pytest.mark.slow
def test_nothing_is_printed():
    code = "import agentgym; agentgym.make('BabyAI-v0', level='BossLevel').reset(seed=0)"
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYGAME")}
    ran = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True, timeout=120)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "", "")
