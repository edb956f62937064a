"""The chat that generate holds when it is given no prompt."""

import importlib
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from nybble import Error, Generation, Model, Sampling
from nybble._core import Reply
from nybble.cli.output import note, show, write
from nybble.text.messages import Message
from nybble.text.replies import ReplyFormat

_WELCOME = (
    "Ctrl-C stops a reply, /clear forgets the conversation, and /quit or Ctrl-D leaves. "
    "A \\ at the end of a line continues it."
)
_ROOM_TO_REPLY = 512  # tokens; at most a quarter of the context


def note_ending(result: Generation) -> None:
    if result.looped:
        note("Stopped, because the reply was repeating itself.")
    elif not result.stopped:
        note(f"Stopped at the limit of {len(result.tokens)} tokens; --max-tokens sets it.")


@dataclass
class Conversation:
    model: Model
    opening: Sequence[Message]
    sampling: Sampling
    thinking: bool
    loop_guard: bool
    seed: int
    as_json: bool
    history: list[Message] = field(default_factory=list)

    def run(self) -> None:
        """Takes a message a line, from a terminal or a pipe, until the input ends."""
        if not self.model.chat.has_template:
            raise Error(f"{self.model.name} has no chat template; give --prompt to continue a text")
        typed = sys.stdin.isatty()
        if typed:
            with suppress(ImportError):
                importlib.import_module("readline")  # It gives input() editing and a history.
            note(_WELCOME, style="dim")
        while True:
            try:
                if not self._obey(self._read(typed)):
                    return
            except EOFError:
                return
            except (KeyboardInterrupt, Error) as error:
                if not typed:
                    raise
                note(f"Error: {error}" if isinstance(error, Error) else "", style="red")

    def _read(self, typed: bool) -> str:
        lines: list[str] = []
        while not lines or lines[-1].endswith("\\"):
            cue = ("... " if lines else ">>> ") if typed else ""
            if self.as_json or not sys.stdout.isatty():
                print(cue, end="", file=sys.stderr, flush=True)
                cue = ""
            try:
                lines.append(input(cue).removesuffix("\r"))
            except UnicodeDecodeError as error:
                raise Error(f"the input is not {error.encoding} text") from error
            except EOFError:
                if not lines:
                    raise
                lines.append("")
        return "\n".join(line.removesuffix("\\") for line in lines)

    def _obey(self, text: str) -> bool:
        """Whether to go on."""
        command = text.strip()
        if command == "/clear":
            self.history = []
        elif command in ("/quit", "/exit"):
            return False
        elif command:
            self._answer({"role": "user", "content": text})
        return True

    def _answer(self, question: Message) -> None:
        history, prompt = self._fitted([*self.history, question])
        parser = ReplyFormat(self.model.chat).parser(prompt)
        sampling, room = self.sampling, self.model.max_positions - len(prompt)
        if sampling.max_tokens is not None:
            sampling = replace(sampling, max_tokens=min(sampling.max_tokens, room))
        view = _View(silent=self.as_json)
        result = None
        try:
            result = self.model.generate(
                prompt,
                sampling,
                seed=self.seed,
                thinking=self.thinking,
                loop_guard=self.loop_guard,
                on_text=lambda text: view.add(parser.feed(text)),
            )
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        view.add(parser.finish())
        view.end_line()
        reasoning = {"reasoning_content": view.reasoning} if view.reasoning else {}
        self.history = [*history, {"role": "assistant", "content": view.content, **reasoning}]
        self.seed += 1
        if self.as_json:
            line = {
                "reasoning": view.reasoning,
                "text": view.content,
                "stopped": result is not None and result.stopped,
                "looped": result is not None and result.looped,
                "prompt_tokens": len(prompt),
                "cached_tokens": result and result.cached_tokens,
            }
            show(line, self.as_json)
        if result is None:
            note("Stopped.", style="dim")
        else:
            note_ending(result)

    def _fitted(self, history: list[Message]) -> tuple[list[Message], Sequence[int]]:
        """The history and its prompt, without as many of the oldest turns as make room."""
        context = self.model.max_positions
        most = context - min(_ROOM_TO_REPLY, context // 4)
        for start in range(0, len(history), 2):
            kept = history[start:]
            prompt = self.model.chat.prompt([*self.opening, *kept], thinking=self.thinking)
            if len(prompt) <= most:
                break
        if len(prompt) >= context:
            raise Error(f"the message makes {len(prompt)} tokens, and the model takes {context}")
        if start:
            note(f"The context is full, so the oldest {start} messages are forgotten.", style="dim")
        return kept, prompt


@dataclass
class _View:
    """Shows a reply as it comes: reasoning dimmed on standard error, and then the answer."""

    silent: bool
    reasoning: str = ""
    content: str = ""

    def add(self, part: Reply) -> None:
        first_words = bool(part.content) and not self.content
        self.reasoning += part.reasoning
        self.content += part.content
        if self.silent:
            return
        if part.reasoning:
            note(part.reasoning, style="dim", end="")
        if first_words and self.reasoning:
            note("\n")
        write(part.content)

    def end_line(self) -> None:
        if self.silent:
            return
        if self.reasoning and not self.content:
            note("")
        write("\n")
