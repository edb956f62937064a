"""One sequence of a request: the engine's events in, text and a reason to end out."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from nybble import _core
from nybble._core import LoopGuard, ReplyParser, ToolCall
from nybble.serve.errors import ApiError
from nybble.serve.text import Detokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

Top = list[tuple[int, float]]


@dataclass(frozen=True)
class Ending:
    reason: Literal["stop", "length", "abort"]
    matched: int | str | None = None
    loop: str = ""  # why the loop guard ended it
    error: ApiError | None = None


@dataclass
class Output:
    """A run of a reply. The texts are in pieces."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top: list[Top] = field(default_factory=list)
    chosen: list[list[float]] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)


@dataclass(kw_only=True, eq=False)
class Choice:
    prompt: list[int]
    request: _core.Request
    adapter: str | None
    detokenizer: Detokenizer
    min_tokens: int
    sample: int  # among the n of its prompt
    guard: LoopGuard | None
    matcher: "LLMatcher | None"
    thinking_end: int | None  # the token that will close the thinking, while that is open
    parser: ReplyParser | None = None
    single_call: bool = False
    name: str = ""  # by which /abort_request finds it
    traced: bool = False  # it wants the experts or keys that only the engine's last event holds

    output: Output = field(default_factory=Output)  # what has not been taken
    first: _core.Event | None = None  # holds the prompt's scores
    last: _core.Event | None = None
    ending: Ending | None = None
    held: Ending | None = None  # a traced one's, until that event comes
    count: int = 0
    dropped: int = 0  # tokens that the engine drew after the end
    reasoning_count: int = 0

    @property
    def cached_tokens(self) -> int:
        return self.last.cached_tokens if self.last else 0

    def take_output(self) -> Output:
        output, self.output = self.output, Output()
        return output

    def receive(self, event: _core.Event) -> None:
        """Tokens after a stop string, a loop or the only call allowed are dropped."""
        self.first = self.first or event
        self.last = event
        tokens, finish, before = event.tokens, event.finish, self.count
        if self.held:
            self.dropped += len(tokens)
            self.ending = self.held if finish else None
            return
        for index, token in enumerate(tokens, 1):
            self._add(token, is_stop=finish == "stop" and index == len(tokens))
            if self.ending:
                break
        kept, output = self.count - before, self.output
        self.dropped = len(tokens) - kept
        output.tokens += tokens[:kept]
        output.logprobs += event.logprobs[:kept]
        output.top += event.top[:kept]
        output.chosen += event.chosen[:kept]
        if finish == "error":
            self.end(Ending("abort", error=ApiError(event.error, 500)))
        elif finish:
            self.end(Ending("abort" if finish == "abort" else "length"))
        elif self.traced:
            self.held, self.ending = self.ending, None

    def trace(self, report: bytes) -> bytes:
        """Of a report on each token that the engine ran, the part about those that were kept."""
        if not self.dropped:
            return report
        kept = len(self.prompt) + self.count - 1
        return report[: len(report) // (kept + self.dropped) * kept]

    def end(self, ending: Ending) -> None:
        if not self.ending:
            self.ending = ending
            self._parse(self.detokenizer.finish(), last=True)

    def _add(self, token: int, *, is_stop: bool) -> None:
        self.count += 1
        thinks = self.parser.in_reasoning if self.parser else self.thinking_end is not None
        self.reasoning_count += thinks
        if token == self.thinking_end:
            self.thinking_end = None
        text = ""
        if not is_stop or self.detokenizer.keeps_stop:
            text = self.detokenizer.add(token, may_stop=self.count >= self.min_tokens)
            self._parse(text)
        if self.detokenizer.matched or is_stop:
            self.end(Ending("stop", self.detokenizer.matched or token))
        elif self.single_call and self.parser and self.parser.call_count:
            self.end(Ending("stop"))
        elif self.guard and self.guard.feed(text):
            self.end(Ending("length", loop=self.guard.reason))

    def _parse(self, text: str, *, last: bool = False) -> None:
        if self.parser is None:
            self.output.content.append(text)
        elif text or last:
            part = self.parser.finish(text) if last else self.parser.feed(text)
            self.output.reasoning.append(part.reasoning)
            self.output.content.append(part.content)
            self.output.calls += part.calls
