"""The files for verl. `test_verl_loop.py` gives them to verl itself."""

import json
from pathlib import Path

import pytest

import agentgym
from tests.support.paths import ROOT


def test_the_splits_are_written_apart_with_the_seeds_of_our_own_episodes(tmp_path):
    import pyarrow.parquet

    overrides = agentgym.for_verl("Lookup-v0", tmp_path, seed=3)
    assert overrides[1:] == [
        f"data.train_files='{tmp_path}/train.parquet'",
        f"data.val_files='{tmp_path}/heldout.parquet'",
    ]
    for split in ("train", "heldout"):
        rows = pyarrow.parquet.read_table(tmp_path / f"{split}.parquet")["extra_info"].to_pylist()
        assert [row["task"] for row in rows] == [task.id for task in agentgym.make("Lookup-v0").tasks.split(split)]
        [tree] = agentgym.collect("Lookup-v0", "oracle", tasks=split, limit=1, seed=3)
        assert rows[0]["seed"] == tree.seed


def test_paths_are_made_absolute_and_validation_is_off_without_held_out_tasks(tmp_path, monkeypatch):
    import pyarrow.parquet

    monkeypatch.chdir(tmp_path)
    Path("sums.py").write_text("import agentgym\nagentgym.register('Sums-v0', agentgym.ToolEnv, heldout=0)\n")
    Path("sums.jsonl").write_text('{"question": "1 + 1?", "answer": "2"}\n')
    overrides = agentgym.for_verl("sums.py:Sums-v0", "out", env_options={"data": Path("sums.jsonl")})
    assert overrides[-2:] == ["trainer.val_before_train=False", "trainer.test_freq=-1"]
    [row] = pyarrow.parquet.read_table("out/train.parquet").to_pylist()
    settings = json.loads(row["extra_info"]["agentgym"])
    assert settings["env"] == f"{tmp_path}/sums.py:Sums-v0"
    assert settings["env_options"] == {"data": f"{tmp_path}/sums.jsonl"}


@pytest.mark.parametrize(
    ("env", "options", "error"),
    [
        (agentgym.ToolEnv, {}, "from its id"),
        ("Lookup-v0", {"env_options": {"reward": len}}, "JSON, which cannot hold"),
        ("Lookup-v0", {"temperature": 0.5}, 'no option "temperature"'),
        ("Lookup-v0", {"max_turns": 0}, "max_turns"),
        ("TicTacToe-v0", {"env_options": {"opponent": "policy"}}, "several seats"),
        ("FrozenLake-v0", {"env_options": {"observation": "image"}}, "shows pictures"),
        (str(ROOT / "envs/support.py"), {}, "no model with the role"),
    ],
)
def test_what_a_worker_could_not_play_is_refused_before_anything_is_written(env, options, error, tmp_path):
    with pytest.raises(agentgym.ConfigError, match=error):
        agentgym.for_verl(env, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
