"""Saliency against hooks on transformers' experts, and pruned models against its scores."""

import json

import pytest

pytest.importorskip("torch")

import reference
import small_models
import torch
import transformers
from safetensors.torch import save_file

import nybble
from nybble import _core
from nybble.compress.prune import RECORD_FILE, STATISTICS_FILE

ROWS = small_models.token_rows([40, 2, 23])
pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
KEEP = {"glm-modelopt-all": 6, "glm-variant-mixed": 4, "qwen3-moe-compressed": 3, "granite": 4}


def prune(source, out, keep):
    """Returns each layer's statistics, and its survivors."""
    nybble.prune(
        *(source, out, keep, [{"input_ids": row} for row in ROWS]),
        nybble.PruneOptions(samples=len(ROWS), held_out=0),
        device="cpu",
        precision="f32",
        threads=1,
        latent_norm_eps=reference.LATENT_NORM_EPS,
    )
    layers = json.loads((out / STATISTICS_FILE).read_text())["layers"]
    kept = json.loads((out / RECORD_FILE).read_text())["kept"]
    return {layer["layer"]: layer for layer in layers}, {int(key): kept[key] for key in kept}


@torch.no_grad()
def watch_experts(model, inputs):
    """By layer and expert, the norm of what the expert adds to each of its tokens."""
    seen = {}

    def watch(layer, experts):
        seen[layer] = [[] for _ in range(experts.num_experts)]

        def hook(module, arguments):
            states, chosen, gates = arguments
            for one, gate in zip(chosen.split(1, dim=1), gates.split(1, dim=1), strict=True):
                norms = module.forward(states, one, gate).norm(dim=1)
                for expert, norm in zip(one.flatten().tolist(), norms.tolist(), strict=True):
                    seen[layer][expert].append(norm)

        return experts.register_forward_pre_hook(hook)

    modules = [(name, m) for name, m in model.named_modules() if name.endswith(".experts")]
    hooks = [watch(int(name.split(".")[2]), module) for name, module in modules]
    for arguments in inputs:
        model.model(**arguments, use_cache=False)
    for hook in hooks:
        hook.remove()
    return seen


def assert_same(ours, theirs, factor=1.0):
    assert ours["tokens"] == [len(norms) for norms in theirs]
    means = [factor * sum(norms) / max(len(norms), 1) for norms in theirs]
    assert ours["saliency"] == pytest.approx(means, rel=1e-3)


def assert_scores_agree(folder, model):
    ours = reference.load_ours(folder).score(ROWS)
    assert reference.gaps(ours, reference.score(model, ROWS)).max() < 1e-3


def token_inputs():
    return [{"input_ids": torch.tensor([row])} for row in ROWS]


@pytest.mark.parametrize("name", KEEP)
def test_saliency_follows_the_real_routing_and_the_result_loads(built, tmp_path, name):
    case = built(name)
    ours, _ = prune(case.folder, tmp_path / "out", KEEP[name])
    model = reference.load_theirs(case.unpacked)
    theirs = watch_experts(model, token_inputs())
    assert ours.keys() == theirs.keys()
    config = model.config  # nybble folds two of Granite's multipliers into its gates.
    factor = config.residual_multiplier / config.embedding_multiplier if name == "granite" else 1
    for layer in ours:
        assert_same(ours[layer], theirs[layer], factor)

    unpacked = reference.write_unpacked(tmp_path / "out", tmp_path / "unpacked")
    assert_scores_agree(tmp_path / "out", reference.load_theirs(unpacked))


