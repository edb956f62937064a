"""Reinforcement learning with GRPO and its relatives."""

import logging
from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from dataclasses import fields, is_dataclass
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from nybble import _core
from nybble._core import Error
from nybble.evaluation.rewards import held_out, reward
from nybble.files import StrPath, at_home
from nybble.model import Model
from nybble.options import warn_of_idle
from nybble.play.episodes import Game, Task
from nybble.play.rollout import Playing, mean_metrics
from nybble.ranks import on_ranks
from nybble.run import OWN_METRICS, Metrics, OnStep, Run, is_due
from nybble.run.journal import Transcript, clip, shortened
from nybble.train.algorithms import RlOptions
from nybble.train.batches import Batch, draw_batch

if TYPE_CHECKING:
    from nybble.remote.rollouts import RemoteRollouts

_AVERAGED = (
    *("loss", "entropy", "kl", "gradient_norm", "clipped", "corrected"),
    *("policy_share", "kl_share", "entropy_share"),
)
_PHASES = ("rollout", "environment", "reward", "update", "eval")
_log = logging.getLogger(__name__)


def rl(
    model: Model,
    task: Task[Game],
    out: StrPath,
    options: RlOptions | None = None,
    *,
    on_step: OnStep | None = None,
) -> list[Metrics]:
    """Trains on a task, writes the run to `out` and returns its metrics.

    It starts from the model's adapter, if it has one, and leaves the model with the trained one.
    """
    options = options or RlOptions()
    return _Reinforcement(model, task, out, options).train(on_step)


