"""Any task's mean reward on games that training does not see."""

import logging

from nybble._core import Error, Mean
from nybble.evaluation.results import Evaluation, summarized
from nybble.model import Model
from nybble.options import require_number
from nybble.play.episodes import Game, Task
from nybble.play.rollout import Playing, failure, mean_metrics, play
from nybble.seeds import derive_seed, evaluation_seeds

_EPISODES = 200
_log = logging.getLogger(__name__)


def reward(
    model: Model,
    task: Task[Game],
    *,
    episodes: int | None = None,
    temperature: float = 1.0,
    top_p: float = 1.0,
    thinking_tokens: int = 0,
    max_length: int | None = None,
    seed: int = 0,
    playing: Playing | None = None,
) -> Evaluation:
    """Plays each row of the task's `eval_data` once, or else games of held-out seeds."""
    if episodes is not None:
        require_number("episodes", episodes, least=1)
    task = held_out(task)
    size = getattr(task, "size", 0)
    seeds = list(range(size))[:episodes] or evaluation_seeds(episodes or _EPISODES, seed)
    rollouts = play(
        model,
        task,
        seeds,
        temperature=temperature,
        top_p=top_p,
        thinking_tokens=thinking_tokens,
        max_length=max_length,
        seed=derive_seed("evaluate", seed),
        playing=playing or Playing(),
    )
    good = {game: r for game, r in zip(seeds, rollouts, strict=True) if not r.fault}
    if failed := [rollout for rollout in rollouts if rollout.fault]:
        report = f"{len(failed)} of {len(seeds)} held-out episodes failed: {failure(failed[0])}"
        if not good:
            raise Error(report)
        _log.warning("%s", report)
    items = [{"reward": r.reward, "messages": r.messages, **r.metrics} for r in good.values()]
    mean = Mean([rollout.reward for rollout in good.values()], [1] * len(good))
    others = mean_metrics(rollouts) | {"episodes": len(good), "faults": len(failed)}
    return summarized({"reward": mean}, others, items, (getattr(task, "identity", None), [*good]))


def held_out(task: Task[Game]) -> Task[Game]:
    other: Task[Game] | None = getattr(task, "held_out", None)
    if other is None and getattr(task, "size", 0) > 0:
        raise Error("the task's prompts are all for training: give --eval-data")
    return other or task
