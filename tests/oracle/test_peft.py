import pytest

pytest.importorskip("torch")
pytest.importorskip("peft")

import peft
import reference
import small_models
import torch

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


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.lora_embedding_A"),
    ],
)
def test_adapters_that_would_be_misread_are_refused(built, tmp_path, settings, named):
    case = built("qwen2")
    save_peft_adapter(case, tmp_path, **({"target_modules": ["q_proj"]} | settings))
    with pytest.raises(_core.Error, match=named):
        _core.Adapter.load(reference.load_ours(case.folder), tmp_path)


def test_an_adapter_with_another_head_is_refused(built, tmp_path):
    save_peft_adapter(built("qwen2"), tmp_path, target_modules=["lm_head"])
    with pytest.raises(_core.Error, match=r"lm_head\.base_layer\.weight replaces"):
        _core.Adapter.load(reference.load_ours(built("llama3-f16").folder), tmp_path)
