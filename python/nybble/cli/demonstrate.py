"""The demonstrate command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from nybble.cli.flags import Env, Episodes, Json, Seed, with_option_flags
from nybble.cli.output import progress, show
from nybble.games import platformer
from nybble.games.platformer import Platformer


@with_option_flags(without=("reply_tokens",))
def demonstrate(
    env: Env,
    out: Annotated[Path, Option(metavar="FILE", help="Where to write the JSON lines.")],
    *,
    episodes: Episodes = 100,
    task: Platformer,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Write the solver's play as conversations for sft."""
    with progress("Solving"):
        counts = platformer.demonstrate(task, out, episodes=episodes, seed=seed)
    show(counts, as_json)
