"""One layer of GLM-4.7-Flash, DeepSeek-V3 and V3.2 with random weights, on a GPU.

The types' defaults are the published shapes. The vocabulary and DeepSeek's experts are narrowed.
"""

import gc
import json
import random

import pytest

pytest.importorskip("torch")

import reference
import torch
import transformers

from nybble import _core

VOCABULARY = 4000
TOKENS = 2304  # beyond index_topk
SLICE = {"vocab_size": VOCABULARY, "num_hidden_layers": 1}
DEEPSEEK = SLICE | {
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 32,
    "max_position_embeddings": 163840,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
CONFIGS = {
    "glm4_moe_lite": SLICE | {"mlp_layer_types": ["sparse"], "rope_theta": 1e6},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v32": DEEPSEEK,
}
PROBES = [
    f"model.layers.0.self_attn.{name}" for name in ("q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj")
]


def run_transformers(folder, dtype, tokens):
    """Log-probabilities, and the gradient of their negated mean by each probe's weight."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="sdpa", experts_implementation="eager"
    )
    model.cuda().eval().requires_grad_(False)
    weights = [model.get_submodule(name).weight.requires_grad_() for name in PROBES]
    ids = torch.tensor([tokens], device="cuda")
    logits = model(input_ids=ids, use_cache=False).logits[0, :-1].float()
    logprobs = logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    gradients = torch.autograd.grad(-logprobs.mean(), weights)
    return logprobs.detach().cpu(), [gradient.float().cpu() for gradient in gradients]


@pytest.mark.parametrize("model_type", CONFIGS)
def test_is_as_close_to_f32_as_transformers_in_bf16(model_type, figure, tmp_path):
    if obstacle := _core.gpu_obstacle():
        pytest.skip(obstacle)
    if not torch.cuda.is_available():
        pytest.skip("the reference needs PyTorch with CUDA")
    config = CONFIGS[model_type] | {"model_type": model_type}
    (tmp_path / "config.json").write_text(json.dumps(config))
    _core.write_random_checkpoint(tmp_path)

    model = reference.load_ours(tmp_path, device="cuda", precision="bf16")
    prompt = random.Random(0).choices(range(VOCABULARY), k=TOKENS - 16)
    [completion] = _core.Engine(model).generate([_core.Request(prompt, max_tokens=16)])
    tokens = prompt + completion.tokens
    [ours] = model.score([tokens])
    assert ours[-16:] == completion.logprobs
    adapter = _core.Adapter.create(model, rank=16, alpha=16, targets=PROBES)
    adapter.save(tmp_path / "adapter", "slice")
    example = _core.Example(tokens, [True] * TOKENS)
    gradients = _core.Trainer(model, adapter).sft_gradients([example])
    del model, adapter

    results = []
    for dtype in torch.float32, torch.bfloat16:
        results.append(run_transformers(tmp_path, dtype, tokens))
        gc.collect()
        torch.cuda.empty_cache()
    (exact, exact_gradients), (rounded, rounded_gradients) = results

    errors = {
        "mean log-probability": [(x - exact).abs().mean() for x in (torch.tensor(ours), rounded)]
    }
    factors = reference.read_factors(tmp_path / "adapter")
    for name, dw, rounded_dw in zip(PROBES, exact_gradients, rounded_gradients, strict=True):
        a = factors[f"{name}.lora_A.weight"]  # With B at zero, its gradient is dW Aᵀ.
        pair = gradients[f"{name}.lora_B.weight"], rounded_dw @ a.T
        errors[f"{name} gradient"] = [reference.relative_error(x, dw @ a.T) for x in pair]
    for what, (our_error, their_error) in errors.items():
        figure(f"{what} error, nybble", our_error)
        figure(f"{what} error, transformers in bf16", their_error)
    for what, (our_error, their_error) in errors.items():
        assert our_error < 2 * their_error, what
