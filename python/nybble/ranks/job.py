"""Rank 0 of a job: it starts the others, connects them, and hears of their faults."""

import atexit
import logging
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import cast

from nybble import _core
from nybble.ranks.calls import Caller, Shared
from nybble.ranks.member import Member
from nybble.ranks.seats import Seat

_POLL_SECONDS = 0.1
_SECONDS_TO_EXIT = 5
_log = logging.getLogger("nybble")

# Called from another thread with a job's fault, whatever the program is doing.
fault_handlers: list[Callable[[str], None]] = []


class Job:
    def __init__(self, seat: Seat, size: int, mpi: _core.Mpi | None = None) -> None:
        crew = self._crew = _core.Crew.lead(seat.core(), size, seat.timeout)
        seat = replace(seat, port=crew.port)
        if mpi is not None:
            mpi.broadcast(f"{seat.host} {seat.port} {seat.token}")
        self.size = size
        self._member = Member(crew, mpi)
        self._shared_member = Shared(Caller(self._member), 0, self._member)
        self._worlds: dict[tuple[str, str, int], _core.Communicator] = {}
        self._processes = seat.start_neighbours(size)
        self._owner = os.getpid()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()
        atexit.register(self.close)
        while not crew.assembled(_POLL_SECONDS):
            for rank, process in enumerate(self._processes, 1):
                if process.poll() is not None:
                    crew.fail_job(f"rank {rank} (process {process.pid}) has died as it started")

    @property
    def sound(self) -> bool:
        return self._watcher.is_alive() and self._crew.fault is None and self._owner == os.getpid()

    def world(self, device: str, precision: str, threads: int) -> _core.Communicator:
        """The ranks' devices, connected. Models with the same settings share them."""
        key = (device, precision, threads)
        if key not in self._worlds:
            world = self._worlds[key] = cast("Member", self._shared_member).connect(*key)
            if world.device == "cuda" and world.sharers > 1:
                _log.warning(
                    "%d ranks share one GPU. That gives the right results, and is slow.",
                    world.sharers,
                )
        return self._worlds[key]

    def close(self) -> None:
        if self._owner != os.getpid():
            return  # This is a fork.
        self._crew.close()
        self._watcher.join()
        self._member.leave()
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_EXIT)
            process.kill()

    def _watch(self) -> None:
        if name := self._crew.await_stop():
            _log.warning("Stopping, since %s was told to", name)
            os.kill(os.getpid(), signal.SIGTERM)
        while self._crew.await_stop():
            pass
        if (fault := self._crew.fault) is not None:
            for process in self._processes:
                process.kill()
            for handler in fault_handlers:
                handler(fault)
