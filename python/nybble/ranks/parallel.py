"""The settings that spread a model over ranks, and the jobs that they start."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from nybble import _core
from nybble._core import Error
from nybble.options import flag, option
from nybble.ranks.calls import Shared, on_ranks
from nybble.ranks.follower import follow
from nybble.ranks.job import Job
from nybble.ranks.seats import LOOPBACK, Launch, Seat

_MOST_RANKS = 1024
# By ranks and nodes, so that two models can work together. Ranks last as long as the program.
_jobs: dict[tuple[int, int], Job] = {}
_starting = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class Parallel:
    """See docs/reference/parallel.md."""

    tp: int = option(1, "Ranks that divide attention and the dense layers.")
    ep: int = option(0, "Ranks that divide a layer's experts; 0 chooses.")
    etp: int = option(0, "Ranks that divide each expert; 0 chooses.")
    dp: int = option(0, "Replicas of --tp ranks, each with its own sequences; 0 is the fewest.")
    pp: int = option(1, "Pipeline stages, which divide the layers.")
    nnodes: int = option(1, "Machines. Each runs this command, and starts its share of the ranks.")
    node_rank: int = option(0, "This machine's number, from 0.")
    nccl_init_addr: str | None = option(None, "HOST:PORT, at which node 0 waits for the others.")
    dist_timeout: int = option(int(Seat.timeout), "Seconds that ranks wait for one that is stuck.")

    @property
    def ranks(self) -> int:
        """How many the job has. Nothing is started."""
        for name, least in (("dp", 0), ("pp", 1), ("nnodes", 1), ("dist_timeout", 1)):
            if getattr(self, name) < least:
                raise Error(f"{flag(name)} must be at least {least}, not {getattr(self, name)}")
        fewest = _core.fewest_ranks(self.tp, self.ep, self.etp) * self.pp
        ranks = self.tp * self.dp * self.pp or math.lcm(fewest, self.nnodes)
        if launch := self._launch():
            if launch.size % fewest or (self.dp and launch.size != ranks):
                raise Error(
                    f"{launch.launcher} has started {launch.size} ranks, and this layout needs "
                    f"{ranks}{'' if self.dp else ' or a multiple of that'}"
                )
            return launch.size
        if ranks % fewest:
            raise Error(
                f"--dp {self.dp} makes {ranks} ranks, and the experts need a multiple of {fewest}. "
                f"One that works is --dp {fewest // (self.tp * self.pp)}"
            )
        if ranks % self.nnodes or ranks > _MOST_RANKS:
            raise Error(f"a job cannot have {ranks} ranks on {self.nnodes} nodes")
        return ranks

    def layout(self, folder: Path) -> tuple[int, int, int]:
        """tp, ep and etp for that model, with zeros chosen; or an error, if they cannot work."""
        return _core.check_layout(
            folder, self.ranks, tp=self.tp, ep=self.ep, etp=self.etp, stages=self.pp
        )

    def gather(self) -> None:
        """If other processes run this program too, meets them. Only rank 0 returns."""
        if self.nnodes > 1 or self.node_rank > 0 or self._launch():
            self._job()

    def divide(
        self, folder: Path, device: str, precision: str, threads: int
    ) -> _core.Division | None:
        """Starts the ranks for a model, unless there is only one or its layout cannot work."""
        if self.ranks == 1 and self.node_rank == 0:
            return None
        self.gather()
        tp, ep, etp = self.layout(folder)
        world = self.world(device, precision, threads)
        return on_ranks(_core.Division)(world, tp=tp, ep=ep, etp=etp, stages=self.pp)

    @contextmanager
    def team(
        self, device: str, precision: str, threads: int, *, has_data: bool
    ) -> Iterator[dict[str, Any]]:
        """Arguments for a pass over calibration data, whose sequences the ranks divide."""
        if not has_data or self.ranks == 1:
            yield {}
            return
        world = cast("Shared", self.world(device, precision, threads))
        summon = partial(world.caller.send_off, "assist_pass", world)
        job = self._job()
        try:
            yield {"ranks": world.local, "summon": summon}
        except BaseException:
            job.close()  # The others may be waiting for the pass's next order.
            raise

    def world(self, device: str, precision: str, threads: int) -> _core.Communicator:
        return self._job().world(device, precision, threads)

    def _launch(self) -> Launch | None:
        return Launch.of_this_process() if self.nnodes == 1 else None

    def _job(self) -> Job:
        with _starting:
            size = (self.ranks, self.nnodes)
            if size not in _jobs or not (_jobs[size].sound or self._launch()):
                _jobs[size] = self._start(self.ranks)
            return _jobs[size]

    def _start(self, ranks: int) -> Job:
        launch, address, timeout = self._launch(), self.nccl_init_addr, self.dist_timeout
        mpi = None
        if launch is None and address is None:
            if self.nnodes > 1 or self.node_rank > 0:
                raise Error("several nodes need --nnodes, --node-rank and --nccl-init-addr")
            seat = Seat.private(LOOPBACK, 1, timeout)
        elif launch is None:
            seat = Seat.at(str(address), self.nnodes, self.node_rank, timeout)
        elif address is not None:
            seat = Seat.at(address, launch.size, launch.rank, timeout)
        elif launch.launcher == "Slurm":
            seat = Seat.under_slurm(launch, timeout)
        else:
            seat, mpi = Seat.under_mpiexec(launch, timeout), launch.mpi()

        if seat.node > 0:
            if mpi is not None:
                host, port, token = mpi.broadcast("").split()
                seat = replace(seat, host=host, port=int(port), token=token)
            follow(seat, mpi, launched=launch is not None)
        return Job(seat, ranks, mpi)


FLAGS = tuple(setting.name for setting in fields(Parallel))
