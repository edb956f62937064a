import json
import random
import shutil
from dataclasses import replace
from functools import partial

import pytest
from tiny import read_rows, run_cli, write_json, write_rows

import nybble
from nybble import DistillOptions, Error, PruneOptions, _core

OPTIONS = DistillOptions(steps=6, batch_size=4, learning_rate=3e-3, rank=4, save_every=2)
ON_CPU = {"device": "cpu", "threads": 1}
DRAW = random.Random(1)
ROWS = [{"input_ids": DRAW.choices(range(8), k=24)} for _ in range(66)]


def write_mixture(folder, **changes):
    config = {
        "model_type": "qwen3_moe",
        "vocab_size": 64,
        "hidden_size": 32,
        "moe_intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "initializer_range": 0.2,
    }
    folder.mkdir()
    write_json(folder / "config.json", config | changes)
    _core.write_random_checkpoint(folder, seed=1)
    return folder


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    root = tmp_path_factory.mktemp("teacher")
    nybble.quantize(write_mixture(root / "dense"), root / "packed")
    return root / "packed"


@pytest.fixture(scope="module")
def student(teacher):
    """The teacher, but for routers that are all zeros, and so always choose the first experts."""
    folder = shutil.copytree(teacher, teacher.parent / "student")
    data = (folder / "model.safetensors").read_bytes()
    for name, stored in tensors(folder).items():
        if name.endswith("mlp.gate.weight"):
            data = data.replace(stored, bytes(len(stored)))
    (folder / "model.safetensors").write_bytes(data)
    return folder


def tensors(folder):
    data = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    return {name: data[start:][slice(*entry["data_offsets"])] for name, entry in header.items()}


def changed(source, out):
    before, after = tensors(source), tensors(out)
    assert before.keys() == after.keys()
    return {name.split(".", 3)[3] for name in before if before[name] != after[name]}


def timeless(out):
    lines = read_rows(out / "metrics.jsonl")
    return [{k: v for k, v in line.items() if "seconds" not in k} for line in lines]


def test_the_command_trains_only_the_routers(teacher, student, tmp_path):
    data, out = write_rows(tmp_path / "rows.jsonl", ROWS), tmp_path / "out"
    done = run_cli(
        *("distill", student, "--teacher", teacher, "--data", data, "--out", out),
        *("--learning-rate", 3e-3, "--device", "cpu", "--threads", 1, "--json"),
    )
    assert done.returncode == 0, done.stderr
    *steps, report = map(json.loads, done.stdout.splitlines())
    assert steps == read_rows(out / "metrics.jsonl")
    assert report["after"]["kl"] == steps[-1]["eval_kl"] < report["before"]["kl"]
    assert (report["data"][0]["used"], report["data"][0]["held_out"]) == (64, 2)
    assert report["student_bytes"] < report["teacher_bytes"] / 20
    assert changed(student, out) == {"mlp.gate.weight"}


def test_the_default_rate_follows_the_routers_size(tmp_path):
    def default_rate(size):
        model = write_mixture(tmp_path / f"model-{size}", initializer_range=size)
        options = DistillOptions(steps=1)
        report = nybble.distill(model, model, ROWS, tmp_path / str(size), options, **ON_CPU)
        assert report["before"]["kl"] == report["after"]["kl"] == 0
        return report["learning_rate"]

    assert default_rate(0.004) == pytest.approx(0.3 * 0.004 / 32**0.5, rel=0.1)
    assert default_rate(0.2) == 1e-3


def test_a_lora_is_kept_and_merged(teacher, student, tmp_path):
    options = replace(OPTIONS, train="lora")
    report = nybble.distill(student, teacher, ROWS, tmp_path, options, **ON_CPU)
    assert report["unmerged"]["kl"] < report["before"]["kl"]
    assert report["after"]["kl"] < report["before"]["kl"]
    assert report["survived"] == pytest.approx(1, abs=0.01)
    assert changed(student, tmp_path) == {f"self_attn.{x}_proj.weight" for x in "qkvo"}
    assert nybble.Model(student, adapter=tmp_path, **ON_CPU).adapter.parameter_count > 0


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("train", ["router", "lora"])
def test_an_interrupted_run_resumes_to_the_same_bits(teacher, student, tmp_path, train, cached):
    def run(out, on_step=None, **changes):
        report = nybble.distill(
            *(student, teacher, ROWS, tmp_path / out, replace(OPTIONS, train=train, **changes)),
            teacher_logits=tmp_path / "logits" if cached else None,
            on_step=on_step,
            **ON_CPU,
        )
        return {**report, "report": ""}, tensors(tmp_path / out), timeless(tmp_path / out)

    def interrupt(line):
        if line["step"] == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run("out", interrupt)
    assert not (tmp_path / "out" / "config.json").exists()
    with pytest.raises(Error, match="--batch-size was 4"):
        run("out", batch_size=2)
    whole = run("whole")
    assert run("out") == whole
    with pytest.raises(Error, match="pass --resume"):
        run("out")
    assert run("out", resume=True) == whole
    assert run("out", resume=True, steps=8)[1] == run("longer", steps=8)[1]


def stop_in(stage):
    def on_stage(now, done, _):
        if now == stage and (done or stage != "distilling"):
            raise KeyboardInterrupt

    return on_stage


@pytest.mark.parametrize("stage", ["distilling", "writing", "evaluating"])
def test_the_same_call_finishes_a_run_stopped_in_any_stage(teacher, student, tmp_path, stage):
    run = partial(nybble.distill, student, teacher, ROWS, options=OPTIONS, **ON_CPU)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "out", on_stage=stop_in(stage))
    assert run(tmp_path / "out")["after"] == run(tmp_path / "whole")["after"]
    assert tensors(tmp_path / "out") == tensors(tmp_path / "whole")


