import json
import math
import random
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from tiny import run_cli, write_json, write_rows

import nybble
from nybble import PruneOptions, _core
from nybble.compress.prune import RECORD_FILE, STATISTICS_FILE

GLM = {
    "model_type": "glm_moe_dsa",
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 1,
    "num_attention_heads": 2,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "index_n_heads": 2,
    "index_head_dim": 16,
    "index_topk": 8,
    "index_topk_pattern": "FSF",
    "n_routed_experts": 12,
    "num_experts": 12,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "initializer_range": 0.2,
}
OPTIONS = PruneOptions(samples=12, held_out=3, batch_tokens=200, shard_size=30_000)
_draw = random.Random(0)
ROWS = [{"input_ids": _draw.choices(range(96), k=40)} for _ in range(15)]


def write_model(folder, seed=1, **changes):
    folder.mkdir()
    write_json(folder / "config.json", GLM | changes)
    _core.write_random_checkpoint(folder, seed=seed, prediction_layer=True)
    return folder


def read(file):
    return json.loads(file.read_text())


def read_tensors(folder):
    """Each tensor's type, shape and bytes."""
    tensors = {}
    for file in folder.glob("*.safetensors"):
        content = file.read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        for name, entry in json.loads(content[8:start]).items():
            if name != "__metadata__":
                begin, end = (start + offset for offset in entry["data_offsets"])
                tensors[name] = (entry["dtype"], entry["shape"], content[begin:end])
    return tensors


def write_tensors(file, tensors):
    header, content = {}, b""
    for name, (dtype, shape, data) in tensors.items():
        offsets = [len(content), len(content) + len(data)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        content += data
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + content)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def prune(source, out, keep=8, data=ROWS, on_stage=None, **changes):
    options = replace(OPTIONS, **changes)
    return nybble.prune(
        source, out, keep, data, options, device="cpu", threads=1, on_stage=on_stage
    )


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("prune")
    nybble.quantize(write_model(root / "plain"), root / "source")
    (root / "source" / "LICENSE").write_text("Free to all.")
    return root / "source"


@pytest.fixture(scope="module")
def pruned(source):
    return source.parent / "pruned", prune(source, source.parent / "pruned")


def test_survivors_keep_their_bytes_and_routers_their_rows(source, pruned):
    folder, _ = pruned
    kept = read(folder / RECORD_FILE)["kept"]
    assert list(kept) == ["1", "2", "3"]
    expected = {}
    for name, (dtype, shape, data) in read_tensors(source).items():
        parts = name.split(".")
        if ".experts." in name:
            if int(parts[5]) in kept[parts[2]]:
                parts[5] = str(kept[parts[2]].index(int(parts[5])))
                expected[".".join(parts)] = (dtype, shape, data)
        elif ".mlp.gate." in name:
            size = len(data) // 12
            rows = b"".join(data[e * size : (e + 1) * size] for e in kept[parts[2]])
            expected[name] = (dtype, [8, *shape[1:]], rows)
        else:
            expected[name] = (dtype, shape, data)
    assert read_tensors(folder) == expected
    counts = {"n_routed_experts": 8, "num_experts": 8}
    assert read(folder / "config.json") == read(source / "config.json") | counts
    assert (folder / "LICENSE").read_text() == "Free to all."
    assert nybble.inspect(folder)["engine_problems"] == []


def test_every_layer_keeps_its_best_by_the_method(source, pruned, tmp_path):
    folder, _ = pruned
    prune(source, tmp_path, method="frequency", statistics=folder)
    layers = read(folder / STATISTICS_FILE)["layers"]
    assert [sum(layer["tokens"]) for layer in layers] == [2 * 12 * 40, 2 * 12 * 40, 2 * 12 * 39]
    for result, key in ((folder, "saliency"), (tmp_path, "tokens")):
        for layer, kept in zip(layers, read(result / RECORD_FILE)["kept"].values(), strict=True):
            ranked = sorted(range(12), key=layer[key].__getitem__, reverse=True)
            assert kept == sorted(ranked[:8])