class _Reinforcement:
    def __init__(self, model: Model, task: Task[Game], out: StrPath, options: RlOptions) -> None:
        if model.trainable and options.kl:
            raise Error("the KL term needs a frozen base, and this model trains every weight")
        if options.rollout_ahead and not options.rollout_url:
            raise Error("--rollout-ahead needs --rollout-url or --rollout-servers")
        if model.trainable and options.rollout_url:
            raise Error("rollout servers take only an adapter, and this model trains every weight")
        if (options.overlong_tokens or 0) > task.reply_tokens:
            raise Error(f"--overlong-tokens cannot exceed a reply's {task.reply_tokens} tokens")
        _ = model.stop_tokens  # A damaged tokenizer or template is no fault of an episode.
        self._model, self._task, self._options = model, task, options
        self._out = at_home(out).absolute()  # The user's code may change the working directory.
        self._closing = ExitStack()
        self._evaluates = options.eval_episodes != 0 and bool(
            held_out(task) if options.eval_episodes else getattr(task, "held_out", None)
        )
        if not self._evaluates:
            warn_of_idle(options, "there is no --eval-data or --eval-episodes", "eval_every")
        if not options.kl:
            warn_of_idle(options, "--kl is 0", "kl_to")
        if not options.overlong_zone(task.reply_tokens):
            warn_of_idle(options, "--overlong-tokens is 0", "overlong_penalty")
        turn_tokens = task.reply_tokens + options.thinking_tokens
        self._loss = options.loss(turn_tokens * getattr(task, "max_turns", 1))
        identity = {"command": "rl", "the kind of task": _kind(task), **_describe(task)}
        self._run = Run(model, self._out, options, identity)
        self._reference = None
        if options.kl and options.kl_to == "start" and (start := self._run.warm_start):
            if not Path(start).exists():
                raise Error(f"--kl needs {start}, the run's start: give its new place as --adapter")
            self._reference = on_ranks(_core.Adapter.load)(model.core, start)

    def train(self, on_step: OnStep | None) -> list[Metrics]:
        return self._run.train(self._options.steps, self._step, on_step, self._closing)

    @cached_property
    def _remote(self) -> "RemoteRollouts | None":
        """It is first asked for in a step, when the run holds its folder."""
        if not self._options.rollout_url:
            return None
        from nybble.remote.rollouts import RemoteRollouts  # noqa: PLC0415 (aiohttp is slow)

        remote = RemoteRollouts(self._model, self._run, self._out, self._options)
        self._closing.callback(remote.close)
        remote.start()
        return remote

    def _step(self, step: int, rate: float) -> Metrics:
        options, run, how = self._options, self._run, self._playing(step - 1)
        figures: Metrics = {}
        with run.interruptible():
            remote, draw = self._remote, partial(draw_batch, self._model, self._task, options)
            if self._evaluates and step == 1:
                with how.timing("eval"):
                    figures |= self._evaluate(0)
            batch = remote.batch(how, draw) if remote else draw(how)
            self._show(step, batch)
            means = mean_metrics(batch.rollouts)
            figures |= batch.figures()
            if remote:
                figures["adapter_version"] = batch.rollouts[0].adapter_version
                figures["servers"] = remote.servers
            own = {*figures, *_AVERAGED, *OWN_METRICS, "logprob_gap", "tokens", "updates"}
            if taken := means.keys() & own:
                raise Error(
                    f"the game's metric {min(taken)!r} has the name of one of the run's own"
                )
        if not self._evaluates:
            run.rewarded(means["reward"])
        if remote:
            remote.retire(step - 1)
        with how.timing("update"):
            figures |= self._update(batch, rate)
        if self._evaluates and is_due(step, options.eval_every, options.steps):
            with how.timing("eval"):
                figures |= self._evaluate(step)
        times = {f"{p}_seconds": round(how.seconds[p], 4) for p in _PHASES if p in how.seconds}
        return means | figures | times

    def _update(self, batch: Batch, rate: float) -> Metrics:
        """Every ratio is taken against the policy that played."""
        count = min(self._options.minibatches, len(batch.trained))
        episodes = [[rollout.episode for rollout in group] for group in batch.trained]
        parts = [
            on_ranks(_core.PolicyBatch)(
                self._run.trainer,
                episodes[start::count],
                self._loss,
                temperature=self._options.temperature,
                reference=self._reference,
            )
            for start in range(count)
        ]
        for waiting in parts[1:]:
            waiting.remember_policy()
        results = []
        for part in parts * self._options.passes:
            results.append(part.step(rate))
            self._run.note_update()
        return {name: fmean(getattr(result, name) for result in results) for name in _AVERAGED} | {
            "logprob_gap": max(result.logprob_gap for result in results),
            "tokens": sum(result.tokens for result in results[:count]),
            "updates": len(results),
        }

    def _evaluate(self, done: int) -> Metrics:
        options, how = self._options, self._playing(done)
        try:
            figures = reward(
                self._model,
                self._task,
                episodes=options.eval_episodes,
                temperature=options.temperature,
                top_p=options.top_p,
                thinking_tokens=options.thinking_tokens,
                max_length=options.max_length,
                seed=options.seed,
                playing=self._remote.playing(how) if self._remote else how,
            ).figures
        except Error as error:
            _log.warning("No evaluation after step %d: %s", done, error)
            return {}
        self._run.evaluated("eval_reward", figures["reward"], before=not done)
        name = "eval_reward" if done else "initial_eval_reward"
        ends = zip((f"{name}_low", f"{name}_high"), figures["reward_interval"] or (), strict=False)
        return {name: figures["reward"], **dict(ends)}

    def _playing(self, done: int) -> Playing:
        options = self._options
        return Playing(
            workers=options.env_workers, timeout=options.env_timeout, step=done, steps=options.steps
        )

    def _show(self, step: int, batch: Batch) -> None:
        """One group's best and worst, and every failed episode."""
        ranked = sorted(batch.trained[0], key=lambda rollout: rollout.reward)
        for one in (ranked[-1], ranked[0], *(r for r in batch.rollouts if r.fault)):
            earned, messages = None if one.fault else one.reward, shortened(one.messages)
            self._run.show(Transcript(step, earned, messages, clip(one.fault), one.adapter_version))


def _kind(task: object) -> str:
    """The class of nybble's that it is or extends. A user's own may be renamed."""
    ours = (kind.__name__ for kind in type(task).__mro__ if kind.__module__.startswith("nybble."))
    return next(ours, "Task")


def _describe(task: object) -> Mapping[str, object]:
    """What a resumed run must share: its `identity`, or the plain fields of a frozen dataclass."""
    if isinstance(identity := getattr(task, "identity", None), Mapping):
        return identity
    if not is_dataclass(task) or not isinstance(task, Hashable):
        return {}
    values = {f"the task's {field.name}": getattr(task, field.name) for field in fields(task)}
    return {
        name: str(value) if isinstance(value, PathLike) else value
        for name, value in values.items()
        if isinstance(value, str | PathLike | int | float | None)
    }
