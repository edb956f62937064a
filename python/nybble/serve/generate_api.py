"""POST /generate, SGLang's own route."""

import base64
import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from nybble import _core
from nybble.files import read_object
from nybble.serve.choice import Choice, Output
from nybble.serve.errors import ApiError
from nybble.serve.fields import Fields, read_cache_key
from nybble.serve.grammar import Thinking
from nybble.serve.openai_api import Json
from nybble.serve.options import MOST_CHOSEN_TOKENS, MOST_SEQUENCES
from nybble.serve.server import Budget, Server
from nybble.serve.settings import Settings

# In a batch, each of these is one value for all the prompts or a list with one for each.
_OWN = (
    *("sampling_params", "return_logprob", "logprob_start_len", "top_logprobs_num"),
    *("token_ids_logprob", "lora_path", "extra_key", "cache_salt", "rid"),
)


@dataclass(frozen=True)
class _Scoring:
    start: int  # the prompt's first listed token, which has no log-probability
    top: int
    chosen: list[int]


class GenerateExchange:
    def __init__(self, server: Server, fields: Fields) -> None:
        self._server = server
        self._started = time.monotonic()
        self.streamed = fields.flag("stream")
        self._with_text = fields.flag("return_text_in_logprobs")
        self._with_experts = fields.flag("return_routed_experts")
        self._with_keys = fields.flag("return_indexer_topk")
        if self._with_keys and not server.options.enable_return_indexer_topk:
            fields.refuse("return_indexer_topk", "needs --enable-return-indexer-topk on the server")
        self._opens_thinking = fields.flag("require_reasoning")
        prompts, is_batch = _read_prompts(fields)
        own = {name: _spread(fields, name, len(prompts), is_batch) for name in _OWN}
        fields.finish()

        self.choices: list[Choice] = []
        self._scorings: list[_Scoring | None] = []
        budget = Budget()
        for index, prompt in enumerate(prompts):
            values = Fields({name: column[index] for name, column in own.items()})
            self._add(server.tokens_of(prompt, "input_ids"), values, budget)
        self._is_list = is_batch or len(self.choices) > 1

    def _add(self, prompt: list[int], fields: Fields, budget: Budget) -> None:
        server = self._server
        sampling = fields.inner("sampling_params")
        settings = Settings(sampling, None, native=True)
        sampling.finish()
        if settings.max_tokens is None:
            settings.max_tokens = max(min(128, server.service.context_length - len(prompt)), 1)
        settings.adapter = server.adapters.named(fields.optional("lora_path", str) or None)
        settings.request["cache_key"] = read_cache_key(fields)
        settings.request["routed_experts"] = self._with_experts
        settings.request["selected_keys"] = self._with_keys
        if scoring := _read_scoring(server, fields, len(prompt)):
            settings.request |= {"top_logprobs": scoring.top, "logprob_tokens": scoring.chosen}
            if scoring.start + 1 < len(prompt):
                settings.request["prompt_logprobs_from"] = scoring.start + 1

        name = fields.optional("rid", str) or uuid.uuid4().hex
        thinking: Thinking | None = "open" if self._opens_thinking else None
        for choice in server.choices(prompt, settings, budget, thinking=thinking):
            choice.traced = self._with_experts or self._with_keys
            choice.name = name if settings.samples == 1 else f"{name}_{choice.sample}"
            self.choices.append(choice)
            self._scorings.append(scoring)

    def whole(self) -> object:
        entries = [self._entry(index, choice.output) for index, choice in enumerate(self.choices)]
        return entries if self._is_list else entries[0]

    def events(self, index: int, choice: Choice) -> Iterable[object]:
        """Each event repeats the reply so far, unless the server streams increments."""
        incremental = self._server.options.incremental_streaming_output
        entry = self._entry(index, choice.take_output() if incremental else choice.output)
        yield entry | {"index": index} if self._is_list else entry

    def last_events(self) -> Iterable[object]:
        return ()

    def _entry(self, index: int, output: Output) -> Json:
        choice = self.choices[index]
        info: Json = {
            "id": choice.name,
            "finish_reason": _finish_reason(choice),
            "prompt_tokens": len(choice.prompt),
            "completion_tokens": choice.count,
            "reasoning_tokens": choice.reasoning_count,
            "cached_tokens": choice.cached_tokens,
            "weight_version": self._server.weight_version,
        }
        if scoring := self._scorings[index]:
            if choice.first:
                opening = self._triples([None], choice.prompt[scoring.start : scoring.start + 1])
                scores = self._scores("input", choice.first.prompt, scoring)
                for name, values in scores.items():
                    first = opening if name == "input_token_logprobs" else [None] * len(opening)
                    info[name] = first + values
            info |= self._scores("output", output, scoring)
        if choice.ending and (last := choice.last):
            info["e2e_latency"] = time.monotonic() - self._started
            if self._with_experts:
                info["routed_experts"] = base64.b64encode(
                    choice.trace(last.routed_experts)
                ).decode()
            if self._with_keys:
                info["indexer_topk"] = base64.b64encode(choice.trace(last.selected_keys)).decode()
                config = read_object(self._server.model.folder / "config.json")
                info["indexer_topk_num_layers"] = config["num_hidden_layers"]
            if last.verifications:
                info["spec_verify_ct"] = last.verifications
                info["spec_accept_length"] = choice.count / last.verifications
                info["spec_accept_rate"] = last.accepted / max(last.drafted, 1)
        return {"text": "".join(output.content), "output_ids": output.tokens, "meta_info": info}

    def _scores(self, side: str, run: _core.Scored | Output, scoring: _Scoring) -> Json:
        scores: Json = {f"{side}_token_logprobs": self._triples(run.logprobs, run.tokens)}
        if scoring.top:
            scores[f"{side}_top_logprobs"] = [
                self._triples([logprob for _, logprob in top], [token for token, _ in top])
                for top in run.top
            ]
        if scoring.chosen:
            rows = [self._triples(row, scoring.chosen) for row in run.chosen]
            scores[f"{side}_token_ids_logprobs"] = rows
        return scores

    def _triples(self, logprobs: Sequence[float | None], tokens: Sequence[int]) -> list[Any]:
        name = self._server.vocabulary.name
        return [
            [logprob, token, name(token) if self._with_text else None]
            for logprob, token in zip(logprobs, tokens, strict=False)
        ]


