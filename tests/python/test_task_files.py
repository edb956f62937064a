"""The Python files that --env names, as people save them and get them wrong."""

import os
from dataclasses import replace

import pytest
from runs import RL, ROWS
from tiny import write_rows

import nybble
from nybble import Error

REWARD = "def reward(completion):\n    return completion.count('é')\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_a_file_from_windows_gives_the_same_reward(tmp_path, encoding):
    text = "# coding: latin-1\n" * (encoding == "latin-1") + REWARD
    (tmp_path / "TASK.PY").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    [reward] = nybble.load_task(tmp_path / "TASK.PY", data=ROWS).rewards
    assert reward.function("été") == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("def broken(\n", r"task\.py: SyntaxError: .*line 3"),
        ("raise SystemExit(0)", r"SystemExit: 0, at .*task\.py:3"),
        ("rewards = 5", "a reward must be a function, not 5"),
        ("rewards = 'reward'", "a reward must be a function, not 'reward'"),
        ("rewards = [max]", r"task\.py: .*no signature"),
        ("reward_weights = 'even'", "reward_weights must be 1 numbers"),
        ("eval_data = 5", "data must be a file or rows, not 5"),
        ("def tool(a: 'Nothing'): ...\ntools = [tool]", r"task\.py: NameError: .*Nothing"),
        ("class task:\n    game = print", "`task` must be an object with"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, cause):
    (tmp_path / "task.py").write_text(REWARD + text)
    with pytest.raises(Error, match=cause):
        nybble.load_task(tmp_path / "task.py", data=ROWS)


def test_a_file_that_changes_the_directory_does_not_move_the_run(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "task.py").write_text(REWARD + "import os\nos.chdir('..')")
    write_rows(tmp_path / "rows.jsonl", ROWS)
    assert nybble.load_task("task.py", data="rows.jsonl").size == len(ROWS)
    assert "working directory, which is set back" in caplog.text


def test_a_reward_that_changes_the_directory_does_not_move_the_run(load, tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path)
    task = nybble.ChatTask(
        data=ROWS, rewards=lambda completion: os.chdir(tmp_path / "other") or 0, reply_tokens=2
    )
    nybble.rl(load(), task, "run", replace(RL, steps=1))
    assert (tmp_path / "run" / "adapter").is_dir()
    assert not any((tmp_path / "other").iterdir())
