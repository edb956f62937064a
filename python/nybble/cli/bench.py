"""The bench command."""

from itertools import groupby
from typing import Annotated

from typer import Argument, BadParameter, Option

from nybble import Error, _core
from nybble.cli.commands import Json, Seed
from nybble.cli.flags import Loading, split_names, with_option_flags
from nybble.cli.output import note, progress, show

Row = dict[str, object]

_MOST = 2**31


def _counts(text: str) -> list[int]:
    counts = split_names(text)
    if not all(count.isdecimal() and int(count) < _MOST for count in counts):
        raise BadParameter(f"'{text}' is not whole numbers with commas", param_hint="--tokens")
    return [int(count) for count in counts]


def _number(help_text: str) -> object:
    return Option(metavar="N", min=0, max=_MOST, help=help_text)


@with_option_flags(without=("adapter", "latent_norm_eps"))
def bench(
    parts: Annotated[
        list[str] | None,
        Argument(
            metavar="[PART]...",
            help="experts, attention, decode, prefill, train or rl. "
            "By default all of them on a GPU, and experts on the CPU.",
        ),
    ] = None,
    *,
    tokens: Annotated[str, Option(help="In a step, such as 1,16,256; for rl, episodes.")] = "",
    layers: Annotated[int | None, _number("Of the slice of the model.")] = None,
    dense_layers: Annotated[int | None, _number("How many of those have no experts.")] = None,
    context: Annotated[int | None, _number("Of the prompts, in decode and rl.")] = None,
    rank: Annotated[int | None, _number("Of the adapter; 0 is none.")] = None,
    targets: Annotated[str, Option(help="The adapter's layers, as in sft.")] = "",
    also: Annotated[str, Option(help="More layers in NVFP4, such as o_proj,q_b_proj.")] = "",
    miniature: Annotated[bool, Option("--miniature", help="Tiny widths, for a trial.")] = False,
    loading: Loading,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Time the engine on GLM-5.2-shaped random weights, beside the device's limits."""
    rates: Row = {}
    rows: list[Row] = []

    def on_row(row: Row) -> None:
        if row["part"] == "device":
            rates.update({name: value for name, value in row.items() if name != "part"})
            return
        rows.append(row)
        if as_json:
            show(row | rates, as_json)
        else:
            note(f"Timed {row['part']} at {row['tokens']} tokens")

    with progress("Timing"):
        _core.bench(
            parts or [],
            on_row,
            device=loading.device,
            precision=loading.precision,
            threads=loading.threads,
            seed=seed,
            miniature=miniature,
            tokens=_counts(tokens),
            layers=layers,
            dense_layers=dense_layers,
            context=context,
            rank=rank,
            targets=split_names(targets),
            also=split_names(also),
        )
    wrong = [f"{row['part']} at {row['tokens']} tokens" for row in rows if not row["correct"]]
    if not as_json:
        tables = groupby(rows, key=lambda row: str(row.pop("part")))
        show(rates | {part: list(table) for part, table in tables}, as_json)
    if wrong:
        raise Error(f"these gave wrong results, so their times mean nothing: {', '.join(wrong)}")
