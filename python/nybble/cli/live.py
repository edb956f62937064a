"""How a run in progress looks on a terminal."""

import time
from collections.abc import Iterator
from datetime import timedelta
from statistics import fmean

from rich.console import Console, ConsoleOptions, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from nybble.decoding import printable
from nybble.reports.plots import sparkline
from nybble.run import Metrics, Progress, charts
from nybble.run.journal import clip

_SFT_HEADLINE = ("loss", "initial_eval_loss", "eval_loss")
_RL_FIGURES = ("eval_reward", "flag_rate", "entropy", "logprob_gap")
_RL_HEADLINE = ("reward", "initial_eval_reward", *_RL_FIGURES)
_SFT_CURVES = ("loss", "eval_loss", "tokens", "gradient_norm", "learning_rate")
_RL_CURVES = ("reward", *_RL_FIGURES, "length", "truncated", "flat_groups", "gradient_norm")
_TERMS = ("policy", "kl", "entropy")
_LABEL_WIDTH = 28
_REST = 20  # times as long as a drawing took, which grows with the run


def headline(line: Metrics) -> str:
    names = _RL_HEADLINE if "reward" in line else _SFT_HEADLINE
    figures = "  ".join(f"{name} {line[name]:.4g}" for name in names if name in line)
    return f"step {line['step']}/{line['steps']}  {figures}  {line['seconds']:.2f} s"


class RunView:
    """Drawn only as often as the terminal is refreshed, and only anew when there is a new step."""

    def __init__(self, title: str) -> None:
        self.latest: Metrics | None = None
        self._title = title
        self._drawn: tuple[int, int] | None = None
        self._rests_until = 0.0
        self._parts: list[RenderableType] = [Text(f"{title}: the first step", "bold")]

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        line, width = self.latest, options.max_width
        began = time.monotonic()
        due = line is not None and (began >= self._rests_until or line["step"] == line["steps"])
        if line and due and self._drawn != (state := (int(line["step"]), width)):
            self._drawn, self._parts = state, list(self._draw(line, width))
            self._rests_until = began + _REST * (time.monotonic() - began)
        yield from self._parts

    def _draw(self, line: Metrics, width: int) -> Iterator[RenderableType]:
        history = line.history[:] if isinstance(line, Progress) else [line]
        step, steps = line["step"], line["steps"]
        pace = fmean(past["seconds"] for past in history[-20:])
        left = timedelta(seconds=round(pace * (steps - step)))
        yield Text(f"{self._title}  step {step}/{steps}  {pace:.2f} s a step  {left} left", "bold")

        room = min(max(width - _LABEL_WIDTH, 8), 60)
        table = Table.grid(padding=(0, 2))
        table.add_row("", "", ProgressBar(steps, step, width=room))
        for name in _RL_CURVES if "reward" in line else _SFT_CURVES:
            if points := charts.series(history, name):
                values = [value for _, value in charts.thinned(points, room)]
                table.add_row(name, f"{points[-1][1]:.4g}", Text(sparkline(values, room), "cyan"))
        yield table
        if "policy_share" in line:
            shares = (f"{term} {line.get(f'{term}_share', 0):.0%}" for term in _TERMS)
            yield Text(f"gradient: {', '.join(shares)}")
        spent = charts.time_spent(history)
        total = sum(spent.values()) or 1
        yield Text("time: " + ", ".join(f"{name} {s / total:.0%}" for name, s in spent.items()))
        if isinstance(line, Progress):
            yield from self._notes(line, width)

    def _notes(self, line: Progress, width: int) -> Iterator[Text]:
        for episode in [e for e in line.episodes[-8:] if e.step == line["step"]][:2]:
            replies = (m["content"] for m in episode.messages if m["role"] == "assistant")
            text = " ".join(f"{episode.title}: {' | '.join(replies)}".split())
            yield Text(printable(clip(text, max(2 * width - 20, 40))), "dim")
        yield from (Text(printable(warning), "yellow") for warning in line.warnings[-1:])
