"""Options from a TOML file, and the published recipe."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from runs import RL, ROWS, SFT, factors, outcome, train
from tiny import ROOT, read_rows, write_rows
from typer.testing import CliRunner

import nybble
from nybble import Error
from nybble.cli.commands import app


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def settings(out):
    return json.loads((out / "run.json").read_text())["settings"]


def test_flags_win_and_the_saved_options_repeat_the_run(checkpoint, tmp_path):
    data = write_rows(tmp_path / 'rows "é\\😀.jsonl', ROWS)
    file, first, second = tmp_path / "job.toml", tmp_path / "first", tmp_path / "second"
    file.write_text(
        f"model = '{checkpoint}'\ndata = '{data}'\nout = '{first}'\nthreads = 1\nsteps = 5\n"
        "learning-rate = 1e-2\nrank = 2\nrslora = true\ntargets = ['mlp', 'o_proj']\n"
        "recompute = false\noptimizer_state = 'bf16'\nalpha = 8\n",
        encoding="utf-8",
    )
    command("sft", "--steps", 2, "--config", file, "--no-rslora")
    expected = {"steps": 2, "learning_rate": 0.01, "rank": 2, "rslora": False, "alpha": 8}
    expected |= {"targets": ["mlp", "o_proj"], "recompute": False, "optimizer_state": "bf16"}
    assert settings(first) | expected == settings(first)

    command("sft", "--config", first / "options.toml", "--out", second, "--steps", 3)
    command("sft", "--config", first / "options.toml", "--resume", "--steps", 3)
    assert outcome(first) == outcome(second)


def test_a_run_from_python_goes_on_as_a_command(load, tmp_path):
    data, out = write_rows(tmp_path / "rows.jsonl", ROWS), tmp_path / "run"
    nybble.sft(load(), data, out, replace(SFT, steps=1))
    command("sft", "--config", out / "options.toml", "--data", data, "--resume", "--steps", 2)
    assert len(read_rows(out / "metrics.jsonl")) == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("learning_rat = 1", "learning_rat is not an option of sft; did you mean learning_rate"),
        ("samples = 4", "samples is not an option"),
        ("config = 'other.toml'", "config is not an option"),
        ("[sft]\nsteps = 1", "in no table"),
        ("steps = \n", "not valid TOML"),
        ("data = []", "data: it cannot be empty"),
        ("steps = true", "steps must be a string or a number"),
        ("rank = [1]", "rank must be a string or a number"),
        ("rslora = 'yes'", "rslora must be true or false"),
        ("steps = 1.5", "steps: 1.5 is not a whole number"),
        ("decay = 'steep'", "decay: .*'steep' is not one of"),
        ("save_every = 1\nsave-every = 2", "given twice"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, cause):
    (tmp_path / "job.toml").write_text(f"# steps = 1\n\n{text}")
    line = 4 if cause == "given twice" else 3
    with pytest.raises(Error, match=f"job.toml(:{line}: .*{cause}|: {cause}.*line {line})"):
        command("sft", "--config", tmp_path / "job.toml")


def test_a_file_from_windows_with_any_letter_case_and_a_tilde(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_rows(tmp_path / "rows.jsonl", ROWS)
    text = "Data = '~/rows.jsonl'\r\nOUT = '~/run'\r\nLearning-Rate = 0.5\r\n--steps = 1\r\n"
    (tmp_path / "JOB.TOML").write_bytes(text.encode("utf-16"))
    command("sft", checkpoint, "--threads", 1, "--config=~/JOB.TOML")
    assert settings(tmp_path / "run")["learning_rate"] == 0.5


def test_the_published_recipe_runs_on_a_tiny_mixture(checkpoint, tmp_path, monkeypatch):
    model = tmp_path / "model"
    model.mkdir()
    file = ROOT / "tests/fixtures/glm-modelopt-all/model/config.json"
    config = json.loads(file.read_text()) | {"vocab_size": 320, "max_position_embeddings": 2048}
    config.pop("quantization_config", None)
    (model / "config.json").write_text(json.dumps(config))
    nybble._core.write_random_checkpoint(model)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (model / name).write_bytes((checkpoint / name).read_bytes())
    nybble.quantize(model, tmp_path / "nvfp4")

    monkeypatch.chdir(tmp_path)
    recipe, small = ROOT / "examples" / "glm-5.2", ("nvfp4", "--steps", 1, "--threads", 1)
    command("demonstrate", "--env", "platformer", "--episodes", 1, "--out", "demonstrations.jsonl")
    command("sft", *small, "--config", recipe / "sft.toml", "--batch-size", 1)
    command(
        *("rl", *small, "--config", recipe / "grpo.toml"),
        *("--prompts", 1, "--samples", 2, "--reply-tokens", 2),
    )
    [line] = read_rows(tmp_path / "runs/glm-grpo/metrics.jsonl")
    assert line["logprob_gap"] == 0
    adapter = json.loads((tmp_path / "runs/glm-grpo/adapter/adapter_config.json").read_text())
    assert adapter["r"] == 64
    names = factors(tmp_path / "runs/glm-grpo/adapter")
    assert all(".mlp." in name for name in names)
    assert any(".experts." in name for name in names)
    command("rl", "--config", "runs/glm-grpo/options.toml", "--resume")


def test_a_run_resumes_after_its_warm_start_is_gone(load, checkpoint, tmp_path):
    data, start = write_rows(tmp_path / "rows.jsonl", ROWS), tmp_path / "start"
    nybble.sft(load(), data, start, replace(SFT, steps=1))
    job = ("sft", checkpoint, "--data", data, "--adapter", start, "--threads", 1)
    command(*job, "--out", tmp_path / "whole", "--steps", 2)
    command(*job, "--out", tmp_path / "parts", "--steps", 1)
    shutil.rmtree(start)
    command("sft", "--config", tmp_path / "parts" / "options.toml", "--resume", "--steps", 2)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_the_kl_term_follows_a_warm_start_that_has_moved(load, tmp_path):
    start, whole, parts = (tmp_path / name for name in ("start", "whole", "parts"))
    options = replace(RL, steps=2, kl=0.1)
    train(load(), start, replace(SFT, steps=1))
    train(load(adapter=start), whole, options)
    train(load(adapter=start), parts, replace(options, steps=1))
    moved, again = start.rename(tmp_path / "moved"), replace(options, resume=True)
    with pytest.raises(Error, match="give its new place as --adapter"):
        train(load(), parts, again)
    train(load(adapter=moved), parts, again)
    assert outcome(parts) == outcome(whole)
    assert len(train(load(), parts, replace(again, steps=3))) == 3  # The place is remembered.


@pytest.mark.parametrize(
    ("options", "idle"),
    [
        (replace(SFT, epochs=3), "--epochs"),
        (replace(RL, eval_every=1), "--eval-every"),
        (replace(RL, kl_to="base"), "--kl-to"),
        (replace(RL, overlong_penalty=2), "--overlong-penalty"),
        (replace(RL, kl=0.1, kl_to="base", overlong_tokens=2, overlong_penalty=2), None),
    ],
)
def test_an_option_with_no_effect_is_named(load, tmp_path, caplog, options, idle):
    train(load(), tmp_path, replace(options, steps=1))
    assert re.findall(r"Ignoring (\S+):", caplog.text) == ([idle] if idle else [])


def test_resuming_nothing_is_told(load, tmp_path, caplog):
    train(load(), tmp_path, replace(SFT, steps=1, resume=True))
    assert f"{tmp_path} has no checkpoint to resume" in caplog.text


def test_a_number_may_be_of_any_type_but_a_count_is_whole(load, tmp_path):
    numpys = {"batch_size": np.int64(2), "learning_rate": np.float32(0.5)}
    train(load(), tmp_path, replace(SFT, steps=1.0, rank=4.0, **numpys))
    assert "\nbatch_size = 2\n" in (tmp_path / "options.toml").read_text()
    with pytest.raises(Error, match=r"--steps must be a whole number, not 2\.5"):
        replace(SFT, steps=2.5)


def test_a_value_that_is_refused_later_is_traced_to_its_line(checkpoint, tmp_path):
    file = tmp_path / "job.toml"
    file.write_text("steps = 1\nlearning_rate = -1\n")
    job = ("sft", checkpoint, "--data", "rows.jsonl", "--out", tmp_path / "run", "--config", file)
    with pytest.raises(Error, match=r"not -1.0 \(--learning-rate is set at .*job\.toml:2\)"):
        command(*job)
    with pytest.raises(Error, match=r"not -2.0$"):
        command(*job, "--learning-rate=-2")
