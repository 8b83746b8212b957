"""What the agent sees of a long episode under `rollout.context`, and how that is trained."""

import json
from dataclasses import replace

import pytest
import transformers

import agentgym
from agentgym import ConfigError, Message, ToolCall
from agentgym.base.concurrency import run_sync
from agentgym.chat.chat import Chat
from agentgym.core.tree import Turn
from agentgym.methods.rewards.reward_model import RewardModel
from agentgym.trainers.recipes.files import load_recipe
from agentgym.trainers.sources.tokenising import tokenised
from tests.support import models, trees
from tests.support.chat_server import chat_server, completion

CODE = """
import agentgym

class Pages(agentgym.Env):
    "Each turn shows the next page. The reward is the share of lower-case letters in the last reply."
    replayable = True
    def __init__(self, pages=5, padding=0, forkable=True):
        self.pages, self.padding, self.forkable = pages, padding, forkable
    def reset(self, *, seed=None, options=None):
        self.page = 0
        return "Read.", super().reset(seed=seed, options=options)[1]
    def step(self, action):
        self.page += 1
        ended = self.page == self.pages
        share = sum("a" <= c <= "z" for c in action) / max(len(action), 1)
        return f"page {self.page}" + " x" * self.padding, ended * share, ended, False, {}

agentgym.register("Pages-v0", Pages)

async def only_the_last(history, *, note=""):
    return [agentgym.Message("user", note + history.exchanges[-1][-1].content)]
def nonsense(history):
    return "text"
"""


@pytest.fixture
def pages(tmp_path):
    (tmp_path / "pages.py").write_text(CODE)
    return str(tmp_path / "pages.py")


def views(env, context, **options):
    """The texts that a scripted agent was shown at each turn, and its episode."""
    seen = []

    def agent(messages, tools):
        seen.append([message.text for message in messages])
        return f"reply {len(seen)}"

    [tree] = agentgym.collect(env, agent, limit=1, context=context, **options)
    assert tree.episodes[0].error is None
    return seen, tree.episodes[0]


