import json
import random
import resource
import shutil
import subprocess
import sys

import pytest
from tiny import read_rows, run_cli, write_json, write_rows

import nybble
from nybble import DistillOptions, Error, _core
from nybble.memory import parse_size

ON_CPU = {"device": "cpu", "threads": 1}
DRAW = random.Random(1)
ROWS = [{"input_ids": DRAW.choices(range(64), k=DRAW.randint(5, 24))} for _ in range(20)]
MIXTURE = {
    "model_type": "qwen3_moe",
    "vocab_size": 64,
    "hidden_size": 32,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 6,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
}


def write_mixture(folder, **changes):
    folder.mkdir()
    write_json(folder / "config.json", MIXTURE | changes)
    _core.write_random_checkpoint(folder, seed=1)
    return folder


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    root = tmp_path_factory.mktemp("streamed")
    nybble.quantize(write_mixture(root / "dense"), root / "packed")
    return root / "packed"


@pytest.mark.parametrize(
    ("text", "size"),
    [("60GB", 60 * 10**9), ("512MiB", 2**29), ("1.5 kb", 1500), ("77", 77), (9, 9), ("auto", None)],
)
def test_sizes(text, size):
    assert parse_size(text, "--weight-memory") == size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_memory": "lots"}, "--weight-memory takes a size"),
        ({"host_memory": "-1GB"}, "--host-memory takes a size"),
        ({"weight_memory": "1kB"}, r"give at least \d+KiB"),
        ({"offload": ["none", "adapter"]}, "--offload takes none, or"),
    ],
)
def test_bad_options_are_named(packed, options, message):
    with pytest.raises(Error, match=message):
        nybble.Model(packed, **ON_CPU, **options)


def test_score_reports_what_it_held(packed, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    resident, streamed = (
        json_lines(run_cli("score", packed, "--data", data, "--json", "--device", "cpu", *flags))
        for flags in ((), ("--weight-memory", "40kB"))
    )
    assert [row["logprobs"] for row in streamed] == [row["logprobs"] for row in resident]
    assert streamed[0]["weight_bytes"] <= 40_000 < resident[0]["weight_bytes"] / 2


@pytest.mark.parametrize(
    "line",
    [
        "rl --env reward.py --reply-tokens 3 --steps 2 --prompts 1 --samples 4 --kl 1 --rank 2",
        "eval --task loops --max-tokens 4",
    ],
    ids=["rl", "eval"],
)
def test_commands_that_generate_give_the_same_within_a_bound(
    divisible, tmp_path, monkeypatch, line
):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "go"}])
    (tmp_path / "reward.py").write_text("def reward(completion): return sum(completion.encode())")

    def results(out, *flags):
        common = ("--data", "rows.jsonl", "--out", out, "--device", "cpu", "--threads", 1)
        json_lines(run_cli(*line.split(), divisible, *common, *flags, "--json"))
        written = tmp_path / out
        return weights_of(written / "adapter") if written.is_dir() else read_rows(written)

    assert results("streamed", "--weight-memory", "300kB") == results("resident") != []


def test_a_model_that_leaves_experts_to_the_cpu_generates_but_does_not_train(packed):
    helped = nybble.Model(packed, weight_memory="60kB", cpu_experts=True, **ON_CPU)
    prompt, sampling = ROWS[0]["input_ids"], nybble.Sampling(max_tokens=8)
    expected = nybble.Model(packed, **ON_CPU).generate(prompt, sampling)
    assert helped.generate(prompt, sampling) == expected  # Here both sides are the CPU.
    with pytest.raises(Error, match="cannot be trained"):
        _core.Trainer(helped.core, _core.Adapter.create(helped.core))


def test_the_benchmarks_pass_their_checks_in_miniature():
    parts = ["streamed-train", "streamed-rl", "streamed-decode"]
    small = ("--miniature", "--layers", 8, "--tokens", 2, "--context", 8, "--device", "cpu")
    lines = json_lines(run_cli("bench", *parts, *small, "--threads", 1, "--json"))
    assert [line["part"] for line in lines] == parts
    assert all(line["correct"] and line["fetched_gb"] > 0 for line in lines)


def test_the_decoding_benchmark_can_leave_experts_to_the_cpu():
    small = ("--miniature", "--layers", 8, "--tokens", 2, "--context", 8, "--threads", 1)
    (line,) = json_lines(run_cli("bench", "streamed-decode", *small, "--cpu-experts", "--json"))
    assert line["correct"]
    assert line["on_cpu_gb"] > 0


