import json
import shutil

import pytest

pytest.importorskip("torch")

import packers
import reference
import small_models
import torch
from safetensors.torch import save_file

from nybble import _core

ROWS = small_models.token_rows([9, 120])


def same_bytes(a, b):
    def raw(tensor):
        return tensor.reshape(-1).view(torch.uint8)

    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(raw(a), raw(b))


def export_with_modelopt(source, out, dtype, skipped):
    """ModelOpt's whole pipeline, which also decides what shares a global scale."""
    quantization = packers.modelopt_quantization()
    from modelopt.torch.export import export_hf_checkpoint

    model = reference.load_theirs(source, dtype)
    recipe = quantization.NVFP4_DEFAULT_CFG
    off = [{"quantizer_name": pattern, "enable": False} for pattern in skipped]
    recipe = recipe | {"quant_cfg": [*recipe["quant_cfg"], *off]}
    quantization.quantize(model, recipe, lambda model: model(torch.tensor(ROWS[1:])))
    export_hf_checkpoint(model, export_dir=out)


@pytest.mark.parametrize(
    ("name", "also", "skipped"),
    [
        ("glm", ["mlp", "q_?_proj", "kv_*", "o_proj"], ["*indexer*"]),
        ("qwen3-moe", ["mlp", "self_attn"], []),
        ("llama3-f16", [], []),
        ("qwen2", [], []),
    ],
)
def test_output_equals_modelopts_export(built, tmp_path, name, also, skipped):
    case = built(name)
    export_with_modelopt(
        case.unpacked, tmp_path / "theirs", small_models.CASES[name].dtype, skipped
    )
    _core.quantize(case.folder, tmp_path / "ours", also=also, scales="modelopt")
    ours, theirs = (reference.read_tensors(tmp_path / side) for side in ["ours", "theirs"])

    def packed(tensors):
        return {key for key in tensors if "scale" in key or tensors[key].dtype == torch.uint8}

    assert packed(ours) == packed(theirs)
    weights = [key for key in packed(ours) if not key.endswith("input_scale")]
    assert weights
    assert [key for key in weights if not same_bytes(ours[key], theirs[key])] == []

    def settings(side):
        return json.loads((tmp_path / side / "config.json").read_text())["quantization_config"]

    for key in ["quant_method", "quant_algo", "config_groups"]:
        assert settings("ours")[key] == settings("theirs")[key]

    def engine_problems(side):
        found = json.loads(_core.inspect(tmp_path / side))["engine_problems"]
        return {problem["kind"] for problem in found}

    # The GLM case quantizes kv_b_proj, and has only part of a prediction layer.
    known = (
        {"never_quantized", "expert_count", "missing_prediction_layer"} if name == "glm" else set()
    )
    assert engine_problems("ours") | engine_problems("theirs") <= known

    exported = reference.load_ours(tmp_path / "theirs").score(ROWS)
    assert exported == reference.load_ours(tmp_path / "ours").score(ROWS)


def awkward_weights(kind, shape):
    torch.manual_seed(2)
    values = torch.randn(shape)
    if kind == "wide":  # block scales across all of E4M3, and beyond both its ends
        values *= 2.0 ** torch.randint(-22, 3, (shape[0], 1))
        values[1, :16] = 0
        values[2, 3] = -0.0
    elif kind == "ties":  # a global scale of one, and quarters under block scales of one
        values = torch.randint(-24, 25, shape) / 4
        values[:, ::16] = 6
        values[0, 0] = 2688
        values[1:, 16] = 6 * (1 + torch.arange(1, shape[0]) / 16)  # halfway between E4M3 values
    return values


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("kind", ["normal", "wide", "ties"])
def test_awkward_weights_round_as_in_modelopt(built, tmp_path, kind, dtype):
    source = shutil.copytree(built("llama-biased").folder, tmp_path / "source")
    tensors = reference.read_tensors(source)
    module = "model.layers.0.self_attn.o_proj"
    weight = awkward_weights(kind, tensors[f"{module}.weight"].shape).to(dtype)
    save_file(tensors | {f"{module}.weight": weight}, source / "model.safetensors")

    _core.quantize(source, tmp_path / "out", scales="modelopt")
    ours, theirs = reference.read_tensors(tmp_path / "out"), packers.pack_modelopt(weight)
    for leaf in ["weight", "weight_scale", "weight_scale_2"]:
        assert same_bytes(ours[f"{module}.{leaf}"], theirs[leaf]), leaf

    def error(side):
        unpacked = reference.write_unpacked(tmp_path / side, tmp_path / f"{side}-unpacked")
        found = reference.read_tensors(unpacked)[f"{module}.weight"]
        return reference.relative_error(found, weight.float())

    _core.quantize(source, tmp_path / "searched")
    assert error("searched") <= error("out")


@pytest.mark.parametrize(
    ("name", "also"),
    [
        ("glm", []),
        ("glm-modelopt", ["o_proj", "q_b_proj"]),
        ("glm-variant-mixed", ["self_attn", "lm_head"]),
        ("llama3-f16", []),
    ],
)
def test_output_scores_the_same_in_transformers(built, tmp_path, name, also):
    case = built(name)
    report = json.loads(_core.quantize(case.folder, tmp_path / "out", also=also))
    unpacked = reference.write_unpacked(tmp_path / "out", tmp_path / "unpacked")
    theirs = reference.score(reference.load_theirs(unpacked), ROWS)
    assert reference.gaps(reference.load_ours(tmp_path / "out").score(ROWS), theirs).max() < 1e-3

    before, after = reference.read_tensors(case.unpacked), reference.read_tensors(unpacked)
    rounded = [key for key in before if reference.relative_error(after[key], before[key]) > 1e-6]
    assert report["matrices"] == len(rounded)
    error = reference.relative_error(
        torch.cat([after[key].flatten() for key in rounded]),
        torch.cat([before[key].flatten() for key in rounded]),
    )
    assert report["relative_error"] == pytest.approx(error, rel=1e-3)
