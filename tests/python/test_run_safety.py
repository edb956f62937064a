"""Runs that are killed, interrupted, or meet a gradient that is not finite."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import runs
from runs import RL, ROWS, SFT, Letters, outcome, spans, train
from tiny import read_rows, run_cli, write_rows

import nybble
from nybble import Error
from nybble.run.signals import Interruption

# NYBBLE_KILL_STRIDE=1 stops the runs before every one of their file operations.
STRIDE = os.environ.get("NYBBLE_KILL_STRIDE", "23")


@pytest.mark.parametrize(
    ("command", "name", "status"),
    [("sft", "SIGKILL", -9), ("rl", "SIGKILL", -9), ("rl", "SIGINT", 130), ("sft", "SIGTERM", 143)],
)
def test_a_stopped_run_resumes_to_the_same_bits(load, checkpoint, tmp_path, command, name, status):
    job = [sys.executable, runs.__file__, checkpoint, tmp_path, command, name, STRIDE]
    printed = subprocess.run(job, capture_output=True, text=True, check=True).stdout
    *stopped, (whole, last_status) = map(json.loads, printed.splitlines())
    assert last_status == 0
    assert len(stopped) >= 4
    options = {"sft": SFT, "rl": replace(RL, kl=0.1)}[command]
    saved = set()
    for folder, ended in stopped:
        out = Path(folder)
        steps = [int(path.name[5:]) for path in out.glob("checkpoints/step-*")]
        saved.add(max(steps, default=0))
        if name != "SIGKILL" and (out / "metrics.jsonl").exists():
            assert ended == status
            assert len(read_rows(out / "metrics.jsonl")) == max(steps, default=0)
        else:
            assert ended in (status, -signal.Signals[name])
        train(load(), out, replace(options, decay="cosine", resume=True))
        assert outcome(out) == outcome(Path(whole)), folder
    assert len(saved) >= 3


def test_ctrl_c_saves_the_command(checkpoint, tmp_path):
    data, out = write_rows(tmp_path / "rows.jsonl", ROWS), tmp_path / "run"
    command = [sys.executable, "-m", "nybble", "sft", checkpoint, "--data", data, "--out", out]
    command += ["--steps", "1000000", "--save-every", "0", "--threads", "1", "--json"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        _, messages = process.communicate(timeout=60)
    steps = len(read_rows(out / "metrics.jsonl"))
    assert process.returncode == 130
    assert f"step {steps} saved; --resume" in messages
    assert [path.name for path in (out / "checkpoints").iterdir()] == [f"step-{steps}"]
    assert f"{steps} of 1000000" in (out / "report.html").read_text()


def test_a_signal_abandons_a_steps_rollouts(load, tmp_path):
    lines = []

    class Interrupted(Letters):
        def messages(self):
            if len(lines) == 3:
                os.kill(os.getpid(), signal.SIGTERM)
            return super().messages()

    with pytest.raises(SystemExit, match="143"):
        train(load(), tmp_path, RL, Interrupted(), on_step=lines.append)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-3"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_only_a_deliberate_second_ctrl_c_stops_at_once():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        interruption = Interruption()
        with interruption.held_back():
            for number in (signal.SIGINT, signal.SIGINT, signal.SIGTERM):
                signal.raise_signal(number)
            assert interruption.asked == signal.SIGINT
            time.sleep(0.5)
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_restart_keeps_the_schedule_with_two_updates_a_batch(load, tmp_path):
    options = replace(RL, decay="cosine", warmup_steps=1, passes=2, save_every=0)

    def stop(line):
        if line["step"] == 3:
            raise KeyboardInterrupt

    whole = train(load(), tmp_path / "whole", options)
    with pytest.raises(KeyboardInterrupt):
        train(load(), tmp_path / "parts", options, on_step=stop)
    resumed = []
    train(load(), tmp_path / "parts", replace(options, resume=True), on_step=resumed.append)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    assert [line["updates"] for line in whole] == [2] * 6
    rates = [0.01 * (1 + math.cos(math.pi * done / 5)) / 2 for done in (2, 3, 4)]
    assert [line["learning_rate"] for line in resumed] == pytest.approx(rates)


@pytest.mark.parametrize("name", ["checkpoints/step-6/checkpoint.json", "best/best.json"])
def test_a_checkpoint_of_another_format_is_refused(load, tmp_path, name):
    train(load(), tmp_path, SFT)
    (tmp_path / name).write_text('{"format": 2, "step": 6}')
    with pytest.raises(Error, match=f"{name} is .*not of format 1"):
        train(load(), tmp_path, replace(SFT, resume=True))


@pytest.mark.parametrize("name", ["episodes.jsonl", "options.toml", "report.html", "run.json"])
def test_a_run_replaces_no_file_of_the_users(load, tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(Error, match=f"{name} is of no run here"):
        train(load(), tmp_path, SFT)
    assert [file.read_text() for file in tmp_path.iterdir()] == ['{"mine": 1}']


def test_a_run_neither_replaces_nor_drops_an_adapter_unnoticed(load, tmp_path, caplog):
    model, options = load(), replace(SFT, steps=1)
    nybble.Learner(model).save(tmp_path / "kept" / "best")
    for out, cause in [("kept", "would be replaced"), ("kept/best", "is an adapter")]:
        with pytest.raises(Error, match=cause):
            train(load(), tmp_path / out, options)
    train(model, tmp_path / "run", options)
    assert "Starting a new adapter" in caplog.text


def test_two_runs_cannot_share_a_folder(load, tmp_path):
    def intrude(_):
        with pytest.raises(Error, match="another run is training"):
            train(load(), tmp_path, replace(SFT, steps=1, resume=True))

    assert len(train(load(), tmp_path, replace(SFT, steps=1), on_step=intrude)) == 1


@pytest.fixture
def spoiled(own_checkpoint):
    """Token 0's embedding is not a number."""
    file = own_checkpoint / "model.safetensors"
    data = bytearray(file.read_bytes())
    start = spans(data)["model.embed_tokens.weight"].start
    data[start : start + 4] = b"\xff" * 4
    file.write_bytes(data)
    return own_checkpoint


