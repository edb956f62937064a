"""Where MPI and NCCL may be. The engine loads the first that it can."""

import os
from importlib import metadata

_MPICH, _OPEN_MPI, _NCCL = "libmpi.so.12", "libmpi.so.40", "libnccl.so.2"


def mpi_libraries(*, open_mpi: bool = False) -> list[str]:
    if open_mpi:
        return _candidates("NYBBLE_MPI_LIBRARY", ("openmpi",), _OPEN_MPI)
    return _candidates("NYBBLE_MPI_LIBRARY", ("mpich",), "libmpich.so.12", _MPICH)


def nccl_libraries() -> list[str]:
    return _candidates("NYBBLE_NCCL_LIBRARY", ("nvidia-nccl-cu13", "nvidia-nccl-cu12"), _NCCL)


def _candidates(variable: str, packages: tuple[str, ...], *names: str) -> list[str]:
    """The one that the variable names; or else those of pip's packages, and then the system's."""
    if chosen := os.environ.get(variable):
        return [chosen]
    installed = [
        str(file.locate())
        for package in packages
        for distribution in metadata.distributions(name=package)
        for file in distribution.files or ()
        if file.name in names
    ]
    return [*installed, *names]
