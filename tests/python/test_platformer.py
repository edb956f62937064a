import json

import pytest

from nybble import Error
from nybble._core import Level, PlatformerGame
from nybble.games.platformer import Platformer, demonstrate, evaluate
from nybble.seeds import evaluation_seeds, training_seeds

# No start or flag is marked, as in the corpus that defines the format.
LEVEL = """\
------------------------------------
----------?SQ-----------------------
------------------<>----------------
-------E----------[]-------------X--
XXXXXXXXXXXXXX--XXXXXXXXXXXXXXXXXXXX
"""


@pytest.fixture
def level_file(tmp_path):
    file = tmp_path / "level.txt"
    file.write_text(LEVEL)
    return file


def read_conversations(file):
    return [json.loads(line)["messages"] for line in file.read_text().splitlines()]


@pytest.mark.parametrize("history", [0, 3])
def test_demonstrations_replay_to_the_flag(level_file, tmp_path, history):
    task, out = Platformer(level=level_file, history=history), tmp_path / "new" / "rows.jsonl"
    counts = demonstrate(task, out, episodes=2)
    conversations = read_conversations(out)
    assert counts == {"episodes": 2, "rows": len(conversations)}
    assert max(map(len, conversations)) == 3 + 2 * history

    game, finished = task.game(0), []
    for *prompt, reply in conversations:
        assert prompt == game.messages()
        if game.step(reply["content"]) is not None:
            finished.append(game.metrics())
            game = task.game(0)
    assert finished == 2 * [{"flag_rate": 1, "progress": 1, "invalid_actions": 0}]


def test_demonstrations_follow_the_seed(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        demonstrate(Platformer(), tmp_path / name, episodes=2, seed=seed)
    a, b, c = (read_conversations(tmp_path / name) for name in "abc")
    assert a == b != c


def test_a_failed_demonstration_loses_no_file(level_file, tmp_path):
    with pytest.raises(Error, match="something other than demonstrations"):
        demonstrate(Platformer(level=level_file), level_file)
    assert level_file.read_text() == LEVEL

    level_file.write_text("-" * 30 + "\nXXX" + "-" * 24 + "XXX\n")
    out = tmp_path / "rows.jsonl"
    for episodes in (2, 1):
        demonstrate(Platformer(length=48), out, episodes=episodes)
    earlier = out.read_text()
    with pytest.raises(Error, match=r"level\.txt: the solver found no way"):
        demonstrate(Platformer(level=level_file), out)
    assert out.read_text() == earlier


def test_evaluation_levels_are_not_training_levels():
    task = Platformer(length=48)
    trained = {task.game(seed).level.text for seed in training_seeds(1000)}
    assert not trained & {task.game(seed).level.text for seed in evaluation_seeds(200)}


def test_a_model_that_cannot_play_has_its_replies_counted(load, level_file):
    kept = []
    result = evaluate(load(), Platformer(level=level_file, reply_tokens=1), episodes=2, keep=kept)
    assert result["flag_rate"] == 0
    assert result["outcomes"].keys() <= {"enemy", "clock"}
    assert result["invalid_rate"] > 0.8
    assert result["turns"] == sum(len(rollout.game.moves) for rollout in kept) / 2


def test_a_replay_has_every_frame():
    game = PlatformerGame(Level.parse(LEVEL))
    game.step("right")
    first, *_, last = frames = game.replay()
    assert len(frames) == 16
    assert first == [0, 2, 16, 7 * 16 + 2, 16]
    assert last[1] > first[1]
    assert last[3] < first[3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 10}, "length is from 48 to 1000"),
        ({"length": 2**40}, "--length"),
        ({"difficulty": 9}, "difficulty is from 1 to 4"),
        ({"history": -1}, "--history"),
        ({"reply_tokens": 0}, "--reply-tokens"),
        ({"level": "no-such-level.txt"}, "level file no-such-level.txt: No such file"),
        ({"level": "/"}, "level file /: Is a directory"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(Error, match=message):
        Platformer(**options)


def test_a_bad_tile_is_located(level_file):
    level_file.write_bytes(LEVEL.encode().replace(b"?", b"\xff"))
    with pytest.raises(Error, match=r"level\.txt, line 2, column 11"):
        Platformer(level=level_file)
