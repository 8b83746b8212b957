"""Pictures from tools, tasks and observations reach the agent."""

import gymnasium
import PIL.Image
import pytest

import agentgym
from agentgym import Image, Message, ToolCall
from agentgym.methods.steps import what_was_seen
from agentgym.rollout.env_info import inspect_env

RED, BLUE = (Image(PIL.Image.new("RGB", (4, 4), colour)) for colour in ("red", "blue"))
TASKS = [{"prompt": "Look.", "answer": "done"}]


def look_once(messages, tools):
    return "done" if messages[-1].role == "tool" else ToolCall("look")


def played(make_env, agent=look_once, **options):
    [tree] = agentgym.collect(make_env, agent, limit=1, retries=0, **options)
    return tree.episodes[0]


@pytest.mark.parametrize(
    ("result", "parts"),
    [
        (RED.open(), [RED]),
        (bytes(RED), [RED]),
        (["Before", RED.open(), "after", bytes(BLUE)], ["Before", RED, "after", BLUE]),
        (Message("user", "Here.", images=[RED.open()]), [RED, "Here."]),
        ({"page": 1, "shot": RED.open()}, ['{"page": 1, "shot": "[picture 1]"}', RED]),
    ],
    ids=range(5),
)
def test_a_tool_may_return_pictures(result, parts):
    def look():
        """Look."""
        return result

    episode = played(lambda: agentgym.ToolEnv([look], TASKS, heldout=0.0))
    [reply] = episode.turns[0].observation.messages
    assert (reply.role, reply.call_id, reply.parts, episode.success) == ("tool", "call_0", parts, True)


def test_a_picture_comes_back_from_a_tools_own_process():
    class Camera(agentgym.ToolEnv):
        @agentgym.tool
        def look(self) -> PIL.Image.Image:
            """Look."""
            return PIL.Image.new("RGB", (4, 4), "red")

    def make():
        return Camera(data=TASKS, heldout=0.0, isolation="process")

    assert played(make).turns[0].observation.messages[0].images == (RED,)
    assert inspect_env(make).shows_images


@pytest.mark.parametrize(
    ("given", "parts"),
    [
        (None, [RED, "Look."]),
        ("Other.", [RED, "Other."]),
        (BLUE.open(), [RED, BLUE, "Look."]),
        (Message("user", "Own.", images=[BLUE]), [BLUE, "Own."]),
    ],
    ids=range(4),
)
def test_what_setup_returns_is_shown_and_graded_with_the_tasks_picture(given, parts):
    class Env(agentgym.ToolEnv):
        def setup(self, task):
            return given

        def grade(self, answer, transcript):
            return transcript[0].parts == parts

    episode = played(lambda: Env(data=[TASKS[0] | {"image": RED}], heldout=0.0), lambda *_: "done")
    assert (episode.prompt.messages[-1].parts, episode.success) == (parts, True)


class Screen(agentgym.Env):
    """Its observations are bare pictures."""

    shown = RED.open()

    def reset(self, *, seed=None, options=None):
        return BLUE.open(), super().reset(seed=seed, options=options)[1]

    def step(self, action):
        return self.shown, 0.0, False, False, {}


def test_an_episode_ends_at_its_limit_on_pictures():
    episode = played(Screen, "random", max_images=3)
    assert (episode.ending, [message.images for message in episode.messages()][::2]) == (
        "image_limit",
        [(BLUE,), (RED,), (RED,), (RED,)],
    )


def test_a_damaged_observation_is_an_error_and_no_failure():
    episode = played(type("Broken", (Screen,), {"shown": bytes(RED)[:45]}), "random")
    assert "A picture is damaged" in episode.error


def test_a_mask_hides_old_pictures_from_the_agent():
    counts = []

    def agent(messages, tools):
        counts.append(sum(len(message.images) for message in messages))
        return "next"

    played(Screen, agent, max_turns=5, context={"name": "mask", "turns": 1})
    assert counts == [1, 2, 2, 2, 2]


def test_methods_that_compare_states_tell_pictures_apart():
    first, second, third = what_was_seen(played(Screen, "random", max_turns=2))
    assert first != second == third


