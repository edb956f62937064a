"""Whether a job fits some GPUs, how to run it there, and how fast it would be."""

import json
import shlex
from dataclasses import dataclass
from typing import Any, Literal

from nybble import _core
from nybble._core import Error
from nybble.files import StrPath, find_adapter, find_config
from nybble.memory import Size, memory_options, parse_size
from nybble.options import AT_ONCE, Options, changed, flag, option, require_number
from nybble.run.options import OptimizerState

# What is planned for, unless the options say otherwise or the model's context is shorter.
_SFT_TOKENS = 2048
_PROMPT_TOKENS = {"rl": 512, "serve": 1024}
_REPLY_TOKENS = {"rl": 256, "serve": 1024}

_TRAINING = ("rank", "targets", "shared_outer", "optimizer_state", "recompute")
_SWEEPS = ("offload", "sweep_tokens")
_OWN_OPTIONS = {
    "sft": {*_TRAINING, *_SWEEPS, "batch_size", "max_length"},
    "rl": {*_TRAINING, *_SWEEPS, "prompts", "samples", "prompt_tokens", "reply_tokens"},
    "serve": {
        *("prompt_tokens", "reply_tokens"),
        *("max_running_requests", "max_total_tokens", "kv_cache_dtype"),
    },
}


@dataclass(frozen=True, kw_only=True)
class PlanOptions(Options):
    """The plan chooses what is None. The job's own options have the names that it gives them."""

    gpus: str = option("1xH100", "A count and a name: 8xH100, 2xB200, A100, GB10.")
    job: Literal["sft", "rl", "serve"] = option("sft", "What to run.")
    ram: Size | None = option(None, "Each machine's host memory, as 512GB; by default enough.")
    disk: Size | None = option(None, "Each machine's free disk; by default enough.")

    adapter: str | None = None
    rank: int = 16
    targets: tuple[str, ...] = ()
    shared_outer: bool = False
    optimizer_state: OptimizerState | None = None
    recompute: bool = True

    batch_size: int | None = None
    max_length: int | None = option(None, "Of sft's sequences; by default 2048.", least=2)
    prompts: int = 4
    samples: int = 16
    prompt_tokens: int | None = option(None, "Of a prompt; by default 512 in rl, 1024 in serve.")
    reply_tokens: int | None = option(None, "Of a reply; by default 256 in rl, 1024 in serve.")
    max_running_requests: int | None = option(None, "A server's sequences in a step.")
    max_total_tokens: int | None = option(None, "A server's cache.")
    kv_cache_dtype: Literal["auto", "bf16", "fp8_e4m3"] = option(
        "auto", "A server's; auto is bf16."
    )

    tp: int = option(
        0, "Ranks that divide attention and dense layers; 0 chooses.", least=0, below=AT_ONCE
    )
    ep: int = option(0, "Ranks that divide a layer's experts; 0 chooses.", least=0, below=AT_ONCE)
    etp: int = option(0, "Ranks that divide each expert; 0 chooses.", least=0, below=AT_ONCE)
    batch_tokens: int | None = None
    weight_memory: Size | None = None
    offload: tuple[str, ...] = ()
    sweep_tokens: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        others = set().union(*_OWN_OPTIONS.values()) - _OWN_OPTIONS[self.job]
        if foreign := changed(self, *sorted(others)):
            raise Error(f"{flag(foreign[0])} is not an option of --job {self.job}")
        require_number("samples", self.samples, least=2)
        if self.adapter and (shape := changed(self, *_TRAINING[:3])):
            raise Error(f"{flag(shape[0])} cannot go with --adapter, which keeps its own shape")


def plan(name: StrPath, options: PlanOptions | None = None) -> dict[str, Any]:
    """Reads only the model's config files. docs/reference/planning.md describes the result."""
    options = options or PlanOptions()
    planner = _planner(_core.Outline(find_config(name)), options)
    sizes = parse_size(options.ram, "--ram"), parse_size(options.disk, "--disk")
    report: dict[str, Any] = json.loads(planner.report(options.gpus, *sizes))
    flags = report.pop("flags", None)
    command = None if flags is None else shlex.join(_command(str(name), options, report) + flags)
    return {"job": options.job, **report, "command": command}


def _planner(outline: _core.Outline, options: PlanOptions) -> _core.Planner:
    def tokens(given: int | None, usual: int, parts: int) -> int:
        return min(usual, outline.max_positions // parts) if given is None else given

    job = options.job
    if job == "sft":
        prompt, reply = 0, tokens(options.max_length, _SFT_TOKENS, 1)
    else:
        prompt = tokens(options.prompt_tokens, _PROMPT_TOKENS[job], 2)
        reply = tokens(options.reply_tokens, _REPLY_TOKENS[job], 2)
    planner = _core.Planner(
        outline,
        job,
        prompt_tokens=prompt,
        reply_tokens=reply,
        samples=options.samples if job == "rl" else 1,
        recompute=options.recompute,
        fp8_cache=options.kv_cache_dtype == "fp8_e4m3",
    )
    if options.adapter:
        planner.use_saved_adapter(find_adapter(options.adapter))
    elif job != "serve":
        planner.use_new_adapter(options.rank, options.targets, options.shared_outer)
    sequences = {
        "sft": options.batch_size,
        "rl": options.prompts * options.samples,
        "serve": options.max_running_requests,
    }
    planner.settle(
        tp=options.tp,
        ep=options.ep,
        etp=options.etp,
        memory=memory_options(options.weight_memory, None, options.offload, options.sweep_tokens),
        sequences=sequences[job],
        batch_tokens=options.batch_tokens,
        cache_tokens=options.max_total_tokens,
        optimizer_state=options.optimizer_state,
    )
    return planner


def _command(name: str, options: PlanOptions, report: dict[str, Any]) -> list[str]:
    """The part that says what the job is. Words in capitals are for the user to fill in."""
    given: dict[str, object] = {}
    if options.job == "sft":
        given |= {"data": "FILE", "out": "DIR", "batch_size": report["sequences"]}
        given["max_length"] = report["reply_tokens"]
    elif options.job == "rl":
        given |= {"env": "ENV", "out": "DIR", "reply_tokens": report["reply_tokens"]}
    for key in changed(options, "adapter", "rank", "prompts", "samples", "kv_cache_dtype"):
        given[key] = getattr(options, key)
    if options.targets:
        given["targets"] = ",".join(options.targets)
    if report["machines"] > 1:
        given |= {"nnodes": report["machines"], "node_rank": "N", "nccl_init_addr": "HOST:PORT"}
    words = ["nybble", options.job, name]
    words += [word for key, value in given.items() for word in (flag(key), str(value))]
    words += ["--shared-outer"] if options.shared_outer else []
    return words if options.recompute else [*words, "--no-recompute"]