def test_random_pruning_needs_no_data_and_follows_the_seed(source, tmp_path):
    choices = []
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        prune(source, tmp_path / name, data=None, method="random", seed=seed)
        choices.append(read(tmp_path / name / RECORD_FILE)["kept"])
    assert choices[0] == choices[1] != choices[2]
    assert choices[0]["1"] != choices[0]["2"]


def test_the_report_gives_what_the_whole_models_do_on_unseen_rows(source, pruned, load):
    from nybble.data.calibration import load_calibration

    folder, summary = pruned
    rows = load_calibration(source, ROWS, OPTIONS, OPTIONS.held_out).held_out
    for stage, model in (("before", source), ("after", folder)):
        logprobs = [value for row in load(model).score(rows) for value in row]
        perplexity = math.exp(-sum(logprobs) / len(logprobs))
        assert summary["held_out"][f"perplexity_{stage}"] == pytest.approx(perplexity, rel=1e-5)
    assert summary["held_out"]["tokens"] == 3 * 39
    assert summary["held_out"]["kl"] > 0
    assert "Saliency" in (folder / "nybble-report.html").read_text()


def test_saved_statistics_replace_the_pass(source, pruned, tmp_path):
    stages = set()
    moved = shutil.copytree(source, tmp_path / "moved")
    prune(moved, tmp_path / "a", 5, None, lambda s, *_: stages.add(s), statistics=pruned[0])
    prune(source, tmp_path / "b", 5)
    assert stages == {"writing"}
    assert read_tensors(tmp_path / "a") == read_tensors(tmp_path / "b")


def test_statistics_of_another_model_are_refused(source, pruned, tmp_path):
    nybble.quantize(write_model(tmp_path / "plain", seed=2), tmp_path / "other")
    for other in (tmp_path / "other", source.parent / "plain", pruned[0]):
        with pytest.raises(nybble.Error, match="measured on another model"):
            prune(other, tmp_path / "out", 5, statistics=pruned[0])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved.update(version=2), "reads version 1"),
        (lambda saved: saved["layers"].pop(), "no statistics of layer 3"),
        (lambda saved: saved["layers"][0]["tokens"].pop(), "layer 1 needs 12 counts"),
        (lambda saved: saved["layers"][0].update(saliency="high"), "is damaged"),
    ],
)
def test_damaged_statistics_are_refused(source, pruned, tmp_path, damage, message):
    saved = read(pruned[0] / STATISTICS_FILE)
    damage(saved)
    write_json(tmp_path / "saved.json", saved)
    with pytest.raises(nybble.Error, match=message):
        prune(source, tmp_path / "out", statistics=tmp_path / "saved.json")


KILLED = """
import json, os, signal, sys, nybble
source, out, rows, options, stage = sys.argv[1:]
def die(now, done, total):
    if now == stage and done > 0.7 * total:
        os.kill(os.getpid(), signal.SIGKILL)
options = nybble.PruneOptions(**json.loads(options))
nybble.prune(source, out, 8, json.loads(rows), options, device="cpu", threads=1, on_stage=die)
"""


@pytest.mark.parametrize("stage", ["measuring", "writing", "comparing"])
def test_a_killed_run_goes_on_to_the_same_folder(source, pruned, tmp_path, stage):
    arguments = [source, tmp_path, json.dumps(ROWS), json.dumps(vars(OPTIONS)), stage]
    assert subprocess.run([sys.executable, "-c", KILLED, *arguments]).returncode == -signal.SIGKILL
    assert not (tmp_path / "config.json").exists()

    seen = []
    prune(source, tmp_path, on_stage=lambda now, done, total: seen.append((now, done / total)))
    assert min(share for now, share in seen if now == stage and share) > 0.3
    assert stage == "measuring" or "measuring" not in dict(seen)
    assert contents(tmp_path) == contents(pruned[0])


