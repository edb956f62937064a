"""--ray: a command that starts its parts on a cluster, and what its trainer there is told."""

import importlib
import json
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

import typer

from nybble._core import Error
from nybble.cli.flags import Loading
from nybble.cli.output import reserve_standard_output, standard_output
from nybble.options import Options, changed, flag, option
from nybble.play.episodes import Game, Task
from nybble.remote import PLACED
from nybble.tasks import ChatTask

RL_FLAGS = ("rollout_servers", "rollout_gpus", "rollout_flags", "reward_workers")
_ALIKE = ("device", "precision", "threads", "latent_norm_eps")  # in the trainer and its servers


@dataclass(frozen=True, kw_only=True)
class Cluster(Options):
    ray: str | None = option(None, "Run on the Ray cluster at this address, or `auto`.")
    ray_timeout: float = option(300.0, "Seconds to wait for room on the cluster.", above=0)
    trainer_nodes: int = option(1, "Equal parts of the trainer's ranks, each on one node.", least=1)
    rollout_servers: int = option(0, "Servers to start on the cluster.")
    rollout_gpus: int = option(1, "For each of them, where the job uses GPUs.")
    rollout_flags: str | None = option(None, "More flags of their `serve` command.")
    reward_workers: int = option(0, "Processes on the cluster that run the reward functions.")

    def __post_init__(self) -> None:
        super().__post_init__()
        given = changed(self, *vars(self))
        if given and not self.ray:
            raise Error(f"{flag(given[0])} needs --ray")
        if not self.rollout_servers and (idle := [n for n in given if n.startswith("rollout")]):
            raise Error(f"{flag(idle[0])} needs --rollout-servers")

    def submit(
        self, model: str, loading: Loading, load_task: Callable[[], Task[Game]] | None = None
    ) -> None:
        """With --ray, has the cluster run this same command line, and exits as that does."""
        if not self.ray or PLACED in os.environ:
            return
        if self.reward_workers and not (load_task and getattr(load_task(), "rewards", None)):
            raise Error("--reward-workers run reward functions, and this task has none")
        try:
            more = shlex.split(self.rollout_flags or "")
            importlib.import_module("ray")
        except ValueError as error:
            raise Error(f"--rollout-flags: {error}") from error
        except ImportError as error:
            raise Error("--ray needs `pip install 'nybble[ray]'`") from error
        from nybble.remote.cluster import Part, connect, has_gpus, run_job  # noqa: PLC0415

        ranks = replace(loading, nnodes=self.trainer_nodes).ranks // self.trainer_nodes
        connect(self.ray)
        reserve_standard_output()  # Ray prints its own news there, and its workers' output.
        gpus = loading.device == "cuda" or (loading.device == "auto" and has_gpus())
        threads = loading.threads or 1
        alike = [f"{flag(n)}={v}" for n in _ALIKE if (v := getattr(loading, n)) is not None]
        trainer = Part(self.trainer_nodes, threads * ranks, gpus * ranks, sys.argv[1:])
        serving = ["serve", model, *alike, *more]
        servers = Part(self.rollout_servers, threads, gpus * self.rollout_gpus, serving)
        rewards = Part(self.reward_workers)
        out = standard_output().fileno()
        raise typer.Exit(run_job(trainer, servers, rewards, load_task, self.ray_timeout, out))

    def join(self, task: Task[Game], timeout: float) -> list[str]:
        """In the trainer: gives the task its reward workers, and returns the servers' URLs."""
        placed = json.loads(os.environ[PLACED]) if self.ray else {}
        if placed.get("workers") and isinstance(task, ChatTask):
            from nybble.remote.cluster import connect  # noqa: PLC0415
            from nybble.remote.reward_workers import RewardWorkers  # noqa: PLC0415

            connect(placed["address"], placed["namespace"])
            RewardWorkers(placed["workers"], timeout, self.ray_timeout).take_over(task)
        return list(placed.get("urls", ()))
