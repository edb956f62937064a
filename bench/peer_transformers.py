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


def report_step(peer: str, part: str, tokens: int, seconds: float, rank: int) -> None:
    report(
        peer=peer,
        part=part,
        **SLICE,
        rank=rank,
        tokens=tokens,
        step_ms=1e3 * seconds,
        peak_gb=torch.cuda.max_memory_allocated() / 1e9,
    )
    torch.cuda.reset_peak_memory_stats()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=counts, default="1,16,64", help="for decoding")
    parser.add_argument("--tokens", type=counts, default="4096,8192", help="for training")
    arguments = parser.parse_args()
    torch.manual_seed(0)

    peer = f"transformers {transformers.__version__}"
    model = random_slice().eval()
    for batch in arguments.batches:
        report_step(peer, "decode", batch, decode_seconds(model, batch), 0)

    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    lora = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=[], target_parameters=stacks)
    with torch.device("cuda"):
        model = peft.get_peft_model(model, lora).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, weight_decay=0, fused=True)
    for length in arguments.tokens:
        seconds = training_seconds(model, optimizer, length)
        report_step(f"{peer} with PEFT {peft.__version__}", "train", length, seconds, RANK)


if __name__ == "__main__":
    main()
