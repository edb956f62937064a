"""Chat messages, checked and put in the form that templates expect."""

import json
from collections.abc import Mapping
from typing import Any

from nybble._core import Error

Message = Mapping[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_MOST_MESSAGES = 2**16
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def clean_messages(messages: object, key: str = "messages") -> list[Message]:
    """With no nulls, which templates would print, and with arguments as objects."""
    if not isinstance(messages, list | tuple) or not messages:
        raise Error(f'"{key}" must be a list of one or more messages')
    if len(messages) > _MOST_MESSAGES:
        raise Error(f'"{key}" has {len(messages):,} messages, and the limit is {_MOST_MESSAGES:,}')
    return [_message(message) for message in messages]


def clean_tools(tools: object) -> list[Mapping[str, Any]] | None:
    tools = _unquoted(tools or None, "tools")
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise Error('"tools" must be a list of objects')
    return tools


def _message(message: object) -> Message:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(message, Mapping) or role not in _ROLES:
        found = "" if role is None else f", not {role!r:.40}"
        raise Error(f'each message needs a "role", one of {", ".join(_ROLES)}{found}')
    if message.get("function_call"):
        raise Error('templates ignore "function_call": put the call in "tool_calls"')
    if "content" not in message and "tool_calls" not in message:
        raise Error('each message needs "content"')
    result: dict[str, Any] = {key: value for key, value in message.items() if value is not None}
    result["content"] = _content(result.get("content", ""))
    if result.get("weight", 1) not in (0, 1):
        raise Error('a message\'s "weight" must be 0 or 1')
    if key := next((key for key in _REASONING_KEYS if result.get(key)), None):
        if not isinstance(result[key], str):
            raise Error(f'"{key}" must be a string')
        result["reasoning_content"] = result[key]
    if calls := result.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise Error('"tool_calls" must be a list')
        result["tool_calls"] = [_tool_call(call) for call in calls]
    return result


def _content(content: object) -> object:
    if not isinstance(content, str | list):
        raise Error('"content" must be a string or a list of parts')
    if isinstance(content, str):
        return content
    if all(map(is_text_part, content)):
        return "".join(map(_text_of, content))
    return [{"type": "text", "text": _text_of(p)} if is_text_part(p) else p for p in content]


def _text_of(part: str | Mapping[str, str]) -> str:
    return part if isinstance(part, str) else part["text"]


def is_text_part(part: object) -> bool:
    return isinstance(part.get("text") if isinstance(part, Mapping) else part, str)


def _tool_call(call: object) -> Mapping[str, Any]:
    if not isinstance(call, Mapping):
        raise Error("each tool call must be an object")
    if "function" in call:
        return {**call, "function": _tool_call(call["function"])}
    if not isinstance(call.get("name"), str):
        raise Error('each tool call needs a "name"')
    key = next(filter(call.get, _ARGUMENT_KEYS), "arguments")
    return {**call, "arguments": _unquoted(call.get(key) or {}, key)}


def _unquoted(value: object, key: str) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise Error(f'"{key}" is a string that does not hold JSON') from error
