"""POST /v1/chat/completions."""

import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from nybble import _core
from nybble._core import ToolCall
from nybble.serve.choice import Choice, Output
from nybble.serve.fields import Fields
from nybble.serve.grammar import Calls
from nybble.serve.openai_api import Json, OpenAiExchange
from nybble.serve.prompts import read_prompt
from nybble.serve.server import Budget, Server
from nybble.serve.settings import Settings


class ChatExchange(OpenAiExchange):
    id_prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, server: Server, fields: Fields) -> None:
        limit = fields.integer("max_completion_tokens", None)
        settings = Settings(fields, None, defaults=server.generation_config)
        if limit is not None:
            settings.max_tokens = limit
        super().__init__(server, fields, settings)
        top = fields.integer("top_logprobs", 0, 0, _core.MAX_TOP_LOGPROBS)
        settings.request["top_logprobs"] = top
        self._with_logprobs = fields.flag("logprobs") or top > 0
        self._begun = 0  # choices, in a stream
        fields.only("modalities", ["text"])
        self._streams_reasoning = fields.flag("stream_reasoning", True)

        form = server.reply_format(fields.flag("separate_reasoning", True))
        parallel = fields.flag("parallel_tool_calls", True)
        tools, calls = _read_tools(fields, form.tool_calls, parallel)
        prompt, thinking = read_prompt(server, fields, tools)
        fields.finish()

        # Calls that are the model's to choose run free, unless something else is constrained.
        if calls and not (calls.required or settings.form or _any_strict(calls)):
            calls = None
        self.add(server.choices(prompt, settings, Budget(), calls=calls, thinking=thinking))
        for choice in self.choices:
            choice.parser = form.parser(prompt, tools=tools, in_reasoning=thinking == "open")
            choice.single_call = not parallel

    def events(self, index: int, choice: Choice) -> Iterable[object]:
        """OpenAI's client needs the choices to begin in their order, each with an empty chunk."""
        while self._begun <= index:
            opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
            yield self.chunk({"index": self._begun, **opening, "finish_reason": None})
            self._begun += 1
        yield from super().events(index, choice)

    def body(self, index: int, choice: Choice) -> Json | None:
        thinks = choice.parser and choice.parser.in_reasoning and not choice.ending
        if thinks and not self._streams_reasoning:
            return None
        output = choice.take_output()
        content, reasoning = "".join(output.content), "".join(output.reasoning)
        calls = [_call(call, numbered=self.streamed) for call in output.calls]
        logprobs = self._logprobs(output) if self._with_logprobs else None
        parts = {"content": content, "reasoning_content": reasoning, "tool_calls": calls}
        if not self.streamed:
            message = {name: part or None for name, part in parts.items()}
            if not calls:
                message["content"] = content
            return {"message": {"role": "assistant", **message}, "logprobs": logprobs}

        delta = {name: part for name, part in parts.items() if part}
        has_news = delta or logprobs or choice.ending
        return {"delta": delta, "logprobs": logprobs} if has_news else None

    def _logprobs(self, output: Output) -> Json:
        def entry(token: int, logprob: float) -> Json:
            name, data = self.vocabulary.name(token), self.vocabulary[token]
            return {"token": name, "logprob": logprob, "bytes": list(data)}

        tops = output.top or [[] for _ in output.tokens]
        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in top]}
            for token, logprob, top in zip(output.tokens, output.logprobs, tops, strict=True)
        ]
        return {"content": content}


def _read_tools(
    fields: Fields, style: str, parallel: bool
) -> tuple[list[Any] | None, Calls | None]:
    """The tools that the prompt shows, and the calls that the reply may make."""
    tools = fields.optional("tools", list) or []
    functions = [_function(tool) for tool in tools]
    choice = fields.take("tool_choice") or "auto"
    if isinstance(choice, dict):
        name = _function(choice, "tool_choice")["name"]
        functions = [function for function in functions if function["name"] == name]
        choice, parallel = "required", False
    if choice not in ("none", "auto", "required"):
        fields.refuse("tool_choice", "must be none, auto, required or a function")
    if choice == "required" and not functions:
        fields.refuse("tool_choice", "asks for a function that tools does not declare")
    if choice == "none" or not functions:
        return None, None
    if style == "none":
        fields.refuse("tools", "needs a --tool-call-parser, and none fits this chat template")
    return tools, Calls(functions, style, required=choice == "required", parallel=parallel)


def _function(tool: object, place: str = "tools") -> Mapping[str, Any]:
    fields = Fields(tool, place)
    fields.only("type", "function")
    function = fields.required("function", dict)
    own = Fields(function, f"{place}.function")
    own.required("name", str)
    own.inner("parameters").optional("properties", dict)
    return function


def _any_strict(calls: Calls) -> bool:
    return any(function.get("strict") for function in calls.functions)


def _call(call: ToolCall, *, numbered: bool) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    entry = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
    return {"index": call.index, **entry} if numbered else entry
