"""Model types whose passes differ from GLM's and Qwen's, on each device."""

import math
import random
import statistics

import pytest
from tiny import write_json

from nybble import _core

SIZES = {
    "vocab_size": 101,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 4,  # so that rounding changes no choice
    "initializer_range": 0.15,
}
GRANITE = {
    "model_type": "granitemoe",
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
DIRECT_QUERIES = {
    "model_type": "deepseek_v3",
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 32,
    "q_lora_rank": None,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "rope_interleave": False,
}


def mean_gap(first, second):
    return statistics.fmean(abs(a - b) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("settings", [GRANITE, DIRECT_QUERIES], ids=["granite", "direct-queries"])
def test_bf16_stays_close_to_f32_and_the_sampler_exact(tmp_path, settings, device):
    if device == "cuda" and (obstacle := _core.gpu_obstacle()):
        pytest.skip(obstacle)
    write_json(tmp_path / "config.json", SIZES | settings)
    _core.write_random_checkpoint(tmp_path)
    model = _core.Model(tmp_path, device=device, threads=1)
    exact = _core.Model(tmp_path, device="cpu", precision="f32", threads=1)

    prompt = random.Random(0).choices(range(101), k=30)
    [completion] = _core.Engine(model).generate([_core.Request(prompt, max_tokens=30)])
    tokens = prompt + completion.tokens
    [scores] = model.score([tokens])
    assert scores[-30:] == completion.logprobs
    assert mean_gap(scores, exact.score([tokens])[0]) < 0.03

    [packed] = _core.Engine(model, fp8_cache=True).generate([_core.Request(prompt, max_tokens=30)])
    assert 0 < mean_gap(packed.logprobs, model.score([prompt + packed.tokens])[0][-30:]) < 0.15

    examples = [_core.Example(tokens, [True] * len(tokens))]
    ours, expected = (
        _core.Trainer(each, _core.Adapter.create(each)).sft_gradients(examples)
        for each in (model, exact)
    )
    for name, values in expected.items():
        assert math.dist(ours[name], values) <= 0.05 * math.hypot(*values), name
