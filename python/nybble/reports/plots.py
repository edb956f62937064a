"""Small plots for reports, as SVG that needs no script, and for terminals."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape

_WIDTH, _HEIGHT = 720, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 700, 28, 232
_COLOURS = ("#2a6fbb", "#d1741f", "#2f8f5b", "#b03a5b", "#7a5cc0", "#707070")
_MOST_TICKS = 6
_LEVELS = "▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class Lines:
    """Series of (x, y) points. Those that are not finite, or on a log axis not positive, go."""

    title: str
    x_label: str
    y_label: str
    series: Mapping[str, Sequence[tuple[float, float]]]
    log: bool = False

    def svg(self) -> str:
        series = {name: self._placed(points) for name, points in self.series.items()}
        points = [point for own in series.values() for point in own]
        if not points:
            return ""
        xs, ys = zip(*points, strict=True)
        x_ticks, y_ticks = _ticks(xs), _ticks(ys if self.log else (0, *ys))
        across = _scale(x_ticks[0], x_ticks[-1], _LEFT, _RIGHT)
        up = _scale(y_ticks[0], y_ticks[-1], _BOTTOM, _TOP)

        shapes = [*_axis_labels(self.x_label, self.y_label)]
        shapes += (_text(across(x), _BOTTOM + 18, f"{x:g}") for x in x_ticks)
        for y in y_ticks:
            shapes.append(f'<path d="M{_LEFT} {up(y):.1f}H{_RIGHT}" stroke="#8884"/>')
            shapes.append(_text(_LEFT - 8, up(y) + 4, f"{10**y if self.log else y:.3g}", "end"))
        for index, (name, own) in enumerate(series.items()):
            colour = _COLOURS[index % len(_COLOURS)]
            shapes += _line([(across(x), up(y)) for x, y in own], colour)
            if len(series) > 1:
                x = _LEFT + index * (_RIGHT - _LEFT) / len(series)
                shapes.append(_text(x, 14, name, "start", colour))
        return _svg(self.title, _HEIGHT, shapes)

    def _placed(self, points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
        finite = [(x, y) for x, y in points if math.isfinite(x) and math.isfinite(y)]
        return [(x, math.log10(y)) for x, y in finite if y > 0] if self.log else finite


@dataclass(frozen=True)
class Bars:
    """A few named quantities that are not negative."""

    title: str
    values: Mapping[str, float]

    def shares(self) -> dict[str, float]:
        """Each value over the largest."""
        return dict(zip(self.values, _shares(list(self.values.values())), strict=True))

    def svg(self) -> str:
        left, longest, step = 200, 420, 28
        shapes = []
        for index, (name, share) in enumerate(self.shares().items()):
            top, width = index * step + 4, share * longest
            shapes.append(_text(left - 8, top + 14, name, "end"))
            shapes.append(_rectangle(left, top, width, step - 8, _COLOURS[0]))
            shapes.append(_text(left + width + 8, top + 14, f"{self.values[name]:.4g}", "start"))
        return _svg(self.title, len(self.values) * step, shapes) if shapes else ""


@dataclass(frozen=True)
class Heatmap:
    """Rows of values, each shaded against its own largest. `marked` columns take another colour."""

    title: str
    x_label: str
    y_label: str
    rows: Mapping[str, Sequence[float]]
    marked: Mapping[str, Collection[int]] = field(default_factory=dict)

    def svg(self) -> str:
        columns = max(map(len, self.rows.values()), default=0)
        if not columns:
            return ""
        width, height = (_RIGHT - _LEFT) / columns, (_BOTTOM - _TOP) / len(self.rows)
        shapes = [*_axis_labels(self.x_label, self.y_label)]
        for column in range(0, columns, math.ceil(columns / 16)):
            shapes.append(_text(_LEFT + (column + 0.5) * width, _BOTTOM + 18, str(column)))
        for index, (name, values) in enumerate(self.rows.items()):
            top, marked = _TOP + index * height, set(self.marked.get(name, ()))
            if index % math.ceil(len(self.rows) / 12) == 0:
                shapes.append(_text(_LEFT - 8, top + height / 2 + 4, str(name), "end"))
            for column, share in enumerate(_shares(values)):
                colour = f"{_COLOURS[column in marked]}{round(30 + 225 * share):02x}"
                shapes.append(_rectangle(_LEFT + column * width, top, width, height, colour))
        return _svg(self.title, _HEIGHT, shapes)


Plot = Lines | Bars | Heatmap


def sparkline(values: Sequence[float], width: int) -> str:
    """Each letter shows the largest of its values, counted from zero or from the lowest."""
    step = math.ceil(len(values) / width)
    low, high = min(0, *values), max(values)
    peaks = (max(values[start : start + step]) for start in range(0, len(values), step))
    return "".join(
        _LEVELS[round((peak - low) / (high - low or 1) * (len(_LEVELS) - 1))] for peak in peaks
    )


def _shares(values: Sequence[float]) -> list[float]:
    sizes = [value if math.isfinite(value) and value > 0 else 0 for value in values]
    largest = max(sizes, default=0) or 1
    return [size / largest for size in sizes]


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers that enclose the values; whole ones if the values are."""
    low, high = min(values), max(values)
    least = (high - low or abs(high) or 1) / _MOST_TICKS
    if all(value == int(value) for value in values):
        least = max(least, 1)
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: start + (value - low) / (high - low) * (end - start)


def _line(points: Sequence[tuple[float, float]], colour: str) -> Iterator[str]:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
    if len(points) <= 100:
        yield from (f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2" fill="{colour}"/>' for x, y in points)


def _rectangle(x: float, y: float, width: float, height: float, colour: str) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect {place} fill="{colour}"/>'


def _text(
    x: float, y: float, text: str, anchor: str = "middle", colour: str = "currentColor"
) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(text)}</text>'


def _axis_labels(x_label: str, y_label: str) -> Iterator[str]:
    yield _text((_LEFT + _RIGHT) / 2, _HEIGHT - 8, x_label)
    yield f'<g transform="rotate(-90)">{_text(-(_TOP + _BOTTOM) / 2, 14, y_label)}</g>'


def _svg(title: str, height: int, shapes: Iterable[str]) -> str:
    head = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" font-size="12"'
    return f'<svg {head} role="img" aria-label="{escape(title)}">{"".join(shapes)}</svg>'
