import json
import math
import pickle
import random
from hashlib import sha256

import pytest
from scripted import ScriptedEngine
from tiny import QWEN, conversation, read_rows, run_cli, write_rows, write_tokenizer

import nybble
from nybble import Error, Sampling, evaluation
from nybble._core import Mean, Rate, student_quantile
from nybble.evaluation.arithmetic import mark, read_problems
from nybble.evaluation.downloads import fetch
from nybble.games.platformer import Platformer

SUMS = [{"question": f"{n} + 1?", "answer": f"Add one.\n#### {n + 1}"} for n in range(5)]
ROWS = [{"input_ids": [(7 * n + k * k) % 300 for k in range(5 + n)]} for n in range(12)]
LOOP = "I should check that again. " * 60


@pytest.fixture
def thinker(load, own_checkpoint):
    write_tokenizer(own_checkpoint, QWEN)
    return load(own_checkpoint)


@pytest.fixture
def adapter(load, tmp_path):
    options = nybble.SftOptions(steps=3, learning_rate=0.01, warmup_steps=0)
    nybble.sft(load(), ROWS, tmp_path / "run", options)
    return tmp_path / "run"


def test_intervals_have_their_textbook_values():
    assert Rate([True] * 81 + [False] * 182).interval == pytest.approx([0.2553, 0.3662], abs=1e-4)
    assert Rate([False] * 20).interval == pytest.approx([0, 0.1611], abs=1e-4)
    for degrees, value in ((1, 12.706), (5, 2.571), (10, 2.228), (100, 1.984)):
        assert student_quantile(degrees) == pytest.approx(value, abs=1e-3)
    assert Mean([1, 2, 3], [1, 1, 1]).interval == pytest.approx([-0.4841, 4.4841], abs=1e-4)
    assert Mean([5.0], [2]).interval is None
    assert Mean([0, 1], [1, 1], least=0, most=1).interval == [0, 1]
    change = Rate([True] * 9 + [False]).minus(Rate([False] * 8 + [True] * 2))
    assert (change["gained"], change["lost"], change["p_value"]) == (8, 1, 20 / 512)


def test_an_estimate_survives_pickling():
    for estimate in (Rate([True, False, True]), Mean([0.5, 1], [1, 2], least=0, most=1)):
        copy = pickle.loads(pickle.dumps(estimate))
        assert (copy, copy.interval) == (estimate, estimate.interval)
    assert Rate([True]) != Rate([False])


def test_intervals_cover_the_truth_95_times_in_100():
    draw = random.Random(0)

    def rows_with_their_own_levels():
        counts = [draw.randint(20, 200) for _ in range(30)]
        return Mean([count * draw.gauss(3, 1) for count in counts], counts).interval

    def paired_rates():
        levels = [draw.random() for _ in range(100)]
        better, worse = (
            Rate([x < bar + draw.uniform(-0.2, 0.2) for x in levels]) for bar in (0.6, 0.5)
        )
        return better.minus(worse)["interval"]

    for trial, truth in ((rows_with_their_own_levels, 3), (paired_rates, 0.1)):
        assert 925 < sum(low <= truth <= high for low, high in (trial() for _ in range(1000))) < 975


@pytest.mark.parametrize(
    ("reply", "strict", "flexible"),
    [
        ("So #### 1,200", True, True),
        ("#### 1200. That took 3 steps", True, False),
        ("It costs $1,200.", False, True),
        ("#### -1200", False, False),
        ("#### 1200.0", False, False),
        ("no number", False, False),
    ],
)
def test_marking(reply, strict, flexible):
    assert mark(reply, "Work.\n#### 1,200") == {"strict": strict, "flexible": flexible}


def test_gsm8k_marks_the_answer_and_not_the_reasoning(thinker):
    replies = [
        "<think>Question: is it #### 7?</think>#### 1",
        "It is 2.\n\nQuestion: 9 + 1?\n#### 10",
        "<think>It may be #### 3…",
        "<think>" + LOOP + "</think>#### 4",
        "#### 6",
    ]
    engine = ScriptedEngine(thinker, replies)
    result = evaluation.gsm8k(thinker, SUMS, shots=2, thinking=True, loop_guard=True)
    expected = {"strict": 0.2, "flexible": 0.4, "truncated": 1, "looped": 1, "shots": 2}
    assert {name: result.figures[name] for name in expected} == expected
    assert result.items[1]["content"] == "It is 2.\n\n"
    for row, prompt in zip(SUMS, engine.prompts, strict=True):
        assert (prompt.count(row["question"]), prompt.count("####")) == (1, 2)


def test_gsm8ks_plain_prompt(load):
    model = load()
    engine = ScriptedEngine(model, ["#### 1"])
    evaluation.gsm8k(model, SUMS, limit=1, shots=1, shot_data=SUMS[4:], plain=True)
    assert engine.prompts == [
        "Question: 4 + 1?\nAnswer: Add one.\n#### 5\n\nQuestion: 0 + 1?\nAnswer:"
    ]
    with pytest.raises(Error, match=r"row 2: .* must be a number"):
        evaluation.gsm8k(model, [SUMS[0], {"question": "Why?", "answer": "Because."}])


def test_a_download_is_checked_and_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    source = write_rows(tmp_path / "source.jsonl", SUMS)
    digest = sha256(source.read_bytes()).hexdigest()
    with pytest.raises(Error, match="not the published file"):
        fetch(source.as_uri(), "0" * 64, "a.jsonl")
    kept = fetch(source.as_uri(), digest, "a.jsonl")
    source.unlink()
    assert read_rows(fetch(source.as_uri(), digest, "a.jsonl")) == SUMS
    kept.write_text("cut")
    with pytest.raises(Error, match="--data"):
        fetch(source.as_uri(), digest, "a.jsonl")