def test_an_fp8_checkpoint_is_pruned_as_it_is(built, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    tensors = reference.as_fp8(reference.read_tensors(built("deepseek-v32").unpacked), 16)
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 16]}
    config = small_models.DEEPSEEK_V32 | {"n_group": 4, "topk_group": 2}
    (source / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    ours, kept = prune(source, tmp_path / "out", 8)
    assert [expert // 4 for expert in kept[2]] == [0, 0, 1, 1, 2, 2, 3, 3]

    def load(folder):
        widened = transformers.FineGrainedFP8Config(dequantize=True, weight_block_size=(16, 16))
        return reference.load_theirs(folder, quantization_config=widened).float()

    assert_same(ours[3], watch_experts(load(source), token_inputs())[3])
    assert_scores_agree(tmp_path / "out", load(tmp_path / "out"))


def test_transformers_own_loader_reads_a_pruned_nvfp4_model(built, tmp_path):
    pytest.importorskip("compressed_tensors")
    # Under a global scale of one, the bf16 that it decodes to holds every weight exactly.
    options = nybble.QuantizeOptions(weight_only=True, unit_expert_scales=True)
    nybble.quantize(built("glm").folder, tmp_path / "in", options=options)
    prune(tmp_path / "in", tmp_path / "out", 6)
    settings = transformers.CompressedTensorsConfig(dequantize=True)
    model = reference.load_theirs(tmp_path / "out", quantization_config=settings)
    assert_scores_agree(tmp_path / "out", model.float())


def test_stacked_experts_stay_stacked(built, tmp_path):
    model = reference.load_theirs(built("qwen3-moe").unpacked)
    model.save_pretrained(tmp_path / "source", save_original_format=False)
    _, kept = prune(tmp_path / "source", tmp_path / "out", 3)
    name = "model.layers.2.mlp.experts.gate_up_proj"
    stack = reference.read_tensors(tmp_path / "out")[name]
    assert torch.equal(stack, model.get_parameter(name)[kept[2]])
    assert_scores_agree(tmp_path / "out", reference.load_theirs(tmp_path / "out"))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """256 experts with biases that bf16 cannot tell apart, and a prediction layer."""
    root = tmp_path_factory.mktemp("wide")
    config = small_models.GLM5 | {
        "num_hidden_layers": 1,
        "first_k_dense_replace": 0,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 16,
        "initializer_range": 0.1,
    }
    (root / "source").mkdir()
    (root / "source" / "config.json").write_text(json.dumps(config))
    _core.write_random_checkpoint(root / "source", prediction_layer=True)
    tensors = reference.read_tensors(root / "source")
    torch.manual_seed(0)
    for name, tensor in tensors.items():
        if tensor.ndim == 1:
            tensors[name] = small_models.random_tensor(name, tensor.shape, tensor.dtype)
    save_file(tensors, root / "source" / "model.safetensors", {"format": "pt"})
    return root, *prune(root / "source", root / "out", 168)


def test_the_pruned_router_chooses_as_the_f32_one_does_among_the_survivors(wide):
    root, _, kept = wide
    assert_scores_agree(root / "out", reference.load_theirs(root / "out"))

    masked = reference.load_theirs(root / "source")
    bias = masked.model.layers[0].mlp.gate.e_score_correction_bias
    assert len(bias.unique()) > 20 * len(bias.bfloat16().unique())
    bias[sorted(set(range(256)) - set(kept[0]))] = -100
    assert_scores_agree(root / "out", masked)

    bias.copy_(bias.bfloat16())
    with pytest.raises(AssertionError):
        assert_scores_agree(root / "out", masked)


@torch.no_grad()
def test_the_prediction_layer_is_measured_on_what_it_reads_when_drafting(wide, tmp_path):
    root, ours, _ = wide
    trunk = reference.load_theirs(root / "source").model
    tensors = reference.read_tensors(root / "source")

    def normed(values, gain):
        weight = tensors[f"model.layers.1.{gain}.weight"].float()
        return torch.rms_norm(values, weight.shape, weight, trunk.config.rms_norm_eps)

    inputs = []
    for row in map(torch.tensor, ROWS):
        states = trunk(row[None, :-1], use_cache=False).last_hidden_state
        halves = [normed(trunk.embed_tokens(row[None, 1:]), "enorm"), normed(states, "hnorm")]
        projection = tensors["model.layers.1.eh_proj.weight"].float()
        inputs.append({"inputs_embeds": torch.cat(halves, -1) @ projection.T})

    # transformers has no such layer, but runs its weights as a model's only one.
    moved = {
        name.replace(".layers.1.", ".layers.0."): tensor
        for name, tensor in tensors.items()
        if ".layers.0." not in name
    }
    save_file(moved, tmp_path / "model.safetensors", {"format": "pt"})
    trunk.config.save_pretrained(tmp_path)
    assert_same(ours[1], watch_experts(reference.load_theirs(tmp_path), inputs)[0])
