import json
import math
import subprocess
import sys

import pytest
from tiny import ROOT, read_rows, run_cli, write_json, write_rows

import nybble

CPU = ("--device", "cpu", "--threads", 1)
SHORT_GAMES = ("--reply-tokens", 2, "--length", 48)


def json_lines(*arguments):
    result = run_cli(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_inspect(checkpoint):
    assert json_lines("inspect", checkpoint) == [nybble.inspect(checkpoint)]
    assert "llama" in run_cli("inspect", checkpoint).stdout


def test_inspect_fails_on_a_checkpoint_that_would_not_load(own_checkpoint):
    config = json.loads((own_checkpoint / "config.json").read_text())
    write_json(own_checkpoint / "config.json", config | {"num_hidden_layers": 3})
    result = run_cli("inspect", own_checkpoint)
    assert result.returncode == 1
    assert "model.layers.2" in result.stderr


def test_generate(checkpoint, load):
    arguments = ("generate", checkpoint, *CPU, "--prompt", "hi", "--max-tokens", 9)
    sampling = nybble.Sampling(max_tokens=9, temperature=0.8)
    [line] = json_lines(*arguments, "--temperature", 0.8, "--seed", 4)
    assert line == vars(load().generate("hi", sampling, seed=4))
    greedy = load().generate("hi", nybble.Sampling(max_tokens=9))
    assert run_cli(*arguments).stdout.splitlines() == f"{greedy.text}\n".splitlines()


def test_text_that_the_terminal_cannot_encode_is_escaped(checkpoint, load, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    text = load().generate("hi", nybble.Sampling(max_tokens=20)).text
    assert not text.isascii()
    shown = run_cli("generate", checkpoint, *CPU, "--prompt", "hi", "--max-tokens", 20).stdout
    assert (
        shown.splitlines() == f"{text}\n".encode("ascii", "backslashreplace").decode().splitlines()
    )


def test_score_and_perplexity(checkpoint, load, tmp_path):
    rows = [[1, 2, 3, 4], [5], [6, 7]]
    data = write_rows(tmp_path / "rows.jsonl", [{"input_ids": row} for row in rows])
    arguments = (checkpoint, *CPU, "--precision", "f32", "--data", data)
    model = load(precision="f32")
    expected = model.score(rows)
    assert json_lines("score", *arguments) == [
        {"logprobs": logprobs, "weight_bytes": model.core.weight_bytes} for logprobs in expected
    ]
    [line] = json_lines("eval", *arguments, "--task", "perplexity")
    assert line["tokens"] == 4
    assert line["perplexity"] == pytest.approx(math.exp(-sum(map(sum, expected)) / 4))


def test_the_whole_loop(checkpoint, tmp_path):
    model, data, sft, rl = (tmp_path / name for name in ("model", "play.jsonl", "sft", "rl"))
    assert len(json_lines("quantize", checkpoint, "--out", model, "--also", "o_proj")) == 1
    [counts] = json_lines("demonstrate", "--env", "platformer", "--out", data, "--episodes", 1)
    assert counts["rows"] == len(read_rows(data))

    train = ("sft", model, *CPU, "--data", data, "--out", sft, "--batch-size", 1)
    train += ("--targets", "mlp,o_proj", "--eval-data", data)
    lines = json_lines(*train, "--steps", 2) + json_lines(*train, "--steps", 3, "--resume")
    assert lines == read_rows(sft / "metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3]
    assert lines[-1]["eval_loss"] < lines[0]["initial_eval_loss"]

    [line] = json_lines(
        *("rl", model, *CPU, *SHORT_GAMES, "--env", "platformer", "--adapter", sft / "adapter"),
        *("--out", rl, "--steps", 1, "--prompts", 1, "--samples", 2),
    )
    assert {"step", "loss", "reward"} <= line.keys()
    assert line["logprob_gap"] == 0
    [line] = json_lines(
        *("eval", model, *CPU, *SHORT_GAMES, "--task", "platformer"),
        *("--adapter", rl / "adapter", "--episodes", 2),
    )
    assert (line["flag_rate"], line["episodes"]) == (0, 2)


def test_a_repeated_list_flag_adds_to_the_list(checkpoint, tmp_path):
    [report] = json_lines(
        "quantize", checkpoint, "--out", tmp_path / "model", "--also", "lm_head", "--also", "o_proj"
    )
    assert "head" in [part["role"] for part in report["parts"]]
    data = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2]}])
    targets = ("--targets", "q_proj,k_proj", "--targets", "o_proj")
    json_lines("sft", checkpoint, *CPU, "--data", data, "--out", tmp_path / "run", *targets)
    config = json.loads((tmp_path / "run" / "adapter" / "adapter_config.json").read_text())
    assert config["target_modules"] == ["k_proj", "o_proj", "q_proj"]


def test_the_version_is_the_projects():
    name, version = run_cli("--version").stdout.split()
    assert f"project({name} VERSION {version} " in (ROOT / "CMakeLists.txt").read_text()


def test_lost_rows_are_shown(checkpoint, tmp_path):
    rows = [{"input_ids": [1] * 9}, {"input_ids": [1]}]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    result = run_cli("sft", checkpoint, *CPU, "--data", data, "--out", tmp_path, "--max-length", 4)
    assert "1 truncated, 1 skipped" in result.stderr
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("inspect ./[red]x[/bold]:smile:", "./[red]x[/bold]:smile:: no such folder"),
        ("inspect \x1b[2J", "\ufffd[2J"),
        ("inspect EMPTY", "config.json"),
        ("score MODEL --data EMPTY", "is a folder"),
        ("score MODEL --data nothing.jsonl", "nothing.jsonl: no such file"),
        ("generate MODEL --prompt hi --adapter EMPTY", "adapter_config.json"),
        ("generate MODEL --prompt hi --max-tokens 99999999999999999999", "--max-tokens"),
        ("generate MODEL --prompt hi --temperature -1", "temperature"),
        ("sft MODEL --data x --out EMPTY --learning-rate nan", "--learning-rate"),
        ("rl MODEL --env platformer --out EMPTY --samples 1", "--samples"),
        ("rl MODEL --env platformer --out EMPTY --targets no_proj", "no_proj"),
        ("rl MODEL --env platformer --out /dev/null/run", "/dev/null is a file"),
        ("rl MODEL --env chess --out EMPTY", "platformer"),
        ("eval MODEL --task perplexity", "--data"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(checkpoint, tmp_path, command, cause):
    places = {"MODEL": checkpoint, "EMPTY": tmp_path}
    result = run_cli(*(places.get(word, word) for word in command.split()), "--json")
    assert result.returncode in (1, 2)
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
    assert (result.stdout, list(tmp_path.iterdir())) == ("", [])


def test_running_a_model_never_imports_torch(checkpoint):
    program = (
        "import sys, nybble, nybble.cli;"
        "nybble.Model(sys.argv[1], threads=1).generate('hi', nybble.Sampling(max_tokens=1));"
        "sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", program, checkpoint]).returncode == 0
