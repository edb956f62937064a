"""Times data-free `quantize` beside ModelOpt's plain rounding and the disk, and prints JSON lines.

The source is a slice of GLM-5.2 with random weights, 20 GB by default. nybble is timed as a whole
command, from its start until its output is on the disk. ModelOpt is timed on the same cores and the
same experts, already in memory, and writes nothing; if it runs out of time, its total is projected.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from nybble import _core

PIECE = 64 << 20


def report(**figures: object) -> None:
    print(json.dumps(figures), flush=True)


def write_slice(folder: Path, layers: int, experts: int) -> None:
    """The model type's default widths are GLM-5.2's. The first layer is dense."""
    config = {
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": layers,
        "first_k_dense_replace": 1,
        "n_routed_experts": experts,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    _core.write_random_checkpoint(folder)


def shards(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors"))


def settle(folder: Path, *, evict: bool) -> None:
    """Lets the files reach the disk, so that no run pays for another's writes."""
    for shard in shards(folder):
        with shard.open("rb") as file:
            os.fsync(file.fileno())
            if evict:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_nybble(source: Path, out: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "nybble", "quantize", str(source), "--out", str(out), "--json"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        text = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status != 0:
        raise SystemExit("nybble quantize failed")
    summary = json.loads(text)
    shutil.rmtree(out)
    return {
        "seconds": seconds,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "system_seconds": usage.ru_stime,
        "peak_resident_bytes": usage.ru_maxrss * 1024,
    } | {
        key: summary[key]
        for key in ("source_bytes", "output_bytes", "parameters", "relative_error")
    }


def disk_seconds(source: Path, out: Path, output_bytes: int, *, cold: bool) -> float:
    """A plain loop that reads the source if it is cold, and writes as many bytes as nybble."""
    piece = bytearray(os.urandom(PIECE))
    start = time.perf_counter()
    for shard in shards(source) if cold else []:
        with shard.open("rb", buffering=0) as reader:
            while reader.readinto(piece):
                pass
    with out.open("wb", buffering=0) as writer:
        for done in range(0, output_bytes, PIECE):
            writer.write(memoryview(piece)[: output_bytes - done])
        os.fsync(writer.fileno())
    seconds = time.perf_counter() - start
    out.unlink()
    return seconds


def expert_matrices(source: Path) -> Iterator[Any]:
    from safetensors import safe_open  # noqa: PLC0415 (see run_modelopt)

    for shard in shards(source):
        with safe_open(shard, "pt") as file:
            names = [name for name in list(file.keys()) if ".experts." in name]
            yield from (file.get_tensor(name).clone() for name in names)


def run_modelopt(source: Path, most_seconds: float, all_weights: int) -> dict[str, float]:
    # Imported late: a child's peak memory is never counted below its parent's.
    import torch  # noqa: PLC0415

    # ModelOpt 0.49 decorates one helper with torch.jit.script, which the newest torch lacks.
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        from modelopt.torch.quantization.qtensor import NVFP4QTensor  # noqa: PLC0415

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    NVFP4QTensor.quantize(next(expert_matrices(source)), 16)  # to warm up
    weights, seconds, cpu_seconds = 0, 0.0, 0.0
    for matrix in expert_matrices(source):
        start, cpu_start = time.perf_counter(), time.process_time()
        NVFP4QTensor.quantize(matrix, 16)
        seconds += time.perf_counter() - start
        cpu_seconds += time.process_time() - cpu_start
        weights += matrix.numel()
        if seconds > most_seconds:
            break
    share = weights / all_weights
    return {"seconds": seconds / share, "cpu_seconds": cpu_seconds / share, "share_measured": share}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--experts", type=int, default=96)
    parser.add_argument("--folder", type=Path, help="where to keep the files meanwhile")
    parser.add_argument("--cold", action="store_true", help="read the source from the disk")
    parser.add_argument("--peer-seconds", type=float, default=600, help="0 leaves ModelOpt out")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        source, out = Path(name) / "source", Path(name) / "out"
        write_slice(source, options.layers, options.experts)
        settle(source, evict=options.cold)
        ours = run_nybble(source, out)
        report(case="nybble", cores=len(os.sched_getaffinity(0)), cold=options.cold, **ours)

        if options.peer_seconds > 0:
            theirs = run_modelopt(source, options.peer_seconds, ours["parameters"])
            report(case="modelopt", **theirs)

        settle(source, evict=options.cold)
        report(
            case="disk", seconds=disk_seconds(source, out, ours["output_bytes"], cold=options.cold)
        )


if __name__ == "__main__":
    main()
