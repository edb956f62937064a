"""What a model keeps on its device, and what waits on the host or in its files."""

import re
from collections.abc import Sequence
from decimal import Decimal

from nybble import _core
from nybble._core import Error

Size = int | str  # bytes, or text such as "60GB" or "512MiB"

OFFLOADABLE = ("activations", "gradients", "optimizer", "adapter")
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: Size | None, flag: str) -> int | None:
    """In bytes: GB is 10^9 and GiB is 2^30. None and "auto" leave the choice to the engine."""
    if size is None or size == "auto":
        return None
    if match := _SIZE.fullmatch(str(size)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if (count := int(Decimal(number) * (1024 if binary else 1000) ** power)) < 2**62:
            return count
    raise Error(f"{flag} takes a size such as 60GB or 512MiB, not '{size}'")


def memory_options(
    weight_memory: Size | None = None,
    host_memory: Size | None = None,
    offload: Sequence[str] = (),
    sweep_tokens: int = 0,
    cpu_threads: int | None = None,
) -> _core.Memory:
    """An empty `offload` leaves the choice to the engine, and "none" keeps all on the device."""
    names = set(offload.split(",") if isinstance(offload, str) else offload)
    if names != {"none"} and (unknown := names - set(OFFLOADABLE)):
        raise Error(
            f"--offload takes none, or some of {', '.join(OFFLOADABLE)}, not '{min(unknown)}'"
        )
    return _core.Memory(
        weight_memory=parse_size(weight_memory, "--weight-memory"),
        host_memory=parse_size(host_memory, "--host-memory"),
        offload=_core.Offload(**{name: name in names for name in OFFLOADABLE}) if names else None,
        sweep_tokens=sweep_tokens,
        cpu_threads=cpu_threads,
    )


def runs_of_rows(
    model: _core.Model, rows: Sequence[Sequence[int]], usual: int
) -> list[tuple[int, int]]:
    """Starts and ends of runs of `usual` rows; or more, to fill a sweep of a streamed model."""
    runs, start, tokens = [], 0, 0
    for index, row in enumerate(rows):
        if index - start >= usual and tokens + len(row) > model.sweep_tokens:
            runs.append((start, index))
            start, tokens = index, 0
        tokens += len(row)
    return [*runs, (start, len(rows))] if rows else []
