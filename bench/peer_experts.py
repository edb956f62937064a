"""Times other libraries on the routed experts of one GLM-5.2 layer, and prints JSON lines.

Only their two products are timed, in CUDA graphs: not the activation between them, nor sorting or
gathering the tokens. Each short call has its own routing, so that none finds its weights in L2.
"""

import argparse
import functools
import json
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any

import torch
from common import counts, median_seconds, report
from torch import Tensor

EXPERTS, TOP_K, HIDDEN, WIDTH = 256, 8, 6144, 2048
SHAPES = [(2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)]  # gate with up, and down: [out, in]
TOLERANCE = 0.01

Call = Callable[[], Tensor]


class Routing:
    """Uniform random choices. Choice c belongs to token c // TOP_K."""

    def __init__(self, tokens: int) -> None:
        self.experts = torch.rand(tokens, EXPERTS).topk(TOP_K).indices.flatten()
        self.order = self.experts.argsort(stable=True)
        self.sizes = self.experts.bincount(minlength=EXPERTS)
        self.offsets = torch.nn.functional.pad(self.sizes.cumsum(0), (1, 0))

    def in_blocks(self, size: int) -> dict[str, Tensor]:
        """The sorted choices, with each expert's padded to whole blocks, as vLLM prepares them."""
        blocks = (self.sizes + size - 1) // size
        padding_before = (blocks.cumsum(0) - blocks) * size - self.offsets[:-1]
        choices = len(self.experts)
        padded = torch.full((int(blocks.sum()) * size,), choices)
        padded[torch.arange(choices) + padding_before[self.experts[self.order]]] = self.order
        return {
            "sorted_ids": padded.int(),
            "expert_ids": torch.arange(EXPERTS).repeat_interleave(blocks).int(),
            "num_tokens_padded": torch.tensor(len(padded), dtype=torch.int32),
        }


@functools.cache
def routings(tokens: int) -> list[Routing]:
    return [Routing(tokens) for _ in range(math.ceil(64 / math.sqrt(tokens)))]


def random_rows(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns, dtype=torch.bfloat16)


def check(found: Tensor, x: Tensor, weight: Tensor) -> None:
    expected = weight.float() @ x.float()
    error = float((found.float() - expected).norm() / expected.norm())
    if not error < TOLERANCE:
        raise SystemExit(f"a peer's result is off by {error:.3g} of its size")


