"""What a search notes for methods, and the environments that route, rewrite queries and read long contexts."""

import json
import re

import pytest

import agentgym
from agentgym import ConfigError, ToolCall
from agentgym.core.tree_files import tree_line
from agentgym.core.tree_records import tree_record


def play(id, actions, task="Haden", models=None, **options):
    script = iter(actions)
    [tree] = agentgym.collect(
        id, lambda messages, tools: next(script), tasks=[task], env_options=options, models=models
    )
    return tree


def search(query):
    return ToolCall("search", {"query": query})


def ask(model, question="Who is Haden?"):
    return ToolCall("ask", {"model": model, "question": question})


def test_notes_name_each_turns_passages_and_leave_a_plain_run_at_the_first_format():
    actions = [search("Haden"), [search("Haden"), search("Babek")], search("Quux"), "Beijing city"]
    first, both, nothing, last = (turn.notes for turn in play("Search-v1", actions, notes=True).episodes[0].turns)
    assert (len(first["passages"]), len(both["passages"]), nothing) == (3, 6, {"passages": []})
    assert both["passages"][:3] == first["passages"]
    assert [text.split()[1] for text in last.pop("evidence")] == ["Haden", "Babek"]
    assert last == {
        "passages": None,
        "answer": "Beijing city",
        "well_formed": True,
        "f1": 2 / 3,
        "answer_retrieved": True,
        "evidence_missing": 0,
    }
    assert tree_record(play("Search-v1", actions))["format"] == 1


def test_a_reply_from_the_pool_costs_its_length_times_its_price():
    pool = {
        "near": {"price": 2, "description": "Knows cities."},
        "far": {"model": lambda m, t: "abc" * 4, "price": 0.5},
    }
    actions = [ask("near"), ask("far"), ask("other"), ask("far", " "), "Beijing"]
    [episode] = play("Router-v0", actions, pool=pool, models={"near": lambda messages, tools: "abc" * 3}).episodes
    assert "near (price 2) Knows cities.\nfar (price 0.5)" in episode.prompt.messages[0].content
    assert [turn.notes["cost"] for turn in episode.turns] == [6, 2, 0, 0, 0]
    assert [turn.malformed for turn in episode.turns] == [False, False, True, True, False]
    assert (episode.scores, episode.reward) == ({"cost": 8}, 1)


def test_only_the_large_model_of_the_made_up_pool_follows_a_chain():
    question = "Where was Haden's mentor born?"
    [episode] = play("Router-v0", [ask("small", question), ask("large", question), "Beijing"]).episodes
    assert ["Beijing" in turn.observation.messages[0].content for turn in episode.turns[:2]] == [False, True]


def away(messages, tools):
    raise ConnectionError


@pytest.mark.parametrize(
    ("id", "action", "options"),
    [
        ("Router-v0", ask("one"), {"pool": {"one": {"model": away, "price": 1}}}),
        ("QueryRewrite-v0", "Haden", {"reader": away}),
    ],
)
def test_another_models_failure_is_an_error(id, action, options):
    [tree] = agentgym.collect(id, lambda messages, tools: action, limit=1, env_options=options, retries=0)
    assert "ConnectionError" in tree.episodes[0].error


def reads_about_haden(messages, tools):
    found = re.search(r"Haden was born in (\w+)", messages[-1].content)
    return found[1] if found else "Near Lyon"


@pytest.mark.parametrize(
    ("queries", "rewards"),
    [
        ("Quux; Haden", {"hit": 1, "exact_match": 1, "f1": 1}),
        ("Quux; Quux\nQuux; Haden", {"hit": -1, "exact_match": 0, "f1": 2 / 3}),
        ("", {"hit": -1, "exact_match": 0, "f1": 2 / 3}),
    ],
)
def test_a_rewrite_earns_its_hit_and_what_the_reader_makes_of_the_results(queries, rewards):
    [episode] = play("QueryRewrite-v0", [queries], reader=reads_about_haden).episodes
    assert (episode.outcome_rewards, episode.success) == (rewards, rewards["exact_match"] == 1)
    assert episode.scores == {"closed_book": 0}


def test_a_reader_that_knows_the_answer_anyway_shows_in_the_closed_book_score():
    [episode] = play("QueryRewrite-v0", ["Quux"], reader=lambda messages, tools: "Lyon").episodes
    assert (episode.reward, episode.scores) == (1, {"closed_book": 1})


def test_the_wordy_questions_need_rewriting():
    def rate(agent):
        return sum(tree.episodes[0].success for tree in agentgym.collect("QueryRewrite-v0", agent, limit=20)) / 20

    assert rate(lambda messages, tools: messages[-1].content) < 0.7 < rate("oracle") == 1


def test_a_long_context_takes_the_hits_that_a_searcher_read_before_those_that_it_did_not(tmp_path):
    texts = {"Gold": "The answer is here.", "Read": "zebra zebra zebra", "Unread": "zebra and other animals"}
    texts |= {f"Other{number}": "Nothing of note." for number in range(30)}
    corpus = tmp_path / "corpus.jsonl"
    corpus.write_text("\n".join(json.dumps({"title": title, "text": text}) for title, text in texts.items()))
    rows = [{"id": "q", "question": "Where?", "answer": "here", "evidence": ["Gold"]}]
    options = {"data": rows, "corpus": corpus, "heldout": 0, "top_k": 1}
    traces = tmp_path / "traces.jsonl"
    traces.write_text(tree_line(play("Search-v1", [search("zebra"), "there"], task="q", **options)))

    def titles(distractors):
        prompt, _ = agentgym.make("LongContext-v0", traces=traces, distractors=distractors, **options).reset(seed=0)
        return sorted(re.findall(r"^(\w+):", prompt, re.M)[:-1])

    assert (titles(1), titles(2)) == (["Gold", "Read"], ["Gold", "Read", "Unread"])
    assert titles(100) == sorted(texts)
    with pytest.raises(ConfigError, match="no search for these questions"):
        agentgym.make("LongContext-v0", traces=traces)
    with pytest.raises(ConfigError, match='no "evidence"'):
        agentgym.make("LongContext-v0", **options | {"data": [{"question": "Where?", "answer": "here"}]})


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"data": [{"question": "Who?", "answer": "I"}], "heldout": 0}, "pool needs a table"),
        ({"pool": {"one": {"model": away}}}, "pool.one.*price"),
        ({"heldout": 0.5}, "goes with a file"),
    ],
)
def test_a_router_refuses_what_it_cannot_use(options, problem):
    with pytest.raises(ConfigError, match=problem):
        agentgym.make("Router-v0", **options)