def test_a_prediction_layer_in_an_unlisted_file_is_measured(source, pruned, tmp_path):
    split = shutil.copytree(source, tmp_path / "split")
    tensors = read_tensors(source)
    extra = {name: tensors.pop(name) for name in list(tensors) if ".layers.3." in name}
    write_tensors(split / "model.safetensors", tensors)
    write_tensors(split / "mtp.safetensors", extra)
    prune(split, tmp_path / "out")
    assert read_tensors(tmp_path / "out") == read_tensors(pruned[0])


def test_a_prediction_layer_that_cannot_run_is_sliced_with_a_warning(source, tmp_path):
    partial = shutil.copytree(source, tmp_path / "partial")
    tensors = read_tensors(source)
    del tensors["model.layers.3.enorm.weight"]
    write_tensors(partial / "model.safetensors", tensors)
    summary = prune(partial, tmp_path / "out")
    assert "model.layers.3.enorm.weight is missing" in summary["warnings"][0]
    assert read_tensors(tmp_path / "out")["model.layers.3.mlp.gate.weight"][1] == [8, 32]


def test_quantization_settings_follow_the_experts_that_they_name(source, pruned, tmp_path):
    kept = read(pruned[0] / RECORD_FILE)["kept"]["1"]
    gone, last = min(set(range(12)) - set(kept)), kept[-1]
    assert last != 7
    experts = "model.layers.1.mlp.experts"
    unchanged = ["lm_head", "model.layers.1.mlp.shared_experts*", r"re:.*experts\.\d+\.down_proj"]
    rewritten = {
        f"{experts}.{gone}.up_proj": [],
        f"{experts}.{last}.*": [f"{experts}.7.*"],
        f"*.1.mlp.experts.{last}.down*": [f"{experts}.7.down_proj"],
        rf"re:.*1\.mlp\.experts\.({gone}|{last})\.up_proj": [f"{experts}.7.up_proj"],
    }
    named = shutil.copytree(source, tmp_path / "named")
    config = read(named / "config.json")
    config["quantization_config"]["ignore"] = [*unchanged, *rewritten]
    write_json(named / "config.json", config)
    by_layer = {f"{experts}.{expert}.up_proj": {"was": expert} for expert in range(12)}
    write_json(named / "hf_quant_config.json", {"quantization": {"quantized_layers": by_layer}})

    prune(named, tmp_path / "out", data=None, statistics=pruned[0])
    ignore = read(tmp_path / "out" / "config.json")["quantization_config"]["ignore"]
    assert ignore == unchanged + [name for names in rewritten.values() for name in names]
    settings = read(tmp_path / "out" / "hf_quant_config.json")["quantization"]["quantized_layers"]
    assert settings == {f"{experts}.{new}.up_proj": {"was": old} for new, old in enumerate(kept)}


def test_bad_requests_are_refused_and_leave_nothing(source, checkpoint, tmp_path):
    out = tmp_path / "out"
    for request, message in [
        (lambda: prune(source, out, 1), "each token is routed to 2"),
        (lambda: prune(source, out, 0), "cannot be 0"),
        (lambda: prune(source, out, 12), "none would go"),
        (lambda: prune(source, out, data=None), "reap needs --data"),
        (lambda: prune(source, out, method="best"), "must be one of reap, frequency, random"),
        (lambda: prune(source, out, statistics=source), "does not exist"),
        (lambda: prune(source, source), "is the source"),
        (lambda: prune(checkpoint, out), "no routed experts"),
    ]:
        with pytest.raises(nybble.Error, match=message):
            request()
        assert not out.exists()


@pytest.mark.parametrize("as_json", [True, False])
def test_the_command(source, pruned, tmp_path, as_json):
    result = run_cli(
        *("prune", source, "--out", tmp_path / "out", "--keep", 8, "--device", "cpu"),
        *("--data", write_rows(tmp_path / "rows.jsonl", ROWS), "--samples", 12, "--held-out", 3),
        *("--threads", 1, *["--json"] * as_json),
    )
    assert result.returncode == 0, result.stderr
    assert "Measuring the experts" in result.stderr
    if as_json:
        assert json.loads(result.stdout)["held_out"] == pytest.approx(pruned[1]["held_out"])
    else:
        assert "Held-out perplexity" in result.stdout
