"""What a reply may look like, in llguidance's Lark syntax. Tags are matched as text."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from nybble.serve.schemas import Allowance, Schema, branches, literals
from nybble.text.turns import THINKING_END, THINKING_START

Thinking = Literal["open", "optional", "closed"]  # as the prompt leaves it

_CALL, _CALL_END = "<tool_call>", "</tool_call>"
_DEFINITIONS = ("$defs", "definitions")
_TEXT_LIMITS = {"pattern", "format", "minLength", "maxLength", "allOf", "not"}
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
    tags, allowance = _TAGGED.get(calls.style), Allowance()
    bodies = (_tagged_call(f, tags, allowance) if tags else _json_call(f) for f in calls.functions)
    rules = [f"call: ({' | '.join(bodies)}) {_quoted(_CALL_END)}"]
    if tags:
        text, end = _without(tags.value_end.strip(), _CALL_END), _quoted(tags.value_end)
        rules.append(f"VALUE: {text} {end}")
        rules.append(f"WORDS: ({text} & ~/\\s*[-0-9\\[{{](?s:.*)/) {end}")
    return rules


def _json_call(function: Schema) -> str:
    schema = {"type": "object", **(function.get("parameters") or {"additionalProperties": False})}
    opening = _quoted(f'\n{{"name": {_quoted(function["name"])}, "arguments": ')
    return f'{opening} {json_rule(schema, lenient=not function.get("strict"))} "}}\\n"'


def _tagged_call(function: Schema, tags: _Tags, allowance: Allowance) -> str:
    """Arguments come in the schema's order."""
    root, strict = function.get("parameters") or {}, bool(function.get("strict"))
    forms = []
    for schema in branches(root, root, allowance):
        if "allOf" in schema and (strict or "properties" not in schema):
            raise ValueError("a call's parameters cannot be an allOf of several schemas")
        parts, required = [], dict.fromkeys(schema.get("required", ()))
        for name in dict.fromkeys([*schema.get("properties", ()), *required]):
            options = branches(schema.get("properties", {}).get(name), root, allowance)
            for option in options:
                allowance.spend(len(json.dumps(option)))
            value = _tagged_value(name, options, root, tags, strict)
            pair = f"({_quoted(tags.key.format(name))} {value})"
            allowance.spend(len(pair))
            parts.append(pair if name in required else f"{pair}?")
        forms.append(" ".join([*parts, _quoted(tags.end)]))
    return f"{_quoted(tags.name.format(function['name']))} ({' | '.join(forms)})"


def _tagged_value(name: str, options: list[Schema], root: Schema, tags: _Tags, strict: bool) -> str:
    """A string is raw text, and any other value is JSON."""
    forms, texts, others = [], [], []
    for branch in options:
        if choices := literals(branch):
            spelled = (text if isinstance(text, str) else json.dumps(text) for text in choices)
            forms += [_quoted(text + tags.value_end) for text in spelled]
        elif branch.get("type") == "string":
            texts.append(branch)
        else:
            others.append(branch)
    if strict and any(branch.keys() & _TEXT_LIMITS for branch in texts):
        raise ValueError(f"{name} is raw text in a call, so its limits cannot be enforced")
    if texts:
        if not strict or all(branch.get("type") in ("null", "boolean") for branch in others):
            return "VALUE"  # The parser reads the other types out of it.
        forms.append("WORDS")  # Text that cannot be read as a number, a list or an object.
    if others:
        shared = {key: root[key] for key in _DEFINITIONS if key in root}
        either = others[0] if len(others) == 1 else {"anyOf": others}
        rule = json_rule({**shared, **either}, lenient=not strict)
        forms.append(f"{rule} {_quoted(tags.value_end)}")
    return f"({' | '.join(forms)})"


def _without(*tags: str) -> str:
    pattern = "|".join(tags).replace("/", "\\/")
    return f"(/(?s:.*)/ & ~/(?s:.*)({pattern})(?s:.*)/)"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
