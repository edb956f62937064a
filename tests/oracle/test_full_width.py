"""Two layers of GLM-5.2, one dense and one of experts, with random weights in NVFP4.

At full width this needs an 80 GB GPU and 40 GB of disk. A miniature has the same checks on the CPU.
"""

import gc
import json
import random
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

pytest.importorskip("torch")

import reference
import torch
import transformers

from nybble import _core

# Each size at full width, and in the miniature.
SIZES = {
    "vocab_size": (154880, 500),
    "hidden_size": (6144, 256),
    "intermediate_size": (12288, 512),
    "num_attention_heads": (64, 4),
    "num_key_value_heads": (64, 4),
    "q_lora_rank": (2048, 64),
    "kv_lora_rank": (512, 64),
    "qk_nope_head_dim": (192, 32),
    "qk_rope_head_dim": (64, 16),
    "v_head_dim": (256, 32),
    "index_n_heads": (32, 16),
    "index_head_dim": (128, 32),
    "index_topk": (2048, 96),
    "n_routed_experts": (256, 16),
    "moe_intermediate_size": (2048, 64),
}
SETTINGS = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 1048576,
    "rope_parameters": {"rope_theta": 8000000, "rope_type": "default"},
}
# Their gradients have passed back through the experts and both layers' attention.
PROBES = [
    f"model.layers.0.self_attn.{name}" for name in ("q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj")
]


@dataclass
class Slice:
    folder: Path
    device: str
    vocabulary: int
    top_k: int

    def load(self):
        return reference.load_ours(self.folder, device=self.device, precision="bf16")

    def tokens(self, count, seed=0):
        return random.Random(seed).choices(range(self.vocabulary), k=count)


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def two_layers(request, tmp_path_factory):
    if request.param == "cuda":
        if obstacle := _core.gpu_obstacle():
            pytest.skip(obstacle)
        if not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < 75e9:
            pytest.skip("the f32 reference needs PyTorch with an 80 GB GPU")
    sizes = {name: pair[request.param == "cpu"] for name, pair in SIZES.items()}
    root = tmp_path_factory.mktemp("slice")
    (root / "bf16").mkdir()
    (root / "bf16/config.json").write_text(json.dumps(SETTINGS | sizes))
    _core.write_random_checkpoint(root / "bf16")
    _core.quantize(root / "bf16", root / "nvfp4", scales="modelopt")
    shutil.rmtree(root / "bf16")
    yield Slice(root / "nvfp4", request.param, sizes["vocab_size"], sizes["index_topk"])
    shutil.rmtree(root)


def decoded(tensors, name, device):
    """ModelOpt's unpacking is too slow for ten billion weights; test_forward.py uses it."""
    stored = tensors[name].to(device)
    if stored.dtype != torch.uint8:
        return stored
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=device)
    codes = torch.stack([stored & 15, stored >> 4], dim=-1).view(len(stored), -1, 16)
    scales = tensors[f"{name}_scale"].to(device).float() * tensors[f"{name}_scale_2"].item()
    return (torch.cat([magnitudes, -magnitudes])[codes.long()] * scales[..., None]).flatten(1)


def run_transformers(two_layers, dtype, tokens):
    """Log-probabilities, and the gradient of their negated mean by each probe's weight."""
    config = transformers.AutoConfig.from_pretrained(two_layers.folder)
    del config.quantization_config
    with torch.device(two_layers.device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        )
    state, tensors = model.state_dict(), reference.read_tensors(two_layers.folder)
    for name in tensors:
        if "_scale" not in name:
            key, index = reference.locate(state, name)
            state[key][index] = decoded(tensors, name, two_layers.device)

    model.eval().requires_grad_(False)
    weights = [model.get_submodule(name).weight.requires_grad_() for name in PROBES]
    ids = torch.tensor([tokens], device=two_layers.device)
    logits = model(input_ids=ids, use_cache=False).logits[0, :-1].float()
    logprobs = logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    gradients = torch.autograd.grad(-logprobs.mean(), weights)
    return logprobs.detach().cpu(), [gradient.float().cpu() for gradient in gradients]


