"""Mistakes on the command line, which are refused before a weight is read."""

import json
import subprocess
import sys

import pytest
from tiny import write_json, write_rows
from typer.testing import CliRunner

import nybble
from nybble import Error
from nybble.cli.commands import app
from nybble.data.sets import Tokenization


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("sft MODEL --data ROWS --out=", "--out is empty"),
        ("generate MODEL --adapter EMPTY", "--adapter is empty"),
        ("sft MODEL --data nothing.csv --out run", "nothing.csv: no such file"),
        ("sft MODEL --data ROWS --eval-data broken.json --out run", "broken.json:1: not valid"),
        ("score MODEL --data broken.json", "broken.json:1: not valid"),
        ("verify MODEL --data broken.json", "broken.json:1: not valid"),
        ("sft MODEL --data ROWS --out broken.json/run", "broken.json is a file"),
        ("rl MODEL --env platformer --out broken.json", "broken.json is a file"),
        ("sft MODEL --data ROWS --out run --batch-size 2000000000", "--batch-size must be"),
        ("rl MODEL --env platformer --out run --prompts 9999 --samples 999", "--prompts times"),
        ("demonstrate --env platformer --out new --episodes 2000000000", "--episodes must be"),
        ("plan MODEL --tp 2000000000", "--tp must be"),
    ],
)
def test_a_mistake_does_not_wait_for_the_weights(
    own_checkpoint, tmp_path, monkeypatch, command, cause
):
    monkeypatch.chdir(tmp_path)
    (own_checkpoint / "model.safetensors").unlink()
    (tmp_path / "broken.json").write_text("{")
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "the sky"}])
    words = {"MODEL": str(own_checkpoint), "ROWS": str(rows), "EMPTY": ""}
    with pytest.raises(Error, match=cause):
        CliRunner().invoke(app, [words.get(w, w) for w in command.split()], catch_exceptions=False)
    assert {file.name for file in tmp_path.iterdir()} == {"copy", "broken.json", "rows.jsonl"}


@pytest.mark.parametrize("value", ["2048", -1, 1.5])
def test_a_dry_run_names_a_bad_size(own_checkpoint, value):
    write_json(own_checkpoint / "config.json", {"vocab_size": 9, "max_position_embeddings": value})
    with pytest.raises(Error, match=r"config\.json: max_position_embeddings is"):
        Tokenization(own_checkpoint)


def test_closed_streams_are_no_error(checkpoint):
    script = '"$0" -m nybble generate "$1" --device cpu --threads 1 <&- >&-'
    result = subprocess.run(["sh", "-c", script, sys.executable, checkpoint], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


def test_a_prompt_may_be_piped_in_utf_16(checkpoint, load):
    command = [sys.executable, "-m", "nybble", "generate", checkpoint, "--prompt", "-", "--json"]
    command += ["--device", "cpu", "--threads", "1", "--max-tokens", "4"]
    result = subprocess.run(command, input="é\r\n空".encode("utf-16"), capture_output=True)
    expected = load().generate("é\n空", nybble.Sampling(max_tokens=4))
    assert json.loads(result.stdout)["logprobs"] == expected.logprobs


def test_an_unforeseen_error_shows_its_traceback_on_request(monkeypatch):
    program = "import nybble.cli as cli; cli.app = lambda prog_name: 1 / 0; cli.main()"
    for request in ("", "1"):
        monkeypatch.setenv("NYBBLE_TRACEBACK", request)
        result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        assert result.returncode == 1
        assert "ZeroDivisionError" in result.stderr
        assert ("Traceback" in result.stderr) == bool(request)
