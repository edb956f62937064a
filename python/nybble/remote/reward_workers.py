"""Reward functions in processes of their own on a Ray cluster."""

import os
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

import ray

from nybble._core import Error
from nybble.play.workers import Fault, attempt, awaited
from nybble.tasks import ChatTask

_TRIES = 2


class RewardWorker:
    """An actor. It loads the task itself, so nothing of the user's code is pickled."""

    def __init__(self, folder: str, load_task: Callable[[], ChatTask]) -> None:
        os.chdir(folder)
        self._rewards = load_task().rewards

    def ready(self) -> None:
        pass

    def call(self, index: int, keywords: dict[str, Any]) -> object:
        return attempt(lambda: awaited(self._rewards[index].function(**keywords)))


class RewardWorkers:
    """A worker has `patience` seconds to start, and then `timeout` for a call; 0 is no limit."""

    def __init__(self, names: list[str], timeout: float, patience: float) -> None:
        self._count, self._timeout, self._patience = len(names), timeout, patience
        self._idle: SimpleQueue[Any] = SimpleQueue()
        for name in names:
            self._idle.put(ray.get_actor(name))

    def take_over(self, task: ChatTask) -> None:
        for index, reward in enumerate(task.rewards):
            reward.function, reward.processes = partial(self._call, index), self._count

    def _call(self, index: int, /, **keywords: object) -> object:
        worker = self._idle.get()
        try:
            result = self._attempt(worker, index, keywords)
        finally:
            self._idle.put(worker)
        if isinstance(result, Fault):
            raise Error(result.cause)
        return result

    def _attempt(self, worker: Any, index: int, keywords: dict[str, object]) -> object:  # noqa: ANN401
        """Ray starts a worker again when it has died or been killed."""
        for _ in range(_TRIES):
            ready = worker.ready.options(max_task_retries=-1).remote()
            if not ray.wait([ready], timeout=self._patience)[0]:
                return Fault(
                    f"its worker did not start within {self._patience:g} s (--ray-timeout)"
                )
            try:
                return ray.get(worker.call.remote(index, keywords), timeout=self._timeout or None)
            except ray.exceptions.GetTimeoutError:
                ray.kill(worker, no_restart=False)
                return Fault(f"no answer within {self._timeout:g} s (--env-timeout)")
            except ray.exceptions.RayActorError:
                continue
        return Fault(f"its worker died {_TRIES} times")