def test_holds_no_more_than_its_checkpoint(two_layers, figure):
    stored = sum(file.stat().st_size for file in two_layers.folder.glob("*.safetensors"))
    free = torch.cuda.mem_get_info()[0] if two_layers.device == "cuda" else None
    model = two_layers.load()
    figure("checkpoint bytes", stored)
    figure("weight bytes over those, less 1", model.weight_bytes / stored - 1)
    assert model.weight_bytes <= 1.03 * stored
    if free is not None:
        taken = free - torch.cuda.mem_get_info()[0]
        figure("the driver's count over those, less 1", taken / stored - 1)
        assert taken <= 1.03 * stored


def test_sft_steps_lower_the_loss(two_layers, figure):
    model = two_layers.load()
    trainer = _core.Trainer(model, _core.Adapter.create(model))
    examples = reference.examples([two_layers.tokens(2 * two_layers.top_k)])
    losses = [trainer.sft_step(examples, 1e-4).loss for _ in range(3)]
    began = time.perf_counter()
    losses.append(trainer.sft_step(examples, 1e-4).loss)
    figure("seconds a step", time.perf_counter() - began)
    figure("first loss", losses[0])
    figure("fourth loss", losses[-1])
    figure("peak bytes", model.peak_bytes)
    assert losses[0] > losses[1] > losses[2] > losses[3]


def test_grpo_steps_see_the_samplers_bits(two_layers):
    model = two_layers.load()
    adapter = _core.Adapter.create(model)
    trainer, engine = _core.Trainer(model, adapter), _core.Engine(model)
    for step in range(2):
        groups = []
        # The second prompt's replies cross index_topk.
        for prompt in two_layers.tokens(20), two_layers.tokens(two_layers.top_k - 8):
            requests = [_core.Request(prompt, max_tokens=16, seed=16 * step + i) for i in range(16)]
            groups.append([])
            for completion in engine.generate(requests, adapter=adapter):
                episode = _core.Episode()
                episode.add_turn(prompt, completion)
                episode.reward = sum(token % 2 for token in completion.tokens)
                groups[-1].append(episode)
        metrics = _core.PolicyBatch(trainer, groups).step(1e-4)
        assert metrics.tokens == 2 * 16 * 16
        assert metrics.gradient_norm > 0
        assert metrics.logprob_gap == 0


def test_is_as_close_to_f32_as_transformers_in_bf16(two_layers, figure, tmp_path):
    model = two_layers.load()
    prompt = two_layers.tokens(two_layers.top_k + 512)
    [completion] = _core.Engine(model).generate([_core.Request(prompt, max_tokens=32)])
    tokens = prompt + completion.tokens
    [ours] = model.score([tokens])
    assert ours[-32:] == completion.logprobs
    adapter = _core.Adapter.create(model, rank=16, alpha=16, targets=PROBES)
    adapter.save(tmp_path, "slice")
    example = _core.Example(tokens, [True] * len(tokens))
    gradients = _core.Trainer(model, adapter).sft_gradients([example])
    del model, adapter

    results = []
    for dtype in torch.float32, torch.bfloat16:
        results.append(run_transformers(two_layers, dtype, tokens))
        gc.collect()
        torch.cuda.empty_cache()
    (exact, exact_gradients), (rounded, rounded_gradients) = results

    errors = {
        "mean log-probability error": [
            (x - exact).abs().mean().item() for x in (torch.tensor(ours), rounded)
        ]
    }
    factors = reference.read_factors(tmp_path)
    for name, dw, rounded_dw in zip(PROBES, exact_gradients, rounded_gradients, strict=True):
        a = factors[f"{name}.lora_A.weight"]  # With B at zero, its gradient is dW Aᵀ.
        pair = gradients[f"{name}.lora_B.weight"], rounded_dw @ a.T
        errors[f"{name} gradient error"] = [reference.relative_error(x, dw @ a.T) for x in pair]
    for what, (our_error, their_error) in errors.items():
        figure(f"{what}, nybble", our_error)
        figure(f"{what}, transformers in bf16", their_error)
    # Both errors come mostly from the few tokens whose experts or keys change with rounding.
    for what, (our_error, their_error) in errors.items():
        assert our_error < 2 * their_error, what
