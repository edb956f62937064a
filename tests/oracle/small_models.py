"""Small random checkpoints of every model type, in every encoding."""

import dataclasses
import json
import random
from collections.abc import Callable
from pathlib import Path

import packers
import reference
import torch
import transformers
from safetensors.torch import save_file

VOCABULARY = 101

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}

# With few indexer heads, many keys score exactly zero, and transformers' order of ties is open.
GLM = COMMON | {
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 4,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": 8,
    "index_topk_freq": 2,
    "index_skip_topk_offset": 1,
    "first_k_dense_replace": 1,
    "n_routed_experts": 9,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "moe_intermediate_size": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8e6},
}

GLM_VARIANT = GLM | {
    "index_topk": 21,
    "index_topk_pattern": "FSSF",
    "mlp_layer_types": ["sparse", "dense", "sparse", "sparse"],
    "num_experts": 7,
    "n_group": 1,
    "topk_group": 1,
    "n_shared_experts": 2,
    "norm_topk_prob": False,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 8.0,
        "original_max_position_embeddings": 64,
        "mscale": 0.7,
        "mscale_all_dim": 1.0,
    },
}

LATENT = {key: value for key, value in GLM.items() if not key.startswith("index_")}
INDEXER = {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 8}

# As in their published configs, these four leave much to their type's defaults.
GLM5 = LATENT | INDEXER | {"n_group": 1, "topk_group": 1, "indexer_rope_interleave": True}

GLM_FLASH = {
    key: value for key, value in LATENT.items() if "group" not in key and key != "rope_parameters"
} | {
    "model_type": "glm4_moe_lite",
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "rope_theta": 1e6,
    "rope_scaling": None,
    "partial_rotary_factor": 1.0,
}

DEEPSEEK_V3 = GLM_FLASH | {
    "model_type": "deepseek_v3",
    "first_k_dense_replace": 2,
    "n_routed_experts": 16,
    "rope_theta": 1e4,
    "rope_scaling": {
        "type": "yarn",
        "factor": 8,
        "original_max_position_embeddings": 64,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}

DEEPSEEK_V32 = DEEPSEEK_V3 | INDEXER | {"model_type": "deepseek_v32"}

DEEPSEEK_DIRECT = DEEPSEEK_V3 | {"q_lora_rank": None, "rope_interleave": False}

GRANITE = COMMON | {
    "model_type": "granitemoe",
    "intermediate_size": 48,
    "num_local_experts": 5,
    "num_experts_per_tok": 3,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
    "rms_norm_eps": 0.01,  # large enough to matter
    "tie_word_embeddings": True,
}

LLAMA3 = COMMON | {
    "model_type": "llama",
    "tie_word_embeddings": True,
    "rope_theta": 500.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}

LLAMA_BIASED = COMMON | {
    "model_type": "llama",
    "num_key_value_heads": None,
    "head_dim": 48,
    "attention_bias": True,
    "mlp_bias": True,
    "rope_scaling": {"type": "linear", "factor": 2.0},
}

QWEN2 = COMMON | {
    "model_type": "qwen2",
    "rope_theta": 1e3,
    "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
}

QWEN3 = COMMON | {"model_type": "qwen3", "num_key_value_heads": 1, "tie_word_embeddings": True}

QWEN3_MOE = COMMON | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 3,
    "head_dim": 32,
    "mlp_only_layers": [1],
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "moe_intermediate_size": 48,
}


def plain(module):
    return None


def experts_by_modelopt(module):
    return packers.pack_modelopt if ".experts." in module else None


def all_by_modelopt(module):
    return packers.pack_modelopt


def all_by_compressed_tensors(module):
    return packers.pack_compressed_tensors


def mixed(module):
    """Any of the three, even among the experts of one layer."""
    packers_or_none = [None, packers.pack_modelopt, packers.pack_compressed_tensors]
    return random.Random(f"{module}.weight").choice(packers_or_none)


@dataclasses.dataclass(frozen=True)
class Case:
    config: dict
    packer_for: Callable = plain
    dtype: torch.dtype = torch.bfloat16


CASES = {
    "glm": Case(GLM),
    "glm-modelopt": Case(GLM, experts_by_modelopt),
    "glm-modelopt-all": Case(GLM, all_by_modelopt),
    "glm-compressed-all": Case(GLM, all_by_compressed_tensors),
    "glm-variant-f32": Case(GLM_VARIANT, dtype=torch.float32),
    "glm-variant-mixed": Case(GLM_VARIANT, mixed),
    "glm5": Case(GLM5, mixed),
    "glm-flash": Case(GLM_FLASH, experts_by_modelopt),
    "deepseek-v3": Case(DEEPSEEK_V3, mixed),
    "deepseek-v32": Case(DEEPSEEK_V32, mixed),
    "deepseek-direct": Case(DEEPSEEK_DIRECT),
    "granite": Case(GRANITE),
    "llama3-f16": Case(LLAMA3, dtype=torch.float16),
    "llama-biased": Case(LLAMA_BIASED),
    "llama-biased-modelopt": Case(LLAMA_BIASED, all_by_modelopt),
    "qwen2": Case(QWEN2),
    "qwen3-mixed": Case(QWEN3, mixed),
    "qwen3-moe": Case(QWEN3_MOE),
    "qwen3-moe-compressed": Case(QWEN3_MOE, all_by_compressed_tensors),
}


