"""Flags that commands share, and flags made from the library's option classes."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import Field, asdict, dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from typer import Argument, Option

from nybble import Model, Nes, Platformer, RlOptions, Sampling, SftOptions
from nybble.cli.config import CONFIG_FLAG, given_flags, locating
from nybble.cli.output import reserve_standard_output
from nybble.decoding import printable
from nybble.files import StrPath, at_home
from nybble.memory import Size
from nybble.options import declared, flag, option
from nybble.placement import Placement
from nybble.ranks import Parallel

Command = Callable[..., None]

Name = Annotated[str, Argument(metavar="MODEL", help="A folder or a Hugging Face name.")]
Json = Annotated[bool, Option("--json", help="Put JSON lines alone on standard output.")]
Seed = Annotated[int, Option(metavar="N", help="Fixes everything random.")]
Rows = Annotated[Path, Option(metavar="FILE", help="JSON lines, JSON, CSV, Parquet or .txt.")]
RunFolder = Annotated[Path, Option(metavar="DIR", help="The run's folder.")]

# A field with no help of its own has that of the first of these with a field of its name.
_DESCRIBED: tuple[type, ...] = (Sampling, SftOptions, RlOptions, Platformer, Nes)


@dataclass(frozen=True, kw_only=True)
class Loading(Placement):
    adapter: str | None = option(None, "A PEFT LoRA folder, or a run's. Training starts from it.")

    def load(self, name: str) -> Model:
        return Model(name, **asdict(self))

    def placement(self) -> dict[str, Any]:
        """For commands that load their models themselves."""
        return {member.name: getattr(self, member.name) for member in fields(Placement)}


@dataclass(frozen=True, kw_only=True)
class Serving(Loading):
    cpu_experts: bool = option(
        False,
        "With streamed weights, let the CPU compute some of the experts that the GPU lacks, where "
        "that is faster. Not bit-exact.",
    )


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
            with locating(cast("typer.Context | None", values["context"] if config else None)):
                call({name: _at_home(value) for name, value in values.items()})

        def call(values: dict[str, object]) -> None:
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
        flat += [_flag(group, f, config) for group, members in groups.values() for f in members]
        flat += CONFIG_FLAG if config else []
        vars(run)["__signature__"] = inspect.Signature(flat)
        run.__annotations__ = {p.name: p.annotation for p in flat}
        return run

    return expand


def _at_home(value: object) -> object:
    if isinstance(value, list):
        return list(map(_at_home, value))
    return at_home(value) if isinstance(value, Path) else value


def _begin_ranks(parallel: Parallel, *, as_json: bool) -> None:
    if as_json and parallel.ranks > 1:
        reserve_standard_output()  # NCCL and MPI log to it.
    parallel.gather()


def _flag(group: type, field: Field[object], negatable: bool) -> inspect.Parameter:
    kind, default = field.type, field.default
    spelling = [flag(field.name)] if default is False and not negatable else []
    parsing = Option(*spelling, help=declared(field.name, "help", group, *_DESCRIBED, Loading))
    if isinstance(default, tuple):
        kind, default = list[str] | None, list(default) or None
        parsing.metavar = "NAMES"
    elif kind in (Size, Size | None):
        kind, parsing.metavar = str | None, "SIZE"
    elif kind == StrPath | None:
        kind = str | None
    elif kind in (int, int | None) and field.name != "seed":
        parsing.parser = _count
        parsing.metavar = "N"
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[kind, parsing],
    )


def _count(text: str | int) -> int:
    if not str(text).isdecimal() or int(text) >= 2**31:
        raise typer.BadParameter(f"{printable(str(text))} is not a whole number from 0 to 2^31")
    return int(text)


def _value(field: Field[object], given: object) -> object:
    return split_names(cast("list[str]", given)) if isinstance(field.default, tuple) else given
