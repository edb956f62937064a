"""Where a process belongs in a job: by its flags, or by what a launcher has told it."""

import os
import re
import secrets
import socket
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from nybble import _core
from nybble._core import Error
from nybble.ranks.libraries import mpi_libraries

LOOPBACK = "127.0.0.1"
_TOKEN = "NYBBLE_JOB_TOKEN"
_OWNER = "NYBBLE_LAUNCHED_PROCESS"
# Each launcher's variables for the rank, the ranks, and the ranks on this machine. Slurm's come
# last, since mpiexec may itself use srun.
_LAUNCHERS = {
    "Open MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    "MPICH": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    "Slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES"),
    "mpiexec": ("PMI_RANK", "PMI_SIZE", "PMI_SIZE"),  # one that does not say where its ranks are
}


@dataclass(frozen=True)
class Launch:
    """What mpiexec or srun says of a process that it has started."""

    launcher: str
    rank: int
    size: int
    one_machine: bool

    @staticmethod
    def of_this_process() -> "Launch | None":
        for launcher, names in _LAUNCHERS.items():
            if all(os.environ.get(name, "").isdecimal() for name in names):
                rank, size, local = (int(os.environ[name]) for name in names)
                # A rank's own children inherit the variables, and are no ranks.
                if size > 1 and os.environ.setdefault(_OWNER, str(os.getpid())) == str(os.getpid()):
                    one_machine = local == {"Slurm": 1, "mpiexec": 0}.get(launcher, size)
                    return Launch(launcher, rank, size, one_machine)
                return None
        return None

    def mpi(self) -> _core.Mpi:
        return _core.Mpi.launched(mpi_libraries(open_mpi=self.launcher == "Open MPI"))


@dataclass(frozen=True)
class Seat:
    """A node starts its own ranks. Under a launcher, each process is a node with one."""

    host: str  # rank 0's
    port: int
    nodes: int = 1
    node: int = 0
    timeout: float = 300
    place: int = 0
    token: str = ""

    @staticmethod
    def at(address: str, nodes: int, node: int, timeout: float, place: int = 0) -> "Seat":
        match = re.fullmatch(r"(?:tcp://)?\[?(.+?)\]?:(\d{1,5})", address)
        if not match or not 0 < int(match[2]) < 2**16:
            raise Error(f"--nccl-init-addr takes rank 0's HOST:PORT, not '{address}'")
        if not 0 <= node < nodes:
            raise Error(f"--node-rank must be below --nnodes ({nodes}), and is {node}")
        return Seat(
            match[1], int(match[2]), nodes, node, timeout, place, os.environ.get(_TOKEN, "")
        )

    @staticmethod
    def private(host: str, nodes: int, timeout: float) -> "Seat":
        """Rank 0's, on any free port, for ranks that can be told a secret."""
        return Seat(host, 0, nodes, 0, timeout, token=secrets.token_hex(16))

    @staticmethod
    def under_mpiexec(launch: Launch, timeout: float) -> "Seat":
        host = LOOPBACK if launch.one_machine else socket.gethostname()
        return replace(Seat.private(host, launch.size, timeout), node=launch.rank)

    @staticmethod
    def under_slurm(launch: Launch, timeout: float) -> "Seat":
        """On the step's first node, and a port that follows from the job's and step's numbers."""
        job, step = (int(os.environ.get(f"SLURM_{name}_ID", 0)) for name in ("JOB", "STEP"))
        host = LOOPBACK if launch.one_machine else _first_host(os.environ["SLURM_STEP_NODELIST"])
        seat = Seat.at(
            f"{host}:{20000 + (job * 16 + step) % 10000}", launch.size, launch.rank, timeout
        )
        return replace(seat, token=seat.token or f"{job}.{step}")

    def core(self) -> _core.Seat:
        return _core.Seat(
            self.host,
            self.port,
            nodes=self.nodes,
            node=self.node,
            place=self.place,
            token=self.token,
            build=_core.__version__,
        )

    def start_neighbours(self, ranks: int) -> list["subprocess.Popen[bytes]"]:
        """The node's other ranks, in a job of `ranks`. Their output joins standard error."""
        command = [sys.executable, "-m", "nybble.ranks", "--nnodes", str(self.nodes)]
        command += ["--node-rank", str(self.node), "--dist-timeout", str(self.timeout)]
        command += ["--nccl-init-addr", f"[{self.host}]:{self.port}"]
        environment = os.environ | {_TOKEN: self.token, "PYTHONSAFEPATH": "1"}
        environment["PYTHONPATH"] = os.pathsep.join(
            str(Path(entry).resolve()) for entry in sys.path
        )
        return [
            subprocess.Popen(
                [*command, "--place", str(place)],
                stdin=subprocess.DEVNULL,
                stdout=2,
                env=environment,
            )
            for place in range(1, ranks // self.nodes)
        ]


def _first_host(hosts: str) -> str:
    """Of a list such as gpu[03-06,09],login2."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]
