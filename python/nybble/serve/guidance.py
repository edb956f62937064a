"""Token masks from llguidance, which is an extra and so is imported on first use."""

from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal

from nybble.model import Model
from nybble.serve.errors import ApiError
from nybble.serve.grammar import Calls, Thinking, json_rule, reply_grammar
from nybble.serve.text import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


@dataclass(frozen=True)
class Format:
    kind: Literal["json_schema", "regex", "ebnf"]
    source: Any  # a schema, or else text


class Guidance:
    def __init__(self, model: Model, vocabulary: Vocabulary) -> None:
        self._model = model
        self._vocabulary = vocabulary

    def matcher(self, form: Format | None, calls: Calls | None, thinking: Thinking) -> "LLMatcher":
        try:
            from llguidance import LLMatcher, LLParserLimits  # noqa: PLC0415
        except ImportError:
            raise ApiError("constrained output needs: pip install 'nybble[grammar]'") from None

        try:
            grammar = reply_grammar(_lark(form) if form else None, calls, thinking)
        except Exception as error:  # A schema is any JSON, and GBNF's reader raises Exception.
            raise ApiError(f"the grammar or schema is not valid: {error}") from error
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise ApiError(f"the grammar or schema is not valid: {matcher.get_error():.500}")
        return matcher

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper  # noqa: PLC0415

        model, vocabulary = self._model, self._vocabulary
        if not model.stop_tokens:
            raise ApiError("constrained output needs a checkpoint that has an end token")
        tokens = [vocabulary[token] for token in range(model.core.vocabulary)]
        special = (vocabulary.special | set(model.stop_tokens)) & set(range(len(tokens)))
        source = _Source(
            eos_token_id=model.stop_tokens[0],
            bos_token_id=None,
            tokens=tokens,
            special_token_ids=sorted(special),
            model=model,
            vocabulary=vocabulary,
            singles={data: t for t, data in enumerate(tokens) if len(data) == 1},
        )
        return LLTokenizer(TokenizerWrapper(source), eos_token=model.stop_tokens)


class _Source(SimpleNamespace):
    """What TokenizerWrapper reads. It is called to split the text that a grammar forces."""

    def __call__(self, data: bytes) -> list[int]:
        tokens: list[int] = self.model.chat.encode(data.decode())
        spelled = b"".join(self.vocabulary[token] for token in tokens)
        # A tokenizer may add a space, normalize, or find a special token in the text.
        exact = spelled == data and self.vocabulary.special.isdisjoint(tokens)
        return tokens if exact else [self.singles[bytes([byte])] for byte in data]


def _lark(form: Format) -> str:
    from llguidance import gbnf_to_lark, regex_to_lark  # noqa: PLC0415

    if form.kind == "json_schema":
        return f"start: {json_rule(form.source)}"
    if form.kind == "regex":
        return f"start: /{regex_to_lark(form.source, '')}/"
    return str(gbnf_to_lark.any_to_lark(form.source))


def next_mask(matcher: "LLMatcher", tokens: list[int]) -> bytes:
    matcher.consume_tokens(tokens)
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise ApiError(f"the grammar cannot go on: {matcher.get_error():.500}")
    return mask
