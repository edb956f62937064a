import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from tiny import ROOT, run_cli, shared, write_json, write_rows
from typer.testing import CliRunner

import nybble
from nybble import Error, PlanOptions, _core
from nybble.cli.commands import app


def plan(name, **options):
    return nybble.plan(name, PlanOptions(**options))


def configs_of(checkpoint, folder):
    folder.mkdir()
    for file in checkpoint.glob("*config.json"):
        shutil.copy(file, folder)
    return folder


@pytest.mark.parametrize(
    ("name", "size", "tensors"),
    [
        ("GLM-5.2", 1_506_659_919_872, 59_585),
        ("GLM-5.2-FP8", 755_617_140_416, 118_629),
        ("GLM-5.2-NVFP4", 464_795_267_072, 232_385),
    ],
)
def test_the_published_checkpoints_to_the_byte(name, size, tensors):
    report = plan(shared(f"models/{name}"), job="serve", gpus="16xB200", tp=8, ep=8)
    assert (report["checkpoint_bytes"], report["checkpoint_tensors"]) == (size, tensors)


@pytest.mark.parametrize("form", ["modelopt", "compressed-tensors"])
def test_the_config_gives_the_size_of_what_quantize_writes(checkpoint, tmp_path, form):
    out = tmp_path / "out"
    assert run_cli("quantize", checkpoint, "--out", out, "--format", form).returncode == 0
    stored = 0
    for file in out.glob("*.safetensors"):
        content = file.read_bytes()
        stored += len(content) - 8 - int.from_bytes(content[:8], "little")
    assert plan(configs_of(out, tmp_path / "configs"))["checkpoint_bytes"] == stored
    assert plan(out)["checkpoint_bytes"] == stored


def test_glm_streams_on_one_gpu_and_is_resident_on_eight():
    model = shared("models/GLM-5.2-NVFP4")
    one = plan(model, gpus="1xH100", shared_outer=True, ram="1TB")
    assert (one["fits_resident"], one["fits_streamed"], one["resident_gpus"]) == (False, True, 8)
    assert one["peak_bytes"] == sum(one["gpu_memory"].values()) < one["usable_bytes"]
    short = plan(model, gpus="1xH100", shared_outer=True, ram="128GB")
    assert short["host_bytes"] <= 128e9
    assert short["bottleneck"] == "disk"
    assert short["tokens_per_second"] < one["tokens_per_second"]

    eight = plan(model, gpus="8xH100", tp=8, ep=8)
    assert (eight["fits_resident"], eight["streamed"]) == (True, False)
    assert eight["gpu_memory"]["weights"] == pytest.approx(58e9, rel=0.01)
    spread = plan(model, gpus="8xH200", job="serve", tp=1, ep=8)
    assert spread["gpu_memory"]["weights"] == pytest.approx(88e9, rel=0.01)


def test_the_published_recipe_fits_eight_h100s():
    model = shared("models/GLM-5.2-NVFP4")
    recipe = {"gpus": "8xH100", "tp": 4, "ep": 4, "etp": 2, "rank": 64, "targets": ("mlp",)}
    chosen = plan(model, **recipe, max_length=8192)
    assert (chosen["fits_resident"], chosen["tight"]) == (True, False)
    offload = ("activations", "gradients", "optimizer")
    measured = plan(model, **recipe, max_length=8193, batch_size=2, offload=offload)
    assert (measured["fits_resident"], measured["tight"]) == (True, True)
    assert not plan(model, **recipe, offload=("none",))["fits_resident"]


def test_unified_memory_streams_from_the_disk():
    report = plan(shared("models/GLM-5.2-NVFP4"), gpus="GB10", job="serve")
    assert (report["fits_resident"], report["bottleneck"]) == (False, "disk")
    assert not any(report["host_memory"].values())


@pytest.mark.parametrize("job", ["sft", "rl", "serve"])
@pytest.mark.parametrize("count", [1, 2])
def test_every_gpu_has_a_speed_for_every_job(divisible, job, count):
    with pytest.raises(Error) as refusal:
        plan(divisible, gpus="unknown")
    for gpu in str(refusal.value).split(" from ")[1].split(", "):
        report = plan(divisible, gpus=f"{count}x{gpu}", job=job)
        assert report["tokens_per_second"] > 0, gpu
        assert sum(report["seconds_by_limit"].values()) == pytest.approx(report["step_seconds"])


