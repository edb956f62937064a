"""What a reply may look like, in llguidance's Lark syntax. Tags are matched as text."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from nybble.turns import THINKING_END, THINKING_START

Thinking = Literal["open", "optional", "closed"]  # as the prompt leaves it
Schema = Mapping[str, Any]

_CALL, _CALL_END = "<tool_call>", "</tool_call>"
_DEFINITIONS = ("$defs", "definitions")
# With free white space, a model can fill its whole reply with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


@dataclass(frozen=True)
class Calls:
    functions: Sequence[Schema]
    style: str  # the tool-call parser's name
    required: bool
    parallel: bool


@dataclass(frozen=True)
class _Tags:
    name: str
    key: str
    value_end: str
    end: str


_TAGGED = {
    **dict.fromkeys(
        ("glm47", "glm45", "glm"),
        _Tags("{}", "<arg_key>{}</arg_key><arg_value>", "</arg_value>", ""),
    ),
    "qwen3_coder": _Tags(
        "\n<function={}>\n", "<parameter={}>\n", "\n</parameter>\n", "</function>\n"
    ),
}


def json_rule(schema: Schema, *, lenient: bool = False) -> str:
    """`lenient` skips keywords that llguidance cannot enforce, in place of failing."""
    return "%json " + json.dumps({**schema, "x-guidance": {**_LAYOUT, "lenient": lenient}})


def reply_grammar(answer: str | None, calls: Calls | None, thinking: Thinking) -> str:
    """`answer` is a whole grammar for the content; without one, the content is free."""
    rules = ["GAP: /[ \\n]{1,4}/", f"CALL: {_quoted(_CALL)}"]
    forms = []
    if answer and not (calls and calls.required):
        forms.append("@answer")
    if calls:
        rules += _call_rules(calls)
        more = " (GAP? CALL call)*" if calls.parallel else ""
        if calls.required or answer:
            forms.append(f"CALL call{more}")
        else:
            rules += [f"TEXT: {_without(_CALL)}", "LEAD: TEXT CALL"]
            forms += ["TEXT", f"LEAD call{more}"]
    rules.append(f"reply: {' | '.join(forms)}")

    # Where the content is free, so is the thinking that comes before it.
    if thinking == "closed" or "TEXT" in forms:
        rules.append("start: reply")
    else:
        opening = _quoted(THINKING_START) if thinking == "optional" else ""
        rules.append(f"THOUGHT: {opening} {_without(THINKING_END, _CALL)} {_quoted(THINKING_END)}")
        rules.append(f"start: (THOUGHT GAP?){'?' if opening else ''} reply")
    grammars = [{"lark_grammar": "\n".join(rules)}]
    if answer:
        grammars.append({"name": "answer", "lark_grammar": answer})
    return json.dumps({"grammars": grammars})


def _call_rules(calls: Calls) -> list[str]:
    tags = _TAGGED.get(calls.style)
    bodies = (_tagged_call(f, tags) if tags else _json_call(f) for f in calls.functions)
    rules = [f"call: ({' | '.join(bodies)}) {_quoted(_CALL_END)}"]
    if tags:
        rules.append(
            f"VALUE: {_without(tags.value_end.strip(), _CALL_END)} {_quoted(tags.value_end)}"
        )
    return rules


def _json_call(function: Schema) -> str:
    schema = {"type": "object", **(function.get("parameters") or {"additionalProperties": False})}
    opening = _quoted(f'\n{{"name": {_quoted(function["name"])}, "arguments": ')
    return f'{opening} {json_rule(schema, lenient=not function.get("strict"))} "}}\\n"'


def _tagged_call(function: Schema, tags: _Tags) -> str:
    """Arguments come in the schema's order. A string is raw text, and any other value is JSON."""
    schema, strict = function.get("parameters") or {}, function.get("strict")
    shared = {key: schema[key] for key in _DEFINITIONS if key in schema}
    parts = [_quoted(tags.name.format(function["name"]))]
    for name, own in schema.get("properties", {}).items():
        own = own if isinstance(own, Mapping) else {}
        if choices := [own["const"]] if "const" in own else own.get("enum"):
            texts = [text if isinstance(text, str) else json.dumps(text) for text in choices]
            value = f"({' | '.join(_quoted(text + tags.value_end) for text in texts)})"
        elif own.get("type") == "string":
            if strict and own.keys() & {"pattern", "format", "minLength", "maxLength"}:
                raise ValueError(f"{name} is raw text in a call, so its limits cannot be enforced")
            value = "VALUE"
        else:
            value = f"{json_rule({**shared, **own}, lenient=not strict)} {_quoted(tags.value_end)}"
        pair = f"({_quoted(tags.key.format(name))} {value})"
        parts.append(pair if name in schema.get("required", ()) else f"{pair}?")
    return " ".join([*parts, _quoted(tags.end)])


def _without(*tags: str) -> str:
    pattern = "|".join(tags).replace("/", "\\/")
    return f"(/(?s:.*)/ & ~/(?s:.*)({pattern})(?s:.*)/)"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
