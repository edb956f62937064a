"""What the routes share: the engine's service, and how a prompt becomes its sequences."""

import itertools
import secrets
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from aiohttp import web

from nybble import _core
from nybble._core import LoopGuard
from nybble.files import read_object
from nybble.model import Model
from nybble.ranks import on_ranks
from nybble.seeds import derive_seed
from nybble.serve.adapters import Adapters
from nybble.serve.choice import Choice
from nybble.serve.dispatcher import Dispatcher
from nybble.serve.errors import ApiError
from nybble.serve.grammar import Calls, Thinking
from nybble.serve.guidance import Guidance
from nybble.serve.metrics import Metrics
from nybble.serve.options import MOST_PROMPT_TOKENS, MOST_SCORES, MOST_SEQUENCES, ServeOptions
from nybble.serve.settings import Settings
from nybble.serve.text import Detokenizer, Vocabulary
from nybble.text.replies import ReplyFormat
from nybble.text.turns import THINKING_END, THINKING_START

_PIECE = 2**16  # characters


class Server:
    def __init__(self, model: Model, options: ServeOptions) -> None:
        self.model = model
        self.options = options
        self.name = options.served_model_name or model.name
        self.weight_version = options.weight_version
        self.generation_config = read_object(model.folder / "generation_config.json")
        (tp, ep, etp), pp = model.parallel.layout(model.folder), model.parallel.pp
        self.layout = {"tp_size": tp, "ep_size": ep, "etp_size": etp, "pp_size": pp}
        self.layout["dp_size"] = model.parallel.ranks // (tp * pp)
        self.vocabulary = Vocabulary(model.chat.tokenizer if model.has_tokenizer else None)
        self._formats = {
            separate: ReplyFormat(model.chat, reasoning=name, tool_calls=options.tool_call_parser)
            for separate, name in ((True, options.reasoning_parser), (False, "none"))
            if model.has_tokenizer
        }
        self._guidance = Guidance(model, self.vocabulary)
        # Replicas that shared a seed would give the samples of one prompt the same text.
        self.seed = secrets.randbits(48) if options.seed is None else options.seed
        self._unseeded = itertools.count()

        self.service = on_ranks(_core.Service)(
            model.core,
            batch_tokens=options.chunked_prefill_size,
            max_running=options.max_running_requests,
            cache_tokens=options.max_total_tokens,
            memory_fraction=options.mem_fraction_static,
            context_length=options.context_length,
            fp8_cache=options.kv_cache_dtype == "fp8_e4m3",
            prefix_cache=not options.disable_radix_cache,
            longest_prefix_first=options.schedule_policy == "lpm",
            draft_steps=options.speculative_num_steps,
            overlap=False if options.disable_overlap_schedule else None,
        )
        self.adapters = Adapters(self.service, options, model.adapter_folder, self.name)
        self.metrics = Metrics(self.service, self.name)
        capacity = options.max_running_requests + options.max_queued_requests
        self.dispatcher = Dispatcher(self.service, self.metrics, capacity)
        self.draining = False
        self.answering = 0  # HTTP requests
        self.unread_bytes = 0  # of the bodies that wait for a worker thread, or are in one

    @cached_property
    def checkpoint_digest(self) -> str:
        return _core.checkpoint_digest(self.model.folder)

    def reply_format(self, separate_reasoning: bool = True) -> ReplyFormat:
        if not self.model.has_tokenizer:
            raise ApiError("the checkpoint has no tokenizer.json, so it takes only token ids")
        return self._formats[separate_reasoning]

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """Tokenizing takes much memory, so a text that can hardly fit is first tried in pieces."""
        chat, context = self.model.chat, self.service.context_length
        if len(text) > max(8 * context, _PIECE):
            pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
            counts = itertools.accumulate(len(chat.encode(piece)) for piece in pieces)
            if any(count > 2 * context for count in counts):  # Each cut adds a token or so.
                raise _past_context(context, f"over {2 * context} for its prompt")
        return chat.encode(text, special=special)

    def tokens_of(self, prompt: object, what: str) -> list[int]:
        if isinstance(prompt, str):
            return self.encode(prompt, special=True)
        return self.model.checked_tokens(prompt, what)

    def thinking_after(self, prompt: Sequence[int], *, is_chat: bool = False) -> Thinking:
        tail = b"".join(self.vocabulary[token] for token in prompt[-16:]).rstrip()
        if tail.endswith(THINKING_START.encode()):
            return "open"
        thinks = is_chat and self.reply_format().reasoning != "none"
        return "optional" if thinks and not tail.endswith(THINKING_END.encode()) else "closed"

    def choices(
        self,
        prompt: list[int],
        settings: Settings,
        budget: "Budget",
        *,
        calls: Calls | None = None,
        thinking: Thinking | None = None,
    ) -> list[Choice]:
        """The prompt's n sequences, which the engine has checked."""
        budget.spend(len(prompt), settings)
        keywords: dict[str, Any] = settings.request | {
            "max_tokens": self._max_tokens(len(prompt), settings),
            "stop_tokens": self._stop_tokens(settings),
        }
        thinking = thinking or self.thinking_after(prompt)
        thinking_end = self.model.chat.token_id(THINKING_END) if thinking == "open" else None
        matcher = None
        if settings.form or calls:
            if settings.ignore_eos or keywords["min_tokens"]:
                raise ApiError("a constrained reply cannot take ignore_eos or a least length")
            matcher = self._guidance.matcher(settings.form, calls, thinking)
        seed = settings.seed
        if seed is None:
            seed = derive_seed("serve", self.seed, next(self._unseeded))
        seed = seed % 2**48 if settings.raw_seed else derive_seed("generate", seed)
        guarded = self.options.loop_guard if settings.loop_guard is None else settings.loop_guard
        if not self.model.has_tokenizer and (settings.stops or guarded):
            raise ApiError("stop strings and the loop guard need a checkpoint with a tokenizer")

        choices = [
            Choice(
                prompt=prompt,
                request=_core.Request(
                    prompt,
                    seed=seed + sample * 2**48,
                    constrained=matcher is not None,
                    **keywords,
                ),
                adapter=settings.adapter,
                detokenizer=Detokenizer(
                    self.vocabulary,
                    settings.stops,
                    skip_special=settings.skip_special,
                    keep_stop=settings.keep_stop,
                ),
                min_tokens=keywords["min_tokens"],
                sample=sample,
                thinking_end=thinking_end,
                guard=LoopGuard() if guarded else None,
                matcher=matcher and matcher.deep_copy(),
            )
            for sample in range(settings.samples)
        ]
        self.service.check(choices[0].request, settings.adapter)
        return choices

    def _max_tokens(self, prompt_length: int, settings: Settings) -> int:
        context, asked = self.service.context_length, settings.max_tokens
        needed = 1 if asked is None else asked
        if prompt_length + needed > context:
            raise _past_context(
                context, f"{prompt_length} for its prompt and {needed} for its reply"
            )
        most = context - prompt_length if asked is None else asked
        if settings.request["min_tokens"] > most:
            raise ApiError(f"the reply's least length is above its limit of {most} tokens")
        return most

    def _stop_tokens(self, settings: Settings) -> list[int]:
        """A stop string that is a special token counts as that token, whose text may be skipped."""
        special = self.vocabulary.special_by_text
        return [
            *([] if settings.ignore_eos else self.model.stop_tokens),
            *self.model.checked_tokens(settings.stop_tokens, "stop_token_ids"),
            *(special[stop] for stop in settings.stops if stop in special),
        ]


def _past_context(context: int, need: str) -> ApiError:
    message = f"the maximum context length is {context} tokens, and the request needs {need}"
    return ApiError(message, code="context_length_exceeded")


class Budget:
    """What one HTTP request has asked for so far."""

    def __init__(self) -> None:
        self._sequences = self._tokens = self._scores = 0

    def spend(self, prompt_length: int, settings: Settings) -> None:
        request = settings.request
        scored = prompt_length - request.get("prompt_logprobs_from", prompt_length)
        width = 1 + request.get("top_logprobs", 0) + len(request.get("logprob_tokens", ()))
        self._sequences += settings.samples
        self._tokens += settings.samples * (prompt_length + len(request["logit_bias"]))
        self._scores += settings.samples * scored * width
        for used, most, what in (
            (self._sequences, MOST_SEQUENCES, "sequences (prompts times n)"),
            (self._tokens, MOST_PROMPT_TOKENS, "prompt tokens and logit biases over its sequences"),
            (self._scores, MOST_SCORES, "log-probabilities of its prompts"),
        ):
            if used > most:
                raise ApiError(f"a request may have up to {most} {what}")


SERVER = web.AppKey("server", Server)
