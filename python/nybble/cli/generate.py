"""The generate command."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from nybble import Sampling
from nybble.cli.activations import Running, note_saturation, saturation_figures
from nybble.cli.conversation import Conversation, note_ending
from nybble.cli.flags import Json, Name, Seed, with_option_flags
from nybble.cli.output import show, write
from nybble.decoding import decoded


@with_option_flags()
def generate(
    name: Name,
    prompt: Annotated[
        str | None,
        Option(help="A message, or text to continue if there is no template; - reads it all."),
    ] = None,
    *,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    thinking: Annotated[bool, Option("--thinking", help="Let the model think first.")] = False,
    loop_guard: Annotated[
        bool, Option("--loop-guard", help="Stop a reply that repeats itself.")
    ] = False,
    sampling: Sampling,
    loading: Running,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Reply to --prompt, or else chat. Sampling follows the checkpoint's own defaults."""
    model = loading.load(name)
    opening = [] if system is None else [{"role": "system", "content": system}]
    if prompt is None:
        Conversation(model, opening, sampling, thinking, loop_guard, seed, as_json).run()
        note_saturation(model)
        return
    if prompt == "-":
        with open(0, "rb", closefd=False) as given:
            prompt = "".join(decoded(given, "standard input", by_line=False))
    result = model.generate(
        [*opening, {"role": "user", "content": prompt}] if opening else prompt,
        sampling,
        seed=seed,
        thinking=thinking,
        loop_guard=loop_guard,
        on_text=None if as_json else write,
    )
    if as_json:
        show(asdict(result) | saturation_figures(model), as_json)
    else:
        write("\n")
    note_ending(result)
    note_saturation(model)
