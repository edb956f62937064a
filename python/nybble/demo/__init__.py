"""The whole loop on a tiny model: pretrain, compress, SFT, GRPO, and a report."""

import json
import logging
import random
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

from nybble._core import Error, PlatformerGame
from nybble.compress.quantize import quantize
from nybble.demo import base
from nybble.demo.drafting import measure_drafts
from nybble.demo.pruning import Shrinking
from nybble.demo.recipe import FULL, QUICK, Pruning, Recipe
from nybble.demo.report import write_report
from nybble.files import StrPath, at_home
from nybble.games.platformer import Platformer, demonstrate, evaluate
from nybble.model import Model
from nybble.play.episodes import Rollout
from nybble.run import Metrics, OnStep
from nybble.seeds import derive_seed, evaluation_seeds, training_seeds
from nybble.train.prediction import PredictionOptions, train_prediction_layer
from nybble.train.rl import rl
from nybble.train.sft import sft

Watch = Callable[[str], AbstractContextManager[OnStep | None]]

_UPDATES = 20  # how many of a stage's steps are passed on to be shown
_log = logging.getLogger(__name__)


def demo(
    out: StrPath | None = None,
    *,
    full: bool = False,
    seed: int = 0,
    device: str = "auto",
    precision: str = "bf16",
    threads: int = 0,
    watch: Watch = lambda _title: nullcontext(),
    recipe: Recipe | None = None,
) -> dict[str, Any]:
    """Runs the demo into a new or empty folder, and returns what it writes to summary.json.

    `watch(title)` is entered for each stage of training, and gives the function that shows a step.
    """
    began = time.perf_counter()
    folder = _free_folder(out)
    recipe = recipe or (FULL if full else QUICK)
    placement = {"device": device, "precision": precision, "threads": threads}
    run = _Demo(folder, recipe, seed, watch, placement)
    try:
        untrained = run.load(run.write_untrained_model(), trainable=True)
    except Error:  # Such as a missing GPU. Leave the folder fit for another try.
        shutil.rmtree(folder / "runs", ignore_errors=True)
        raise
    model = run.load(run.prepare(untrained))
    run.measure("base", model)
    demonstrations = run.imitate(model)
    run.measure("sft", model)
    run.reinforce(model)
    model.use_adapter(folder / "adapter")  # The figure is that of the files as saved.
    run.measure("rl", model)

    summary = {
        "flag_rate": {stage: result["flag_rate"] for stage, result in run.results.items()},
        "logprob_gap": max(line["logprob_gap"] for line in run.curves["rl"]),
        "blind_flag_rate": _blind_flag_rates(run.task, recipe.evaluation_episodes),
        "evaluation": run.results,
        "levels": {"length": recipe.length, "difficulty": recipe.difficulty},
        "demonstrations": demonstrations,
        **run.extras,
        "seed": seed,
        "device": model.core.device,
        "seconds": round(time.perf_counter() - began, 1),
        "report": str(folder / "report.html"),
    }
    (folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    write_report(folder / "report.html", summary, run.curves, run.games)
    return summary


class _Demo:
    def __init__(
        self, folder: Path, recipe: Recipe, seed: int, watch: Watch, placement: dict[str, Any]
    ) -> None:
        self._folder, self._recipe, self._seed, self._watch = folder, recipe, seed, watch
        self._placement = placement
        self._runs = folder / "runs"
        self.task = Platformer(length=recipe.length, difficulty=recipe.difficulty)
        levels = training_seeds(recipe.random_episodes, derive_seed("corpus", seed))
        self._corpus = list(base.random_play(self.task, levels, seed))
        self._texts: list[dict[str, str]] = []
        self.curves: dict[str, list[Metrics]] = {}
        self.results: dict[str, dict[str, Any]] = {}
        self.games: dict[str, list[PlatformerGame]] = {}
        self.extras: dict[str, dict[str, Any]] = {}  # the figures of the optional stages

    def load(self, folder: Path, *, trainable: bool = False) -> Model:
        return Model(folder, trainable=trainable, **self._placement)

    def write_untrained_model(self) -> Path:
        _log.info("Training a tokenizer on %d turns of random play", len(self._corpus))
        out = self._runs / "untrained"
        base.write_untrained_model(out, self._corpus, self._recipe.experts, self._seed)
        return out

    def prepare(self, untrained: Model) -> Path:
        """Makes the checkpoint that the adapter is trained on, and returns its folder."""
        recipe, out = self._recipe, self._folder / "model"
        pretrained = self._pretrain(untrained)
        if recipe.prediction:
            pretrained = self._add_prediction_layer(pretrained, recipe.prediction)
        _log.info("Quantizing the experts to NVFP4")
        quantized = self._runs / "quantized" if recipe.pruning else out
        quantize(pretrained, quantized, **self._placement)
        self._measure_drafts("quantized", self.load(quantized))
        if recipe.pruning:
            self._shrink(quantized, out, recipe.pruning)
            self._measure_drafts("pruned", self.load(out))
        return out

    def _pretrain(self, model: Model) -> Path:
        conversations = base.conversations(self._corpus, self._seed)
        self._texts = [{"text": model.chat.render(messages)} for messages in conversations]
        options = replace(self._recipe.pretraining, seed=self._seed)
        out = self._runs / "pretraining"
        with self._stage("Pretraining every weight on random play") as on_step:
            self.curves["pretraining"] = sft(model, self._texts, out, options, on_step=on_step)
        return out / "model"

    def _add_prediction_layer(self, source: Path, options: PredictionOptions) -> Path:
        options, out = replace(options, seed=self._seed), self._runs / "prediction"
        with self._stage("Training a layer that drafts tokens (MTP)") as on_step:
            self.curves["prediction"] = train_prediction_layer(
                self.load(source), self._texts, out, options, on_step=on_step
            )
        self.extras["drafting"] = {"draft_steps": options.depth, "stages": {}}
        return out

    def _shrink(self, source: Path, out: Path, recipe: Pruning) -> None:
        _log.info("Pruning experts with REAP")
        runs = self._runs / "pruning"
        shrinking = Shrinking(source, self._texts, recipe, runs, self._seed, self._placement)
        self.extras["pruning"] = figures = shrinking.prune()
        with self._stage("Distilling the whole model into the pruned one's routers") as on_step:
            self.curves["distillation"] = shrinking.distill(out, on_step)
        kl = figures["kl"]
        kl["router_kd"] = shrinking.kl(out)
        _log.info("Held-out KL: %.3g after pruning, %.3g distilled", kl["reap"], kl["router_kd"])

    def _measure_drafts(self, stage: str, model: Model) -> None:
        if drafting := self.extras.get("drafting"):
            episodes, steps = self._recipe.evaluation_episodes, drafting["draft_steps"]
            drafting["stages"][stage] = result = measure_drafts(model, self.task, episodes, steps)
            _log.info("%s: accepts %.1f%% of its drafts", stage, 100 * result["acceptance"])

    def imitate(self, model: Model) -> dict[str, int]:
        file, episodes = self._folder / "demonstrations.jsonl", self._recipe.demonstrations
        counts = demonstrate(self.task, file, episodes=episodes, seed=self._seed)
        options = replace(self._recipe.sft, seed=self._seed)
        with self._stage(f"SFT on {episodes} demonstrations by the solver") as on_step:
            self.curves["sft"] = sft(model, file, self._runs / "sft", options, on_step=on_step)
        return counts

    def reinforce(self, model: Model) -> None:
        options = replace(self._recipe.rl, seed=self._seed)
        length = self._recipe.rl_length or self.task.length
        # A move is one token, and one ends the turn.
        task = replace(self.task, length=length, reply_tokens=2)
        with self._stage(f"GRPO with {options.samples} samples a level") as on_step:
            self.curves["rl"] = rl(model, task, self._runs / "rl", options, on_step=on_step)
        shutil.copytree(self._runs / "rl" / "adapter", self._folder / "adapter")

    def measure(self, stage: str, model: Model) -> None:
        """Whatever the demo's seed, the levels are those that `eval` plays by default."""
        episodes = self._recipe.evaluation_episodes
        rollouts: list[Rollout[PlatformerGame]] = []
        self.results[stage] = result = evaluate(model, self.task, episodes=episodes, keep=rollouts)
        self.games[stage] = [rollout.game for rollout in rollouts]
        rate = 100 * result["flag_rate"]
        _log.info("%s: reaches the flag on %.1f%% of %d held-out levels", stage, rate, episodes)
        if model.adapter:
            self._measure_drafts(stage, model)

    @contextmanager
    def _stage(self, title: str) -> Iterator[OnStep]:
        _log.info(title)
        with self._watch(title) as show:

            def on_step(line: Metrics) -> None:
                if show and (line["steps"] - line["step"]) % max(line["steps"] // _UPDATES, 1) == 0:
                    show(line)

            yield on_step


def _free_folder(out: StrPath | None) -> Path:
    if out is None:
        names = (Path("nybble-demo" + (f"-{n}" if n > 1 else "")) for n in count(1))
        return next(name for name in names if not name.exists())
    folder = at_home(out)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Error(f"{folder} is not an empty folder; remove it, or choose another --out")
    return folder


def _blind_flag_rates(task: Platformer, episodes: int) -> dict[str, float]:
    """What the held-out levels yield to players that never look."""
    chance = random.Random(derive_seed("blind"))
    levels = [task.game(seed).level for seed in evaluation_seeds(episodes)]

    def flag_rate(choices: list[str]) -> float:
        games = [PlatformerGame(level) for level in levels]
        for game in games:
            while game.step(chance.choice(choices)) is None:
                pass
        return fmean(game.outcome == "flag" for game in games)

    moves = PlatformerGame.all_moves()
    return {
        "best_constant": max(flag_rate([move]) for move in moves),
        "random": flag_rate(moves),
        "random_rightward": flag_rate([move for move in moves if move.startswith("right")]),
    }
