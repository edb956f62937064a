"""Runs jobs on a GPU, and sets their peak memory and their time against `nybble plan`'s.

    python bench/planning.py > measured.jsonl
    python bench/planning.py --measured measured.jsonl

The weights are random. The second form needs no GPU, and prints the table of docs/figures/scale.md.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nybble
from nybble import PlanOptions, _core
from nybble.memory import memory_options

Figures = dict[str, Any]

GLM = {
    "model_type": "glm_moe_dsa",
    "vocab_size": 154880,
    "max_position_embeddings": 1048576,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "v_head_dim": 256,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
}
QWEN = {"vocab_size": 151936, "max_position_embeddings": 40960, "head_dim": 128}
CHECKPOINTS = {
    "Qwen3-0.6B": QWEN
    | {"model_type": "qwen3", "num_hidden_layers": 28, "tie_word_embeddings": True}
    | {"hidden_size": 1024, "intermediate_size": 3072}
    | {"num_attention_heads": 16, "num_key_value_heads": 8},
    "Qwen3-30B-A3B, 4 layers": QWEN
    | {"model_type": "qwen3_moe", "num_hidden_layers": 4, "hidden_size": 2048}
    | {"num_attention_heads": 32, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}


SMALL, MIXTURE = CHECKPOINTS
ROUNDS, MOST_SECONDS = 3, 0.6


@dataclass(frozen=True)
class Job:
    """`model` is one of CHECKPOINTS, or a slice of GLM-5.2: its dense layers and its others."""

    model: str | tuple[int, int]
    options: Figures  # of PlanOptions; they leave the plan no choice
    portable: bool = False  # without Hopper's kernels

    def __str__(self) -> str:
        model, given = self.model, self.options
        words = [model if isinstance(model, str) else f"GLM-5.2, {model[0]}+{model[1]} layers"]
        if given["job"] == "sft":
            words.append(f"sft on {given['batch_size']} x {given['max_length']:,}")
        else:
            count = given.get("max_running_requests") or given["prompts"] * given["samples"]
            lengths = f"{given['prompt_tokens']:,} + {given['reply_tokens']}"
            words.append(f"{given['job']} of {count} x ({lengths})")
        if "rank" in given:
            words.append(f"rank {given['rank']} on {given['targets'][0]}")
        if "weight_memory" in given:
            words.append(f"streamed in {given['weight_memory']}")
        if "tp" in given:
            words.append("one rank of TP{tp} EP{ep} ETP{etp}".format(**given))
        if given.get("recompute") is False:
            words.append("not recomputed")
        return ", ".join(words + ["portable kernels"] * self.portable)


def sft(sequences: int, tokens: int, rank: int, targets: str, **more: object) -> Figures:
    adapter = {"rank": rank, "targets": (targets,), "optimizer_state": "f32"}
    batch = {"batch_size": sequences, "max_length": tokens, "batch_tokens": 4096}
    return {"job": "sft", "offload": ("none",), **adapter, **batch, **more}


def serve(sequences: int, prompt: int, reply: int, **more: object) -> Figures:
    lengths = {"prompt_tokens": prompt, "reply_tokens": reply, "batch_tokens": 4096}
    cache = sequences * (prompt + reply + 8)
    sizes = {"max_running_requests": sequences, "max_total_tokens": cache}
    return {"job": "serve", **lengths, **sizes, **more}


def rl(prompts: int, prompt: int, rank: int) -> Figures:
    adapter = {"rank": rank, "targets": ("all-linear",), "optimizer_state": "f32"}
    lengths = {"prompt_tokens": prompt, "reply_tokens": prompt // 2, "batch_tokens": 4096}
    group = {"prompts": prompts, "samples": 16}
    return {"job": "rl", "offload": ("none",), **adapter, **lengths, **group}


SWEPT = {"offload": ("activations", "gradients", "optimizer"), "sweep_tokens": 32768}
WHOLE = {"weight_memory": "17GB", "offload": ("activations",), "sweep_tokens": 65536}
SHARE = {"tp": 8, "ep": 8, "etp": 1}
RECIPE = {"tp": 4, "ep": 4, "etp": 2, "offload": SWEPT["offload"], "optimizer_state": "bf16"}
# The plan's constants were fitted to these, and not to the next.
FITTED = [
    Job((1, 1), sft(1, 8192, 16, "all-linear")),
    Job((1, 1), serve(16, 256, 64)),
    Job((1, 1), serve(1, 8192, 1)),
    Job((1, 1), sft(1, 4096, 16, "mlp"), portable=True),
    Job((1, 1), sft(8, 512, 16, "mlp"), portable=True),
    Job((1, 1), serve(16, 256, 64), portable=True),
    Job((1, 1), serve(1, 8192, 1), portable=True),
    Job(SMALL, sft(2, 2048, 16, "all-linear")),
    Job(SMALL, serve(32, 512, 64)),
    Job((1, 3), sft(4, 2048, 16, "experts", shared_outer=True)),
    Job((1, 3), sft(1, 16384, 8, "attention")),
    Job((1, 3), serve(1, 128, 128)),
    Job((1, 3), serve(4, 6000, 64)),
    Job((1, 2), rl(2, 256, 8)),
    Job((2, 1), sft(2, 1500, 8, "all-linear"), portable=True),
    Job(SMALL, sft(8, 512, 32, "mlp", recompute=False)),
    Job(MIXTURE, sft(4, 1024, 16, "all-linear")),
    Job(MIXTURE, serve(64, 256, 64)),
    Job(MIXTURE, sft(16, 2048, 16, "attention", weight_memory="4GB", **SWEPT)),
    Job((3, 75), sft(8, 4097, 16, "experts", shared_outer=True, **WHOLE)),
    Job((3, 75), sft(1, 4097, 16, "all-linear", **SHARE)),
    Job((3, 75), sft(1, 8193, 16, "all-linear", **SHARE)),
    Job((3, 75), sft(2, 8193, 64, "mlp", **RECIPE)),
]
HELD_OUT = [
    Job((2, 4), sft(3, 3000, 32, "mlp", shared_outer=True)),
    Job((2, 4), serve(48, 1000, 48)),
    Job((0, 2), serve(2, 20000, 16)),
    Job((1, 1), rl(3, 128, 32)),
    Job((1, 2), serve(8, 3000, 32), portable=True),
    Job(SMALL, sft(1, 6000, 8, "attention")),
    Job(SMALL, serve(1, 100, 100)),
    Job(MIXTURE, sft(16, 256, 8, "experts")),
]
JOBS = FITTED + HELD_OUT


def write_config(model: str | tuple[int, int], root: Path) -> Path:
    """A slice has its routed experts in NVFP4, as `nybble bench` makes it."""
    if isinstance(model, str):
        config = CHECKPOINTS[model]
    else:
        dense = [f"model.layers.{layer}.*" for layer in range(model[0])]
        plain = ["lm_head", "*self_attn*", "*shared_experts*", *dense]
        config = GLM | {
            "num_hidden_layers": sum(model),
            "first_k_dense_replace": model[0],
            "quantization_config": {"quant_algo": "NVFP4", "ignore": plain},
        }
    folder = root / str(model)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def median_seconds(work: Callable[[], object]) -> float:
    work()
    rounds: list[float] = []
    while len(rounds) < ROUNDS and sum(rounds) < MOST_SECONDS:
        start = time.perf_counter()
        work()
        rounds.append(time.perf_counter() - start)
    return statistics.median(rounds)


def work_of(model: _core.Model, options: PlanOptions) -> Callable[[], object]:
    """A step of training, or a batch of new requests."""

    def rows(count: int | None, length: int | None) -> list[list[int]]:
        return [random.choices(range(model.vocabulary), k=length or 0) for _ in range(count or 0)]

    if options.job == "serve":
        count = options.max_running_requests or 0
        engine = _core.Engine(
            model,
            batch_tokens=options.batch_tokens or 0,
            max_running=count,
            cache_tokens=options.max_total_tokens or 0,
            prefix_cache=False,
        )
        requests = [
            _core.Request(prompt, max_tokens=options.reply_tokens or 0, seed=seed)
            for seed, prompt in enumerate(rows(count, options.prompt_tokens))
        ]
        return lambda: engine.generate(requests)
    adapter = _core.Adapter.create(
        model, rank=options.rank, targets=options.targets, shared_outer=options.shared_outer
    )
    trainer = _core.Trainer(
        model, adapter, batch_tokens=options.batch_tokens or 0, recompute=options.recompute
    )
    examples = [
        _core.Example(row, [True] * len(row))
        for row in rows(options.batch_size, options.max_length)
    ]
    return lambda: trainer.sft_step(examples, 1e-5)


def measure(job: Job, folder: Path) -> Figures:
    options = PlanOptions(**job.options)
    os.environ["NYBBLE_CUDA_KERNELS"] = "portable" if job.portable else "best"
    if isinstance(job.model, str):
        model = _core.Model(folder, device="cuda", memory=memory_of(options))
    else:
        depth: Figures = {"layers": sum(job.model), "dense_layers": job.model[0], "device": "cuda"}
        if options.job == "rl" or options.weight_memory or options.tp:
            return measure_in_bench(options, depth)
        model = _core.Slice(**depth).model
    model.reset_peak()
    seconds = median_seconds(work_of(model, options))
    return {"peak_bytes": model.peak_bytes, "step_seconds": seconds}


def measure_in_bench(options: PlanOptions, depth: Figures) -> Figures:
    """It has GRPO on random rewards, layers that share host memory, and one rank of eight."""
    rows: list[Figures] = []
    case: Figures = {"rank": options.rank, "targets": options.targets, **depth}
    if options.job == "rl":
        episodes = options.prompts * options.samples
        _core.bench(["rl"], rows.append, tokens=[episodes], context=options.prompt_tokens, **case)
        seconds = rows[-1]["step_ms"] / 1e3
    elif options.tp:
        part = "recipe" if options.etp > 1 else "share"
        _core.bench([part], rows.append, tokens=[(options.max_length or 0) - 1], **case)
        seconds = (rows[-1]["gradients_ms"] + rows[-1]["update_ms"]) / 1e3
    else:
        context = (options.max_length or 0) - 1
        case |= {"tokens": [context * (options.batch_size or 0)], "context": context}
        _core.bench(["streamed-train"], rows.append, memory=memory_of(options), **case)
        seconds = rows[-1]["step_s"]
    return {"peak_bytes": round(rows[-1]["peak_gb"] * 1e9), "step_seconds": seconds}


def memory_of(options: PlanOptions) -> _core.Memory:
    return memory_options(options.weight_memory, None, options.offload, options.sweep_tokens)


def measure_all(jobs: list[Job], root: Path) -> Iterator[Figures]:
    """Checkpoints are written first, since a busy host would slow the timed steps."""
    folders = {job.model: write_config(job.model, root) for job in jobs}
    files = [folder for model, folder in folders.items() if isinstance(model, str)]
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                _core.write_random_checkpoint,
                (f for f in files if not any(f.glob("*.safetensors"))),
            )
        )
    for job in jobs:
        try:
            yield {"job": str(job), **measure(job, folders[job.model])}
        except nybble.Error as error:
            print(f"{job}: {error}", file=sys.stderr)


def compare(measured: list[Figures], gpu: str, root: Path) -> Iterator[Figures]:
    """The plan sees only config.json. A rank that is measured alone sends nothing."""
    jobs = {str(job): job for job in JOBS}
    for row in measured:
        job = jobs[row["job"]]
        name = f"{8 if 'tp' in job.options else 1}x{gpu}{'-portable' * job.portable}"
        options = PlanOptions(gpus=name, **job.options)
        plan = nybble.plan(write_config(job.model, root), options)
        seconds = plan["step_seconds"] - plan["seconds_by_limit"]["peer_link"]
        errors = {
            "memory_error": plan["peak_bytes"] / row["peak_bytes"] - 1,
            "speed_error": row["step_seconds"] / seconds - 1,
        }
        yield row | errors | {"fitted": job in FITTED}


def table(rows: Iterator[Figures]) -> Iterator[str]:
    yield "| Job | Fitted | Peak, GB | Plan's | Time, ms | Plan's speed |"
    yield "|---|---|--:|--:|--:|--:|"
    for row in rows:
        memory = f"{row['peak_bytes'] / 1e9:.1f} | {row['memory_error']:+.1%}"
        speed = f"{row['step_seconds'] * 1e3:,.0f} | {row['speed_error']:+.0%}"
        yield f"| {row['job']} | {'yes' if row['fitted'] else 'no'} | {memory} | {speed} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measured", type=Path, help="compare these figures with the plan's")
    parser.add_argument("--gpu", default="H100", help="that they were measured on")
    parser.add_argument("--only", default="", help="measure the jobs whose names hold this")
    parser.add_argument("--folder", type=Path, help="keep the random checkpoints here")
    parser.add_argument("--json", action="store_true", help="compare in JSON lines, not a table")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        if arguments.measured is None:
            jobs = [job for job in JOBS if arguments.only in str(job)]
            for row in measure_all(jobs, arguments.folder or Path(temporary)):
                print(json.dumps(row), flush=True)
            return
        measured = list(map(json.loads, arguments.measured.read_text().splitlines()))
        rows = compare(measured, arguments.gpu, Path(temporary))
        print("\n".join(map(json.dumps, rows) if arguments.json else table(rows)))


if __name__ == "__main__":
    main()
