"""What a run records of each step: metrics, sample episodes and TensorBoard's events."""

import json
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nybble._core import Error
from nybble.durable import sync, write_text
from nybble.files import naming

Metrics = dict[str, float]

_LONGEST_TEXT = 4000


@dataclass(frozen=True)
class Transcript:
    """A sample episode, for people to read."""

    step: int
    reward: float | None
    messages: list[dict[str, str]]
    fault: str
    adapter_version: int | None = None

    @property
    def title(self) -> str:
        outcome = "no reward" if self.reward is None else f"reward {self.reward:.4g}"
        return f"Step {self.step}, {outcome}" + (f": {self.fault}" if self.fault else "")


class Journal:
    """Opening it rewinds it to step `done`, since later steps will be taken again."""

    def __init__(self, folder: Path, done: int, *, tensorboard: bool) -> None:
        self._metrics, self._episodes = folder / "metrics.jsonl", folder / "episodes.jsonl"
        self.history: list[Metrics] = [
            {name: math.nan if value is None else value for name, value in row.items()}
            for row in _rewind(self._metrics, done)
        ]
        self.episodes = [Transcript(**row) for row in _rewind(self._episodes, done)]
        self._metrics.touch()
        for stale in folder.glob("tensorboard/events.out.tfevents.*.nybble"):
            stale.unlink()
        self._events = None
        if tensorboard:
            self._events = folder / "tensorboard" / f"events.out.tfevents.{time.time_ns()}.nybble"
            self._events.parent.mkdir(exist_ok=True)
            _add_events(self._events, self.history)

    def add(self, line: Metrics, episodes: Sequence[Transcript]) -> None:
        if episodes:
            _append(self._episodes, map(asdict, episodes))
        _append(self._metrics, [storable(line)])
        if self._events:
            _add_events(self._events, [line])
        self.history.append(line)
        self.episodes += episodes

    def sync(self) -> None:
        sync(*filter(Path.exists, (self._metrics, self._episodes)))


def storable(line: Metrics) -> dict[str, float | None]:
    """JSON has no NaN and no infinity."""
    return {name: value if math.isfinite(value) else None for name, value in line.items()}


def shortened(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """A long episode keeps its first two messages and its last six."""
    shown = [{"role": str(m.get("role")), "content": clip(_text(m))} for m in messages]
    if len(shown) > 9:
        shown[2:-6] = [{"role": "…", "content": f"{len(shown) - 8} more messages"}]
    return shown


def clip(text: str, limit: int = _LONGEST_TEXT) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} […] {text[-limit // 2 :]}"


def require_tensorboard() -> None:
    try:
        import tensorboard  # noqa: F401, PLC0415 (an extra)
    except ImportError as error:
        raise Error("--tensorboard needs an extra: pip install 'nybble[tensorboard]'") from error


def _text(message: Mapping[str, Any]) -> str:
    parts = (message.get(key) for key in ("reasoning_content", "content", "tool_calls"))
    return "\n".join(map(str, filter(None, parts)))


def _append(file: Path, rows: Iterable[Mapping[str, object]]) -> None:
    with naming(file), file.open("a") as stream:
        stream.write("".join(json.dumps(row) + "\n" for row in rows))


def _rewind(file: Path, done: int) -> list[dict[str, Any]]:
    """What follows the last line end was torn. So may be anything after step `done`."""
    if not file.exists():
        return []
    rows: list[dict[str, Any]] = []
    for number, line in enumerate(file.read_bytes().split(b"\n")[:-1] if done else [], 1):
        try:
            if (row := json.loads(line))["step"] > done:
                break
        except (ValueError, KeyError, TypeError) as error:
            if rows and rows[-1]["step"] == done:
                break
            raise Error(f"{file}: line {number} is damaged: {error}") from error
        rows.append(row)
    write_text(file, "".join(json.dumps(row) + "\n" for row in rows))
    return rows


def _add_events(file: Path, lines: Iterable[Metrics]) -> None:
    from tensorboard.compat.proto.event_pb2 import Event  # noqa: PLC0415 (an extra)
    from tensorboard.summary.writer.record_writer import RecordWriter  # noqa: PLC0415

    events = [] if file.exists() else [Event(wall_time=time.time(), file_version="brain.Event:2")]
    for line in lines:
        events.append(Event(wall_time=time.time(), step=int(line["step"])))
        for name, value in line.items():
            if name != "step":
                events[-1].summary.value.add(tag=name, simple_value=value)
    with naming(file), file.open("ab") as stream:
        for event in events:
            RecordWriter(stream).write(event.SerializeToString())
