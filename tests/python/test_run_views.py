"""What a run shows: TensorBoard, the live view, the report, warnings and the best adapter."""

import io
import json
import random
import sys
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from rich.console import Console
from runs import RL, ROWS, SFT, Letters, factors, train
from tiny import read_rows

import nybble
from nybble import Error, _core
from nybble.cli import output

HOSTILE = "<script>alert(1)</script>[red]\x1b[2J&amp;"
LONGER = replace(RL, steps=25, samples=8, save_every=0)


def test_tensorboard_reads_a_rewound_run(load, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    options, kept = replace(SFT, tensorboard=True), tmp_path / "kept"
    train(load(), tmp_path, replace(options, steps=2))
    (tmp_path / "checkpoints" / "step-2").rename(kept)
    train(load(), tmp_path, replace(options, steps=5, resume=True))
    (tmp_path / "checkpoints" / "step-5").rename(tmp_path / "lost")
    kept.rename(tmp_path / "checkpoints" / "step-2")
    lines = train(load(), tmp_path, replace(options, steps=4, resume=True))

    events = reader.EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False)
    events.Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4]
    for name in ("loss", "eval_loss", "learning_rate"):
        expected = [line[name] for line in lines if name in line]
        assert [event.value for event in events.Scalars(name)] == pytest.approx(expected)


def test_a_missing_extra_is_named_before_training(load, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(Error, match=r"nybble\[tensorboard\]"):
        train(load(), tmp_path, replace(SFT, tensorboard=True))
    assert list(tmp_path.iterdir()) == []


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_text_stays_text(load, tmp_path):
    train(load(), tmp_path, RL, type("Hostile", (Letters,), {"question": HOSTILE})())
    page = Page(tmp_path / "report.html")
    assert HOSTILE in page.text
    assert not page.tags & {"script", "link", "img"}
    assert not {name for name, _ in page.attributes} & {"src", "href"}
    titles = " ".join(value for name, value in page.attributes if name == "aria-label")
    for title in ("Reward", "Entropy", "Length", "gap", "share", "time goes"):
        assert title in titles


def test_the_live_view(load, tmp_path, monkeypatch):
    screen = io.StringIO()
    terminal = Console(file=screen, force_terminal=True, width=100, _environ={"TERM": "xterm"})
    monkeypatch.setattr(output, "_console", terminal)
    model = load()
    monkeypatch.setattr(model.chat, "decode", lambda _: HOSTILE)
    with output.training("GRPO", as_json=False) as on_step:
        train(model, tmp_path, RL, on_step=on_step)
    shown = screen.getvalue()
    for text in ("step 6/6", "reward", "entropy", "length", "logprob_gap", "policy", "update"):
        assert text in shown
    assert "[red]\ufffd[2J" in shown
    assert "same reward" in shown


def test_the_best_adapter_is_the_one_that_earned_the_reward(load, tmp_path):
    lines = []

    class Peaked(Letters):
        def step(self, reply):
            return super().step(reply) + (100 if len(lines) == 2 else 0)

    train(load(), tmp_path / "run", replace(RL, steps=3), Peaked(), on_step=lines.append)
    train(load(), tmp_path / "two", replace(RL, steps=2))
    assert json.loads((tmp_path / "run/best/best.json").read_text())["step"] == 2
    assert factors(tmp_path / "run/best") == factors(tmp_path / "two/adapter")
    assert factors(tmp_path / "run/best") != factors(tmp_path / "run/adapter")


def test_sft_keeps_the_lowest_held_out_loss_and_warns_of_overfitting(load, tmp_path, caplog):
    held_out = [{"prompt": "say 1", "completion": "the jump"}]
    options = replace(SFT, steps=30, eval_every=1, save_every=0)
    lines = nybble.sft(load(), ROWS, tmp_path / "run", options, eval_data=held_out)
    lowest = min(lines, key=lambda line: line["eval_loss"])
    assert 1 < lowest["step"] < 30
    assert "overfitting" in caplog.text
    model = load(adapter=tmp_path / "run/best")
    [line] = nybble.sft(model, ROWS, tmp_path / "next", replace(SFT, steps=1), eval_data=held_out)
    assert line["initial_eval_loss"] == lowest["eval_loss"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [({}, None), ({"kl": 0.01}, None), ({"kl": 5}, "--kl"), ({"entropy": 1}, "--entropy")],
)
def test_only_an_overweight_regularizer_is_named(load, tmp_path, caplog, change, cause):
    lines = train(load(), tmp_path, replace(LONGER, **change))
    if cause is None:
        assert caplog.text == ""
        assert sum(line["reward"] for line in lines[-5:]) > sum(h["reward"] for h in lines[:5])
    else:
        assert f"Lower {cause}" in caplog.text
        assert f"Lower {cause}" in (tmp_path / "report.html").read_text()
    assert lines == read_rows(tmp_path / "metrics.jsonl")


def warnings_of(lines):
    usual = {"entropy": 1, "groups": 4, "flat_groups": 0, "tokens": 9, "policy_share": 1}
    watch = _core.HealthWatch()
    for step, line in enumerate(lines, 1):
        watch.add(usual | line | {"step": step})
    return watch.warnings


@pytest.mark.parametrize(
    ("symptom", "cause"),
    [
        ({"kl_share": 0.4}, "the KL term"),
        ({"entropy_share": 0.4, "entropy": 9}, "the entropy bonus"),
        ({"entropy": 9}, "entropy has exploded"),
        ({"entropy": 0.001}, "entropy has vanished"),
        ({"truncated": 0.9}, "cut short"),
        ({}, "--learning-rate"),
    ],
)
def test_a_collapse_is_told_with_its_cause(symptom, cause):
    noise = random.Random(0)
    rising = [{"reward": step / 40 + noise.gauss(0, 0.08)} for step in range(40)]
    fallen = [{"reward": noise.gauss(0, 0.08)} | symptom for _ in range(10)]
    [warning] = warnings_of(rising + fallen)
    assert "collapsed" in warning
    assert cause in warning


def test_a_slow_collapse_is_told_through_much_noise():
    noise = random.Random(0)
    levels = [0.5] * 60 + [0.5 - step / 80 for step in range(40)] + [0] * 20
    [warning] = warnings_of({"reward": level + noise.gauss(0, 0.2)} for level in levels)
    assert "collapsed" in warning


def test_a_model_that_always_fails_is_sent_to_sft_even_if_it_is_cut_short():
    [warning] = warnings_of([{"reward": 0, "flat_groups": 4, "truncated": 1}] * 5)
    assert "cut short" in warning
    assert "warm-start" in warning


def test_a_diverging_loss_is_told():
    [warning] = warnings_of([{"loss": 2}] * 20 + [{"loss": 9}] * 6)
    assert "diverged" in warning


def test_noise_is_no_collapse():
    for seed in range(10):
        noise = random.Random(seed)
        assert not warnings_of({"reward": noise.randrange(5) / 4} for _ in range(300))
        assert not warnings_of({"loss": noise.lognormvariate(0, 0.5)} for _ in range(300))
