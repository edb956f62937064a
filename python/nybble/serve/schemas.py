"""Opens a JSON schema far enough to see which types it allows."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

Schema = Mapping[str, Any]

_MOST_BRANCHES = 1024
_MOST_GRAMMAR = 2**24  # characters
_VISIT = 128  # what opening one schema counts as


class Allowance:
    """What a request's schemas may still cost. References can multiply a small one without end."""

    def __init__(self) -> None:
        self._left = _MOST_GRAMMAR

    def spend(self, characters: int) -> None:
        self._left -= characters
        if self._left < 0:
            raise ValueError(f"the schemas expand to more than {_MOST_GRAMMAR} characters")


def branches(schema: object, root: Schema, allowance: Allowance) -> list[Schema]:
    """The alternatives that `schema` allows, each with at most one type and no reference on top.

    An `allOf` of several schemas is left as it is, with their type beside it.
    """
    found = list(islice(_branches(schema, root, allowance), _MOST_BRANCHES + 1))
    if len(found) > _MOST_BRANCHES:
        raise ValueError(f"a value has more than {_MOST_BRANCHES} alternatives")
    return found


def literals(schema: Schema) -> list[Any]:
    """The only values that it allows, if it lists them."""
    return [schema["const"]] if "const" in schema else list(schema.get("enum") or ())


def _branches(schema: object, root: Schema, allowance: Allowance) -> Iterator[Schema]:
    rest = dict(schema) if isinstance(schema, Mapping) else {}
    allowance.spend(_VISIT + len(rest))
    if isinstance(rest.get("$ref"), str):
        options = [_referred(rest.pop("$ref"), root)]
    elif key := next((key for key in ("anyOf", "oneOf") if rest.get(key)), None):
        options = rest.pop(key)
    elif len(rest.get("allOf", ())) == 1:
        options = rest.pop("allOf")
    elif isinstance(rest.get("type"), list) and not literals(rest):
        options = [{"type": kind} for kind in rest.pop("type")]
    else:
        parts = (next(_branches(part, root, allowance)) for part in rest.get("allOf", ()))
        yield next(({"type": part["type"]} for part in parts if "type" in part), {}) | rest
        return
    if not options:
        raise ValueError('"type" is an empty list')
    for option in options:
        for branch in _branches(option, root, allowance):
            yield _joined(rest, branch)


def _joined(outer: Schema, inner: Schema) -> Schema:
    joined = {**outer, **inner}
    if "properties" in outer and "properties" in inner:
        joined["properties"] = {**outer["properties"], **inner["properties"]}
    if "required" in outer and "required" in inner:
        joined["required"] = [*outer["required"], *inner["required"]]
    return joined


def _referred(reference: str, root: Schema) -> object:
    start, *keys = reference.split("/")
    found: object = root if start == "#" else None
    for key in keys:
        name = key.replace("~1", "/").replace("~0", "~")
        if isinstance(found, list) and name.isdecimal() and int(name) < len(found):
            found = found[int(name)]
        else:
            found = found.get(name) if isinstance(found, Mapping) else None
    if found is None:
        raise ValueError(f"the reference {reference!r:.80} leads to nothing in the schema")
    return found
