"""The layouts of published data sets (messages, ShareGPT, Alpaca, pairs) as conversations."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nybble._core import Error
from nybble.text.messages import Message, clean_messages, clean_tools
from nybble.text.turns import THINKING_END

# Names for one thing, in order of precedence.
_DIALOGUES = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "problem", "query", "input")
REPLIES = ("completion", "output", "response", "solution", "answer")
CONTEXTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt")
COLUMNS = frozenset((*_DIALOGUES, *_PROMPTS, *REPLIES, "text", "input_ids"))

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")
# In what NumPy prints: a string; the words round a nested array; or a gap in place of a comma.
_PRINTED = re.compile(
    r"""(?P<string>'[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?)"""
    r"|array(?=\()|,\s*dtype=\w+(?=\))"
    r"|(?<=[\d})])(?P<gap>\s+)(?=[-\d{a])"
)


def folded(values: Mapping[str, Any], place: str = "") -> dict[str, Any]:
    """With names in lower case and no spaces round them, and NaN, which is pandas's, as null."""
    result: dict[str, Any] = {}
    for key, given in values.items():
        name = str(key).strip().lower()
        value = None if isinstance(given, float) and math.isnan(given) else given
        if result.get(name) is None:
            result[name] = value
        elif value is not None:
            raise Error(f'{place}two columns are named "{name}"')
    return result


def from_cell(cell: str) -> object:
    """A table's cell is text, unless it spells a list of messages or of a message's parts."""
    value = _parsed(cell) if cell.startswith("[") else None
    return value if _is_dialogue(value) or _is_text_parts(value) else cell or None


def _is_dialogue(value: object) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and any(
        str(key).strip().lower() in ("role", "from") for key in first
    )


def _is_whole_dialogue(value: object) -> bool:
    """Other records may have a "role" or a "from" too."""
    turns = value if isinstance(value, list) and _is_dialogue(value) else [None]
    return all(
        isinstance(turn, Mapping) and folded(turn).keys() & {"content", "value", "tool_calls"}
        for turn in turns
    )


def _is_text_parts(value: object) -> bool:
    parts = value if isinstance(value, list) else []
    return bool(parts) and all(
        isinstance(part, dict) and part == {"type": "text", "text": part.get("text")}
        for part in parts
    )


class Columns:
    """A row, and which of its columns have been used. A null counts as absent."""

    def __init__(self, row: Mapping[str, Any]) -> None:
        self.row = row
        self.unused = {name for name, value in row.items() if value not in (None, "")}

    def first(self, *names: str) -> str | None:
        return next((name for name in names if self.row.get(name) is not None), None)

    def take(self, name: str | None) -> object:
        if name is None:
            return None
        self.unused.discard(name)
        return self.row.get(name)

    def text(self, name: str | None) -> str:
        value = self.take(name)
        if not isinstance(value, str | None):
            raise Error(f'"{name}" must be a string')
        return value or ""

    def listed(self, name: str) -> object:
        """A column of lists, which a table holds as text."""
        return _parsed(self.take(name))

    def contents(self) -> str:
        """For an error about a row that fits no layout."""
        empty = sorted(COLUMNS & self.row.keys() - self.unused)
        return f"this one has {sorted(self.unused)!r:.200}" + f", and {empty} empty" * bool(empty)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # with a weight of 0 on those that are only a prompt
    tools: list[Mapping[str, Any]] | None
    plain: bool  # it was a prompt and a completion as strings, which need no template


def read_conversation(columns: Columns) -> Conversation | None:
    """None if the row is plain text."""
    prompt, reply = columns.first(*_PROMPTS), columns.first(*REPLIES)
    plain = False
    if dialogue := columns.first(*_DIALOGUES):
        messages = _dialogue(columns.listed(dialogue), dialogue)
    elif prompt and reply:
        messages = _pair(columns, prompt, reply)
        sides = _unspelled(columns.row[prompt], columns.row[reply])
        plain = not any(isinstance(side, list) for side in sides)
    elif columns.first("text"):
        return None
    elif prompt and any(name in columns.row for name in REPLIES):
        messages, plain = _pair(columns, prompt, None), True
    elif "text" in columns.row and not columns.unused & COLUMNS:
        return None
    else:
        raise Error(
            'a row needs "messages", "conversations", "text", "input_ids", or a pair such as '
            f'"prompt" and "completion"; {columns.contents()}'
        )
    if messages[0]["role"] != "system" and (system := columns.text(columns.first(*_SYSTEMS))):
        messages.insert(0, {"role": "system", "content": system})
    if messages[0]["role"] == "assistant" and messages[0].get("weight") != 0:
        raise Error(
            'the first message is the assistant\'s, so it has no prompt: give it "weight": 0'
        )
    tools = clean_tools(columns.listed(columns.first("tools", "functions") or "tools"))
    return Conversation(messages, tools and [_wrapped(tool) for tool in tools], plain)


def read_prompt(columns: Columns) -> Conversation:
    """A row's messages up to its last reply. It may be a prompt or a text alone."""
    row = {**dict.fromkeys(REPLIES), **columns.row}
    if not columns.first(*_DIALOGUES, *_PROMPTS):
        row["prompt"] = row.get("text")
        if row["prompt"] is None:
            raise Error(f'a row needs a "prompt" or "messages"; {columns.contents()}')
    whole = read_conversation(Columns(row | {"text": None}))
    messages = whole.messages if whole else []
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if whole is None or not messages:
        raise Error(f'a row needs a "prompt" or "messages", not only {list(columns.row)!r:.200}')
    return whole


