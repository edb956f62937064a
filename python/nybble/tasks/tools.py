"""Python functions as tools."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from nybble._core import Error
from nybble.play.workers import awaited
from nybble.tasks.rewards import Function, name_of
from nybble.text.messages import Message

_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
}
_SECTION = re.compile(r"^(Args|Returns|Raises):\s*$", re.MULTILINE)


def declaration(function: Function) -> dict[str, Any]:
    """From its type hints and its docstring, whose `Args:` section describes the parameters."""
    name = name_of(function)
    summary, *parts = _SECTION.split(inspect.getdoc(getattr(function, "func", function)) or "")
    arguments = dict(zip(parts[::2], parts[1::2], strict=True)).get("Args", "")
    parameters = inspect.signature(function, eval_str=True).parameters
    heading = rf"^\s*({'|'.join(parameters)})\s*(?:\(.*?\))?:"
    pieces = re.split(heading, arguments, flags=re.MULTILINE)
    notes = dict(zip(pieces[1::2], pieces[2::2], strict=True))
    properties = {}
    for key, parameter in parameters.items():
        properties[key] = _schema(parameter.annotation, f"the tool {name}'s parameter {key}")
        if key in notes:
            properties[key]["description"] = " ".join(notes[key].split())
    schema: dict[str, Any] = {"type": "object", "properties": properties}
    if required := [key for key, p in parameters.items() if p.default is p.empty]:
        schema["required"] = required
    declared = {"name": name, "description": summary.strip(), "parameters": schema}
    return {"type": "function", "function": declared}


def _schema(hint: Any, what: str) -> dict[str, Any]:  # noqa: ANN401
    origin, inner = get_origin(hint) or hint, get_args(hint)
    if origin in (Union, UnionType):
        kinds = [_schema(kind, what) for kind in inner if kind is not NoneType]
        either = kinds[0] if len(kinds) == 1 else {"anyOf": kinds}
        return either | ({"nullable": True} if NoneType in inner else {})
    if origin is Literal:
        return _schema(type(inner[0]), what) | {"enum": list(inner)}
    if origin not in _TYPES:
        raise Error(f"{what} needs a type hint made of str, int, float, bool, list and dict")
    items = {"items": _schema(inner[0], what)} if origin is list and inner else {}
    return {"type": _TYPES[origin], **items}


def respond(tools: Sequence[Function], call: Mapping[str, Any]) -> tuple[Message, bool]:
    """A call's result as a message, and whether it failed. An error is the model's to read."""
    name = call["name"]
    try:
        tool = next((tool for tool in tools if name_of(tool) == name), None)
        if tool is None:
            raise LookupError(f"there is no tool named {name}")
        result, failed = awaited(tool(**call["arguments"])), False
    except Exception as error:
        result, failed = f"{type(error).__name__}: {error}", True
    if not isinstance(result, str):
        result = json.dumps(result, ensure_ascii=False, default=str)
    return {"role": "tool", "name": name, "content": result}, failed