def test_a_step_that_is_not_finite_is_skipped(spoiled, load, tmp_path):
    good, bad = {"input_ids": [5, 6, 7]}, {"input_ids": [5, 0, 7]}
    data, out = write_rows(tmp_path / "rows.jsonl", [good, bad, good]), tmp_path / "run"
    done = run_cli("sft", spoiled, "--data", data, "--out", out, "--batch-size", 1, "--json")
    assert done.returncode == 0, done.stderr
    assert "in the forward pass of sequence 1" in done.stderr
    assert "model.layers.0" in done.stderr
    assert done.stdout == (out / "metrics.jsonl").read_text()
    lines = [json.loads(line, parse_constant=pytest.fail) for line in done.stdout.splitlines()]
    [skipped] = [line for line in lines if "skipped" in line]
    assert (skipped["loss"], skipped["gradient_norm"]) == (None, None)

    model = nybble.Model(spoiled)
    nybble.sft(model, [good, good], tmp_path / "clean", nybble.SftOptions(batch_size=1))
    assert runs.factors(out / "adapter") == runs.factors(tmp_path / "clean" / "adapter")


@pytest.mark.parametrize("steps", [2, 6])
def test_many_skipped_steps_end_the_run(spoiled, load, tmp_path, steps):
    options, out = replace(SFT, steps=steps, max_skipped=3), tmp_path / "run"
    with pytest.raises(Error, match=r"no step after step 0 has had a finite gradient.*forward"):
        nybble.sft(load(spoiled), [{"input_ids": [0, 1]}], out, options)
    assert len(read_rows(out / "metrics.jsonl")) == min(steps, 3)
    assert not (out / "adapter").exists()


def test_a_users_copies_among_the_checkpoints_stay(load, tmp_path):
    train(load(), tmp_path, replace(SFT, steps=2))
    folder = tmp_path / "checkpoints"
    shutil.copytree(folder / "step-2", folder / "step-2-keep")
    (folder / "step-2.tar").touch()
    train(load(), tmp_path, replace(SFT, steps=3, resume=True))
    assert {path.name for path in folder.iterdir()} == {"step-2-keep", "step-2.tar", "step-3"}
