import json

import pytest

pytest.importorskip("torch")
pytest.importorskip("peft")

import peft
import reference
import small_models
import torch
from safetensors.torch import save_file

from nybble import _core

ROWS = small_models.token_rows([9, 70])
ATTENTION = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]

PEFT_ADAPTERS = {
    "dense": ("qwen2", {"target_modules": "all-linear"}),
    "rslora-and-patterns": (
        "llama-biased",
        {
            "target_modules": ["q_proj", "v_proj", "down_proj"],
            "use_rslora": True,
            "rank_pattern": {"v_proj": 7, r"^model\.layers\.0\.mlp\..*": 2},
            "alpha_pattern": {"layers.1.self_attn.q_proj": 3},
        },
    ),
    "head": ("qwen2", {"target_modules": ["lm_head"]}),
    "tied-head": ("llama3-f16", {"target_modules": ["lm_head", "o_proj"]}),
    "kv_b_proj": ("glm-modelopt-all", {"target_modules": ["kv_b_proj"]}),
    "stacks": ("glm-modelopt", {"target_modules": ATTENTION, "target_parameters": STACKS}),
    "down-stack": ("glm-modelopt", {"target_modules": [], "target_parameters": STACKS[1:]}),
    "gate-up-stack": ("qwen3-moe", {"target_modules": [], "target_parameters": STACKS[:1]}),
    "by-old-names": ("glm", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    "ranks-by-layer": (
        "glm",
        {
            "target_modules": [],
            "target_parameters": STACKS,
            "rank_pattern": {"2.mlp.experts.gate_up_proj": 2, "3.mlp.experts.down_proj": 5},
        },
    ),
    "all-linear": ("glm", {"target_modules": "all-linear"}),
    "router-of-its-own-rank": (
        "qwen3-moe",
        {"target_modules": ["q_proj", "gate"], "rank_pattern": {"2.mlp.gate.weight": 2}},
    ),
    "granite-all-linear": ("granite", {"target_modules": "all-linear"}),
    "router": ("qwen3-moe", {"target_modules": ["gate", "q_proj"]}),
}


def save_peft_adapter(case, folder, **settings):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(reference.load_theirs(case.unpacked), config)
    for name, value in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(value, std=0.05)
    model.save_pretrained(folder)
    return model.eval()


def assert_same_scores(model, adapter, theirs):
    ours = model.score(ROWS, adapter=adapter)
    assert reference.gaps(ours, model.score(ROWS)).max() > 0.01, "the adapter does nothing"
    assert reference.gaps(ours, reference.score(theirs, ROWS)).max() < 1e-3


@pytest.mark.parametrize("kind", PEFT_ADAPTERS)
def test_peft_adapters_load_here_and_go_back(built, tmp_path, kind):
    name, settings = PEFT_ADAPTERS[kind]
    case = built(name)
    theirs = save_peft_adapter(case, tmp_path / "theirs", **settings)
    model = reference.load_ours(case.folder)
    adapter = _core.Adapter.load(model, tmp_path / "theirs")
    assert_same_scores(model, adapter, theirs)

    adapter.save(tmp_path / "ours", "base")
    back = peft.PeftModel.from_pretrained(reference.load_theirs(case.unpacked), tmp_path / "ours")
    assert_same_scores(model, adapter, back)


def test_peft_adapters_on_granites_experts_load_here(built, tmp_path):
    """They do not go back: PEFT has no rule for per-expert names in this model type."""
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    theirs = save_peft_adapter(
        built("granite"), tmp_path, target_modules=[], target_parameters=stacks
    )
    model = reference.load_ours(built("granite").folder)
    assert_same_scores(model, _core.Adapter.load(model, tmp_path), theirs)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("glm-modelopt", []),
        ("glm-modelopt", ["experts"]),
        ("glm-modelopt", ["shared_experts.up_proj", "kv_b_proj", "lm_head"]),
        ("qwen3-moe-compressed", []),
        ("llama3-f16", []),
        ("glm-flash", []),
        ("deepseek-v3", []),
        ("deepseek-v32", []),
        ("granite", ["attention"]),
    ],
)
def test_trained_adapters_load_in_peft(built, tmp_path, name, targets):
    case = built(name)
    model = reference.load_ours(case.folder)
    adapter = _core.Adapter.create(model, rank=5, alpha=7, targets=targets)
    trainer = _core.Trainer(model, adapter)
    for _ in range(3):
        trainer.sft_step(reference.examples(ROWS), 1e-2)
    adapter.save(tmp_path, "base")
    theirs = peft.PeftModel.from_pretrained(reference.load_theirs(case.unpacked), tmp_path)
    assert_same_scores(model, adapter, theirs)


