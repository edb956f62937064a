"""What every rank has: its line to the others, and its devices."""

import functools
from operator import attrgetter

from nybble import _core
from nybble.ranks.libraries import mpi_libraries, nccl_libraries


class Member:
    def __init__(self, crew: _core.Crew, mpi: _core.Mpi | None) -> None:
        self.crew, self.mpi = crew, mpi
        self._worlds: list[_core.Communicator] = []

    def connect(self, device: str, precision: str, threads: int) -> _core.Communicator:
        world = _core.connect(
            self.crew,
            device=device,
            precision=precision,
            threads=threads,
            mpi_libraries=mpi_libraries(),
            nccl_libraries=nccl_libraries(),
            launched=self.mpi,
        )
        self._worlds.append(world)
        return world

    def surplus(self) -> int:
        """Bytes sent less bytes received. Between calls, all ranks' add up to zero."""
        return sum(world.sent_bytes - world.received_bytes for world in self._worlds)

    def leave(self) -> None:
        if self.mpi is not None and self.crew.fault is None:
            self.mpi.finalize()
            self.mpi = None


def find_callable(name: str, arguments: list[object]) -> "functools.partial[object]":
    """`Adapter.load` is the engine's; `.score` and `:model` are the first argument's method and
    attribute."""
    if name[0] == ":":
        return functools.partial(getattr, arguments[0], name[1:])
    if name[0] == ".":
        return functools.partial(getattr(arguments[0], name[1:]), *arguments[1:])
    return functools.partial(attrgetter(name)(_core), *arguments)
