"""The score command."""

import math
from collections.abc import Iterator

from nybble import Model
from nybble.cli.flags import Json, Loading, Name, Rows, Seed, with_option_flags
from nybble.cli.output import progress, show, write
from nybble.data import load_tokens

_SCORED_AT_ONCE = 16


@with_option_flags()
def score(
    name: Name, data: Rows, *, loading: Loading, seed: Seed = 0, as_json: Json = False
) -> None:
    """Give the log-probability of each token of each row, after the first."""
    model = loading.load(name)
    for number, logprobs in enumerate(_scored(model, load_tokens(model, data)), 1):
        if as_json:
            show({"logprobs": logprobs, "weight_bytes": model.core.weight_bytes}, as_json)
        else:
            write(f"row {number}: {math.fsum(logprobs):.4f} over {len(logprobs)} tokens\n")


def _scored(model: Model, rows: list[list[int]]) -> Iterator[list[float]]:
    with progress("Scoring") as advance:
        for start in range(0, len(rows), _SCORED_AT_ONCE):
            advance(start, len(rows))
            yield from model.score(rows[start : start + _SCORED_AT_ONCE])