def test_loops_are_counted_in_reasoning_too(thinker):
    engine = ScriptedEngine(thinker, ["<think>" + LOOP, LOOP, "Fine.", "Long…"])
    rows = [{"prompt": "q"}, {"text": "q"}, {"question": "q", "answer": "a"}]
    result = evaluation.loops(thinker, [*rows, {"messages": conversation("q", "a")}], thinking=True)
    expected = {"loop_rate": 0.5, "looped_in_reasoning": 1, "truncated": 1, "prompts": 4}
    assert {name: result.figures[name] for name in expected} == expected
    assert set(engine.prompts) == {"<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"}


def test_the_guard_ends_a_real_generation(load, tmp_path):
    model = load()
    rows = [{"prompt": "go", "completion": " jump run the sky" * 40}]
    options = nybble.SftOptions(steps=40, batch_size=1, learning_rate=0.02, max_length=100)
    nybble.sft(model, rows, tmp_path, options)
    sampling = Sampling(max_tokens=1500)
    reply = model.generate("go", sampling, loop_guard=True)
    assert reply.looped and not reply.stopped and len(reply.tokens) < 1500
    [item] = evaluation.loops(model, rows, sampling=sampling).items
    assert (item["finish"], item["tokens"]) == ("loop", len(reply.tokens))


def test_perplexity_clusters_by_row_where_there_are_enough(load):
    model = load()
    scores = model.score([row["input_ids"] for row in ROWS])
    expected = Mean([-sum(row) for row in scores], [len(row) for row in scores])
    figures = evaluation.perplexity(model, ROWS).figures
    assert figures["perplexity"] == pytest.approx(math.exp(expected.value))
    assert figures["loss_interval"] == pytest.approx(expected.interval)
    cut = evaluation.perplexity(model, ROWS, max_length=4).figures
    assert (cut["tokens"], cut["clustered_by"]) == (figures["tokens"], "row")
    alone = evaluation.perplexity(model, ROWS[-1:], max_length=4, limit=3).figures
    assert (alone["tokens"], alone["windows"], alone["clustered_by"]) == (9, 3, "window")


def test_kl_is_the_sum_over_the_vocabulary(load, adapter):
    base = load(precision="f32")
    tuned = base.with_adapter(adapter)
    assert evaluation.kl(base, base, ROWS).figures["kl"] == 0
    every_next = [[5, token] for token in range(base.vocabulary)]
    pairs = zip(base.score(every_next), tuned.score(every_next), strict=True)
    expected = sum(math.exp(p) * (p - q) for [p], [q] in pairs)
    figures = evaluation.kl(tuned, base, iter([{"input_ids": [5, 6]}])).figures
    assert figures["kl"] == pytest.approx(expected, rel=1e-3)


def test_only_like_evaluations_are_paired(load):
    model = load()
    game = Platformer(reply_tokens=2, length=48)
    first, second = (evaluation.platformer(model, game, episodes=2, seed=n) for n in (0, 1))
    assert evaluation.compare(first, first)["flag_rate"]["p_value"] == 1
    with pytest.raises(Error, match="cannot be paired"):
        evaluation.compare(first, second)


def test_the_command_compares_an_adapter_with_its_base(checkpoint, load, adapter, tmp_path):
    data, out = write_rows(tmp_path / "rows.jsonl", ROWS), tmp_path / "items.jsonl"
    arguments = ("eval", checkpoint, "--device", "cpu", "--threads", 1, "--data", data)
    arguments += ("--task", "perplexity", "--adapter", adapter, "--against", checkpoint)
    line = json.loads(run_cli(*arguments, "--json", "--out", out).stdout)
    assert line["baseline"] == evaluation.perplexity(load(), ROWS).figures
    change = line["paired"]["loss"]
    assert change["difference"] == pytest.approx(line["loss"] - line["baseline"]["loss"])
    assert change["interval"][1] < 0
    assert [item["model"] for item in read_rows(out)] == ["candidate"] * 12 + ["baseline"] * 12
    assert "loss less baseline's" in run_cli(*arguments).stdout
    assert "does not take --shots" in run_cli(*arguments, "--shots", 2).stderr
    misplaced = run_cli(*arguments, "--out", data / "items.jsonl")
    assert (misplaced.stdout, "cannot be written" in " ".join(misplaced.stderr.split())) == (
        "",
        True,
    )


def test_a_prompt_with_no_room_for_a_reply_is_named_by_its_line(load, tmp_path):
    model = load()
    long = {"question": "1 + " * model.max_positions, "answer": "1"}
    file = write_rows(tmp_path / "rows.jsonl", [SUMS[0], long])
    with pytest.raises(Error, match=r"rows\.jsonl:2: the prompt has \d+ tokens"):
        evaluation.loops(model, file)
    with pytest.raises(Error, match=r"rows\.jsonl:1, after --shots 1: the prompt has"):
        evaluation.gsm8k(model, file)


def test_a_whole_answer_may_be_stored_as_a_float():
    rows = [{"question": "q", "answer": answer} for answer in (20, 20.0, "20.0", 20.5)]
    assert [mark("#### 20", p.answer)["strict"] for p in read_problems(rows)] == [1, 1, 1, 0]
