"""The plan command."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import nybble
from nybble import PlanOptions
from nybble.cli.flags import Json, Name, with_option_flags
from nybble.cli.output import show, write

_Report = Mapping[str, Any]

_WORTH_SAYING = 1.25
_LIMITS = {
    "arithmetic": "arithmetic",
    "device_memory": "the GPU's memory bandwidth",
    "launches": "starting kernels",
    "peer_link": "the links between GPUs",
    "host_link": "the link from host memory",
    "disk": "the disk",
}


@with_option_flags()
def plan(name: Name, *, options: PlanOptions, as_json: Json = False) -> None:
    """Say whether a job fits some GPUs, how to run it and how fast, from config.json alone."""
    report = nybble.plan(name, options)
    if as_json:
        show(report, as_json)
        return
    sections = [_verdict(name, report), _memory(report)]
    if report["command"]:
        speed = chain(_speed(report), _faster(name, options, report))
        sections += [speed, iter([report["command"]])]
    write("\n".join("".join(f"{line}\n" for line in section) for section in sections))


def _verdict(name: str, report: _Report) -> Iterator[str]:
    size, tensors = report["checkpoint_bytes"], report["checkpoint_tensors"]
    yield f"{name}: {size:,} bytes in {tensors:,} tensors"
    yield f"{report['job']} on {report['gpus']}x{report['gpu']}"
    for way in ("resident", "streamed"):
        obstacle = report[f"{way}_obstacle"]
        yield f"  {way}: " + (f"does not fit: {obstacle}" if obstacle else "fits")
    if report["tight"]:
        yield "  It leaves under 3% of each GPU, and may run out. Settle fewer flags for more room."
    if report["resident_gpus"]:
        yield f"  It would be resident on {report['resident_gpus']}x{report['gpu']}."


def _memory(report: _Report) -> Iterator[str]:
    way = "streamed" if report["streamed"] else "resident"
    title = f"Memory, {way}" if report["command"] else "At the least"
    yield f"{title:18}{'each GPU':>11}{'its host':>11}"
    for part, size in report["gpu_memory"].items():
        if size or report["host_memory"][part]:
            name = part.replace("kv_", "KV ")
            yield f"  {name:16}{_size(size):>11}{_size(report['host_memory'][part]):>11}"
    total = f"{_size(report['peak_bytes']):>11}{_size(sum(report['host_memory'].values())):>11}"
    yield f"  {'in all':16}{total}"
    yield f"  {'usable':16}{_size(report['usable_bytes']):>11}"
    yield (
        f"Each machine needs {_size(report['host_bytes'])} of host memory and "
        f"{_size(report['disk_bytes'])} of disk."
    )


def _speed(report: _Report) -> Iterator[str]:
    step, limit = report["step_seconds"], report["bottleneck"]
    sequences, prompt, reply = (report[k] for k in ("sequences", "prompt_tokens", "reply_tokens"))
    rate, share = _figure(report["tokens_per_second"]), report["seconds_by_limit"][limit] / step
    kind = "tokens" if report["job"] == "sft" else "generated tokens"
    yield f"Projected speed: {rate} {kind} a second"
    yield f"  The bottleneck is {_LIMITS[limit]}, with {share:.0%} of the time."
    if report["job"] == "sft":
        yield f"  A step of {sequences:,} sequences of {reply:,} tokens takes {_time(step)}."
        return
    parts = [p for p in ("prefill", "decode", "training") if f"{p}_seconds" in report]
    times = ", ".join(f"{part} {_time(report[f'{part}_seconds'])}" for part in parts)
    yield f"  {sequences:,} replies of {reply:,} tokens, to prompts of {prompt:,},"
    yield f"    take {_time(step)}: {times}."
    alone = _figure(report["single_stream_tokens_per_second"])
    yield f"  Each gets a token every {_time(report['token_seconds'])}."
    yield f"  One alone would get {alone} tokens a second."
    for row in report.get("episodes", ()):
        cost = f"takes {_time(row['step_seconds'])}" if row["step_seconds"] else "does not fit"
        yield f"  With replies of {row['reply_tokens']:>6,} tokens, a step {cost}."


def _faster(name: str, options: PlanOptions, report: _Report) -> Iterator[str]:
    """The plan itself takes moments in bf16 only if it must, since they change the result."""
    if options.job != "serve" and options.optimizer_state is None:
        rate = nybble.plan(name, replace(options, optimizer_state="bf16")).get("tokens_per_second")
        if rate and rate > _WORTH_SAYING * report["tokens_per_second"]:
            yield f"  With --optimizer-state bf16, the plan is for {_figure(rate)} a second."


def _figure(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}" if value < 1000 else f"{float(f'{value:.3g}'):,.0f}"


def _size(count: int) -> str:
    if count == 0:
        return "-"
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def _time(seconds: float) -> str:
    for unit, length, least in (("hours", 3600, 2), ("minutes", 60, 2), ("s", 1, 1)):
        if seconds >= least * length:
            return f"{_figure(seconds / length)} {unit}"
    return f"{_figure(seconds * 1e3)} ms"
