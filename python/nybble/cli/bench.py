"""The bench command."""

from itertools import groupby
from typing import Annotated

from typer import Argument, BadParameter, Option

from nybble import Error, _core
from nybble.cli.flags import Json, Seed, Serving, split_names, with_option_flags
from nybble.cli.output import note, progress, show
from nybble.memory import memory_options
from nybble.ranks import FLAGS as RANK_FLAGS

Row = dict[str, object]
Names = list[str] | None

_MOST = 2**31


def _counts(given: Names) -> list[int]:
    counts = split_names(given)
    for count in counts:
        if not count.isdecimal() or int(count) > _MOST:
            raise BadParameter(f"{count!r} is not a count of tokens", param_hint="--tokens")
    return [int(count) for count in counts]


def _number(help_text: str) -> object:
    return Option(metavar="N", min=0, max=_MOST, help=help_text)


@with_option_flags(without=("adapter", "latent_norm_eps", "host_memory", *RANK_FLAGS))
def bench(
    parts: Annotated[
        Names,
        Argument(
            metavar="[PART]...",
            help="experts, attention, decode, draft, prefill, train or rl: by default all of "
            "these on a GPU, and experts on the CPU. Or share or recipe: one rank of eight. "
            "Or streamed-train, streamed-rl or streamed-decode: all layers on one device.",
        ),
    ] = None,
    *,
    tokens: Annotated[Names, Option(help="In a step, such as 1,16,256; for rl, episodes.")] = None,
    layers: Annotated[int | None, _number("Of the slice of the model.")] = None,
    dense_layers: Annotated[int | None, _number("How many of those have no experts.")] = None,
    context: Annotated[int | None, _number("Of the prompts, in decode, draft and rl.")] = None,
    rank: Annotated[int | None, _number("Of the adapter; 0 is none.")] = None,
    targets: Annotated[Names, Option(help="The adapter's layers, as in sft.")] = None,
    also: Annotated[Names, Option(help="More layers in NVFP4, such as o_proj,q_b_proj.")] = None,
    miniature: Annotated[bool, Option("--miniature", help="Tiny widths, for a trial.")] = False,
    loading: Serving,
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
            seed=seed % 2**64,
            miniature=miniature,
            tokens=_counts(tokens),
            layers=layers,
            dense_layers=dense_layers,
            context=context,
            rank=rank,
            targets=split_names(targets),
            also=split_names(also),
            memory=memory_options(
                loading.weight_memory,
                None,
                loading.offload,
                loading.sweep_tokens,
                loading.threads if loading.cpu_experts else None,
            ),
        )
    wrong = [f"{row['part']} at {row['tokens']} tokens" for row in rows if not row["correct"]]
    if not as_json:
        tables = groupby(rows, key=lambda row: str(row.pop("part")))
        show(rates | {part: list(table) for part, table in tables}, as_json)
    if wrong:
        raise Error(f"these gave wrong results, so their times mean nothing: {', '.join(wrong)}")