def microseconds(products: Sequence[Sequence[Call]]) -> float:
    """For one routing's calls. `products` holds each product's call for each routing."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for calls in zip(*products, strict=True):
            for call in calls:
                call()
    graph.replay()
    return 1e6 * median_seconds(graph.replay) / len(products[0])


def grouped_calls(matrices: Tensor, tokens: int) -> list[Call]:
    """x @ matrices[expert] for each routing. Checks the first."""
    x = random_rows(tokens * TOP_K, matrices.shape[1])
    calls: list[Call] = [
        functools.partial(torch._grouped_mm, x, matrices, offs=routing.offsets[1:].int())
        for routing in routings(tokens)
    ]
    check(calls[0]()[-1], x[-1], matrices[routings(tokens)[0].experts.max()].T)
    return calls


def time_torch(token_counts: list[int]) -> None:
    weights = [torch.empty(EXPERTS, *shape, dtype=torch.bfloat16) for shape in SHAPES]
    for weight in weights:
        weight.normal_(std=0.02)
    for tokens in token_counts:
        report(
            peer=f"PyTorch {torch.__version__.split('+')[0]} grouped bf16",
            part="experts",
            tokens=tokens,
            forward_us=microseconds([grouped_calls(weight.mT, tokens) for weight in weights]),
            backward_us=microseconds([grouped_calls(weight, tokens) for weight in weights]),
        )


class HummingStack:
    """One product's NVFP4 weights, and the kernels that Humming's heuristics choose for them."""

    MODES = ("indexed", "grouped_contiguous")
    GLOBAL_SCALE = 3e-5

    def __init__(self, shape: tuple[int, int], token_counts: list[int]) -> None:
        from humming.layer import HummingLayer  # noqa: PLC0415
        from humming.tune import get_heuristics_config  # noqa: PLC0415

        rows, self.columns = shape
        self.codes = torch.randint(256, (EXPERTS, rows, self.columns // 2), dtype=torch.uint8)
        scale_bits = torch.randint(
            0x68, 0x7F, (EXPERTS, rows, self.columns // 16), dtype=torch.uint8
        )
        self.scales = scale_bits.view(torch.float8_e4m3fn)
        self.layer = HummingLayer(
            shape_n=rows,
            shape_k=self.columns,
            weight_config={"quant_method": "modelopt", "quant_algo": "nvfp4"},
            num_experts=EXPERTS,
            torch_dtype=torch.bfloat16,
        )
        self.layer.load_from_tensors(
            {
                "weight": self.codes,
                "weight_scale": self.scales,
                "weight_scale_2": torch.full((EXPERTS,), self.GLOBAL_SCALE),
            }
        )
        self.layer.transform()
        # By default it would compile a kernel for every size of batch.
        self.tunings: dict[tuple[str, int], dict[str, Any]] = {
            (mode, tokens): get_heuristics_config(
                self.layer.humming_config, shape_m=tokens * TOP_K, gemm_type=mode
            )
            for mode in self.MODES
            for tokens in token_counts
        }

    def settings(self, mode: str, tokens: int) -> dict[str, str]:
        return {
            "compute_config": json.dumps({"gemm_type": mode}),
            "tuning_config": json.dumps(self.tunings[mode, tokens]),
        }

    def decoded(self, expert: Tensor) -> Tensor:
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        codes = torch.stack([self.codes[expert] & 15, self.codes[expert] >> 4], dim=-1).flatten(1)
        scales = self.scales[int(expert)].float().repeat_interleave(16, dim=1)
        return torch.cat([values, -values])[codes.long()] * scales * self.GLOBAL_SCALE

    def calls(self, mode: str, tokens: int) -> list[Call]:
        """The product for each routing. Checks the first."""
        indexed = mode == "indexed"
        repeats = TOP_K if indexed and self.columns == HIDDEN else 1
        x = random_rows(tokens * TOP_K // repeats, self.columns)
        block = self.tunings[mode, tokens]["block_shape"][0]
        calls: list[Call] = [
            functools.partial(
                self.layer,
                x,
                top_k=repeats,
                **self.settings(mode, tokens),
                **(routing.in_blocks(block) if indexed else {"expert_layout": routing.offsets}),
            )
            for routing in routings(tokens)
        ]
        experts = routings(tokens)[0].experts
        check(calls[0]()[-1], x[-1], self.decoded(experts[-1] if indexed else experts.max()))
        return calls


def compile_humming(stacks: list[HummingStack]) -> None:
    """Its kernels take seconds each to compile, and are then kept on disk."""
    from humming.kernel.humming import HummingKernel  # noqa: PLC0415

    kernels = {
        (stack.layer.humming_config.to_str(), *stack.settings(mode, tokens).values())
        for stack in stacks
        for mode, tokens in stack.tunings
    }
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda kernel: HummingKernel.prepare_kernels(*kernel), kernels))


def time_humming(token_counts: list[int]) -> None:
    stacks = [HummingStack(shape, token_counts) for shape in SHAPES]
    compile_humming(stacks)
    for tokens in token_counts:
        times = {
            mode: microseconds([stack.calls(mode, tokens) for stack in stacks])
            for mode in HummingStack.MODES
        }
        report(
            peer=f"Humming {version('humming-kernels')}",
            part="experts",
            tokens=tokens,
            forward_us=min(times.values()),
            gathering_us=times["indexed"],
        )


def main() -> None:
    peers = {"torch": time_torch, "humming": time_humming}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", choices=peers, help="by default both")
    parser.add_argument("--tokens", type=counts, default="1,4,16,64,256,1024,4096,16384")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with torch.device("cuda"):
        for name in [arguments.peer] if arguments.peer else peers:
            peers[name](arguments.tokens)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