def drawn_case(seed):
    """Sizes that no kernel was tuned for: any multiple of 16, and any count."""
    draw = random.Random(seed)

    def width(most):
        return 16 * draw.randint(1, most)

    experts, key_heads = draw.choice([2, 9, 17, 33]), draw.randint(1, 3)
    heads = key_heads * draw.choice([1, 3, 5, 9])
    config = COMMON | {
        "hidden_size": width(9),
        "intermediate_size": width(11),
        "moe_intermediate_size": width(6),
        "num_attention_heads": heads,
        "num_experts": experts,
        "num_experts_per_tok": draw.randint(1, min(experts, 9)),
    }
    grouped = {"model_type": "qwen3_moe", "num_key_value_heads": key_heads, "head_dim": width(4)}
    latent = {
        "model_type": "glm_moe_dsa",
        "num_key_value_heads": heads,
        "first_k_dense_replace": 1,
        "q_lora_rank": width(6),
        "kv_lora_rank": width(6),
        "qk_nope_head_dim": width(3),
        "qk_rope_head_dim": width(2),
        "v_head_dim": width(3),
        "index_n_heads": draw.choice([16, 19, 33]),
        "index_head_dim": 16 + width(3),
        "index_topk": draw.choice([2, 5, 33]),  # with 1, the queries have no gradient to compare
    }
    return Case(config | (latent if seed % 2 else grouped), mixed)


CASES |= {f"drawn-{seed}": drawn_case(seed) for seed in range(6)}

UNQUANTIZED = [name for name, case in CASES.items() if case.packer_for is plain]


@dataclasses.dataclass(frozen=True)
class Built:
    folder: Path  # for nybble
    unpacked: Path  # the same values in f32, for transformers


def token_rows(lengths):
    draw = random.Random(3)
    return [[draw.randrange(VOCABULARY) for _ in range(length)] for length in lengths]


def random_tensor(name, shape, dtype):
    """Large enough that every part of the model moves the result."""
    if name.endswith("e_score_correction_bias"):
        return 6.817 + 0.246 * torch.rand(shape)  # bf16 would keep only eight of these values
    values = torch.randn(shape)
    if len(shape) == 1:
        return (0.2 * values + name.endswith(".weight")).to(dtype)
    if reference.EXPERT.fullmatch(name) and "gate_proj" not in name:
        values *= 10 if "up_proj" in name else 0.1  # so that global scales differ tenfold
    return (values * (0.25 if "embed_tokens" in name else shape[-1] ** -0.5)).to(dtype)


def _spare_tensors(tensors, config):
    """Part of a prediction layer, and an indexer on a layer that shares another's."""
    layers = config["num_hidden_layers"]
    last, extra = f"model.layers.{layers - 1}.", f"model.layers.{layers}."
    shapes = {
        f"{extra}eh_proj.weight": (64, 128),
        f"{extra}enorm.weight": (64,),
    }
    if "index_topk_freq" in config:
        shapes["model.layers.1.self_attn.indexer.wk.weight"] = (32, 64)
    for name in ["self_attn.q_a_proj", "mlp.experts.0.gate_proj", "mlp.gate"]:
        if f"{last}{name}.weight" in tensors:
            shapes[f"{extra}{name}.weight"] = tensors[f"{last}{name}.weight"].shape
    return {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}


def _write_shards(tensors, folder):
    """Alternate tensors go to two shards, which parts weights from their scales."""
    places = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(sorted(tensors))}
    for file in set(places.values()):
        shard = {name: tensors[name] for name in tensors if places[name] == file}
        save_file(shard, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def build(name, root):
    case = CASES[name]
    folder = root / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(case.config, indent=2) + "\n")

    # transformers decides the names and shapes.
    config = transformers.AutoConfig.from_pretrained(folder)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(root / "names")
    torch.manual_seed(0)
    tensors = {}
    for key, template in sorted(reference.read_tensors(root / "names").items()):
        value = random_tensor(key, template.shape, case.dtype)
        module = key.removesuffix(".weight")
        is_linear = value.ndim == 2 and not module.endswith("embed_tokens")
        if is_linear and (pack := case.packer_for(module)):
            tensors |= {f"{module}.{leaf}": part for leaf, part in pack(value).items()}
        else:
            tensors[key] = value

    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    unpacked = reference.write_unpacked(folder, root / "unpacked")
    if "num_nextn_predict_layers" in case.config:
        (folder / "model.safetensors").unlink()
        spares = _spare_tensors(reference.read_tensors(unpacked), case.config)
        _write_shards(tensors | spares, folder)
    return Built(folder, unpacked)
