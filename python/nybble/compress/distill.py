"""Distillation: trains a model's routers, or a LoRA, to match a teacher's distributions."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nybble import _core
from nybble.compress.jobs import OnStage, begin
from nybble.compress.student import (
    ROUTERS,
    RouterRun,
    Student,
    is_unfinished,
    publish_checkpoint,
    require_free_folder,
    require_room,
)
from nybble.compress.teaching import DistillOptions, Lessons, Teaching
from nybble.data.rows import Data
from nybble.files import StrPath, at_home, find_adapter, find_checkpoint
from nybble.options import warn_of_idle
from nybble.placement import Placement
from nybble.ranks import on_ranks
from nybble.reports.page import save_report
from nybble.reports.plots import Bars, Lines, Plot
from nybble.run import Metrics, OnStep, Run, TrainOptions, is_due, shuffled_batches

# Of Student.router_scale. Models' routers differ in size too much for one rate to suit them all.
_ROUTER_RATE = 0.3
_MOST_ROUTER_RATE = 1e-3

_FIGURES = ("kl", "top1_agreement", "loss")
_STAGES = ("before", "unmerged", "after")
_log = logging.getLogger(__name__)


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
    on_stage: OnStage | None = None,
    **placement: Any,  # noqa: ANN401
) -> dict[str, Any]:
    """Trains the model `name` towards `teacher`, makes `out` a checkpoint and returns a report.

    With `teacher_logits`, the teacher's likeliest tokens come from that file, which is written if
    it is absent. `placement` is `Model`'s options. An unfinished run in `out` is resumed.
    """
    options, out, place = options or DistillOptions(), at_home(out), Placement(**placement)
    place = place.for_two() if teacher_logits is None else place
    options = replace(options, resume=options.resume or is_unfinished(out))
    if teacher_logits is None:
        warn_of_idle(options, "there is no --teacher-logits", "top_k")
    if options.train == "router":
        options.warn_of_unused_shape("only --train lora makes an adapter")
    lessons = Lessons(find_checkpoint(name, weights=False), data, eval_data, options)
    start = None if adapter is None else find_adapter(adapter)
    folder = find_checkpoint(name)
    _core.check_student(folder, trains_routers=options.train == "router")
    teaching = Teaching(folder, teacher, teacher_logits, place)
    require_free_folder(out, [folder, teaching.folder], teaching.logits, resume=options.resume)
    require_room(folder, out)

    job = _Distillation(name, out, options, place, lessons, teaching, on_stage)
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
    on_stage: OnStage | None = None,
    **placement: Any,  # noqa: ANN401
) -> dict[str, Any]:
    """Only writes `distill`'s file of logits. Of the student it reads the config and tokenizer."""
    options, folder = options or DistillOptions(), find_checkpoint(name, weights=False)
    lessons = Lessons(folder, data, eval_data, options)
    teaching = Teaching(folder, teacher, file, Placement(**placement))
    teaching.open(lessons, options, on_stage)
    size = at_home(file).stat().st_size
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
        on_stage: OnStage | None,
    ) -> None:
        self._name, self._folder, self._out = name, find_checkpoint(name), out
        self._options, self._placement, self._on_stage = options, placement, on_stage
        self._lessons, self._teaching = lessons, teaching
        self._teacher = teaching.open(lessons, options, on_stage)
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

        advance = begin("distilling", self._on_stage)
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
        advance = begin("writing", self._on_stage)
        return publish_checkpoint(self._out, partial(write, on_progress=advance))

    def held_out_figures(self, first_step: Metrics) -> dict[str, Metrics]:
        """Those after training are of the checkpoint as it was written."""
        begin("evaluating", self._on_stage)
        result = self._placement.load_beside(self._out, self._teaching.model).model
        frozen = self._frozen_adapter
        adapter = on_ranks(_core.Adapter.load)(result, frozen) if frozen else None
        after = self._measure(result, adapter)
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
