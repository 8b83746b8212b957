import pytest

import agentgym
from agentgym import ToolCall

ENV = "my_project:MyProject-v0"
TASKS = [
    {
        "id": "question",
        "prompt": "How many lamps are there?",
        "sql": "select stock from products where name = 'lamps'",
        "answer": 42,
    },
    {"id": "change", "prompt": "Make lamps cost 5.", "sql": "update products set price = 5 where name = 'lamps'"},
]


@pytest.fixture
def env():
    with agentgym.make(ENV, data=TASKS, heldout=0) as env:
        env.reset(seed=0)
        yield env


def run(env, query):
    observation, *_ = env.step(ToolCall("sql", {"query": query}))
    return observation


def test_the_environment_passes_its_check():
    report = agentgym.check(ENV, episodes=1, strict=True)
    assert report.passed, str(report)


@pytest.mark.parametrize(
    ("task", "query", "answer", "expected"),
    [
        ("question", "select * from products", "There are 42.", 1),
        ("question", "select * from products", "There are 43.", 0),
        ("question", "delete from products where name = 'rugs'", "There are 42.", 0),
        ("change", "update products set price = 2 + 3 where name like 'lamp%'", "Done.", 1),
        ("change", "update products set price = 5", "Done.", 0),
        ("change", "update products set name = cast(x'ff' as text) where name = 'lamps'", "Done.", 0),
    ],
)
def test_the_reward(env, task, query, answer, expected):
    env.reset(seed=0, options={"task": task})
    run(env, query)
    _, reward, *_ = env.step(answer)
    assert reward == expected


@pytest.mark.parametrize("sql", ["select price from products", "update products set price = 5 where name = 'lmaps'"])
def test_a_task_that_doing_nothing_would_win_is_an_error(sql):
    with agentgym.make(ENV, data=[{"prompt": "Help me.", "sql": sql}], heldout=0) as env:
        env.reset(seed=0)
        with pytest.raises(agentgym.InfrastructureError, match="doing nothing would win"):
            env.step("No.")


def test_the_agent_is_told_how_many_rows_it_changed(env):
    query = "with cheap as (select name from products where price < 25) delete from products where name in cheap"
    assert run(env, query) == "Rows changed: 2"
    assert run(env, query) == "Rows changed: 0"


def test_a_fork_has_a_database_of_its_own(env):
    with env.fork() as twin:
        run(twin, "delete from products")
        assert run(twin, "select stock from products where name = 'lamps'") == "No rows."
    assert run(env, "select stock from products where name = 'lamps'") == "42"


@pytest.mark.parametrize("query", ["attach '{file}' as other", "vacuum into '{file}'", "pragma writable_schema = on"])
def test_no_other_file_can_be_reached(env, tmp_path, query):
    with env.fork() as twin:
        for episode in (env, twin):
            observation = run(episode, query.format(file=tmp_path / "other.db"))
            assert "not authorized" in observation or "authorization denied" in observation
    assert list(tmp_path.iterdir()) == []


def test_a_runaway_statement_is_stopped(env):
    endless = "with recursive numbers(n) as (select 1 union all select n + 1 from numbers) select count(*) from numbers"
    assert "interrupted" in run(env, endless)
    assert "too big" in run(env, "select zeroblob(1000000)")
    assert run(env, "select 1 + 1") == "2"


def test_the_database_cannot_fill_the_memory(env):
    flood = """
        with recursive numbers(n) as (select 1 union all select n + 1 from numbers limit 5000)
        insert into products select n || hex(zeroblob(4000)), 1, 1 from numbers
    """
    assert "is full" in run(env, flood)
    assert run(env, "select count(*) from products") == "20"