def test_twelve_gpus_are_two_machines_of_six(divisible):
    six, twelve = (plan(divisible, gpus=f"{count}xH100", tp=1, ep=1) for count in (6, 12))
    assert (twelve["machines"], twelve["host_bytes"]) == (2, six["host_bytes"])


def test_a_server_streams_weights_that_would_leave_no_room_for_its_cache():
    report = plan(shared("models/GLM-4.7-Flash"), gpus="2xRTX5090", job="serve")
    assert report["fits_resident"]
    assert report["streamed"]


def test_a_far_faster_plan_with_smaller_moments_is_named():
    printed = run_cli("plan", shared("models/GLM-5.2-NVFP4"), "--ram", "128GB").stdout
    assert "With --optimizer-state bf16, the plan is for" in printed


def test_long_streamed_episodes_are_priced():
    report = plan(shared("models/GLM-5.2-NVFP4"), job="rl", shared_outer=True, reply_tokens=32)
    seconds = [row["step_seconds"] for row in report["episodes"]]
    assert report["bottleneck"] == "host_link"
    assert seconds == sorted(seconds)
    assert seconds[0] == pytest.approx(report["step_seconds"])
    assert seconds[2] > 30 * seconds[0]


def test_what_does_not_fit_says_why(checkpoint, tmp_path):
    report = plan(configs_of(checkpoint, tmp_path / "configs"), disk="1KB")
    assert (report["fits_resident"], report["fits_streamed"]) == (False, False)
    assert "of disk" in report["resident_obstacle"]
    assert report["command"] is None
    assert "host memory" in plan(checkpoint, ram="1GB")["streamed_obstacle"]


@pytest.mark.parametrize("given", [(), ("--weight-memory", "50KB", "--max-length", 64)])
def test_the_printed_command_runs(checkpoint, tmp_path, given):
    result = run_cli("plan", checkpoint, "--job", "sft", "--rank", 2, *given)
    assert result.returncode == 0, result.stderr
    assert "resident: fits" in result.stdout
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 3]}])
    places = {"FILE": rows, "DIR": tmp_path / "run"}
    words = [places.get(word, word) for word in shlex.split(result.stdout.splitlines()[-1])]
    result = run_cli(*words[1:], "--steps", 1, "--device", "cpu", "--threads", 1)
    assert result.returncode == 0, result.stderr

    saved = plan(checkpoint, adapter=str(tmp_path / "run"))
    assert saved["adapter_parameters"] == plan(checkpoint, rank=2)["adapter_parameters"]

    other = configs_of(checkpoint, tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    write_json(other / "config.json", config | {"hidden_size": 2 * config["hidden_size"]})
    with pytest.raises(Error, match="is for another model"):
        plan(other, adapter=str(tmp_path / "run"))
    result = run_cli("score", other, "--data", rows, "--adapter", tmp_path / "run")
    assert "is for another model" in result.stderr


def test_a_name_fetches_only_configs(checkpoint, tmp_path, monkeypatch):
    def download(name, allow_patterns, revision):
        assert set(allow_patterns) == {"config.json", "hf_quant_config.json"}
        return str(configs_of(checkpoint, tmp_path / "hub"))

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert plan("owner/model")["checkpoint_bytes"] == plan(checkpoint)["checkpoint_bytes"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": "8xV100"}, "unknown GPU 'V100'.*A100"),
        ({"gpus": "0xH100"}, "from 1 to"),
        ({"gpus": "9xH100"}, "do not divide among 2 machines: plan for 8 or 10"),
        ({"job": "rl", "samples": 1}, "--samples must be at least 2"),
        ({"ram": "lots"}, "--ram takes a size"),
        ({"job": "serve", "rank": 8}, "--rank is not an option of --job serve"),
        ({"max_length": 4096}, "max_position_embeddings"),
        ({"batch_size": 0}, "must be from 1"),
        ({"targets": ("nothing",)}, "matches no linear layer"),
        ({"gpus": "4xH100", "tp": 4}, "One that can is"),
    ],
)
def test_bad_input_is_named(checkpoint, options, message):
    with pytest.raises(Error, match=message):
        plan(checkpoint, **options)


