"""POST /v1/completions."""

from nybble import _core
from nybble.serve.choice import Choice, Top
from nybble.serve.fields import Fields
from nybble.serve.openai_api import Json, OpenAiExchange
from nybble.serve.server import Budget, Server
from nybble.serve.settings import Settings
from nybble.serve.text import Detokenizer, Vocabulary

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class CompletionExchange(OpenAiExchange):
    id_prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, server: Server, fields: Fields) -> None:
        settings = Settings(fields, 16)
        super().__init__(server, fields, settings)
        self._echo = fields.flag("echo")
        self._top = fields.integer("logprobs", None, 0, _core.MAX_TOP_LOGPROBS)
        self._skip_special = settings.skip_special
        settings.request["top_logprobs"] = self._top or 0
        if self._echo and self._top is not None:
            settings.request["prompt_logprobs_from"] = 1
        fields.only("best_of", settings.samples, 1)
        given = fields.take("prompt")
        if not isinstance(given, str | list) or given == []:
            fields.refuse("prompt", "must be text, token ids, or a list of either")
        fields.finish()

        is_batch = isinstance(given, list) and isinstance(given[0], str | list)
        self._texts: list[str | None] = []  # of each choice's prompt, if it came as text
        self._places: dict[int, _Place] = {}
        budget = Budget()
        for prompt in given if is_batch else [given]:
            self.add(server.choices(server.tokens_of(prompt, "prompt"), settings, budget))
            self._texts += [prompt if isinstance(prompt, str) else None] * settings.samples

    def body(self, index: int, choice: Choice) -> Json | None:
        output = choice.take_output()
        text = ""
        logprobs: Json = {column: [] for column in _COLUMNS}
        if index not in self._places:
            text = self._echoed(index, choice, logprobs) if self._echo else ""
            self._places[index] = _Place(self.vocabulary, len(text), self._skip_special)
        text += "".join(output.content)
        if self._top is None:
            has_news = text or choice.ending or not self.vocabulary.has_text
            return {"text": text, "logprobs": None} if has_news else None
        offsets = [self._places[index].advance(token) for token in output.tokens]
        self._extend(logprobs, output.tokens, output.logprobs, output.top, offsets)
        return {"text": text, "logprobs": logprobs}

    def _echoed(self, index: int, choice: Choice, logprobs: Json) -> str:
        given = self._texts[index]
        place = _Place(self.vocabulary, 0, self._skip_special and given is None)
        offsets = [place.advance(token) for token in choice.prompt]
        decoded = "".join(place.pieces) + place.detokenizer.finish()
        text = decoded if given is None else given
        if self._top is not None and choice.first:
            added = max(len(decoded) - len(text), 0)  # by the tokenizer, such as a start token
            first, *offsets = [max(offset - added, 0) for offset in offsets]
            row = (self.vocabulary.name(choice.prompt[0]), None, None, first)
            for column, value in zip(_COLUMNS, row, strict=True):
                logprobs[column].append(value)
            scored = choice.first.prompt
            self._extend(logprobs, scored.tokens, scored.logprobs, scored.top, offsets)
        return text

    def _extend(
        self, into: Json, tokens: list[int], values: list[float], tops: list[Top], at: list[int]
    ) -> None:
        into["tokens"] += map(self.vocabulary.name, tokens)
        into["token_logprobs"] += values
        into["top_logprobs"] += map(self._by_name, tops or [[] for _ in tokens])
        into["text_offset"] += at

    def _by_name(self, top: Top) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in top:
            named.setdefault(self.vocabulary.name(token), logprob)  # Tokens can share a name.
        return named


class _Place:
    """Where in the text, in characters, each token starts."""

    def __init__(self, vocabulary: Vocabulary, offset: int, skip_special: bool) -> None:
        self.detokenizer = Detokenizer(vocabulary, skip_special=skip_special)
        self.pieces: list[str] = []
        self._offset = offset

    def advance(self, token: int) -> int:
        start = self._offset
        self.pieces.append(self.detokenizer.add(token))
        self._offset += len(self.pieces[-1])
        return start
