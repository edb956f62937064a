"""Checkpoints as ModelOpt and compressed-tensors write them: each is read right, or refused."""

import copy

import pytest

pytest.importorskip("torch")

import packers
import reference
import small_models
import torch
import transformers

from nybble import _core

ROWS = small_models.token_rows([9, 40])


def small_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 384, "vocab_size": 512}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.05
    )
    config.architectures = ["LlamaForCausalLM"]
    return transformers.LlamaForCausalLM(config).bfloat16().eval()


def export_by_modelopt(model, folder, scheme):
    quantization = packers.modelopt_quantization()
    from modelopt.torch.export import export_hf_checkpoint

    tokens = torch.tensor([ROWS[1]])
    quantization.quantize(model, copy.deepcopy(getattr(quantization, scheme)), lambda m: m(tokens))
    export_hf_checkpoint(model, export_dir=folder)


def widened(tensors, name):
    """ModelOpt's scales broadcast over the weight, or over its blocks."""
    weight, scale = tensors[name].float(), tensors[f"{name}_scale"]
    if scale.ndim == 4:
        return (weight.view(scale.shape[0], 128, -1, 128) * scale).view(weight.shape)
    return weight * scale.reshape(-1, 1)


@pytest.mark.parametrize(
    "scheme",
    [
        "NVFP4_DEFAULT_CFG",
        "FP8_DEFAULT_CFG",
        "FP8_PER_CHANNEL_PER_TOKEN_CFG",
        "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    ],
)
def test_modelopts_nvfp4_and_fp8_are_read(tmp_path, scheme):
    export_by_modelopt(small_llama(), tmp_path, scheme)
    tensors = reference.read_tensors(tmp_path)
    weights = packers.unpack(tensors)
    for name in weights:
        if tensors[name].dtype == torch.float8_e4m3fn:
            weights[name] = widened(tensors, name)
    theirs = small_llama().float()
    for name, original in theirs.state_dict().items():
        assert reference.relative_error(weights[name], original) < 0.11  # what NVFP4 loses
    theirs.load_state_dict(weights)
    theirs.model.rotary_emb = type(theirs.model.rotary_emb)(theirs.config)  # not rounded to bf16
    ours = reference.load_ours(tmp_path).score(ROWS)
    assert reference.gaps(ours, reference.score(theirs, ROWS)).max() < 1e-3


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        ("MXFP4_DEFAULT_CFG", "MXFP4"),
        ("MXFP8_DEFAULT_CFG", "MXFP8"),
        ("INT4_BLOCKWISE_WEIGHT_ONLY_CFG", "INT4"),
        ("INT8_WEIGHT_ONLY_CFG", "I8 .* not supported"),
        ("W4A8_NVFP4_FP8_CFG", "weight_scale is F8_E4M3"),  # blocks of 32
    ],
)
def test_modelopts_other_formats_are_refused(tmp_path_factory, scheme, cause):
    folder = tmp_path_factory.mktemp("export")
    export_by_modelopt(small_llama(), folder, scheme)
    with pytest.raises(_core.Error, match=cause):
        reference.load_ours(folder)


def test_a_rotation_at_run_time_is_refused(tmp_path):
    transform = pytest.importorskip("compressed_tensors.transform")
    places = [
        transform.TransformArgs(targets=["re:.*down_proj"], location="input"),
        transform.TransformArgs(targets=["re:.*down_proj"], location="weight_input", inverse=True),
    ]
    scheme = transform.TransformScheme(type="hadamard", apply=places, head_dim=16)
    model = small_llama()
    transform.apply_transform_config(model, transform.TransformConfig(config_groups={"v": scheme}))
    model.save_pretrained(tmp_path)
    with pytest.raises(_core.Error, match="rotations at run time"):
        reference.load_ours(tmp_path)