def test_a_runs_files_do_not_pass_to_what_is_made_from_it(teacher, student, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    nybble.distill(student, teacher, ROWS, first, OPTIONS, **ON_CPU)
    report = nybble.distill(first, teacher, ROWS, second, OPTIONS, **ON_CPU)
    assert report["copied_files"] == ["hf_quant_config.json"]
    assert str(second) in (second / "options.toml").read_text()


def test_cached_logits_need_no_teacher_and_fit_only_their_data(teacher, student, tmp_path):
    file, options = tmp_path / "logits", replace(OPTIONS, top_k=16)
    assert nybble.cache_teacher(student, teacher, ROWS, file, options, **ON_CPU)["top_k"] == 16

    def run(teacher, rows):
        return nybble.distill(
            student, teacher, rows, tmp_path / "out", OPTIONS, teacher_logits=file, **ON_CPU
        )

    with pytest.raises(Error, match="was written for other data"):
        run(None, ROWS[1:])
    with pytest.raises(Error, match="another teacher"):
        run(teacher.parent / "dense", ROWS)
    report = run(None, ROWS)
    assert (report["teacher"], report["teacher_bytes"]) == ("top 16 logits", 0)
    assert report["after"]["kl"] < report["before"]["kl"]


def test_options_that_have_no_effect_are_named(teacher, student, tmp_path, caplog):
    def ignored(out, top_k, **more):
        caplog.clear()
        options = DistillOptions(steps=1, rank=4, top_k=top_k)
        nybble.distill(student, teacher, ROWS, tmp_path / out, options, **more, **ON_CPU)
        return {line.split()[1] for line in caplog.messages if line.startswith("Ignoring")}

    assert ignored("live", 8) == {"--rank:", "--top-k:"}
    assert ignored("written", 8, teacher_logits=tmp_path / "logits") == {"--rank:"}
    assert ignored("read", 16, teacher_logits=tmp_path / "logits") == {"--rank:", "--top-k:"}
    nybble.prune(teacher, tmp_path / "pruned", 4, None, PruneOptions(method="random", samples=9))
    assert "Ignoring --samples: there is no --data" in caplog.messages


def test_bad_input_is_refused_before_anything_is_written(teacher, student, checkpoint, tmp_path):
    def refused(cause, student=student, teacher=teacher, rows=ROWS, out=tmp_path / "out"):
        with pytest.raises(Error, match=cause):
            nybble.distill(student, teacher, rows, out, OPTIONS, **ON_CPU)

    refused("no router to train: use --train lora", checkpoint, checkpoint)
    refused("they must have the same one", teacher=write_mixture(tmp_path / "x", vocab_size=80))
    refused("there is no teacher", teacher=None)
    refused("none can be held out", rows=ROWS[:1])
    refused("is the source", out=student)
    refused("is the source", out=teacher / "inside")
    (tmp_path / "x" / "run.json").write_text('{"settings": {}}')
    refused("already holds config.json", out=tmp_path / "x")
    assert not (tmp_path / "out").exists()


def test_merge_warns_of_what_four_bits_do_to_a_small_update(teacher, tmp_path):
    options = nybble.SftOptions(steps=2, targets=("experts",), learning_rate=5e-4)
    nybble.sft(nybble.Model(teacher, **ON_CPU), ROWS, tmp_path / "run", options)
    done = run_cli(
        *("merge", teacher, "--adapter", tmp_path / "run", "--out", tmp_path / "out"),
        *("--data", write_rows(tmp_path / "rows.jsonl", ROWS), "--rounding", "nearest"),
        *("--threads", 1, "--json"),
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["survived"] < 0.1
    assert "survived rounding" in done.stderr and "from the unmerged adapter" in done.stderr

    kept = nybble.merge(teacher, tmp_path / "run", tmp_path / "kept", data=ROWS, **ON_CPU)
    gain = kept["base"]["loss"] - kept["unmerged"]["loss"]
    assert report["base"]["loss"] - report["merged"]["loss"] < gain / 4
    assert kept["base"]["loss"] - kept["merged"]["loss"] > gain / 2


def test_a_pruned_models_adapter_is_not_merged_into_the_whole_one(teacher, tmp_path):
    pruned = tmp_path / "pruned"
    nybble.prune(teacher, pruned, 4, None, nybble.PruneOptions(method="random"))
    nybble.sft(nybble.Model(pruned, **ON_CPU), ROWS, tmp_path / "run", nybble.SftOptions(steps=1))
    with pytest.raises(nybble.Error, match="first 4 experts, and this model has 6"):
        nybble.merge(teacher, tmp_path / "run", tmp_path / "out")
    assert nybble.merge(pruned, tmp_path / "run", tmp_path / "out")["matrices"] > 0


def test_a_merge_stopped_in_its_comparison_repeats_only_that(teacher, student, tmp_path):
    options = replace(OPTIONS, train="lora", steps=1)
    nybble.distill(student, teacher, ROWS, tmp_path / "run", options, **ON_CPU)
    merge = partial(nybble.merge, student, tmp_path / "run", data=ROWS[:2], **ON_CPU)
    with pytest.raises(KeyboardInterrupt):
        merge(tmp_path / "out", on_stage=stop_in("comparing"))
    assert merge(tmp_path / "out") | {"report": ""} == merge(tmp_path / "whole") | {"report": ""}