def _read_prompts(fields: Fields) -> tuple[list[Any], bool]:
    text, ids = fields.take("text"), fields.optional("input_ids", list)
    if (text is None) == (ids is None):
        raise ApiError("give either text or input_ids", param="text")
    is_batch = isinstance(text, list) or bool(ids and isinstance(ids[0], list))
    given = ids if text is None else text
    prompts = list(given or ()) if is_batch else [given]
    if not all(isinstance(prompt, list if text is None else str) for prompt in prompts):
        raise ApiError("text must be a string or a list of them, and input_ids hold token ids")
    if not 0 < len(prompts) <= MOST_SEQUENCES:
        raise ApiError(f"a batch must have from 1 to {MOST_SEQUENCES} prompts")
    return prompts, is_batch


def _spread(fields: Fields, name: str, count: int, is_batch: bool) -> list[Any]:
    value = fields.take(name)
    if name == "rid" and is_batch and isinstance(value, str):
        return [f"{value}_{index}" for index in range(count)]
    for_each = is_batch and isinstance(value, list)
    if for_each and name == "token_ids_logprob":
        for_each = any(isinstance(item, list | None) for item in value)
    if for_each and len(value) != count:
        fields.refuse(name, f"has {len(value)} entries for {count} prompts")
    return list(value) if for_each else [value] * count


def _read_scoring(server: Server, fields: Fields, length: int) -> _Scoring | None:
    start = fields.integer("logprob_start_len", -1, -1, length)
    top = fields.integer("top_logprobs_num", 0, 0, _core.MAX_TOP_LOGPROBS)
    asked = fields.up_to("token_ids_logprob", MOST_CHOSEN_TOKENS)
    chosen = server.model.checked_tokens(asked, "token_ids_logprob")
    if not (fields.flag("return_logprob") or top or chosen):
        return None
    return _Scoring(length - 1 if start < 0 else start, top, chosen)


def _finish_reason(choice: Choice) -> Json | None:
    if (ending := choice.ending) is None:
        return None
    if ending.reason == "stop":
        return {"type": "stop", "matched": ending.matched}
    if ending.reason == "abort":
        return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
    return {"type": "length", "length": choice.count} | (
        {"loop_guard": ending.loop} if ending.loop else {}
    )
