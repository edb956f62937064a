"""Reads a request's JSON. A field that nothing reads is refused, so none is silently ignored."""

import asyncio
import json
from collections.abc import Collection
from typing import Any, NoReturn, TypeVar

from aiohttp import web

from nybble import _core
from nybble.serve.errors import ApiError
from nybble.serve.options import CLIENT_SECONDS

T = TypeVar("T")

_KINDS = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}
# Labels and hints for a provider's own books, which change nothing in a reply.
_LABELS = {
    *("user", "metadata", "safety_identifier", "service_tier", "custom_labels", "log_metrics"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "no_logs"),
    *("store", "prediction", "routing_key", "conversation_id", "stream_interval"),
}
# These are copied into each of a request's sequences, or each event of its reply.
_NAMES = {"rid", "cache_salt", "extra_key", "model", "lora_path", "lora_name", "new_version"}
_LONGEST_NAME = 4096
# Options that are accepted only while they ask for nothing. So is any name that starts "return_".
_ONLY_OFF = {
    *("suffix", "functions", "priority", "background", "stop_regex", "structural_tag"),
    *("custom_params", "custom_logit_processor", "session_params", "routed_experts_start_len"),
    *("image_data", "audio_data", "video_data", "use_audio_in_video", "include_obfuscation"),
}


class Fields:
    """A JSON object. Null is the same as absent."""

    def __init__(self, values: object, place: str = "") -> None:
        if not isinstance(values, dict):
            raise ApiError(f"{place or 'the body'} must be a JSON object", param=place or None)
        self._unread = {name: value for name, value in values.items() if value is not None}
        self._prefix = f"{place}." if place else ""

    def refuse(self, name: str, problem: str) -> NoReturn:
        raise ApiError(f"{self._prefix}{name} {problem}", param=self._prefix + name)

    def take(self, name: str) -> Any:  # noqa: ANN401 (any JSON)
        value = self._unread.pop(name, None)
        if name in _NAMES and isinstance(value, str) and len(value) > _LONGEST_NAME:
            self.refuse(name, f"may have up to {_LONGEST_NAME} characters")
        return value

    def optional(self, name: str, kind: type[T]) -> T | None:
        value = self.take(name)
        if value is not None and not isinstance(value, kind):
            self.refuse(name, f"must be {_KINDS[kind]}, not {value!r:.40}")
        if isinstance(value, str):
            value.encode()  # JSON can hold half of a surrogate pair.
        return value

    def required(self, name: str, kind: type[T]) -> T:
        value = self.optional(name, kind)
        return self.refuse(name, "is required") if value is None else value

    def up_to(self, name: str, most: int) -> list[object]:
        values = self.optional(name, list) or []
        if len(values) > most:
            self.refuse(name, f"may hold up to {most} entries")
        return values

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.optional(name, bool)
        return default if value is None else value

    def one_of(self, name: str, choices: Collection[str], default: str) -> str:
        value = self.optional(name, str) or default
        if value not in choices:
            self.refuse(name, f"must be one of {', '.join(choices)}, not {value!r:.40}")
        return value

    def number(self, name: str, default: float, low: float, high: float) -> float:
        value = self._unread.pop(name, default)
        if type(value) not in (int, float) or not low <= value <= high:
            self.refuse(name, f"must be a number from {low:g} to {high:g}, not {value!r:.40}")
        return float(value)

    def integer(self, name: str, default: T, low: int = 0, high: int = 2**31 - 1) -> int | T:
        value = self.take(name)
        if value is None:
            return default
        if type(value) not in (int, float) or not low <= value <= high or value % 1:
            self.refuse(name, f"must be a whole number from {low} to {high}, not {value!r:.40}")
        return int(value)

    def only(self, name: str, *allowed: object) -> None:
        if (value := self.take(name)) is not None and value not in allowed:
            self.refuse(name, f"can only be {json.dumps(allowed[0])} here")

    def inner(self, name: str) -> "Fields":
        return Fields(self.optional(name, dict) or {}, self._prefix + name)

    def finish(self) -> None:
        """Refuses what has not been read."""
        for name, value in self._unread.items():
            off = not value and (name in _ONLY_OFF or name.startswith("return_"))
            if not off and name not in _LABELS:
                self.refuse(name[:80], "is not supported")


def read_cache_key(fields: Fields) -> str:
    keys = [fields.optional(name, str) or "" for name in ("cache_salt", "extra_key")]
    return ascii(keys) if any(keys) else ""


async def read_fields(request: web.Request) -> Fields:
    limit = request.client_max_size
    too_large = ApiError(f"the body is larger than {limit} bytes (--max-body-bytes)", 413)
    if (request.content_length or 0) > limit:
        raise too_large
    try:
        body = await asyncio.wait_for(request.read(), CLIENT_SECONDS)
        _core.check_json_depth(bytes(body), "the body")
        return Fields(json.loads(body) if body else {})
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except asyncio.TimeoutError:
        raise ApiError(f"the body did not arrive within {CLIENT_SECONDS} s", 408) from None
    except web.RequestPayloadError as error:
        raise ApiError(f"the body cannot be read: {str(error).splitlines()[-1].strip()}") from None
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
