"""How a command that wrote a checkpoint ends."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nybble.cli.output import show, write
from nybble.reports.plots import Bars, Lines, Plot, sparkline

_ALREADY_LOGGED = ("warnings", "engine_problems")
_LONGEST_LIST = 12
_SKETCH_WIDTH = 40


def conclude(summary: Mapping[str, Any], as_json: bool, plots: Iterable[Plot] = ()) -> None:
    """JSON gets the whole summary. People get it without its long lists, and sketches of plots."""
    if as_json:
        show(summary, as_json)
        return
    brief = {name: value for name, value in summary.items() if not _is_long(value)}
    show({name: brief[name] for name in brief if name not in _ALREADY_LOGGED}, as_json)
    write("".join(f"{line}\n" for plot in plots for line in _sketch(plot)))


def _is_long(value: object) -> bool:
    return isinstance(value, list | dict) and len(value) > _LONGEST_LIST


def _sketch(plot: Plot) -> Iterator[str]:
    if isinstance(plot, Lines):
        for name, points in plot.series.items():
            if values := [y for _, y in points if math.isfinite(y)]:
                title = f"{plot.title}, {name}" if len(plot.series) > 1 else plot.title
                sketch = sparkline(values, _SKETCH_WIDTH)
                yield f"{title}  {sketch}  {min(values):.4g} to {max(values):.4g}"
    elif isinstance(plot, Bars) and plot.values:
        yield plot.title
        width = max(map(len, plot.values))
        for name, share in plot.shares().items():
            bar = "█" * round(share * _SKETCH_WIDTH)
            yield f"  {name:{width}}  {bar} {plot.values[name]:.4g}"
