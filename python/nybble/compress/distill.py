"""Distillation: trains a model's routers, or a LoRA, to match a teacher's distributions."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from nybble import _core
from nybble._core import Error
from nybble.compress.student import (
    ROUTERS,
    Placement,
    RouterRun,
    Stages,
    Student,
    is_unfinished,
    publish_checkpoint,
    require_free_folder,
    require_room,
    silent,
)
from nybble.compress.teaching import Lessons, Teaching
from nybble.data.sets import Data
from nybble.files import StrPath, find_adapter, find_checkpoint
from nybble.ranks import on_ranks
from nybble.reports.page import save_report
from nybble.reports.plots import Bars, Lines, Plot
from nybble.run import Metrics, OnStep, Run, TrainOptions, is_due, shuffled_batches

Trained = Literal["router", "lora"]

# Of Student.router_scale. Models' routers differ in size too much for one rate to suit them all.
_ROUTER_RATE = 0.3
_MOST_ROUTER_RATE = 1e-3

_FIGURES = ("kl", "top1_agreement", "loss")
_STAGES = ("before", "unmerged", "after")
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DistillOptions(TrainOptions):
    train: Trained = field(
        default="router", metadata={"help": "The routers' gates, or a LoRA adapter."}
    )
    learning_rate: float | None = field(  # type: ignore[assignment]
        default=None,
        metadata={"help": "By default sft's for a LoRA, and in proportion to routers' size."},
    )
    # Attention is seldom quantized, so a merge keeps its update.
    targets: tuple[str, ...] = field(
        default=("attention",), metadata={"help": "Layers of a new adapter, as for sft."}
    )
    steps: int | None = field(
        default=None, metadata={"help": "Optimizer steps; by default one pass over the samples."}
    )
    batch_size: int = 8
    samples: int = field(default=2048, metadata={"help": "Sequences to draw from the data."})
    held_out: int = field(default=64, metadata={"help": "More sequences, to measure the result."})
    max_length: int = 1024
    eval_every: int = 50
    top_k: int = field(
        default=64, metadata={"help": "Tokens kept of each distribution in --teacher-logits."}
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(0, "eval_every")
        self._require(1, "steps", "batch_size", "samples", "held_out", "top_k")
        self._require(2, "max_length")
        if self.train not in get_args(Trained):
            raise Error(f"--train must be router or lora, not {self.train}")

    def lessons(self, folder: Path, data: Data | Sequence[Data], eval_data: Data | None) -> Lessons:
        return Lessons(
            folder,
            data,
            eval_data,
            samples=self.samples,
            held_out=self.held_out,
            length=self.max_length,
        )


def distill(
    name: StrPath,
    teacher: StrPath | None,
    data: Data | Sequence[Data],
    out: StrPath,
    options: DistillOptions | None = None,
    *,
    eval_data: Data | None = None,
    teacher_logits: StrPath | None = None,
    adapter: StrPath | None = None,
    on_step: OnStep | None = None,
    stages: Stages = silent,
    **placement: Any,  # noqa: ANN401
) -> dict[str, Any]:
    """Trains the model `name` towards `teacher`, makes `out` a checkpoint and returns a report.

    With `teacher_logits`, the teacher's likeliest tokens come from that file, which is written if
    it is absent. `placement` is `Model`'s options, from `device` on.
    An unfinished run in `out` is resumed.
    """
    options, out, place = options or DistillOptions(), Path(out), Placement(**placement)
    place = place.for_two() if teacher_logits is None else place
    options = replace(options, resume=options.resume or is_unfinished(out))
    folder = find_checkpoint(name)
    start = None if adapter is None else find_adapter(adapter)
    _core.check_student(folder, trains_routers=options.train == "router")
    teaching = Teaching(folder, teacher, teacher_logits, place)
    require_free_folder(out, [folder, teaching.folder], teaching.logits, resume=options.resume)
    require_room(folder, out)
    lessons = options.lessons(folder, data, eval_data)

    job = _Distillation(name, out, options, place, lessons, teaching, stages)
    history = job.train(start, on_step)
    checkpoint = job.write_checkpoint(len(history))
    report = {
        **job.held_out_figures(history[0]),
        "train": options.train,
        "steps": len(history),
        "learning_rate": max(line["learning_rate"] for line in history),
        "tokens": sum(int(line["tokens"]) for line in history),
        "teacher": "live" if teaching.top_k is None else f"top {teaching.top_k} logits",
        "teacher_bytes": 0 if teaching.model is None else teaching.model.weight_bytes,
        "student_bytes": job.student_bytes,
        "data": lessons.sources,
        **checkpoint,
    }
    if report["after"]["kl"] > report["before"]["kl"]:
        _log.warning(
            "The held-out KL rose from %.4g to %.4g, so the result is further from the teacher "
            "than the student was. Try a lower --learning-rate, or more data.",
            report["before"]["kl"],
            report["after"]["kl"],
        )
    return save_report(out, "nybble distill", report, distill_plots(report, history))


def cache_teacher(
    name: StrPath,
    teacher: StrPath,
    data: Data | Sequence[Data],
    file: StrPath,
    options: DistillOptions | None = None,
    *,
    eval_data: Data | None = None,
    stages: Stages = silent,
    **placement: Any,  # noqa: ANN401
) -> dict[str, Any]:
    """Only writes `distill`'s file of logits. Of the student it reads the config and tokenizer."""
    options, folder = options or DistillOptions(), find_checkpoint(name)
    teaching = Teaching(folder, teacher, file, Placement(**placement))
    lessons = options.lessons(folder, data, eval_data)
    teaching.open(lessons, stages, top_k=options.top_k, batch_tokens=options.batch_tokens)
    size = Path(file).stat().st_size
    return {"file": str(file), "bytes": size, "top_k": teaching.top_k, "data": lessons.sources}


