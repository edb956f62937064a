import json
import random
import signal
import struct
import subprocess
import sys

import pytest
from tiny import run_cli, write_rows

import nybble
from nybble import Error, QuantizeOptions

CPU = {"device": "cpu", "threads": 1}
FLAGS = ("--device", "cpu", "--threads", 1)


def token_rows(count, seed=0):
    tokens = random.Random(seed)
    return [{"input_ids": tokens.choices(range(12), k=30)} for _ in range(count)]


def tensors(folder):
    """Each tensor's bytes, and where they start in the file."""
    content = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    header.pop("__metadata__", None)
    places = {name: [start + at for at in entry["data_offsets"]] for name, entry in header.items()}
    return {name: (content[begin:end], begin) for name, (begin, end) in places.items()}


def weights(folder):
    return {name: value for name, (value, _) in tensors(folder).items() if "input_" not in name}


def test_the_command_takes_several_sources_and_reports_on_held_out_rows(checkpoint, tmp_path):
    ids = write_rows(tmp_path / "ids.jsonl", token_rows(30))
    (text := tmp_path / "story.txt").write_text("".join(f"run {n} right. " for n in range(99)))
    arguments = (
        "--data",
        ids,
        "--data",
        text,
        "--samples",
        12,
        "--max-length",
        24,
        "--held-out",
        4,
    )
    result = run_cli("quantize", checkpoint, "--out", tmp_path / "o", *arguments, *FLAGS, "--json")
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert [(row["rows"], row["sequences"]) for row in summary["data"]] == [(30, 6), (1, 6)]
    assert summary["input_scales"] == {"measured": 14, "kept": 0, "estimated": 0}
    assert all(row["limit"] >= 1.25 * row["largest"] > 0 for row in summary["inputs"])
    assert 0 < summary["held_out"]["kl"] < 0.5

    refused = run_cli("quantize", checkpoint, "--out", tmp_path / "other", "--samples", 12)
    assert (refused.returncode, "--samples needs --data" in refused.stderr) == (1, True)
    refused = run_cli("quantize", checkpoint, "--out", tmp_path / "other", "--adapter", "lora")
    assert (refused.returncode, "nybble merge" in refused.stderr) == (1, True)


@pytest.mark.parametrize("already_nvfp4", [False, True])
def test_data_can_set_the_input_scales_alone(checkpoint, tmp_path, already_nvfp4):
    nybble.quantize(checkpoint, tmp_path / "plain", options=QuantizeOptions(scales="modelopt"))
    source = tmp_path / "plain" if already_nvfp4 else checkpoint
    options = QuantizeOptions(scales="search" if already_nvfp4 else "modelopt")
    summary = nybble.quantize(source, tmp_path / "out", token_rows(9), options, **CPU)
    assert summary["input_scales"]["measured"] == 14
    assert weights(tmp_path / "out") == weights(tmp_path / "plain")


def test_a_killed_run_goes_on(checkpoint, tmp_path):
    data, out = write_rows(tmp_path / "rows.jsonl", token_rows(8)), tmp_path / "out"
    options = QuantizeOptions(held_out=0, samples=8)
    script = f"""
import os, sys
from nybble import QuantizeOptions, quantize
kill = lambda stage, done, total: done == total and os.kill(os.getpid(), 9)
quantize(*sys.argv[1:], {options!r}, on_stage=kill, **{CPU!r})
"""
    killed = subprocess.run([sys.executable, "-c", script, checkpoint, out, data])
    assert killed.returncode == -signal.SIGKILL
    assert not (out / "config.json").exists()
    told = set()
    nybble.quantize(checkpoint, out, data, options, on_stage=lambda *at: told.add(at), **CPU)
    assert told == {("quantizing", 0, 1), ("quantizing", 480, 480)}
    nybble.quantize(checkpoint, tmp_path / "whole", data, options, **CPU)
    assert tensors(tmp_path / "out") == tensors(tmp_path / "whole")


def test_a_run_stopped_in_its_comparison_repeats_only_that(checkpoint, tmp_path):
    out, options = tmp_path / "out", {"data": token_rows(9), **CPU}

    def stop_once_whole(*_):
        if (out / "config.json").exists():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        nybble.quantize(checkpoint, out, on_stage=stop_once_whole, **options)
    with pytest.raises(Error, match="already holds"):
        nybble.quantize(checkpoint, out, options=QuantizeOptions(span=16), **options)
    finished = nybble.quantize(checkpoint, out, **options)
    whole = nybble.quantize(checkpoint, tmp_path / "whole", **options)
    assert finished | {"report": ""} == whole | {"report": ""}
    assert not (out / "nybble-summary.json").exists()


def test_a_damaged_weight_is_not_calibrated_around(own_checkpoint, tmp_path):
    _, place = tensors(own_checkpoint)["model.layers.0.self_attn.o_proj.weight"]
    with (own_checkpoint / "model.safetensors").open("r+b") as file:
        file.seek(place)
        file.write(b"\xff" * 4)
    with pytest.raises(Error, match=r"inputs of model.layers.0.mlp.gate_proj are not finite"):
        nybble.quantize(own_checkpoint, tmp_path / "out", data=token_rows(4), **CPU)
    with pytest.raises(Error, match="multiple of 16, not 20"):
        nybble.quantize(
            own_checkpoint, tmp_path / "out", token_rows(4), QuantizeOptions(span=20), **CPU
        )


def test_commands_run_w4a4_and_report_saturation_by_layer(checkpoint, tmp_path):
    out, module = tmp_path / "out", "model.layers.1.mlp.down_proj"
    nybble.quantize(checkpoint, out, token_rows(9), QuantizeOptions(held_out=0), **CPU)
    value, place = tensors(out)[f"{module}.input_scale"]
    with (out / "model.safetensors").open("r+b") as file:
        file.seek(place)
        file.write(struct.pack("f", struct.unpack("f", value)[0] / 200))
    rows = token_rows(2)
    data = ("--data", write_rows(tmp_path / "rows.jsonl", rows))

    def last_line(command, *arguments):
        result = run_cli(command, out, *arguments, "--activations", "nvfp4", *FLAGS, "--json")
        assert f"saturated in 1 of 14 layers\n  {module}: " in result.stderr
        line = json.loads(result.stdout.splitlines()[-1])
        assert [layer["module"] for layer in line["saturation"] if layer["saturated"]] == [module]
        return line

    rounding = nybble.Model(out, activations="nvfp4", **CPU)
    assert [last_line("score", *data)["logprobs"]] == rounding.score([rows[1]["input_ids"]])
    assert last_line("eval", "--task", "kl", "--against", out, *data)["kl"] > 0
    assert last_line("generate", "--prompt", "run", "--max-tokens", 3)["tokens"]


def test_nvfp4_activations_name_what_they_lack(checkpoint, tmp_path):
    with pytest.raises(Error, match="has no NVFP4 layer"):
        nybble.Model(checkpoint, activations="nvfp4", **CPU)
    nybble.quantize(checkpoint, tmp_path / "weights", options=QuantizeOptions(weight_only=True))
    with pytest.raises(Error, match=r"layers.0.self_attn.q_proj.input_global_scale is missing"):
        nybble.Model(tmp_path / "weights", activations="nvfp4", **CPU)
