"""The options that every generating route takes."""

import json
from collections.abc import Mapping
from typing import Any

from nybble import _core
from nybble.serve.fields import Fields
from nybble.serve.guidance import Format
from nybble.serve.options import MOST_CHOSEN_TOKENS, MOST_SAMPLES, MOST_STOP_LENGTH, MOST_STOPS

_GREEDY_BELOW = 1e-6


class Settings:
    """`defaults` is a generation_config.json. `native` takes the names that /generate uses."""

    def __init__(
        self,
        fields: Fields,
        max_tokens: int | None,  # None: what the context has room for
        *,
        defaults: Mapping[str, Any] | None = None,
        native: bool = False,
    ) -> None:
        own = {name: value for name, value in (defaults or {}).items() if value is not None}
        temperature = fields.number("temperature", own.get("temperature", 1), 0, 1e6)
        self.request: dict[str, Any] = {  # keywords of _core.Request
            "temperature": 0.0 if temperature < _GREEDY_BELOW else temperature,
            "top_k": max(fields.integer("top_k", int(own.get("top_k", 0)), -1), 0),
            "top_p": fields.number("top_p", own.get("top_p", 1), 0, 1),
            "min_p": fields.number("min_p", own.get("min_p", 0), 0, 1),
            "repetition_penalty": fields.number(
                "repetition_penalty", own.get("repetition_penalty", 1), 0.01, 100
            ),
            "penalize_prompt": False,
            "frequency_penalty": fields.number("frequency_penalty", 0, -2, 2),
            "presence_penalty": fields.number("presence_penalty", 0, -2, 2),
            "logit_bias": _read_bias(fields),
            "min_tokens": fields.integer("min_new_tokens" if native else "min_tokens", 0),
        }
        if self.request["top_p"] == 0:  # Only the likeliest token is left.
            self.request |= {"top_p": 1.0, "top_k": 1}
        fields.flag("spaces_between_special_tokens")  # Only Python tokenizers ever add any.
        self.max_tokens = fields.integer("max_new_tokens" if native else "max_tokens", max_tokens)
        self.seed = fields.integer("sampling_seed" if native else "seed", None, -(2**63), 2**64)
        self.raw_seed = native and fields.flag("raw_seed")  # The engine takes it as it is.
        self.samples = fields.integer("n", 1, 1, MOST_SAMPLES)
        self.stops = _read_stops(fields)
        self.stop_tokens = fields.up_to("stop_token_ids", MOST_CHOSEN_TOKENS)
        self.ignore_eos = fields.flag("ignore_eos")
        self.skip_special = fields.flag("skip_special_tokens", True)
        self.keep_stop = fields.flag("no_stop_trim")
        self.loop_guard = fields.optional("loop_guard", bool)
        self.form = _read_format(fields)
        self.adapter: str | None = None


def _read_bias(fields: Fields) -> dict[int, float]:
    given = fields.optional("logit_bias", dict) or {}
    if not all(key.isdecimal() and len(key) < 10 for key in given):
        fields.refuse("logit_bias", "must have token ids as its keys")
    values = Fields(given, "logit_bias")
    return {int(key): values.number(key, 0, -1e9, 1e9) for key in given}


def _read_stops(fields: Fields) -> list[str]:
    given = fields.take("stop")
    stops = given if isinstance(given, list) else [] if given is None else [given]
    if len(stops) > MOST_STOPS or not all(
        isinstance(stop, str) and len(stop) <= MOST_STOP_LENGTH for stop in stops
    ):
        fields.refuse(
            "stop", f"must be up to {MOST_STOPS} strings of up to {MOST_STOP_LENGTH} characters"
        )
    return [stop for stop in stops if stop]


def _read_format(fields: Fields) -> Format | None:
    forms = []
    if regex := fields.optional("regex", str):
        forms.append(Format("regex", regex))
    if ebnf := fields.optional("ebnf", str):
        forms.append(Format("ebnf", ebnf))
    if (schema := fields.take("json_schema")) not in (None, ""):
        forms.append(Format("json_schema", _schema(fields, schema)))

    asked = fields.inner("response_format")
    kind = asked.one_of("type", ("text", "json_object", "json_schema"), "text")
    if kind == "json_object":
        forms.append(Format("json_schema", {"type": "object"}))
    elif kind == "json_schema":
        schema = (asked.optional("json_schema", dict) or {}).get("schema", asked.take("schema"))
        forms.append(Format("json_schema", _schema(asked, schema)))
    asked.finish()
    if len(forms) > 1:
        fields.refuse("response_format", "and json_schema, regex and ebnf exclude each other")
    return forms[0] if forms else None


def _schema(fields: Fields, schema: object) -> object:
    if isinstance(schema, str):
        _core.check_json_depth(schema.encode(), "json_schema")
        try:
            schema = json.loads(schema)
        except ValueError as error:
            fields.refuse("json_schema", f"is not valid JSON: {error}")
    if not isinstance(schema, dict):
        fields.refuse("json_schema", "must hold a schema, which is a JSON object")
    return schema
