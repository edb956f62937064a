"""What OpenAI's two kinds of completion share: the envelope, usage and the reasons to end."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from nybble.serve.choice import Choice
from nybble.serve.fields import Fields, read_cache_key
from nybble.serve.server import Server
from nybble.serve.settings import Settings

Json = dict[str, Any]


class OpenAiExchange(ABC):
    id_prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, server: Server, fields: Fields, settings: Settings) -> None:
        self.vocabulary = server.vocabulary
        self.choices: list[Choice] = []
        self.streamed = fields.flag("stream")
        stream_options = fields.inner("stream_options")
        self._ends_with_usage = stream_options.flag("include_usage")
        self._running_usage = stream_options.flag("continuous_usage_stats")
        stream_options.finish()

        model = fields.optional("model", str) or ""
        named = fields.optional("lora_path", str) or None
        settings.adapter = adapter = server.adapters.named(named, model)
        settings.request["cache_key"] = read_cache_key(fields)
        self._envelope: Json = {
            "id": fields.optional("rid", str) or f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_kind if self.streamed else self.kind,
            "created": int(time.time()),
            "model": f"{server.name}:{adapter}" if adapter else server.name,
        }

    @abstractmethod
    def body(self, index: int, choice: Choice) -> Json | None:
        """The choice's new output, or None if a stream has nothing to say yet."""

    def add(self, choices: list[Choice]) -> None:
        for choice in choices:
            choice.name = f"{self._envelope['id']}_{len(self.choices)}"
            self.choices.append(choice)

    def whole(self) -> object:
        entries = [self._entry(index, choice) for index, choice in enumerate(self.choices)]
        return self._envelope | {"choices": entries, "usage": _usage(self.choices)}

    def events(self, index: int, choice: Choice) -> Iterable[object]:
        if entry := self._entry(index, choice):
            yield self.chunk(entry)

    def chunk(self, entry: Json) -> Json:
        usage = _usage(self.choices) if self._running_usage else None
        return self._envelope | {"choices": [entry], "usage": usage}

    def last_events(self) -> Iterable[object]:
        if self._ends_with_usage:
            yield self._envelope | {"choices": [], "usage": _usage(self.choices)}

    def _entry(self, index: int, choice: Choice) -> Json | None:
        if (body := self.body(index, choice)) is None:
            return None
        entry = {"index": index, **body, "finish_reason": None}
        if ending := choice.ending:
            called = ending.reason == "stop" and choice.parser and choice.parser.call_count
            entry["finish_reason"] = "tool_calls" if called else ending.reason
            entry["matched_stop"] = ending.matched
            if ending.loop:
                entry["loop_guard"] = ending.loop
        return entry


def _usage(choices: Sequence[Choice]) -> Json:
    firsts = [choice for choice in choices if choice.sample == 0]
    prompt = sum(len(choice.prompt) for choice in firsts)
    written = sum(choice.count for choice in choices)
    reasoning = sum(choice.reasoning_count for choice in choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": written,
        "total_tokens": prompt + written,
        "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in firsts)},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
        "reasoning_tokens": reasoning,
    }
