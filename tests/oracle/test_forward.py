import json
import shutil

import pytest

pytest.importorskip("torch")

import reference
import small_models
import torch
import transformers
from safetensors.torch import save_file

import nybble
from nybble import _core

# Just under, at and over the smallest index_topk, and then far beyond it.
ROWS = small_models.token_rows([2, 7, 8, 9, 10, 64, 203])


@pytest.mark.parametrize("name", small_models.CASES)
def test_logprobs_match_transformers(built, figure, name):
    case = built(name)
    theirs = reference.score(reference.load_theirs(case.unpacked), ROWS)
    gap = reference.gaps(reference.load_ours(case.folder).score(ROWS), theirs).max()
    figure("largest gap", gap)
    assert gap < 1e-3


def test_an_fp8_checkpoint_matches_transformers(built, figure, tmp_path):
    tensors = reference.as_fp8(reference.read_tensors(built("deepseek-v32").unpacked), 16)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    scheme = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "weight_block_size": [16, 16],
    }
    config = small_models.DEEPSEEK_V32 | {"quantization_config": scheme}
    (tmp_path / "config.json").write_text(json.dumps(config))
    widened = transformers.FineGrainedFP8Config(dequantize=True, weight_block_size=(16, 16))
    theirs = reference.score(
        reference.load_theirs(tmp_path, quantization_config=widened).float(), ROWS
    )
    gap = reference.gaps(reference.load_ours(tmp_path).score(ROWS), theirs).max()
    figure("largest gap", gap)
    assert gap < 1e-3


def test_sampled_logprobs_match_transformers(built):
    case = built("glm-modelopt-all")
    request = _core.Request(ROWS[1], max_tokens=70, seed=1)
    (completion,) = _core.Engine(reference.load_ours(case.folder)).generate([request])
    (theirs,) = reference.score(reference.load_theirs(case.unpacked), [ROWS[1] + completion.tokens])
    assert reference.gaps([completion.logprobs], [theirs[-70:]]).max() < 1e-3


@pytest.mark.parametrize("length", [7, 8, 9, 64])
@pytest.mark.parametrize("name", ["glm", "deepseek-v32"])  # their indexers pair RoPE differently
def test_the_indexer_selects_the_keys_that_transformers_does(built, name, length):
    case, [row] = built(name), small_models.token_rows([length])
    request = _core.Request(row, max_tokens=1, selected_keys=True)
    (completion,) = _core.Engine(reference.load_ours(case.folder)).generate([request])
    ours = torch.frombuffer(bytearray(completion.selected_keys), dtype=torch.int32)

    model, latest, selections = reference.load_theirs(case.unpacked), [], []
    for layer in model.model.layers:  # One with no indexer takes the latest selection.
        layer.register_forward_hook(lambda *_: selections.append(latest[-1]))
        if indexer := layer.self_attn.indexer:
            indexer.register_forward_hook(lambda _, __, keys: latest.append(keys[0].tolist()))
    reference.score(model, [row])

    by_layer = ours.view(length, -1, 8).transpose(0, 1).tolist()
    for own, theirs in zip(by_layer, selections, strict=True):
        for position in range(length):
            visible = sorted(key for key in theirs[position] if key <= position)
            assert own[position] == visible + [-1] * (7 - position)


def test_latent_norms_follow_the_config_by_default(built, figure):
    case = built("glm-modelopt")
    ours = reference.load_ours(case.folder, latent_norm_eps=None).score(ROWS)
    model = reference.load_theirs(case.unpacked)
    figure("largest gap at the default", reference.gaps(ours, reference.score(model, ROWS)).max())

    for layer in model.model.layers:
        layer.self_attn.q_a_layernorm.variance_epsilon = model.config.rms_norm_eps
        layer.self_attn.kv_a_layernorm.variance_epsilon = model.config.rms_norm_eps
    assert reference.gaps(ours, reference.score(model, ROWS)).max() < 1e-3
    assert ours != reference.load_ours(case.folder).score(ROWS)


@pytest.mark.parametrize("change", [{"index_topk": 9}, {"n_group": 1, "topk_group": 1}])
def test_the_comparison_notices_a_wrong_selection(built, tmp_path, change):
    case = built("glm")
    folder = shutil.copytree(case.folder, tmp_path / "changed")
    (folder / "config.json").write_text(json.dumps(small_models.GLM | change))
    theirs = reference.score(reference.load_theirs(case.unpacked), ROWS)
    assert reference.gaps(reference.load_ours(folder).score(ROWS), theirs).max() > 0.1


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(
    "name", ["glm", "qwen3-moe", "llama3-f16", "qwen2", "granite", "deepseek-direct"]
)
def test_reads_what_save_pretrained_writes(built, tmp_path, name, stacked):
    model = reference.load_theirs(built(name).unpacked)
    model.save_pretrained(tmp_path, max_shard_size="200KB", save_original_format=not stacked)
    ours = reference.load_ours(tmp_path).score(ROWS)
    assert reference.gaps(ours, reference.score(model, ROWS)).max() < 1e-3


@pytest.mark.parametrize("name", ["glm", "llama3-f16", "qwen3-moe", "granite", "deepseek-v32"])
def test_transformers_reads_random_checkpoints(tmp_path, name):
    config = small_models.CASES[name].config | {"initializer_range": 0.1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    _core.write_random_checkpoint(tmp_path, seed=4)
    theirs = reference.score(reference.load_theirs(tmp_path), ROWS)
    assert reference.gaps(reference.load_ours(tmp_path).score(ROWS), theirs).max() < 1e-3


@pytest.mark.parametrize("name", ["glm", "granite"])
def test_a_saved_model_keeps_every_tensor(built, tmp_path, name):
    case = built(name)
    reference.load_ours(case.folder, trainable=True).save(tmp_path)
    saved, original = reference.read_tensors(tmp_path), reference.read_tensors(case.unpacked)
    assert saved.keys() == original.keys()
    assert all(torch.equal(saved[name].float(), original[name]) for name in original)


@pytest.mark.parametrize("kind", ["glm4_moe_lite", "deepseek_v3", "deepseek_v32", "granitemoe"])
def test_default_sizes_match_transformers(tmp_path, kind):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, "num_hidden_layers": 4}))
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        tensors = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    assert nybble.inspect(tmp_path)["parameters"] == sum(t.numel() for t in tensors.values())
