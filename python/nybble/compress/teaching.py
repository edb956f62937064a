"""What a student learns from, and how: sequences, and a teacher that runs live or from a file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from nybble import _core
from nybble._core import Error
from nybble.compress.jobs import OnStage, begin
from nybble.data.calibration import CalibrationOptions, load_calibration
from nybble.data.rows import Data
from nybble.data.sets import Tokenization
from nybble.files import StrPath, at_home, find_checkpoint, read_object
from nybble.options import AT_ONCE, option, warn_of_idle
from nybble.placement import Placement
from nybble.ranks import on_ranks
from nybble.run.options import TrainOptions


@dataclass(frozen=True, kw_only=True)
class DistillOptions(TrainOptions):
    train: Literal["router", "lora"] = option("router", "The routers' gates, or a LoRA adapter.")
    learning_rate: float | None = option(  # type: ignore[assignment]
        None, "By default sft's for a LoRA, and in proportion to routers' size."
    )
    # Attention is seldom quantized, so a merge keeps its update.
    targets: Sequence[str] = option(("attention",), "Layers of a new adapter, as for sft.")
    steps: int | None = option(None, "Optimizer steps; by default one pass.", least=1)
    batch_size: int = option(8, "Sequences a step.", least=1, below=AT_ONCE)
    samples: int = option(2048, "Sequences to draw from the data.", least=1)
    held_out: int = option(64, "More sequences, to measure the result.", least=1)
    max_length: int = option(1024, "The most tokens in a sequence.", least=2)
    top_k: int = option(64, "Tokens kept of each distribution in --teacher-logits.", least=1)


class Lessons:
    """Sequences to train on and to hold out. Every token but a sequence's first is a target."""

    def __init__(
        self,
        folder: Path,
        data: Data | Sequence[Data],
        eval_data: Data | None,
        options: DistillOptions,
    ) -> None:
        # No seed enters the draw, so one file of the teacher's logits serves every seed.
        draw = CalibrationOptions(samples=options.samples, max_length=options.max_length)
        drawn = load_calibration(folder, data, draw, options.held_out if eval_data is None else 0)
        if eval_data is not None:
            draw = replace(draw, samples=options.held_out)
            drawn.held_out = load_calibration(folder, eval_data, draw).sequences
        if not drawn.held_out:
            raise Error("the data has one sequence, so none can be held out: add --eval-data")
        self.vocabulary = Tokenization(folder).vocabulary
        self.sources = drawn.report()
        self.digest = drawn.digest
        self.training, self.held_out = (
            [_core.Example(tokens, [True] * len(tokens)) for tokens in sequences]
            for sequences in (drawn.sequences, drawn.held_out)
        )
        self.all = self.training + self.held_out


class Teaching:
    """A teacher for the model in `student`: its checkpoint, a file of its logits, or both."""

    def __init__(
        self, student: Path, teacher: StrPath | None, logits: StrPath | None, placement: Placement
    ) -> None:
        if teacher is None and logits is None:
            raise Error("there is no teacher: give --teacher, --teacher-logits or both")
        self.logits = None if logits is None else at_home(logits)
        if teacher is None and self.logits and not self.logits.exists():
            raise Error(f"{logits}: no such file; give --teacher too, and it will be written")
        self.folder = None if teacher is None else find_checkpoint(teacher)
        self.digest: int | None = None
        if self.folder is not None:
            _require_one_vocabulary(student, self.folder)
            self.digest = _core.weights_digest(self.folder)
        self.model: _core.Model | None = None  # once it runs live
        self.top_k: int | None = None  # once it is read from a file
        self._placement = placement

    def open(
        self, lessons: Lessons, options: DistillOptions, on_stage: OnStage | None
    ) -> _core.Teacher:
        """If the file of logits is absent, the teacher writes it, and then leaves memory."""
        if self.logits is None:
            self.model = self._load()
            return on_ranks(_core.LiveTeacher)(self.model)
        if not self.logits.exists():
            advance = begin("teaching", on_stage)
            on_ranks(_core.write_top_logits)(
                self._load(),
                lessons.all,
                self.logits,
                top_k=options.top_k,
                teacher_id=self.digest or 0,
                batch_tokens=options.batch_tokens,
                on_progress=advance,
            )
        place = self._placement
        ranks = (
            place.world(place.device, place.precision, place.threads) if place.ranks > 1 else None
        )
        cached = on_ranks(_core.CachedTeacher, ranks)(
            self.logits, lessons.all, lessons.vocabulary, self.digest
        )
        self.digest, self.top_k = cached.teacher_id, cached.top_k
        if self.top_k != min(options.top_k, lessons.vocabulary):
            warn_of_idle(options, f"{self.logits} was written with {self.top_k}", "top_k")
        return cached

    def _load(self) -> _core.Model:
        if self.folder is None:
            raise Error("there is no teacher to run: give --teacher")
        return self._placement.load_core(self.folder)


def _require_one_vocabulary(student: Path, teacher: Path) -> None:
    """Models with one size of vocabulary may still number their tokens differently."""
    sizes = [Tokenization(folder).vocabulary for folder in (student, teacher)]
    if sizes[0] != sizes[1]:
        raise Error(
            f"the student's vocabulary has {sizes[0]} tokens and the teacher's has {sizes[1]}: "
            "they must have the same one"
        )
    ours, theirs = (
        read_object(folder / "tokenizer.json").get("model", {}).get("vocab")
        for folder in (student, teacher)
    )
    if ours and theirs and ours != theirs:
        raise Error(f"{student} and {teacher} have different vocabularies in tokenizer.json")
