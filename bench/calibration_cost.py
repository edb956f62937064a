"""Peak resident memory and time of `quantize --data`, by the number of layers.

    python bench/calibration_cost.py --layers 2 8 --shrink 4 --experts 16

The checkpoints have GLM-5.2's shape, random weights, and experts in every layer. The tokens are
random too. Each run is a process of its own, and its peak counts mapped pages.
"""

import argparse
import json
import multiprocessing
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from nybble import _core

VOCABULARY = 4096


def write_checkpoint(folder: Path, layers: int, args: argparse.Namespace) -> None:
    widths = {"hidden_size": 6144, "moe_intermediate_size": 2048, "q_lora_rank": 2048}
    widths |= {"num_attention_heads": 64, "num_key_value_heads": 64}
    config = {name: width // args.shrink for name, width in widths.items()} | {
        "model_type": "glm_moe_dsa",
        "vocab_size": VOCABULARY,
        "num_hidden_layers": layers,
        "first_k_dense_replace": 0,
        "n_routed_experts": args.experts,
        "num_experts_per_tok": 8,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    _core.write_random_checkpoint(folder)


def measure(folder: Path, args: argparse.Namespace) -> dict[str, float]:
    tokens = random.Random(0)
    sequences = [tokens.choices(range(VOCABULARY), k=args.length) for _ in range(args.samples)]
    times: dict[int, list[float]] = {}
    calibrator = _core.calibrator(
        sequences,
        span=args.span,
        device=args.device,
        threads=args.threads,
        on_progress=lambda done, _: times.setdefault(done, []).append(time.perf_counter()),
    )
    start = time.perf_counter()
    report = _core.quantize(
        folder / "source", folder / "out", calibrator=calibrator, threads=args.threads
    )
    return {
        "source_mb": round(json.loads(report)["source_bytes"] / 1e6),
        "peak_mb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6),
        "seconds": round(time.perf_counter() - start, 1),
        # Progress stands still while a layer is rounded.
        "rounding_seconds": round(sum(told[-1] - told[0] for told in times.values()), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--shrink", type=int, default=4, help="divides the widths")
    parser.add_argument("--experts", type=int, default=16)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--span", type=int, default=4096)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int, default=0)
    args = parser.parse_args()

    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh_process:
        for layers in args.layers:
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                fresh_process.submit(write_checkpoint, folder / "source", layers, args).result()
                figures = fresh_process.submit(measure, folder, args).result()
            print(json.dumps({"device": args.device, "layers": layers, **figures}), flush=True)


if __name__ == "__main__":
    main()