@pytest.mark.parametrize("id", ["Sokoban-v0", "FrozenLake-v1"])
def test_a_board_as_a_picture_shows_what_its_text_does(id):
    colours = {"P": "#e6194b", "+": "#e6194b", "B": "#9a6324", "*": "#9a6324", "G": "#3cb44b", "#": "#444444"}
    colours |= {"H": "#000000", ".": "#eeeeee"}
    as_text, as_picture = (agentgym.make(id, difficulty=3, observation=kind) for kind in ("text", "image"))
    as_text.reset(seed=1)
    words, info = as_picture.reset(seed=1)
    assert (len(info["images"]), words.count("\n")) == (1, 1)
    move = as_text.oracle()
    rows = [line.split() for line in as_text.step(move)[0].split("\n")]
    picture = as_picture.fork().step(move)[4]["images"][0].open().resize((5, 5), PIL.Image.NEAREST)
    seen = [["#{:02x}{:02x}{:02x}".format(*picture.getpixel((x, y))) for x in range(5)] for y in range(5)]
    assert seen == [[colours[symbol] for symbol in row] for row in rows]


def test_pictures_pass_through_a_mix_and_its_branches():
    def mix():
        return agentgym.make("Mix-v1", parts=["Zoom-v0"])

    [tree] = agentgym.collect(mix, "oracle", limit=1, sampler="tree")
    assert all(each.success and sum(len(m.images) for m in each.messages()) == 2 for each in tree.episodes)
    assert inspect_env(mix).shows_images


def test_zoom_holds_out_whole_answers_and_shows_the_card_that_was_asked_for():
    env = agentgym.make("Zoom-v0", difficulty=3)
    train, heldout = ({task["answer"] for task in env.tasks.split(name)} for name in ("train", "heldout"))
    assert heldout
    assert not train & heldout
    whole = env.reset(seed=0)[1]["images"][0].open()
    close = env.step(ToolCall("zoom", {"row": 2, "column": 3}))[4]["images"][0].open()
    assert close.getpixel((5, 5)) == whole.getpixel((240, 240)) != whole.getpixel((15, 240))


COMPARISON = [{"prompt": "Is <image> or <image> red?", "images": [RED, BLUE], "answer": "done"}]


@pytest.mark.parametrize(
    ("given", "parts"),
    [
        (lambda task: f"Think. {task.prompt} Be brief.", ["Think. Is ", RED, " or ", BLUE, " red? Be brief."]),
        (lambda task: BLUE, [BLUE, "Is ", RED, " or ", BLUE, " red?"]),
    ],
    ids=["text", "a picture"],
)
def test_a_tasks_pictures_keep_their_places_when_setup_adds_to_its_prompt(given, parts):
    class Env(agentgym.ToolEnv):
        def setup(self, task):
            return given(task)

    episode = played(lambda: Env(data=COMPARISON, heldout=0.0), lambda messages, tools: "done")
    assert episode.prompt.messages[-1].parts == parts


def test_pictures_keep_their_places_when_a_wrapper_adds_to_the_text():
    def look(name: str):
        """Look."""
        return [f"{name}: ", {"red": RED, "blue": BLUE}[name]]

    def agent(messages, tools):
        return "done" if messages[-1].role == "tool" else [ToolCall("look", {"name": name}) for name in ("red", "blue")]

    def make():
        env = agentgym.ToolEnv([look], COMPARISON, heldout=0.0)
        return gymnasium.wrappers.TransformObservation(env, lambda text: f"> {text}", None)

    episode = played(make, agent)
    assert episode.prompt.messages[-1].parts == ["> Is ", RED, " or ", BLUE, " red?"]
    assert episode.turns[0].observation.messages[0].parts == ["> red: ", RED, "\nblue: ", BLUE]


def test_a_picture_earlier_in_a_tasks_chat_is_known_before_playing():
    chat = [Message("user", "Look.", images=[RED]), Message("assistant", "Yes."), Message("user", "What was it?")]
    assert inspect_env(lambda: agentgym.ToolEnv([], [{"prompt": chat, "answer": "red"}], heldout=0.0)).shows_images
