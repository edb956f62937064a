"""The sft command."""

from itertools import groupby
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

import nybble
from nybble import SftOptions
from nybble.cli.flags import Json, Loading, Name, with_option_flags
from nybble.cli.output import note, show, training, write
from nybble.cli.placement import RL_FLAGS, Cluster
from nybble.cli.start import check_run, check_sft
from nybble.data.rows import Data, require_files
from nybble.data.sets import Tokenization, load_dataset
from nybble.files import find_checkpoint
from nybble.text.chat import Sample


@with_option_flags(without=RL_FLAGS, config=True)
def sft(
    name: Name,
    data: Annotated[
        list[Path],
        Option(metavar="FILE", help="JSON lines, JSON, CSV, Parquet or .txt. Repeat it for more."),
    ],
    out: Annotated[Path | None, Option(metavar="DIR", help="The run's folder.")] = None,
    *,
    eval_data: Annotated[Path | None, Option(metavar="FILE", help="Held-out rows.")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only show the data as it would be trained on.")
    ] = False,
    options: SftOptions,
    loading: Loading,
    cluster: Cluster,
    as_json: Json = False,
) -> None:
    """Fine-tune a LoRA adapter on conversations or text."""
    if dry_run:
        folder = find_checkpoint(name, weights=False)
        _preview(folder, data, options.max_length, as_json)
        if eval_data is not None:
            _preview(folder, eval_data, options.max_length, as_json)
        return
    if out is None:
        raise BadParameter("it is needed, except with --dry-run", param_hint="--out")
    cluster.submit(name, loading)
    loading = check_run(out, options.resume, loading)
    require_files(*data, eval_data)
    check_sft(name, data, options, loading)
    model = loading.load(name)
    with training("SFT", as_json) as on_step:
        nybble.sft(model, data, out, options, eval_data=eval_data, on_step=on_step)
    note(f"The adapter is in {out / 'adapter'}, and the report in {out / 'report.html'}")


def _preview(folder: Path, data: Data, max_length: int, as_json: bool) -> None:
    model = Tokenization(folder)
    dataset = load_dataset(model, data, max_length)
    with_text = model if (folder / "tokenizer.json").exists() else None
    samples = [
        {"place": place, "text": _marked(with_text, sample)} for place, sample in dataset.preview
    ]
    counts = {
        "rows": dataset.rows,
        "sequences": len(dataset.examples),
        "truncated": dataset.truncated,
        "skipped": dataset.skipped,
        "tokens": dataset.tokens,
        "trained_tokens": dataset.trained_tokens,
        "longest": dataset.longest,
        "unused_columns": sorted(dataset.unused_columns),
    }
    if as_json:
        show(counts | {"samples": samples}, as_json)
        return
    for sample in samples:
        write(f"{sample['place']}, with trained tokens in ⟦ ⟧:\n{sample['text']}\n\n")
    show(counts, as_json)


def _marked(model: Tokenization | None, sample: Sample) -> str:
    """As text, or with no `model` as token ids. The first token is never a target."""
    pieces = []
    pairs = zip(sample.tokens, [False, *sample.trained[1:]], strict=True)
    for trained, run in groupby(pairs, key=lambda pair: pair[1]):
        tokens = [token for token, _ in run]
        if model is None:
            text = " ".join(map(str, tokens))
        else:
            text = model.chat.tokenizer.decode(tokens, skip_special_tokens=False)
        pieces.append(f"⟦{text}⟧" if trained else text)
    return "".join(pieces)
