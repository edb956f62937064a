"""The sft command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import nybble
from nybble import SftOptions
from nybble.cli.flags import Json, Loading, Name, Rows, RunFolder, with_option_flags
from nybble.cli.output import note, training


@with_option_flags()
def sft(
    name: Name,
    data: Rows,
    out: RunFolder,
    *,
    eval_data: Annotated[Path | None, Option(metavar="FILE", help="Held-out rows.")] = None,
    options: SftOptions,
    loading: Loading,
    as_json: Json = False,
) -> None:
    """Fine-tune a LoRA adapter on conversations or text."""
    model = loading.load(name)
    with training("SFT", as_json) as on_step:
        nybble.sft(model, data, out, options, eval_data=eval_data, on_step=on_step)
    note(f"The adapter is in {out / 'adapter'}")