def _wrapped(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """As a client would declare it."""
    return tool if "function" in tool else {"type": "function", "function": tool}


def _parsed(value: object) -> object:
    """What a string holds as JSON, or as Python prints it; anything else as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _printed):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def _printed(text: str) -> object:
    """As Python prints a list, or pandas one that it holds as an array."""
    text = _PRINTED.sub(lambda found: "," if found["gap"] else found["string"] or "", text)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Text that is no literal may look like doubtful code.
        return ast.literal_eval(text)


def _pair(columns: Columns, prompt: str, reply: str | None) -> list[Message]:
    """A row with no reply has nothing to train on."""
    question, answer = _unspelled(columns.take(prompt), columns.take(reply))
    before = _history(columns.listed("history")) + _side(question, prompt, "user")
    context = columns.text(columns.first(*(name for name in CONTEXTS if name != prompt)))
    if context.strip():
        asked, more = before[-1]["content"], f"\n\n{context}"
        asked = asked + more if isinstance(asked, str) else [*asked, {"type": "text", "text": more}]
        before[-1] = {**before[-1], "content": asked}
    blank = answer in (None, []) or not str(answer).strip()
    after = [] if blank else _side(answer, str(reply), "assistant")
    if after and (thought := columns.text(columns.first("reasoning_content", "reasoning"))):
        after[0] = {**after[0], "reasoning_content": thought}
    return [*({**message, "weight": 0} for message in before), *after]


def _unspelled(question: object, answer: object) -> tuple[object, object]:
    """A table that was turned into JSON spells its lists as strings. Anything but messages and a
    reply to them may be meant as text, such as a conversation to be judged or translated."""
    asked, answered = _parsed(question), _parsed(answer)
    if isinstance(answered, list) and _is_whole_dialogue(asked) and _is_whole_dialogue(answered):
        first = folded(answered[0])
        role = str(first.get("role") or first.get("from")).strip().lower()
        if _ROLES.get(role, role) in ("assistant", *_CALL_ROLES):
            return asked, answered
    return question, answer


def _side(value: object, name: str, role: str) -> list[Message]:
    if _is_dialogue(value):
        return _dialogue(value, name)
    parts = isinstance(value, list) and bool(value) and all(isinstance(p, Mapping) for p in value)
    if not parts and (isinstance(value, bool) or not isinstance(value, str | int | float)):
        raise Error(f'"{name}" must be a string or a list of messages, not {value!r:.60}')
    return _dialogue([{"role": role, "content": value}], name)


def _history(pairs: object) -> list[Message]:
    """Alpaca's earlier turns."""
    if not pairs:
        return []
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise Error('"history" must be a list of [prompt, reply] pairs')
    return [
        message
        for asked, answered in pairs
        for message in _side(asked, "history", "user") + _side(answered, "history", "assistant")
    ]


def _dialogue(turns: object, name: str) -> list[Message]:
    if not isinstance(turns, list | tuple) or not all(isinstance(t, Mapping) for t in turns):
        return clean_messages(turns, name)  # It names the fault.
    messages: list[dict[str, Any]] = []
    for turn in map(folded, turns):
        if "from" in turn and turn.get("role") is None:
            turn["role"] = turn.pop("from")
        if "value" in turn and turn.get("content") is None:
            turn["content"] = turn.pop("value")
        if isinstance(turn.get("role"), str):
            role = turn["role"].strip().lower()
            turn["role"] = _ROLES.get(role, role)
        if turn.get("role") in _CALL_ROLES:
            _add_calls(messages, turn)
            continue
        if "content" in turn:
            turn["content"] = _content(turn["content"], turn.get("role"))
        if isinstance(turn.get("tool_calls"), list):
            turn["tool_calls"] = list(map(_folded_call, turn["tool_calls"]))
        messages.append(turn)
    return [{**m, "weight": 0} if _is_blank_reply(m) else m for m in clean_messages(messages, name)]


def _folded_call(call: object) -> object:
    """The arguments' own names keep their case."""
    if not isinstance(call, Mapping):
        return call
    return {key: _folded_call(v) if key == "function" else v for key, v in folded(call).items()}


def _is_blank_reply(message: Message) -> bool:
    """It would teach the model to say nothing, which only a "weight" of 1 can ask for."""
    meant = any(map(message.get, ("tool_calls", "reasoning_content", "weight")))
    return message["role"] == "assistant" and not meant and not str(message["content"]).strip()


def _content(content: object, role: object) -> object:
    """A number, or a tool's result as an object, is what its JSON says."""
    if type(content) in (int, float) or (role == "tool" and isinstance(content, Mapping)):
        return json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        return [folded(p) if isinstance(p, Mapping) else p for p in content if p is not None]
    return content


def _add_calls(messages: list[dict[str, Any]], turn: dict[str, Any]) -> None:
    """ShareGPT's turn of calls, which joins the assistant's words just before it."""
    value, thought = turn.get("content"), ""
    if isinstance(value, str) and not value.lstrip().startswith(("[", "{")):
        reasoning, end, value = value.rpartition(THINKING_END)
        thought = reasoning + end
    calls = _parsed(value)
    if not isinstance(calls, list | Mapping):
        raise Error(f'a "{turn["role"]}" turn must hold a call as JSON, not {value!r:.60}')
    if thought or not messages or messages[-1].get("role") != "assistant":
        messages.append({**turn, "role": "assistant", "content": thought})
    new = [
        _folded_call(_wrapped(folded(call))) if isinstance(call, Mapping) else call
        for call in (calls if isinstance(calls, list) else [calls])
    ]
    messages[-1]["tool_calls"] = [*(messages[-1].get("tool_calls") or ()), *new]
