"""--config: a command's flags from a TOML file."""

import difflib
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from nybble._core import Error
from nybble.decoding import read_text
from nybble.files import at_home

_PLACES = "nybble.places"  # in a context: each parameter that a file sets, and where
_NOT_SAVED = {"config", "json", "dry_run", "nnodes", "node_rank", "nccl_init_addr"}


def given_flags(values: dict[str, object]) -> dict[str, object]:
    """Takes this module's parameters out of a command's, and returns the rest by a file's keys."""
    context = cast("typer.Context", values.pop("context"))
    del values["config"]
    keys = _parameters(context).items()
    return {key: values[p.name] for key, p in keys if key not in _NOT_SAVED and p.name in values}


@contextmanager
def locating(context: typer.Context | None) -> Iterator[None]:
    """An error that names a flag also names the line of the file that set it."""
    try:
        yield
    except Error as error:
        if context is not None:
            for parameter, place in context.meta.get(_PLACES, ()):
                source, flag = context.get_parameter_source(parameter.name), parameter.opts[0]
                named = flag in re.findall(r"--[\w-]+", str(error))
                if named and source is not None and source.name == "DEFAULT_MAP":
                    error.args = (f"{error} ({flag} is set at {place})",)
        raise


def _parameters(context: typer.Context) -> dict[str, Any]:
    """By key: a flag's name with underscores, or `model`."""
    return {
        p.opts[0][2:].replace("-", "_") if p.opts[0].startswith("--") else "model": p
        for p in context.command.params
    }


def _read(context: typer.Context, file: Path | None) -> None:
    """The file's values become the defaults, so that flags win and both are checked alike."""
    if file is None:
        return
    file = at_home(file)
    text, parameters, defaults = read_text(file), _parameters(context), {}
    del parameters["config"]
    for key, value in _parse(text, file).items():
        setting = re.search(rf"^[ \t\"'\[]*{re.escape(key)}[ \t\"']*[=.\]]", text, re.MULTILINE)
        line = text.count("\n", 0, setting.start()) + 1 if setting else 1
        place, name = f"{file}:{line}: {key}", key.lower().lstrip("-").replace("-", "_")
        if (parameter := parameters.get(name)) is None:
            near = difflib.get_close_matches(name, parameters, n=1)
            hint = f"; did you mean {near[0]}?" if near else ""
            hint = "; keys stand at the top, in no table" if isinstance(value, dict) else hint
            raise Error(f"{place} is not an option of {context.info_name}{hint}")
        if parameter.name in defaults:
            raise Error(f"{place} is given twice")
        context.meta.setdefault(_PLACES, []).append((parameter, f"{file}:{line}"))
        defaults[parameter.name] = _as_typed(value, parameter, place)
        try:
            parameter.process_value(context, defaults[parameter.name])
        except typer.BadParameter as error:
            raise Error(f"{place}: {error.message or 'it cannot be empty'}") from error
    context.default_map = defaults


def _as_typed(value: object, parameter: Any, place: str) -> object:  # noqa: ANN401
    """What the command line would have given."""
    if getattr(parameter, "is_flag", False):
        if not isinstance(value, bool):
            raise Error(f"{place} must be true or false, not {value!r}")
        return value
    items = value if parameter.multiple and isinstance(value, list) else [value]
    if not all(type(item) in (str, int, float) for item in items):
        raise Error(f"{place} must be a string or a number, not {value!r}")
    return list(map(str, items)) if parameter.multiple else str(value)


def _parse(text: str, file: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib  # noqa: PLC0415
    else:
        import tomli as tomllib  # noqa: PLC0415

    try:
        return dict(tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise Error(f"{file}: not valid TOML: {error}") from error


_OPTION = typer.Option(
    metavar="FILE", callback=_read, is_eager=True, help="Options in TOML. Flags override them."
)
CONFIG_FLAG = [
    inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context),
    inspect.Parameter(
        "config",
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[Path | None, _OPTION],
    ),
]
