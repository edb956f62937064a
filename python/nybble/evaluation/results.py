"""What an evaluation returns, and the comparison of two."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

from nybble._core import Error, Mean, Rate
from nybble.options import require_number
from nybble.seeds import digest

OnProgress = Callable[[int, int], None]  # takes how much is done, and the total
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Evaluation:
    figures: dict[str, Any]
    items: list[dict[str, Any]] = field(repr=False)  # each question, window, reply or game
    measures: Mapping[str, Rate | Mean] = field(repr=False)
    subject: str = field(repr=False)  # a digest of the task and its items, without the results


def summarized(
    measures: Mapping[str, Rate | Mean],
    others: Mapping[str, object],
    items: list[dict[str, Any]],
    subject: object,
) -> Evaluation:
    figures: dict[str, Any] = {}
    for name, measure in measures.items():
        figures |= {name: measure.value, f"{name}_interval": measure.interval}
    return Evaluation(figures | dict(others), items, measures, digest((list(measures), subject)))


def compare(candidate: Evaluation, baseline: Evaluation) -> dict[str, dict[str, Any]]:
    """For each measure, the candidate's less the baseline's, paired item by item."""
    if candidate.subject != baseline.subject:
        raise Error(
            "the two evaluations cannot be paired: they need the same task, data and seed, and "
            "for perplexity the same tokenizer and window"
        )
    return {name: ours.minus(baseline.measures[name]) for name, ours in candidate.measures.items()}


def first(items: Iterable[_Item], limit: int | None) -> Iterator[_Item]:
    if limit is not None:
        require_number("limit", limit, least=1)
    return islice(items, limit)
