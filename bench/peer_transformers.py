"""Times transformers with PEFT on the two-layer slice of GLM-5.2, and prints JSON lines.

The weights are random and in bf16, since transformers cannot train on NVFP4 ones.
"""

import argparse
import statistics
import time
from typing import Any

import peft
import torch
import transformers
from common import counts, median_seconds, report
from torch.nn.attention import SDPBackend, sdpa_kernel

CONTEXT, WARM_STEPS, TIMED_STEPS, RANK = 256, 6, 24, 64
PROMPTS, SAMPLES, PROMPT, REPLY, RL_RANK, MICRO_BATCH = 4, 16, 512, 256, 16, 8
ATTENTION = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
SLICE = {"layers": 2, "dense_layers": 1, "also": ""}

Model = Any


def random_slice() -> Model:
    """The class's default widths are GLM-5.2's."""
    config = transformers.GlmMoeDsaConfig(num_hidden_layers=2, first_k_dense_replace=1)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="grouped_mm"
        )
    torch.nn.init.normal_(model.get_input_embeddings().weight)  # as in nybble's slice
    return model


def random_tokens(model: Model, sequences: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (sequences, length), device="cuda")


def decode_seconds(model: Model, batch: int) -> float:
    """A plain greedy loop, which is quicker than `generate`."""
    tokens, cache, moments = random_tokens(model, batch, CONTEXT), None, []
    # cuDNN's attention would spend 50 ms on planning for each new length.
    with torch.inference_mode(), sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        for _ in range(1 + WARM_STEPS + TIMED_STEPS):
            output = model(
                input_ids=tokens, past_key_values=cache, use_cache=True, logits_to_keep=1
            )
            tokens, cache = output.logits.argmax(-1), output.past_key_values
            torch.cuda.synchronize()
            moments.append(time.perf_counter())
    if not output.logits.isfinite().all():
        raise SystemExit("transformers' logits are not finite")
    return statistics.median(moments[i + 1] - moments[i] for i in range(-1 - TIMED_STEPS, -1))


def training_seconds(model: Model, optimizer: torch.optim.Optimizer, length: int) -> float:
    tokens = random_tokens(model, 1, length)
    losses = []

    def step() -> None:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    step()
    seconds = median_seconds(step)
    if not losses[-1] < losses[0]:
        raise SystemExit(f"transformers' loss did not fall: {losses}")
    return seconds


def grpo_seconds(model: Model, optimizer: torch.optim.Optimizer) -> tuple[float, float, float]:
    """The step's time, its rollouts' and its largest gap in log-probability."""
    prompts = random_tokens(model, PROMPTS, PROMPT).repeat_interleave(SAMPLES, 0)
    rollout_seconds, gaps = [], []

    def step() -> None:
        began = time.perf_counter()
        replies, sampled = rollouts(model, prompts[::SAMPLES])
        torch.cuda.synchronize()
        rollout_seconds.append(time.perf_counter() - began)
        rewards = torch.rand(PROMPTS, SAMPLES, 1, device="cuda")
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
        tokens = torch.cat([prompts, replies[:, :-1]], 1)
        for rows in torch.arange(len(prompts)).split(MICRO_BATCH):
            logits = model(input_ids=tokens[rows], use_cache=False, logits_to_keep=REPLY).logits
            logprobs = -torch.nn.functional.cross_entropy(
                logits.flatten(0, 1).float(), replies[rows].flatten(), reduction="none"
            ).view(len(rows), REPLY)
            ratios = (logprobs - logprobs.detach()).exp()
            (-(ratios * advantages.flatten(0, 1)[rows]).sum() / replies.numel()).backward()
            gaps.append((logprobs.detach() - sampled[rows]).abs().max())
        optimizer.step()
        optimizer.zero_grad()

    step()
    seconds = median_seconds(step)
    return seconds, statistics.median(rollout_seconds[1:]), torch.stack(gaps).max().item()


def rollouts(model: Model, prompts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """With the adapter merged, and each prompt run once: both make the peer faster than usual."""
    model.merge_adapter()
    tokens: list[torch.Tensor] = []
    logprobs = []
    with torch.no_grad(), sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        output = model(input_ids=prompts, use_cache=True, logits_to_keep=1)
        cache, logits = output.past_key_values, output.logits.repeat_interleave(SAMPLES, 0)
        cache.reorder_cache(torch.arange(PROMPTS, device="cuda").repeat_interleave(SAMPLES))
        while len(tokens) < REPLY:
            if tokens:
                logits = model(input_ids=tokens[-1], past_key_values=cache, use_cache=True).logits
            distribution = logits[:, -1].float().log_softmax(-1)
            tokens.append(torch.multinomial(distribution.exp(), 1))
            logprobs.append(distribution.gather(1, tokens[-1]))
    model.unmerge_adapter()
    return torch.cat(tokens, 1), torch.cat(logprobs, 1)


def with_lora(
    model: Model, rank: int, modules: list[str], *, f32: bool
) -> tuple[Model, torch.optim.Optimizer]:
    """On the routed experts, and on `modules`."""
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    lora = peft.LoraConfig(
        r=rank, lora_alpha=rank, target_modules=modules, target_parameters=stacks
    )
    with torch.device("cuda"):
        model = peft.get_peft_model(model, lora, autocast_adapter_dtype=f32).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return model, torch.optim.AdamW(trained, lr=1e-4, weight_decay=0, fused=True)


def report_step(
    peer: str, part: str, tokens: int, seconds: float, rank: int, **more: float
) -> None:
    report(
        peer=peer,
        part=part,
        **SLICE,
        rank=rank,
        tokens=tokens,
        step_ms=1e3 * seconds,
        peak_gb=torch.cuda.max_memory_allocated() / 1e9,
        **more,
    )
    torch.cuda.reset_peak_memory_stats()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=counts, default="1,16,64", help="for decoding")
    parser.add_argument("--tokens", type=counts, default="4096,8192", help="for training")
    parser.add_argument("--rl", action="store_true", help="time a GRPO step, and nothing else")
    arguments = parser.parse_args()
    torch.manual_seed(0)

    peer = f"transformers {transformers.__version__}"
    model = random_slice().eval()
    with_peft = f"{peer} with PEFT {peft.__version__}"
    if arguments.rl:
        # With f32 factors, merging runs out of memory.
        seconds, rollout, gap = grpo_seconds(*with_lora(model, RL_RANK, ATTENTION, f32=False))
        episodes = PROMPTS * SAMPLES
        report_step(
            with_peft, "rl", episodes, seconds, RL_RANK, rollout_ms=1e3 * rollout, logprob_gap=gap
        )
        return
    for batch in arguments.batches:
        report_step(peer, "decode", batch, decode_seconds(model, batch), 0)

    model, optimizer = with_lora(model, RANK, [], f32=True)
    for length in arguments.tokens:
        seconds = training_seconds(model, optimizer, length)
        report_step(with_peft, "train", length, seconds, RANK)


if __name__ == "__main__":
    main()
