"""A nybble command on some node of a cluster, as the actor that holds its resources runs it."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

import ray

_SET_PARENT_DEATH_SIGNAL = 1  # of prctl


class Process:
    def __init__(self, folder: str, environment: Mapping[str, str]) -> None:
        self._folder, self._environment = folder, {**os.environ, **environment}

    def address(self) -> tuple[str, int]:
        """The node's, with a port that is free."""
        host = ray.util.get_node_ip_address()
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
            listener.bind((host, 0))
            return host, listener.getsockname()[1]

    def start(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        """On Linux, the command gets a SIGTERM if this actor dies."""
        prctl = getattr(ctypes.CDLL(None), "prctl", lambda *_: None)
        self._child = subprocess.Popen(
            [sys.executable, "-m", "nybble", *arguments],
            cwd=self._folder,
            env={**self._environment, **environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM),
        )
        self._pipes = [pipe for pipe in (self._child.stdout, self._child.stderr) if pipe]
        for pipe in self._pipes:
            os.set_blocking(pipe.fileno(), False)

    def poll(self) -> tuple[int | None, list[bytes]]:
        """The exit status, if it has ended, and what is new on its two outputs."""
        return self._child.poll(), [pipe.read() or b"" for pipe in self._pipes]

    def send(self, number: int) -> None:
        self._child.send_signal(number)