def distill_plots(report: Mapping[str, Any], history: Sequence[Metrics] = ()) -> list[Plot]:
    bars = Bars("Held-out KL", {stage: report[stage]["kl"] for stage in _STAGES if stage in report})
    held_out = [(line["step"], line["eval_kl"]) for line in history if "eval_kl" in line]
    series = {
        "training": [(line["step"], line["loss"]) for line in history],
        "held out": [(0, report["before"]["kl"]), *held_out],
    }
    return [bars, Lines("KL by step", "step", "KL", series)] if history else [bars]


class _Distillation:
    """The stages of one run. The student is in memory only while it trains."""

    def __init__(
        self,
        name: StrPath,
        out: Path,
        options: DistillOptions,
        placement: Placement,
        lessons: Lessons,
        teaching: Teaching,
        stages: Stages,
    ) -> None:
        self._name, self._folder, self._out = name, find_checkpoint(name), out
        self._options, self._placement, self._stages = options, placement, stages
        self._lessons, self._teaching = lessons, teaching
        self._teacher = teaching.open(
            lessons, stages, top_k=options.top_k, batch_tokens=options.batch_tokens
        )
        self._routers = options.train == "router"
        self._frozen_adapter: str | None = None
        self._unmerged: Metrics = {}
        self.student_bytes = 0

    def train(self, adapter: Path | None, on_step: OnStep | None) -> list[Metrics]:
        loaded = self._placement.load_beside(
            self._folder, self._teaching.model, trains_routers=self._routers
        )
        options, lessons = self._with_rate(loaded), self._lessons
        student = Student(str(self._name), self._folder, loaded, adapter)
        self.student_bytes = student.core.weight_bytes
        run = (RouterRun if self._routers else Run)(student, self._out, options, self._identity())
        steps = options.steps or math.ceil(len(lessons.training) / options.batch_size)
        batch_at = shuffled_batches(lessons.training, options.batch_size, options.seed)

        def held_out(prefix: str) -> Metrics:
            figures = self._measure(student.core, student.adapter)
            return {prefix + name: figures[name] for name in _FIGURES}

        def take_step(step: int, rate: float) -> Metrics:
            before = held_out("initial_eval_") if step == 1 else {}
            gradients = on_ranks(_core.distill_gradients)(
                run.trainer, self._teacher, batch_at(step)
            )
            figures = _core.summarize_divergences([gradients])
            line = {
                "loss": figures["kl"],
                "top1_agreement": figures["top1_agreement"],
                "tokens": figures["tokens"],
                "gradient_norm": run.trainer.update(rate),
            }
            after = held_out("eval_") if is_due(step, options.eval_every, steps) else {}
            advance(step, steps)
            return line | before | after

        with self._stages("Distilling") as advance:
            history = run.train(steps, take_step, on_step)
        if self._routers:
            self._frozen_adapter = run.warm_start
        else:
            self._unmerged = _recorded(history[-1], "eval_") or held_out("")
        return history

    def write_checkpoint(self, step: int) -> dict[str, Any]:
        if self._routers:
            routers = self._out / "checkpoints" / f"step-{step}" / ROUTERS
            write = partial(_core.replace_routers, self._folder, routers)
        else:
            adapter, threads = self._out / "adapter", self._placement.threads
            write = partial(_core.merge, self._folder, adapter, threads=threads)
        with self._stages("Writing the checkpoint") as advance:
            return publish_checkpoint(self._out, partial(write, on_progress=advance))

    def held_out_figures(self, first_step: Metrics) -> dict[str, Metrics]:
        """Those after training are of the checkpoint as it was written."""
        with self._stages("Measuring the checkpoint"):
            result = self._placement.load_beside(self._out, self._teaching.model).model
            frozen = self._frozen_adapter
            after = self._measure(
                result, on_ranks(_core.Adapter.load)(result, frozen) if frozen else None
            )
        shared = {"teacher_loss": after["reference_loss"], "tokens": after["tokens"]}
        by_stage = [_recorded(first_step, "initial_eval_"), self._unmerged, _recorded(after, "")]
        return {
            stage: figures | shared
            for stage, figures in zip(_STAGES, by_stage, strict=True)
            if figures
        }

    def _with_rate(self, student: _core.Student) -> DistillOptions:
        if self._options.learning_rate is not None:
            return self._options
        rate = TrainOptions.learning_rate
        if self._routers and (scale := student.router_scale) > 0:
            rate = min(float(f"{_ROUTER_RATE * scale:.1e}"), _MOST_ROUTER_RATE)
        return replace(self._options, learning_rate=rate)

    def _measure(self, model: _core.Model, adapter: _core.Adapter | None) -> Metrics:
        figures = on_ranks(_core.distill_loss)(
            model,
            self._teacher,
            self._lessons.held_out,
            adapter=adapter,
            batch_tokens=self._options.batch_tokens,
        )
        return _core.summarize_divergences([figures])

    def _identity(self) -> dict[str, object]:
        return {
            "command": "distill",
            "data_digest": self._lessons.digest,
            "student_digest": f"{_core.weights_digest(self._folder):016x}",
            "teacher_digest": f"{self._teaching.digest:016x}",
            "teacher_top_k": self._teaching.top_k,
        }


def _recorded(line: Metrics, prefix: str) -> Metrics:
    return {name: line[prefix + name] for name in _FIGURES if prefix + name in line}
