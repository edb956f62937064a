"""Where and how models run: the device, the ranks, and what stays in the device's memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from nybble import _core
from nybble.memory import Size, memory_options, parse_size
from nybble.options import option
from nybble.ranks import Parallel, on_ranks

# Of no use to jobs that need each layer only once.
SWEEP_FLAGS = ("host_memory", "offload", "sweep_tokens")
_Self = TypeVar("_Self", bound="Placement")


@dataclass(frozen=True, kw_only=True)
class Placement(Parallel):
    device: Literal["auto", "cpu", "cuda"] = option("auto", "auto takes a GPU if there is one.")
    precision: Literal["bf16", "f32"] = option("bf16", "Of activations. f32 is for checks on CPUs.")
    threads: int = option(0, "CPU threads; 0 uses every core.")
    latent_norm_eps: float | None = option(None, "Overrides the epsilon of GLM's two latent norms.")
    weight_memory: Size | None = option(
        None,
        "The most that weights take on the device, such as 60GB or 512MiB; the rest are streamed. "
        "By default chosen from what is free.",
    )
    host_memory: Size | None = option(
        None,
        "The most that streamed weights take in pinned host memory; the rest are read from their "
        "files. By default three quarters of what is free.",
    )
    offload: Sequence[str] = option(
        (),
        "What waits on the host, with commas: activations, gradients, optimizer, adapter; or none. "
        "By default the first three, on a GPU whose weights are streamed.",
    )
    sweep_tokens: int = option(0, "Tokens that go through a streamed layer together; 0 chooses.")

    def for_two(self: _Self) -> _Self:
        """For each of two models that are in memory together."""
        weights = parse_size(self.weight_memory, "--weight-memory")
        host = parse_size(self.host_memory, "--host-memory")
        return replace(self, weight_memory=weights and weights // 2, host_memory=host and host // 2)

    def load_core(self, folder: Path) -> _core.Model:
        return on_ranks(_core.Model)(folder, **self._model_arguments(folder))

    def load_beside(
        self, folder: Path, other: _core.Model | None, *, trains_routers: bool = False
    ) -> _core.Student:
        """A model that shares with `other` the weights that are the same in both."""
        return on_ranks(_core.Student)(
            folder, other, trains_routers=trains_routers, **self._model_arguments(folder)
        )

    def pass_arguments(self) -> dict[str, Any]:
        """For the engine's passes that load one layer at a time."""
        return self._device() | {"weight_memory": parse_size(self.weight_memory, "--weight-memory")}

    def _model_arguments(self, folder: Path) -> dict[str, Any]:
        memory = memory_options(
            self.weight_memory, self.host_memory, self.offload, self.sweep_tokens
        )
        division = self.divide(folder, self.device, self.precision, self.threads)
        return self._device() | {"memory": memory, "division": division}

    def _device(self) -> dict[str, Any]:
        names = ("device", "precision", "threads", "latent_norm_eps")
        return {name: getattr(self, name) for name in names}
