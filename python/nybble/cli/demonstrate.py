"""The demonstrate command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from nybble.cli.flags import Json, Seed, with_option_flags
from nybble.cli.output import progress, show
from nybble.games import platformer
from nybble.games.platformer import Platformer


@with_option_flags(without=("reply_tokens",))
def demonstrate(
    env: Annotated[Literal["platformer"], Option(help="The environment.")],
    out: Annotated[Path, Option(metavar="FILE", help="Where to write the JSON lines.")],
    *,
    episodes: Annotated[int, Option(metavar="N", min=1, help="Games to play.")] = 100,
    task: Platformer,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Write the solver's play as conversations for sft."""
    with progress("Solving"):
        counts = platformer.demonstrate(task, out, episodes=episodes, seed=seed)
    show(counts, as_json)
