"""Perplexity, and KL divergence from another model, over windows of text."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from nybble import _core
from nybble._core import Error, Mean
from nybble.data.rows import Data, describe
from nybble.data.sets import iter_tokens, windows
from nybble.evaluation.results import Evaluation, OnProgress, first, summarized
from nybble.memory import runs_of_rows
from nybble.model import Model
from nybble.ranks import on_ranks

_WINDOWS_AT_ONCE = 16
_FEWEST_ROWS = 10  # to cluster by; fewer say little of their own spread


def perplexity(
    model: Model,
    data: Data,
    *,
    max_length: int = 2048,
    limit: int | None = None,
    on_progress: OnProgress | None = None,
) -> Evaluation:
    """Predicts each token after a row's first once. `limit` counts windows."""
    text = _Text(model, data, min(max_length, model.max_positions), limit)
    scores = (row for batch in text.batches(on_progress) for row in model.score(batch))
    loss = text.mean("loss", [-sum(logprobs) for logprobs in scores])
    result = summarized({"loss": loss}, text.counts(), text.items, text.windows)
    figures = {
        "perplexity": _exp(loss.value),
        "perplexity_interval": loss.interval and [_exp(end) for end in loss.interval],
    }
    return replace(result, figures=figures | result.figures)


def kl(
    model: Model,
    reference: Model,
    data: Data,
    *,
    max_length: int = 2048,
    limit: int | None = None,
    on_progress: OnProgress | None = None,
) -> Evaluation:
    """KL(reference || model) of the next token, in nats, over the whole vocabulary."""
    length = min(max_length, model.max_positions, reference.max_positions)
    text = _Text(model, data, length, limit)
    if _Text(reference, text.data, length, limit).windows != text.windows:
        raise Error(f"{model.name} and {reference.name} do not tokenize the data alike")
    totals = [
        (sum(row.kl), sum(row.agreements), -sum(row.logprobs), -sum(row.reference_logprobs))
        for batch in text.batches(on_progress)
        for row in on_ranks(_core.divergences)(
            reference.core,
            model.core,
            batch,
            reference_adapter=reference.adapter,
            adapter=model.adapter,
        )
    ]
    names = ("kl", "top1_agreement", "loss", "reference_loss")
    means = {name: text.mean(name, [row[n] for row in totals]) for n, name in enumerate(names)}
    loss, reference_loss = means.pop("loss"), means.pop("reference_loss")
    gap = loss.minus(reference_loss)
    others = {
        "perplexity": _exp(loss.value),
        "reference_perplexity": _exp(reference_loss.value),
        "loss_difference": gap["difference"],
        "loss_difference_interval": gap["interval"],
    }
    return summarized(means, others | text.counts(), text.items, text.windows)


def _exp(loss: float) -> float:
    return math.exp(min(loss, 700))  # A broken model's loss can pass what a float's exponent holds.


class _Text:
    """The data's windows, and how their tokens are clustered."""

    def __init__(self, model: Model, data: Data, length: int, limit: int | None) -> None:
        if length < 2:
            raise Error(f"--max-length must be at least 2, not {length}")
        self.data = list(data) if isinstance(data, Iterator) else data
        self._skipped = 0
        cut = list(first(self._cut(model, length), limit))
        if not cut:
            raise Error(f"{describe(data)}: no row has two tokens, so there is nothing to predict")
        self.windows = [window for _, window in cut]
        self._runs = runs_of_rows(model.core, self.windows, _WINDOWS_AT_ONCE)
        self.items: list[dict[str, Any]] = [{"row": n, "tokens": len(w) - 1} for n, w in cut]
        self._rows = [list(group) for _, group in groupby(self.items, lambda item: item["row"])]
        self._by_row = len(self._rows) >= _FEWEST_ROWS or len(self._rows) == len(cut)

    def _cut(self, model: Model, length: int) -> Iterator[tuple[int, list[int]]]:
        for number, tokens in enumerate(iter_tokens(model, self.data), 1):
            self._skipped += len(tokens) < 2
            yield from ((number, window) for window in windows(tokens, length))

    def batches(self, on_progress: OnProgress | None) -> Iterator[list[list[int]]]:
        for start, end in self._runs:
            if on_progress:
                on_progress(start, len(self.windows))
            yield self.windows[start:end]

    def mean(self, name: str, totals: Sequence[float]) -> Mean:
        """From each window's total, whose mean is also recorded in its item."""
        for item, total in zip(self.items, totals, strict=True):
            if not math.isfinite(total):
                raise Error(f"row {item['row']}: the {name} is {total}; try `nybble verify`")
            item[name] = total / item["tokens"]
        clusters = self._rows if self._by_row else [[item] for item in self.items]
        return Mean(
            [math.fsum(item[name] * item["tokens"] for item in cluster) for cluster in clusters],
            [sum(item["tokens"] for item in cluster) for cluster in clusters],
            least=0.0,
            most=1.0 if name == "top1_agreement" else math.inf,
        )

    def counts(self) -> dict[str, object]:
        return {
            "tokens": sum(item["tokens"] for item in self.items),
            "rows": len(self._rows),
            "skipped": self._skipped,
            "windows": len(self.windows),
            "clustered_by": "row" if self._by_row else "window",
        }