def test_the_plan_agrees_with_what_an_h100_measured():
    bench = ROOT / "bench"
    command = [bench / "planning.py", "--measured", bench / "planning.jsonl", "--json"]
    output = subprocess.check_output([sys.executable, *command], text=True)
    rows = [json.loads(line) for line in output.splitlines()]
    assert sum(not row["fitted"] for row in rows) >= 6
    assert [row for row in rows if abs(row["memory_error"]) > 0.1] == []
    known_miss = "Qwen3-30B-A3B, 4 layers, sft on 16 x 256, rank 8 on experts"  # in the docs
    assert {row["job"] for row in rows if abs(row["speed_error"]) > 0.25} <= {known_miss}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"sft {{data}} {{out}} --rank {2**30}", "this job needs at least.*Lower --rank"),
        (f"rl --env platformer {{out}} --rank {2**30}", "this job needs at least.*Lower --rank"),
        (f"distill {{data}} {{out}} --teacher . --train lora --rank {2**30}", "needs at least"),
        ("distill {data} {out} --teacher . --weight-memory 1KB", "give at least"),
        ("merge {data} {out} --adapter . --weight-memory 1KB", "give at least"),
        ("quantize {data} {out} --tp 3 --weight-memory 1KB", "give at least"),
        ("prune {data} {out} --keep 2 --weight-memory 1KB", "give at least"),
        ("score {data} --weight-memory 1KB", "give at least"),
        ("eval --task platformer --weight-memory 1KB", "give at least"),
        ("verify --weight-memory 1KB", "give at least"),
        ("generate --prompt go --tp 3", "One that can is"),
        ("serve --port 0 --pp-size 3", "One that can is"),
        ("serve --port 0 --tool-call-parser other", "no tool-call parser named"),
        ("serve --port 0 --adapter-root absent", "absent is not a folder"),
        ("serve --port 0 --lora-paths a=absent", "absent: no such folder"),
    ],
)
def test_a_job_that_cannot_run_fails_before_it_looks_for_weights(
    checkpoint, tmp_path, monkeypatch, line, message
):
    monkeypatch.chdir(configs_of(checkpoint, tmp_path / "configs"))
    write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 3]}])
    command, *flags = line.format(data="--data ../rows.jsonl", out="--out ../run").split()
    result = CliRunner().invoke(app, [command, ".", *flags, "--device", "cpu"])
    assert re.search(message, str(result.exception))


def test_score_judges_by_its_longest_row(checkpoint, tmp_path):
    folder = configs_of(checkpoint, tmp_path / "wide")
    config = json.loads((folder / "config.json").read_text())
    wide = {"max_position_embeddings": 2**20, "intermediate_size": 2**20}
    write_json(folder / "config.json", config | wide)

    def refusal(length):
        rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1] * n} for n in (2, length)])
        command = ["score", str(folder), "--data", str(rows), "--device", "cpu"]
        return str(CliRunner().invoke(app, command).exception)

    assert "safetensors" in refusal(3)
    assert "Use shorter sequences" in refusal(2**19)


def test_a_generous_max_length_refuses_nothing(checkpoint, tmp_path):
    folder = configs_of(checkpoint, tmp_path / "long")
    config = json.loads((folder / "config.json").read_text())
    wide = {"max_position_embeddings": 2**24, "intermediate_size": 2**16, "num_hidden_layers": 1}
    write_json(folder / "config.json", config | wide)
    _core.write_random_checkpoint(folder)
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 3]}])
    flags = ("--max-length", 2**24, "--rank", 1, "--device", "cpu", "--threads", 1)
    result = run_cli("sft", folder, "--data", rows, "--out", tmp_path / "run", *flags)
    assert result.returncode == 0, result.stderr
    assert "may need" not in result.stderr


def test_a_download_that_the_disk_cannot_hold_never_starts(checkpoint, tmp_path, monkeypatch):
    def download(name, allow_patterns, revision):
        assert "big.safetensors" not in allow_patterns
        shutil.copy(checkpoint / "config.json", tmp_path)
        index = {"metadata": {"total_size": 2**60}, "weight_map": {"x": "big.safetensors"}}
        write_json(tmp_path / "model.safetensors.index.json", index)
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(Error, match="HF_HOME"):
        nybble.Model("owner/model")
