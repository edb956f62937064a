"""The generate command."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from nybble import Sampling
from nybble.cli.flags import Json, Loading, Name, Seed, with_option_flags
from nybble.cli.output import note, show, write


@with_option_flags()
def generate(
    name: Name,
    prompt: Annotated[str, Option(help="A message, or text to continue if there is no template.")],
    *,
    thinking: Annotated[bool, Option("--thinking", help="Let the model think first.")] = False,
    sampling: Sampling,
    loading: Loading,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Reply to a prompt. Sampling follows the checkpoint's own defaults."""
    result = loading.load(name).generate(
        prompt, sampling, seed=seed, thinking=thinking, on_text=None if as_json else write
    )
    if as_json:
        show(asdict(result), as_json)
    else:
        write("\n")
    if not result.stopped:
        note(f"Stopped at the limit of {len(result.tokens)} tokens; --max-tokens sets it.")