def test_rslora_with_shared_outer_factors_loads_in_peft(built, tmp_path):
    case = built("glm-modelopt")
    model = reference.load_ours(case.folder)
    adapter = _core.Adapter.create(model, rank=4, alpha=3, rslora=True, shared_outer=True)
    trainer = _core.Trainer(model, adapter)
    for _ in range(3):
        trainer.sft_step(reference.examples(ROWS), 1e-2)
    adapter.save(tmp_path, "base")
    assert json.loads((tmp_path / "adapter_config.json").read_text())["lora_alpha"] == 3 * 4**0.5
    theirs = peft.PeftModel.from_pretrained(reference.load_theirs(case.unpacked), tmp_path)
    assert_same_scores(model, adapter, theirs)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("layout", ["w1 w3 w2", "gate_proj up_proj down_proj", "one A", "two A"])
def test_sglangs_stacked_layout_is_read(built, tmp_path, layout, shared):
    case = built("glm-modelopt")
    weights = reference.read_matrices(case.unpacked)
    rank, prefix = 4, "model.layers.2.mlp.experts"
    count = sum(name.startswith(prefix) for name in weights) // 3
    width, hidden = weights[f"{prefix}.0.up_proj.weight"].shape
    torch.manual_seed(0)
    outer = 1 if shared else count
    a = [torch.randn(outer, rank, hidden) / 8 for _ in range(2)]
    a = [a[0], a[0] if layout == "one A" else a[1], torch.randn(count, rank, width) / 8]
    b = [torch.randn(count, width, rank) / 8 for _ in range(2)]
    b.append(torch.randn(outer, hidden, rank) / 8)

    if layout.endswith(" A"):
        fused = a[0] if layout == "one A" else torch.cat(a[:2], 1)
        stored = {"gate_up_proj": (fused, torch.cat(b[:2], 1)), "down_proj": (a[2], b[2])}
    else:
        stored = dict(zip(layout.split(), zip(a, b, strict=True), strict=True))
    tensors = {
        f"base_model.model.{prefix}.{name}.lora_{side}.weight": factor
        for name, pair in stored.items()
        for side, factor in zip("AB", pair, strict=True)
    }
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))

    factors = {
        f"{prefix}.{expert}.{name}.lora_{side}.weight": stack[index][expert % len(stack[index])]
        for expert in range(count)
        for index, name in enumerate(["gate_proj", "up_proj", "down_proj"])
        for side, stack in (("A", a), ("B", b))
    }
    theirs = reference.load_theirs(case.unpacked)
    expected = reference.score(theirs, ROWS, reference.merge_lora(theirs, factors, 2))
    model = reference.load_ours(case.folder)
    adapter = _core.Adapter.load(model, tmp_path)
    assert adapter.parameter_count == sum(factor.numel() for factor in a + b)
    assert reference.gaps(expected, model.score(ROWS)).max() > 0.01
    assert reference.gaps(model.score(ROWS, adapter=adapter), expected).max() < 1e-3


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"init_lora_weights": "OLoRA"}, "init_lora_weights"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.lora_embedding_A"),
    ],
)
def test_adapters_that_would_be_misread_are_refused(built, tmp_path, settings, named):
    case = built("qwen2")
    save_peft_adapter(case, tmp_path, **({"target_modules": ["q_proj"]} | settings))
    with pytest.raises(_core.Error, match=named):
        _core.Adapter.load(reference.load_ours(case.folder), tmp_path)


@pytest.mark.parametrize("method", ["gaussian", "orthogonal", "mica", "nora"])
def test_initializations_that_leave_the_base_alone_load(built, tmp_path, method):
    case = built("qwen2")
    theirs = save_peft_adapter(case, tmp_path, target_modules=["q_proj"], init_lora_weights=method)
    for name, value in theirs.named_parameters():
        if "lora_A" in name:  # MiCA's begins at zero.
            torch.nn.init.normal_(value, std=0.1)
    theirs.save_pretrained(tmp_path, save_embedding_layers=True)
    model = reference.load_ours(case.folder)
    assert_same_scores(model, _core.Adapter.load(model, tmp_path), theirs)


def test_every_field_of_pefts_config_has_been_judged():
    """A new one must be read, and then honoured or refused in adapter_reader.cpp."""
    honoured = "r lora_alpha rank_pattern alpha_pattern use_rslora target_parameters peft_version"
    refused = """peft_type bias lora_bias fan_in_fan_out modules_to_save trainable_token_indices
        layer_replication alora_invocation_tokens init_lora_weights use_dora use_qalora use_bdlora
        arrow_config kasa_config monteclora_config"""
    shown_by_the_tensors = """target_modules exclude_modules layers_to_transform layers_pattern
        ensure_weight_tying task_type"""
    inert = """lora_dropout megatron_config megatron_core loftq_config eva_config corda_config
        astra_config lora_ga_config velora_config qalora_group_size auto_mapping revision
        base_model_name_or_path inference_mode"""
    judged = f"{honoured} {refused} {shown_by_the_tensors} {inert}".split()
    assert set(peft.LoraConfig().to_dict()) == set(judged)


def test_an_adapter_with_another_head_is_refused(built, tmp_path):
    save_peft_adapter(built("qwen2"), tmp_path, target_modules=["lm_head"])
    with pytest.raises(_core.Error, match=r"lm_head\.base_layer\.weight replaces"):
        _core.Adapter.load(reference.load_ours(built("llama3-f16").folder), tmp_path)
