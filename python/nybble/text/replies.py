"""Chooses how a model's replies are divided into reasoning, content and tool calls."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nybble._core import CallFormat, Error, ReplyParser
from nybble.text.chat import Chat
from nybble.text.turns import THINKING_END, THINKING_START

_CALL_FORMATS = {
    **dict.fromkeys(("glm47", "glm45", "glm"), CallFormat.GLM),
    **dict.fromkeys(("qwen", "qwen25", "hermes"), CallFormat.QWEN),
    "qwen3_coder": CallFormat.QWEN_CODER,
}
# What only that format's templates hold, the most particular first.
_TEMPLATE_MARKS = {"glm47": "<arg_key>", "qwen3_coder": "<parameter=", "qwen": "<tool_call>"}
_PROMPT_TAIL = 16  # tokens that can spell an opening tag and the whitespace after it

# These families share their tags. They differ in who opens the block, which the prompt shows.
_REASONERS = ("glm45", "qwen3", "qwen3-thinking", "deepseek-r1", "deepseek-v3")


class ReplyFormat:
    """Parsers by SGLang's names. "auto" goes by the model's chat template."""

    def __init__(self, chat: Chat, reasoning: str = "auto", tool_calls: str = "auto") -> None:
        require_parsers(reasoning, tool_calls)
        marked = (name for name, mark in _TEMPLATE_MARKS.items() if chat.template_holds(mark))
        own = next(marked, "none")
        if reasoning == "auto":
            thinks = chat.template_holds(THINKING_START) or chat.template_holds(THINKING_END)
            reasoning = ("glm45" if own == "glm47" else "qwen3") if thinks else "none"
        self.reasoning = reasoning
        self.tool_calls = own if tool_calls == "auto" else tool_calls
        self._chat = chat

    def parser(
        self,
        prompt: Sequence[int],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        in_reasoning: bool = False,
    ) -> ReplyParser:
        """For one reply to `prompt`. With no `tools`, calls stay text.

        `in_reasoning` is for a prompt that ends part of the way through its reasoning.
        """
        tail = self._chat.tokenizer.decode(prompt[-_PROMPT_TAIL:], skip_special_tokens=False)
        return ReplyParser(
            reasoning=self.reasoning != "none",
            starts_in_reasoning=in_reasoning or tail.rstrip().endswith(THINKING_START),
            call_format=_CALL_FORMATS.get(self.tool_calls),
            tools=json.dumps(tools or []),
        )


def require_parsers(reasoning: str, tool_calls: str) -> None:
    _require_known("reasoning", reasoning, _REASONERS)
    _require_known("tool-call", tool_calls, _CALL_FORMATS)


def _require_known(kind: str, name: str, parsers: Collection[str]) -> None:
    if name not in (names := ("auto", "none", *parsers)):
        raise Error(f"there is no {kind} parser named {name!r}; choose from {', '.join(names)}")