def json_lines(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def weights_of(folder):
    return [file.read_bytes() for file in sorted(folder.glob("*.safetensors"))]


def test_compression_gives_the_same_files(packed, tmp_path):
    def compressed(out, **memory):
        options = ON_CPU | memory
        nybble.quantize(packed.parent / "dense", out / "calibrated", data=ROWS, **options)
        nybble.prune(packed, out / "pruned", 4, ROWS, **options)
        for train in ("router", "lora"):
            steps = DistillOptions(train=train, steps=2, rank=4, batch_tokens=40, held_out=4)
            report = nybble.distill(out / "pruned", packed, ROWS, out / train, steps, **options)
        folders = ("calibrated", "pruned", "router", "lora")
        return [weights_of(out / name) for name in folders], report

    files, report = compressed(tmp_path / "streamed", weight_memory="80kB")
    assert files == compressed(tmp_path / "resident")[0]
    assert report["teacher_bytes"] + report["student_bytes"] <= 80_000
    with pytest.raises(Error, match="give at least"):
        nybble.prune(packed, tmp_path / "refused", 4, ROWS, weight_memory="1kB", **ON_CPU)


def test_the_two_models_of_kl_share_the_bound(packed, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    flags = ("--against", packed.parent / "dense", "--data", rows, "--weight-memory", "2kB")
    assert "leaves a model 1000 bytes" in run_cli("eval", packed, "--task", "kl", *flags).stderr


def test_a_damaged_scale_is_named_when_it_is_reached_and_every_time(packed, tmp_path):
    folder = shutil.copytree(packed, tmp_path / "damaged")
    header, start, data = read_safetensors(folder / "model.safetensors")
    name = "model.layers.4.mlp.experts.0.up_proj.weight_scale"
    data[start + header[name]["data_offsets"][0]] = 0x7F
    (folder / "model.safetensors").write_bytes(data)
    model = nybble.Model(folder, weight_memory="60kB", **ON_CPU)
    for _ in range(2):
        with pytest.raises(Error, match=name):
            model.score([row["input_ids"] for row in ROWS])


def read_safetensors(file):
    data = bytearray(file.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    return header, start, data


def deepen(folder, layers):
    """Gives a model of one layer that many, each with the first one's values rotated."""
    header, start, data = read_safetensors(folder / "model.safetensors")
    plan, end = {}, 0
    for name, entry in header.items():
        first, last = entry["data_offsets"]
        for layer in range(layers if ".layers." in name else 1):
            placed = entry | {"data_offsets": [end, end := end + last - first]}
            plan[name.replace(".layers.0.", f".layers.{layer}.")] = placed, first, last, 2 * layer
    text = json.dumps({name: placed for name, (placed, *_) in plan.items()}).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, first, last, turn in plan.values():
            stored = data[start + first : start + last]
            file.write(stored[turn:] + stored[:turn])
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"num_hidden_layers": layers})


REPORT_PEAK = """
import atexit, runpy, sys
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
runpy.run_module("nybble", run_name="__main__")
"""


def run_within(limit, *arguments):
    """The kernel refuses memory beyond the limit. Mapped files escape that, so the peak of all
    resident pages is checked too."""
    result = subprocess.run(
        [sys.executable, "-c", REPORT_PEAK, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=300,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (limit, limit)),
    )
    assert int(result.stderr.split("VmHWM:")[1].split()[0]) * 1024 <= limit
    return result


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory limits")
def test_a_checkpoint_four_times_the_memory_limit_trains_and_scores(tmp_path):
    limit = 200_000_000
    sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 8}
    model = write_mixture(tmp_path / "large", num_hidden_layers=1, initializer_range=0.02, **sizes)
    deepen(model, 58)
    assert (model / "model.safetensors").stat().st_size >= 4 * limit
    data = write_rows(tmp_path / "rows.jsonl", ROWS[:3])

    def results(run, out, *flags):
        common = (model, "--data", data, "--json", "--device", "cpu", "--threads", 2, *flags)
        shape = ("--rank", 2, "--targets", "o_proj", "--batch-tokens", 16)
        json_lines(run("sft", *common, "--out", out, "--steps", 2, *shape))
        scores = json_lines(run("score", *common, "--adapter", out))
        losses = [line["loss"] for line in read_rows(out / "metrics.jsonl")]
        return losses, weights_of(out / "adapter"), [row["logprobs"] for row in scores]

    try:
        limited = results(lambda *given: run_within(limit, *given), tmp_path / "limited")
        assert limited == results(run_cli, tmp_path / "free")
    finally:
        shutil.rmtree(model)
