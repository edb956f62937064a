"""A step's groups of episodes: which games are drawn, and which of them are trained."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, pstdev

from nybble._core import Error
from nybble.model import Model
from nybble.play.episodes import Game, Rollout, Task
from nybble.play.rollout import Playing, failure, play
from nybble.seeds import derive_seed, shuffled, training_seeds
from nybble.train.algorithms import RlOptions

Group = list[Rollout[Game]]

_ATTEMPTS = 3  # draws in a row in which every group may fail
_FAULTS_SHOWN = 3  # kinds a step
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    rollouts: list[Rollout[Game]]  # all that were played
    groups: list[Group]  # those with at least two rewards, without their failed episodes
    trained: list[Group]

    def figures(self) -> dict[str, float]:
        good = [rollout for rollout in self.rollouts if not rollout.fault]
        return {
            "reward_std": fmean(pstdev(r.reward for r in group) for group in self.groups),
            "groups": len(self.groups),
            "flat_groups": sum(map(_is_flat, self.groups)),
            "trained_groups": len(self.trained),
            "length": fmean(len(rollout.sampled) for rollout in good),
            "longest": max(len(rollout.sampled) for rollout in good),
            "truncated": fmean(rollout.episode.truncated for rollout in good),
            "faults": len(self.rollouts) - len(good),
        }


def draw_batch(model: Model, task: Task[Game], options: RlOptions, how: Playing) -> Batch:
    """The episodes of the step after `how.step`, which depend on nothing else but the weights."""
    step, size, redraws = how.step + 1, options.samples, options.most_redraws
    rollouts: list[Rollout[Game]] = []
    groups: list[Group] = []
    for draw in range(max(1 + redraws, _ATTEMPTS)):
        seed = derive_seed("redraw", options.seed, draw) if draw else options.seed
        if rows := getattr(task, "size", 0):
            games = shuffled(rows, seed, step, options.prompts)
        else:
            games = training_seeds(options.prompts, seed, how.step * options.prompts)
        new = play(
            model,
            task,
            [game for game in games for _ in range(size)],
            temperature=options.temperature,
            top_p=options.top_p,
            thinking_tokens=options.thinking_tokens,
            max_length=options.max_length,
            seed=derive_seed("rl", seed, step),
            playing=how,
        )
        rollouts += new
        parts = ([r for r in new[at : at + size] if not r.fault] for at in range(0, len(new), size))
        groups += [group for group in parts if len(group) > 1]
        varied = [group for group in groups if not _is_flat(group)]
        if groups and (draw >= redraws or len(varied) >= options.prompts):
            break
    failed = [rollout for rollout in rollouts if rollout.fault]
    if not groups:
        raise Error(
            f"step {step} has nothing to train on: {len(failed)} of {len(rollouts)} episodes "
            f"failed, the first because {failure(failed[0])}"
        )
    _report(step, failed)
    for rollout in rollouts:
        rollout.episode.reward -= options.length_penalty(rollout.longest_reply, task.reply_tokens)
    trained = varied if redraws and varied else groups
    return Batch(rollouts, groups, trained[: options.prompts])


def _is_flat(group: Group) -> bool:
    return len({rollout.reward for rollout in group}) == 1


def _report(step: int, failed: list[Rollout[Game]]) -> None:
    kinds = defaultdict(list)
    for rollout in failed:
        kinds[rollout.fault].append(rollout)
    for alike in list(kinds.values())[:_FAULTS_SHOWN]:
        _log.warning("Step %d leaves out %d episodes: %s", step, len(alike), failure(alike[0]))
    if len(kinds) > _FAULTS_SHOWN:
        _log.warning("Step %d leaves out %d in all: see episodes.jsonl", step, len(failed))
