"""Outputs of `quantize` in transformers' own loader, and FP8 sources."""

import json
import shutil

import pytest

pytest.importorskip("torch")
pytest.importorskip("compressed_tensors")

import packers
import reference
import small_models
import torch
import transformers
from safetensors.torch import save_file

from nybble import Error, _core

ROWS = small_models.token_rows([9, 60])
pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

BLOCK = (32, 48)  # leaves part blocks along both axes


def quantize(source, out, **options):
    return json.loads(_core.quantize(source, out, threads=1, **options))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2", {"weight_only": True, "also": ["lm_head"]}),
        ("llama3-f16", {}),
        ("glm", {"weight_only": True, "unit_expert_scales": True, "also": ["o_proj", "q_a_proj"]}),
        ("qwen3-moe", {"unit_expert_scales": True, "recipe": "all"}),
    ],
)
def test_compressed_tensors_output_loads_in_transformers(built, tmp_path, figure, name, options):
    out = tmp_path / "out"
    report = quantize(built(name).folder, out, format="compressed-tensors", **options)
    assert [p for p in report["engine_problems"] if p["kind"] != "expert_count"] == []
    settings = transformers.CompressedTensorsConfig(dequantize=True)
    model = reference.load_theirs(out, quantization_config=settings).float()

    # It decodes to bf16: within two roundings of the exact values, and for other tensors exactly.
    parameters = model.state_dict()
    loaded = {}
    for key, exact in packers.unpack(reference.read_tensors(out)).items():
        if key.startswith(f"model.layers.{model.config.num_hidden_layers}."):
            continue
        place, index = reference.locate(parameters, key)
        if place in parameters:
            loaded[key] = parameters[place][index].detach().clone()
            torch.testing.assert_close(loaded[key], exact, rtol=2**-7, atol=0)
    assert len(loaded) > report["matrices"]

    if options.get("weight_only"):
        (tmp_path / "loaded").mkdir()
        shutil.copy(built(name).unpacked / "config.json", tmp_path / "loaded")
        save_file(loaded, tmp_path / "loaded" / "model.safetensors")
        theirs = reference.score(model, ROWS)
        assert (
            reference.gaps(reference.load_ours(tmp_path / "loaded").score(ROWS), theirs).max()
            < 1e-3
        )
        gaps = reference.gaps(reference.load_ours(out).score(ROWS), theirs)
        figure("mean gap from transformers' own loading", gaps.mean().item())


def test_a_mixture_scores_in_transformers_as_it_does_here(built, tmp_path, figure):
    """Under a global scale of one, bf16 holds every weight exactly."""
    quantize(built("glm").folder, tmp_path, weight_only=True, unit_expert_scales=True)
    settings = transformers.CompressedTensorsConfig(dequantize=True)
    theirs = reference.score(
        reference.load_theirs(tmp_path, quantization_config=settings).float(), ROWS
    )
    gap = reference.gaps(reference.load_ours(tmp_path).score(ROWS), theirs).max().item()
    figure("largest gap", gap)
    assert gap < 1e-3


def test_both_formats_decode_alike_in_their_libraries(built, tmp_path):
    source = built("glm").folder
    quantize(source, tmp_path / "modelopt", recipe="routed-shared")
    quantize(tmp_path / "modelopt", tmp_path / "converted", format="compressed-tensors")
    with pytest.raises(Error, match="NVFP4 already"):
        quantize(tmp_path / "converted", tmp_path / "again")
    ours, theirs = (
        packers.unpack(reference.read_tensors(tmp_path / side))
        for side in ["modelopt", "converted"]
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0)
    assert not (tmp_path / "converted" / "hf_quant_config.json").exists()


def write_fp8(source, out):
    """DeepSeek's layout. Returns the plain config, and the tensors' values."""
    tensors, exact = {}, {}
    for name, weight in reference.read_tensors(source).items():
        if weight.ndim != 2 or "_proj" not in name or "weights_proj" in name or "eh_proj" in name:
            tensors[name] = exact[name] = weight
            continue
        rows, cols = weight.shape
        scales = torch.rand(-(-rows // BLOCK[0]), -(-cols // BLOCK[1])) + 1
        scales *= weight.abs().max().float() / 448
        spread = scales.repeat_interleave(BLOCK[0], 0).repeat_interleave(BLOCK[1], 1)[:rows, :cols]
        tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales
        exact[name] = tensors[name].float() * spread
    config = json.loads((source / "config.json").read_text())
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": BLOCK}
    write_model(out, config | {"quantization_config": settings}, tensors)
    return config, exact


def write_model(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_fp8_scores_and_quantizes_as_its_values_do(built, tmp_path):
    torch.manual_seed(1)
    config, exact = write_fp8(built("glm").folder, tmp_path / "fp8")
    theirs = reference.score(
        reference.load_theirs(write_model(tmp_path / "f32", config, exact)), ROWS
    )
    assert reference.gaps(reference.load_ours(tmp_path / "fp8").score(ROWS), theirs).max() < 1e-3

    halves = {name: value.bfloat16() if value.ndim == 2 else value for name, value in exact.items()}
    quantize(write_model(tmp_path / "bf16", config, halves), tmp_path / "from-bf16")
    assert quantize(tmp_path / "fp8", tmp_path / "from-fp8")["widened_matrices"] > 0
    for file in ["config.json", "hf_quant_config.json"]:
        assert (tmp_path / "from-fp8" / file).read_text() == (
            tmp_path / "from-bf16" / file
        ).read_text()
    ours, expected = (reference.read_tensors(tmp_path / side) for side in ["from-fp8", "from-bf16"])
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
