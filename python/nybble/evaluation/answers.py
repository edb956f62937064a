"""Replies to many prompts in one batch, each ended as soon as it is decided."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nybble._core import Error, LoopGuard, Reply
from nybble.evaluation.results import OnProgress
from nybble.model import ROOM_TO_THINK, Model
from nybble.sampling import Sampling
from nybble.seeds import derive_seed
from nybble.text.replies import ReplyFormat

_ROOM = 1024


@dataclass
class Answer:
    reasoning: str = ""
    content: str = ""
    tokens: int = 0
    finish: str = ""  # "stop", "length" or "loop"
    in_reasoning: bool = False  # at its end


class _Reader:
    """Follows one reply."""

    def __init__(
        self, model: Model, form: ReplyFormat, prompt: Sequence[int], stop: str | None, guard: bool
    ) -> None:
        self.answer = Answer()
        self._decode = model.chat.stream()
        self._parser = form.parser(prompt)
        self._guard = LoopGuard() if guard else None
        self._stop = stop

    def read(self, token: int) -> None:
        text = self._decode(token)
        self._add(self._parser.feed(text))
        if self._guard and self._guard.feed(text):
            self.answer.finish = self.answer.finish or "loop"

    def close(self) -> Answer:
        self.answer.in_reasoning = self._parser.in_reasoning
        self._add(self._parser.finish())
        self.answer.finish = self.answer.finish or "length"
        return self.answer

    def _add(self, part: Reply) -> None:
        answer = self.answer
        answer.reasoning += part.reasoning
        searched = max(len(answer.content) - len(self._stop or ""), 0)
        answer.content += part.content
        if self._stop and (at := answer.content.find(self._stop, searched)) >= 0:
            answer.content, answer.finish = answer.content[:at], "stop"


def require_room(model: Model, prompt: Sequence[int]) -> None:
    if len(prompt) >= model.max_positions:
        raise Error(
            f"the prompt has {len(prompt)} tokens, which leaves no room for a reply: "
            f"the model takes {model.max_positions}"
        )


def answer_all(
    model: Model,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    *,
    thinking: bool,
    seed: int,
    loop_guard: bool,
    stop: str | None = None,
    on_progress: OnProgress | None = None,
) -> list[Answer]:
    """`stop` ends a reply where its content holds it. Reasoning may hold anything."""
    most = sampling.max_tokens
    if most is None:
        most = ROOM_TO_THINK if thinking else _ROOM
    requests, limits = [], []
    for number, prompt in enumerate(prompts, 1):
        limits.append(min(most, model.max_positions - len(prompt)))
        limited = replace(sampling, max_tokens=limits[-1])
        requests.append(model.request(prompt, limited, derive_seed("answer", seed, number)))
    form = ReplyFormat(model.chat)
    readers = [_Reader(model, form, prompt, stop, loop_guard) for prompt in prompts]
    done = 0

    def on_token(index: int, token: int) -> bool:
        nonlocal done
        answer = readers[index].answer
        answer.tokens += 1
        ends_itself = token in model.stop_tokens
        if ends_itself:
            answer.finish = "stop"
        else:
            readers[index].read(token)
        if on_progress and (answer.finish or answer.tokens == limits[index]):
            done += 1
            on_progress(done, len(prompts))
        return bool(answer.finish) and not ends_itself

    model.engine.generate(requests, adapter=model.adapter, on_token=on_token)
    return [reader.close() for reader in readers]
