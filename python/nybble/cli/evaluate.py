"""The eval command."""

import math
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from nybble import Error, Model, platformer
from nybble.cli.flags import (
    Episodes,
    Json,
    Loading,
    Name,
    Seed,
    with_option_flags,
)
from nybble.cli.output import progress, show
from nybble.cli.score import scored
from nybble.data import load_tokens
from nybble.platformer import Platformer


@with_option_flags()
def evaluate(
    name: Name,
    task: Annotated[Literal["platformer", "perplexity"], Option(help="What to measure.")],
    *,
    data: Annotated[Path | None, Option(metavar="FILE", help="Rows, for perplexity.")] = None,
    max_length: Annotated[int, Option(metavar="N", min=2, help="Perplexity's window.")] = 2048,
    episodes: Episodes = 200,
    temperature: Annotated[float, Option(help="Of the player; 0 is greedy.")] = 1.0,
    thinking_tokens: Annotated[int, Option(metavar="N", min=0, help="A budget a turn.")] = 0,
    game: Platformer,
    loading: Loading,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Measure the flag rate on held-out levels, or perplexity on --data."""
    if (task == "perplexity") != (data is not None) or (data and game.level):
        raise Error("--task perplexity takes --data, and --task platformer may take --level")
    model = loading.load(name)
    if data is not None:
        show(_perplexity(model, data, max_length), as_json)
        return
    with progress("Playing"):
        result = platformer.evaluate(
            model,
            game,
            episodes=episodes,
            seed=seed,
            temperature=temperature,
            thinking_tokens=thinking_tokens,
        )
    show(result, as_json)


def _perplexity(model: Model, data: Path, window: int) -> dict[str, float]:
    rows = load_tokens(model, data, window=window)
    count = sum(len(row) - 1 for row in rows)
    if not count:
        raise Error(f"{data}: no row has two tokens, so there is nothing to predict")
    loss = -math.fsum(value for row in scored(model, rows) for value in row) / count
    return {"perplexity": math.exp(loss), "loss": loss, "tokens": count}
