"""The distill command."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

import nybble
from nybble import DistillOptions, Error
from nybble.cli.ending import conclude
from nybble.cli.flags import Json, Loading, Name, with_option_flags
from nybble.cli.output import note, show
from nybble.cli.stages import stages
from nybble.cli.start import check_scoring, check_student
from nybble.compress.distill import distill_plots
from nybble.run import Metrics
from nybble.run.journal import storable

_HEADLINE = ("loss", "initial_eval_kl", "eval_kl")


@with_option_flags(without=("keep_best",), config=True)
def distill(
    name: Name,
    data: Annotated[
        list[Path], Option(metavar="FILE", help="Rows or text. Repeat it for equal shares.")
    ],
    *,
    teacher: Annotated[
        str | None, Option(metavar="MODEL", help="The model whose distributions to match.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where to write the checkpoint and the run.")
    ] = None,
    teacher_logits: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Learn from the teacher's top logits in this file, which --teacher first writes "
            "if it is absent. Without --out, only write it.",
        ),
    ] = None,
    eval_data: Annotated[
        Path | None, Option(metavar="FILE", help="Held-out rows; by default some of --data.")
    ] = None,
    options: DistillOptions,
    loading: Loading,
    as_json: Json = False,
) -> None:
    """Train a model's routers, or a LoRA, to match a teacher, and write a checkpoint."""
    common = {"eval_data": eval_data, **loading.placement()}
    if teacher is not None and not (teacher_logits and teacher_logits.exists()):
        check_scoring(teacher, replace(loading, adapter=None), options.max_length)
    if out is None:
        if teacher is None or teacher_logits is None:
            raise Error("give --out; or, only to write logits, --teacher and --teacher-logits")
        with stages() as on_stage:
            written = nybble.cache_teacher(
                name, teacher, data, teacher_logits, options, on_stage=on_stage, **common
            )
        show(written, as_json)
        return

    def on_step(line: Metrics) -> None:
        steps = line.pop("steps")
        figures = "  ".join(f"{key} {line[key]:.4g}" for key in _HEADLINE if key in line)
        note(f"step {line['step']}/{steps}  {figures}  {line['seconds']:.2f} s")
        if as_json:
            show(storable(line), as_json)

    check_student(name, options, loading)
    common |= {"teacher_logits": teacher_logits, "adapter": loading.adapter, "on_step": on_step}
    with stages() as on_stage:
        report = nybble.distill(name, teacher, data, out, options, on_stage=on_stage, **common)
    conclude(report, as_json, distill_plots(report))
