"""The score command."""

import math
from collections.abc import Iterator

from nybble import Model
from nybble.cli.activations import Running, note_saturation, saturation_figures
from nybble.cli.flags import Json, Name, Rows, Seed, with_option_flags
from nybble.cli.output import progress, show, write
from nybble.data.rows import require_files
from nybble.data.sets import load_tokens
from nybble.memory import runs_of_rows

_SCORED_AT_ONCE = 16


@with_option_flags()
def score(
    name: Name, data: Rows, *, loading: Running, seed: Seed = 0, as_json: Json = False
) -> None:
    """Give the log-probability of each token of each row, after the first."""
    require_files(data)
    model = loading.load(name, data)
    rows = load_tokens(model, data)
    for number, logprobs in enumerate(_scored(model, rows), 1):
        if as_json:
            line = {"logprobs": logprobs, "weight_bytes": model.core.weight_bytes}
            show(line | saturation_figures(model) if number == len(rows) else line, as_json)
        else:
            write(f"row {number}: {math.fsum(logprobs):.4f} over {len(logprobs)} tokens\n")
    note_saturation(model)


def _scored(model: Model, rows: list[list[int]]) -> Iterator[list[float]]:
    with progress("Scoring") as advance:
        for start, end in runs_of_rows(model.core, rows, _SCORED_AT_ONCE):
            advance(start, len(rows))
            yield from model.score(rows[start:end])
