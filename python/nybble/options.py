"""Classes of options, whose fields are also a command's flags, with their help and their bounds."""

import logging
from dataclasses import dataclass, field, fields
from numbers import Real
from types import UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin

from nybble._core import Error

_T = TypeVar("_T")
_MOST = 2**31
_NUMBERS: dict[object, type] = {int: int, int | None: int, float: float, float | None: float}
AT_ONCE = 1_000_000  # bounds a count of sequences or games that are all held in memory
_log = logging.getLogger(__name__)


def option(default: _T, help: str = "", **bounds: float) -> _T:
    """A field. Its `bounds` are those of `require_number`."""
    return field(default=default, metadata={"help": help, "bounds": bounds})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks each field against its bounds, or against the choices that its type lists."""

    def __post_init__(self) -> None:
        for member in fields(self):
            name, value = member.name, getattr(self, member.name)
            if value is None and member.default is None:
                continue
            if bounds := declared(name, "bounds", type(self)):
                require_number(name, value, **bounds)
            elif (choices := _choices(member.type)) and value not in choices:
                raise Error(f"{flag(name)} must be one of {', '.join(choices)}, not {value}")
            elif isinstance(member.default, tuple) and isinstance(value, str):
                raise Error(f"{name} takes a list, such as [{value!r}], and not one string")
            if kind := _NUMBERS.get(member.type):
                if not isinstance(value, Real) or (kind is int and value % 1 != 0):
                    what = "a whole number" if kind is int else "a number"
                    raise Error(f"{flag(name)} must be {what}, not {value!r}")
                object.__setattr__(self, name, kind(value))  # It may be 1e3, or NumPy's.


def declared(name: str, key: str, *classes: type) -> Any:  # noqa: ANN401
    """A field's help or bounds, from the first of the classes, or of their bases, to give them."""
    for owner in (base for kind in classes for base in kind.__mro__):
        member = getattr(owner, "__dataclass_fields__", {}).get(name)
        if member and member.metadata.get(key):
            return member.metadata[key]
    return None


def changed(options: object, *names: str) -> list[str]:
    """Those of the fields that do not have their defaults."""
    return [name for name in names if getattr(options, name) != getattr(type(options), name)]


def warn_of_idle(options: object, reason: str, *names: str) -> None:
    if idle := changed(options, *names):
        _log.warning("Ignoring %s: %s", ", ".join(map(flag, idle)), reason)


def require_number(
    name: str, value: object, least: float | None = None, above: float = 0, below: float = _MOST
) -> None:
    """That it is from `least`, or else `above` that bound, and `below` the other."""
    number = cast("float", value) if isinstance(value, Real) else _MOST
    if not (number < below and (number > above if least is None else number >= least)):
        low = f"above {above}" if least is None else f"at least {least}"
        high = "2^31" if below == _MOST else below
        raise Error(f"{flag(name)} must be {low} and below {high}, not {value!r}")


def _choices(kind: object) -> tuple[str, ...]:
    if get_origin(kind) in (Union, UnionType):
        return _choices(get_args(kind)[0])
    return get_args(kind) if get_origin(kind) is Literal else ()
