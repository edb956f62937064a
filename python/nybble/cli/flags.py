"""Flags that commands share, and flags made from the library's option classes."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import Field, asdict, dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import typer
from typer import Argument, Option

from nybble.cli.config import CONFIG_FLAG, given_flags
from nybble.cli.output import reserve_standard_output
from nybble.files import StrPath
from nybble.model import Model
from nybble.ranks import FLAGS as RANK_FLAGS
from nybble.ranks import Parallel

Command = Callable[..., None]

Name = Annotated[str, Argument(metavar="MODEL", help="A folder or a Hugging Face name.")]
Json = Annotated[bool, Option("--json", help="Put JSON lines alone on standard output.")]
Seed = Annotated[int, Option(metavar="N", help="Fixes everything random.")]
Rows = Annotated[Path, Option(metavar="FILE", help="JSON lines, JSON, CSV, Parquet or .txt.")]
RunFolder = Annotated[Path, Option(metavar="DIR", help="The run's folder.")]
Env = Annotated[Literal["platformer"], Option(help="The environment.")]
Episodes = Annotated[int, Option(metavar="N", min=1, help="Games to play.")]

# Of no use to commands that need each layer only once.
SWEEP_FLAGS = ("host_memory", "offload", "sweep_tokens")

_HELP = {
    "adapter": "A PEFT LoRA folder, or a run's folder. Training starts from it.",
    "device": "auto takes a GPU if there is one.",
    "precision": "Of activations. f32 is the CPU's checking mode.",
    "activations": "nvfp4 also rounds the inputs of NVFP4 layers, as W4A4 hardware does.",
    "threads": "CPU threads; 0 uses every core.",
    "latent_norm_eps": "Overrides the epsilon of GLM's two latent norms.",
    "weight_memory": "The most that weights take on the device, such as 60GB or 512MiB; the rest "
    "are streamed. By default chosen from what is free.",
    "host_memory": "The most that streamed weights take in pinned host memory; the rest are read "
    "from their files. By default three quarters of what is free.",
    "offload": "What waits on the host, with commas: activations, gradients, optimizer, adapter; "
    "or none. By default the first three, on a GPU whose weights are streamed.",
    "sweep_tokens": "Tokens that go through a streamed layer before the next; 0 chooses.",
    "seed": "Fixes everything random.",
    "max_tokens": "The most tokens to write; by default the checkpoint's limit or 512, and in eval "
    "1024. With --thinking, 32768.",
    "temperature": "Of sampling; 0 is greedy.",
    "top_k": "Sample among this many tokens; 0 is all.",
    "top_p": "Sample among the likeliest tokens, up to this probability.",
    "min_p": "Drop tokens below this fraction of the likeliest one's probability.",
    "repetition_penalty": "Above 1, makes tokens that have appeared less likely.",
    "steps": "Optimizer steps. For sft, --epochs gives the default.",
    "learning_rate": "AdamW's peak rate.",
    "warmup_steps": "Steps over which the rate rises to its peak.",
    "decay": "How the rate falls after warm-up.",
    "beta1": "AdamW's first-moment decay.",
    "adam_epsilon": "Added to the root of AdamW's second moment.",
    "optimizer_state": "Where AdamW's moments are kept: bf16 halves them, and host moves them to "
    "the CPU's memory.",
    "beta2": "AdamW's second-moment decay.",
    "weight_decay": "AdamW's weight decay.",
    "max_gradient_norm": "Clip gradients to this norm; 0 does not clip.",
    "rank": "Of a new adapter.",
    "alpha": "Of a new adapter, whose scale is alpha / rank.",
    "targets": "Layers of a new adapter, with commas: attention, mlp (with experts), experts or "
    "names such as o_proj. By default attention,mlp.",
    "rslora": "Scale a new adapter by alpha / sqrt(rank).",
    "shared_outer": "A layer's experts share a new adapter's outer factors.",
    "max_skipped": "Stop after this many steps in a row whose gradient is not finite.",
    "keep_best": "Keep the adapter with the best reward or held-out loss in best/.",
    "tensorboard": "Also write the metrics to tensorboard/.",
    "batch_tokens": "Tokens in one forward pass; lower it to save memory.",
    "recompute": "Recompute activations in the backward pass, to save memory.",
    "save_every": "Steps between checkpoints; 0 saves only at the end.",
    "resume": "Continue the run in --out from its last checkpoint.",
    "batch_size": "Sequences a step.",
    "max_length": "The most tokens in a sequence.",
    "eval_every": "Steps between passes over the held-out data; 0 is only the first and last.",
    "prompts": "Games a step.",
    "samples": "Episodes of each game.",
    "kl": "Weight of the KL term towards the starting policy.",
    "entropy": "Weight of the entropy bonus.",
    "thinking_tokens": "A thinking budget for each turn; 0 turns thinking off.",
    "level": "A VGLC-format level file, in place of generated levels.",
    "length": "Of generated levels, in columns.",
    "difficulty": "Of generated levels.",
    "rom": "Your own copy of Super Mario Bros., as a .nes file.",
    "core": "A libretro NES core; by default Nestopia's.",
    "history": "Earlier turns that a prompt repeats.",
    "reply_tokens": "The most tokens in one reply.",
    "data": "Text, questions or prompts. gsm8k and loops have their own by default.",
    "limit": "Use only the first N windows, questions or prompts.",
    "shots": "Worked examples before each question.",
    "shot_data": "Where the worked examples come from.",
    "plain": "Leave the chat template out.",
    "thinking": "Let the model think first.",
    "loop_guard": "Stop a reply that repeats itself.",
    "episodes": "Games to play.",
}


@dataclass(frozen=True, kw_only=True)
class Loading(Parallel):
    adapter: str | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["bf16", "f32"] = "bf16"
    threads: int = 0
    latent_norm_eps: float | None = None
    weight_memory: str | None = None
    host_memory: str | None = None
    offload: tuple[str, ...] = ()
    sweep_tokens: int = 0

    def load(self, name: str) -> Model:
        return Model(name, **asdict(self))

    def placement(self, *more: str) -> dict[str, Any]:
        """For commands that load their models themselves."""
        names = ("device", "precision", "threads", "latent_norm_eps", "weight_memory", *more)
        return {name: getattr(self, name) for name in (*names, *RANK_FLAGS)}


def split_names(given: list[str] | None) -> tuple[str, ...]:
    """The names in a flag that may be repeated, and may hold several with commas."""
    return tuple(name.strip() for name in ",".join(given or ()).split(",") if name.strip())


def with_option_flags(
    without: tuple[str, ...] = (), *, config: bool = False, stages: bool = False
) -> Callable[[Command], Command]:
    """Turns each parameter of a command that is a dataclass into a flag for each of its fields.

    With `config`, flags may come from a file, and a field named `flags` gets them all.
    Only a command with `stages` takes --pp.
    """
    without = (*without, "flags", *(() if stages else ("pp",)))

    def expand(command: Command) -> Command:
        parameters = inspect.signature(command).parameters.values()
        groups: dict[str, tuple[Any, list[Field[object]]]] = {
            p.name: (p.annotation, [f for f in fields(p.annotation) if f.name not in without])
            for p in parameters
            if is_dataclass(p.annotation)
        }

        @functools.wraps(command)
        def run(**values: object) -> None:
            given = given_flags(values) if config else None
            options = {
                name: group(**{f.name: _value(f, values.pop(f.name)) for f in members})
                for name, (group, members) in groups.items()
            }
            for name, group in options.items():
                if hasattr(group, "flags"):
                    options[name] = replace(group, flags=given)
                if isinstance(group, Parallel) and "tp" not in without:
                    _begin_ranks(group, as_json=bool(values.get("as_json")))
            command(**values, **options)

        flat = [p for p in parameters if p.name not in groups]
        flat += [_flag(field, config) for _, members in groups.values() for field in members]
        flat += CONFIG_FLAG if config else []
        vars(run)["__signature__"] = inspect.Signature(flat)
        run.__annotations__ = {p.name: p.annotation for p in flat}
        return run

    return expand


def _begin_ranks(parallel: Parallel, *, as_json: bool) -> None:
    if as_json and parallel.ranks > 1:
        reserve_standard_output()  # NCCL and MPI log to it.
    parallel.gather()


def _flag(field: Field[object], negatable: bool) -> inspect.Parameter:
    kind, default = field.type, field.default
    spelling = [f"--{field.name.replace('_', '-')}"] if default is False and not negatable else []
    option = Option(*spelling, help=field.metadata.get("help") or _HELP[field.name])
    if isinstance(default, tuple):
        kind, default = list[str] | None, list(default) or None
        option.metavar = "NAMES"
    elif field.name in ("weight_memory", "host_memory"):
        option.metavar = "SIZE"
    elif kind == StrPath | None:
        kind = str | None
    elif kind in (int, int | None) and field.name != "seed":
        option.parser = _count
        option.metavar = "N"
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[kind, option],
    )


def _count(text: str | int) -> int:
    if not str(text).isdecimal() or int(text) >= 2**31:
        raise typer.BadParameter(f"{text} is not a whole number from 0 to 2^31")
    return int(text)


def _value(field: Field[object], given: object) -> object:
    return split_names(cast("list[str]", given)) if isinstance(field.default, tuple) else given