def test_a_window_keeps_the_prompt_and_the_latest_turns(pages):
    seen, episode = views(pages, {"name": "window", "turns": 2})
    assert seen[-1] == ["Read.", "reply 3", "page 3", "reply 4", "page 4"]
    assert len(episode.messages()) == 11
    assert [len(view) // 2 for view in views(pages, {"name": "window", "turns": 1, "slack": 1})[0]] == [0, 1, 2, 1, 2]


def test_a_mask_hides_old_observations_and_keeps_the_replies(pages):
    seen, _ = views(pages, {"name": "mask", "turns": 1, "placeholder": "-"})
    assert seen[3] == ["Read.", "reply 1", "-", "reply 2", "-", "reply 3", "page 3"]


def test_a_mask_keeps_what_a_user_said_among_the_results_of_tools():
    def look() -> str:
        """Look."""
        return "a long result"

    def agent(messages, tools):
        seen[:] = [message.text for message in messages]
        return [ToolCall("look"), "Which?"][len(messages) // 2 % 2]

    seen = []
    options = {
        "tools": [look],
        "data": [{"prompt": "Hi.", "answer": "-"}],
        "user": lambda *_: "The red.",
        "max_turns": 4,
    }
    agentgym.collect(agentgym.ToolEnv, agent, env_options=options, context={"name": "mask", "turns": 1})
    assert seen == ["Hi.", "look()", "[hidden]", "Which?", "The red.", "look()", "a long result"]


LONG_PAGES = {"env_options": {"padding": 100}, "max_context_tokens": 400, "max_turn_tokens": 10}


def test_the_policys_summary_is_a_turn_that_the_environment_never_sees(pages):
    seen, episode = views(pages, {"name": "summary", "at": 0.5}, max_turns=5, **LONG_PAGES)
    assert [turn.summary for turn in episode.turns] == [False, False, False, True, False, False]
    assert episode.ending == "terminated"
    [request] = seen[3]
    assert all(text in request for text in ("Read.", "reply 1", "page 2"))
    assert "page 3" not in request
    assert [text[:32] for text in seen[4][:3]] == ["Read.", "Notes on the work so far:\nreply ", "reply 3"]


def test_another_model_writes_the_summary_from_the_earlier_one_and_its_failure_is_an_error(pages):
    requests = []

    def writer(messages, tools):
        requests.append(messages[0].content)
        return f"notes {len(requests)}"

    context = {"name": "summary", "at": 0.3, "model": "writer"}
    seen, episode = views(pages, context, models={"writer": writer}, **LONG_PAGES)
    assert not any(turn.summary for turn in episode.turns)
    assert "notes 2" in requests[2]
    assert seen[-1][1].endswith("notes 3")
    [tree] = agentgym.collect(
        pages, lambda *_: "a", limit=1, context=context, models={"writer": lambda *_: ""}, **LONG_PAGES
    )
    assert "gave none" in tree.episodes[0].error


def test_an_oracles_moves_are_not_taken_for_notes():
    [tree] = agentgym.collect("Household-v0", "oracle", limit=1, context={"name": "summary", "at": 0.01})
    [episode] = tree.episodes
    assert (episode.success, any(turn.summary for turn in episode.turns)) == (True, False)


def test_a_plug_in_of_ones_own_decides_the_whole_context(pages):
    seen, _ = views(pages, {"name": f"{pages}:only_the_last", "note": "Now: "})
    assert seen[-2:] == [["Now: page 3"], ["Now: page 4"]]


@pytest.mark.parametrize(
    ("context", "message"),
    [
        ("windw", 'Did you mean "window"'),
        ({"name": "window", "turn": 2}, 'Did you mean "turns"'),
        ({"name": "window", "turns": 0}, "rollout.context.turns"),
        ({"turns": 2}, "no name"),
        ({"name": "summary", "model": "writer"}, 'role "writer"'),
        ("{}:nonsense", "list of Messages"),
    ],
)
def test_mistakes_are_named(pages, context, message):
    with pytest.raises(ConfigError, match=message):
        views(pages, context.format(pages) if isinstance(context, str) else context)


def test_an_endpoint_is_sent_the_window_and_the_export_trains_each_reply_once(pages, tmp_path, cli):
    with chat_server(lambda body: completion("ok")) as server:
        words = ["rollout.context=window", "rollout.context.turns=1", "--limit", "1", "--out", tmp_path / "run"]
        assert cli("eval", pages, "--agent", server.url, "--model", "m", *words)[0] == 0
    assert [each["content"] for each in server.bodies[-1]["messages"]] == ["Read.", "ok", "page 4"]
    agentgym.export(tmp_path / "run", out=tmp_path / "chats.jsonl")
    rows = list(map(json.loads, (tmp_path / "chats.jsonl").read_text().splitlines()))
    assert sum(each["role"] == "assistant" for row in rows for each in row["messages"][row["prompt_messages"] :]) == 5


@pytest.mark.slow
@pytest.mark.parametrize("context", ["window", "mask", "summary", "{}:only_the_last"])
def test_an_episode_ten_times_the_context_is_played_and_trained(train, pages, tiny_model, context):
    keys = [f"env={pages}", "env.pages=48", "env.padding=50", "steps=1", "tasks_per_step=1", "eval.tasks=0"]
    keys += ["sampler=tree", "sampler.trees=1", "advantage=grpo", "auxiliary.echo=true"]
    run = train(*keys, "rollout.max_context_tokens=500", f"rollout.context={context.format(pages)}")
    [metrics] = run.metrics
    assert metrics["logprob_gap"] < 1e-3
    assert (metrics["truncated"], metrics["errors"], metrics["update_skipped"]) == (0, 0, 0)
    [tree] = agentgym.read_trees(run.path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    for episode in tree.episodes:
        assert sum(len(message.text) for message in episode.messages()) >= 5000  # a character is a token
        assert max(turn.action.length for turn in episode.turns) <= 500
        assert any(turn.summary for turn in episode.turns) == (context == "summary")
        last = episode.turns[-1].action
        expected = models.plain_logprobs(plain, last.parent.context(), list(last.tokens))
        assert last.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("forkable", [True, False])
@pytest.mark.parametrize("context", [{"name": "window", "turns": 1}, {"name": "summary", "at": 0.2}])
def test_a_branch_starts_from_the_rewritten_context(pages, tiny_model, context, forkable):
    options = {"env_options": {"forkable": forkable, "padding": 20}, "max_turn_tokens": 3, "max_context_tokens": 600}
    sampler = {"name": "tree", "trees": 1, "branches": 6}
    [tree] = agentgym.collect(pages, tiny_model, limit=1, sampler=sampler, context=context, **options)
    assert [episode.ending for episode in tree.episodes] == ["terminated"] * 7
    for episode in tree.episodes:
        moves = [turn.action for turn in episode.turns if not turn.summary]
        assert [len(action.path()) for action in moves] == [2, 4, 4, 4, 4]


def test_a_recipe_that_names_another_context_drops_the_options_of_the_first(tiny_model):
    base = {"model": tiny_model, "env": "Lookup-v0", "rollout": {"context": {"name": "window", "slack": 2}}}
    assert load_recipe(base, {"rollout.context.turns": 3}).rollout.context == {"name": "window", "slack": 2, "turns": 3}
    assert load_recipe(base, {"rollout.context": "mask"}).rollout.context == {"name": "mask"}
    assert load_recipe(base, {"rollout.context": False}).rollout.context is None


def test_replies_that_stay_keep_their_reasoning(pages):
    def agent(messages, tools):
        seen[:] = messages
        return Message("assistant", "ok", reasoning="hm")

    seen = []
    agentgym.collect(pages, agent, limit=1, context={"name": "window", "turns": 1})
    assert [message.reasoning for message in seen] == ["", "hm", ""]


@pytest.mark.parametrize("context", [{"name": "mask", "turns": 1}, {"name": "mask", "turns": 2}, "summary"])
def test_an_export_trains_each_reply_once(pages, tmp_path, context):
    replies = map(str, range(100))
    agentgym.evaluate(pages, lambda *_: next(replies), limit=1, context=context, out=tmp_path / "run", **LONG_PAGES)
    agentgym.export(tmp_path / "run", out=tmp_path / "chats.jsonl")
    rows = map(json.loads, (tmp_path / "chats.jsonl").read_text().splitlines())
    trained = [each for row in rows for each in row["messages"][row["prompt_messages"] :]]
    expected = list(map(str, range(int(next(replies)))))
    assert [each["content"] for each in trained if each["role"] == "assistant"] == expected


def test_a_reward_model_reads_the_whole_conversation_and_not_the_notes(pages):
    class Reader:
        async def scalar(self, messages, tools):
            self.read = [message.text for message in messages]
            return 1.0

    _, episode = views(pages, {"name": "summary", "at": 0.5}, **LONG_PAGES)
    reader = Reader()
    run_sync(RewardModel(reader)(trees.tree([episode]), None))
    assert reader.read[1::2] == ["reply 1", "reply 2", "reply 3", "reply 5", "reply 6"]
    assert [message.text for message in episode.messages()][:-1] == reader.read


@pytest.mark.parametrize(
    "advantage", [{"name": "gigpo", "episode_stats": "per_trajectory"}, "turnwise", "turn_grpo", "grpo"]
)
def test_writing_notes_does_not_change_the_advantages_of_the_moves(advantage):
    def of_moves(episodes):
        [tree] = trees.credit(trees.methods(advantage=advantage), [trees.tree(episodes)])
        pairs = (pair for episode in tree.episodes for pair in zip(episode.turns, episode.advantages, strict=True))
        return [value for turn, value in pairs if not turn.summary]

    first, *others = (trees.steps(rewards, seen="abc") for rewards in ([0, 2, 1], [1, 0, 0], [0, 1, 3]))
    notes = Turn(trees.action(trees.prompt()), summary=True)
    with_notes = replace(first, turns=(first.turns[0], notes, *first.turns[1:]))
    assert of_moves([with_notes, *others]) == pytest.approx(of_moves([first, *others]))


def test_stored_notes_are_trained_without_the_tools_as_they_were_written():
    context = {"name": "summary", "at": 0.01}
    [tree] = agentgym.collect("Lookup-v1", lambda *_: ToolCall("none"), limit=1, context=context, max_turns=3)
    [episode] = tokenised(tree, Chat(models.tokenizer("smollm2")), tree.episodes[0].prompt.tools, 10**5).episodes
    assert [bool(turn.action.path()[0].tools) for turn in episode.turns] == [True, True, False, True]


def test_a_teacher_says_that_it_leaves_out_episodes_with_a_summary(train, pages):
    keys = [f"env={pages}", "env.pages=3", "steps=1", "tasks_per_step=1", "sampler.samples=2", "eval.tasks=0"]
    with pytest.warns(UserWarning, match="does not begin with their prompt"):
        train(*keys, "preset=sdpo", "rollout.context=summary", "rollout.context.at=0.001")
