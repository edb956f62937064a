"""Places a job's trainer, rollout servers and reward workers on a Ray cluster, and follows it."""

import json
import logging
import os
import secrets
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nybble._core import Error
from nybble.remote import PLACED
from nybble.remote.process import Process
from nybble.remote.reward_workers import RewardWorker

_POLL_SECONDS = 0.1
_RESTARTS = 3  # of each server
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Part:
    """Some like parts of a job, and what each takes."""

    count: int
    cpus: int = 1
    gpus: int = 0
    arguments: Sequence[str] = ()


def connect(address: str, namespace: str | None = None) -> None:
    """Never starts a cluster, and leaves SIGTERM to the run."""
    if address == "local":
        raise Error("--ray takes a running cluster's address, or auto: see `ray start`")
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, namespace=namespace, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise Error(f"--ray {address}: {error}") from error
    signal.signal(signal.SIGTERM, handler)


def has_gpus() -> bool:
    return "GPU" in ray.cluster_resources()


def run_job(
    trainer: Part,
    servers: Part,
    rewards: Part,
    load_task: object,
    patience: float,
    out: int,
) -> int:
    """Returns the trainer's exit status. All that was placed ends with this process."""
    place = _reserve([trainer, servers, rewards], patience)
    folder, key = str(Path.cwd()), os.environ.get("NYBBLE_API_KEY") or secrets.token_hex(16)
    nodes = [
        _Command(f"trainer node {index}", place(Process)(folder, {"NYBBLE_API_KEY": key}))
        for index in range(trainer.count)
    ]
    fleet = [
        _Command(f"rollout server {index}", place(Process)(folder, {"NYBBLE_API_KEY": key}))
        for index in range(servers.count)
    ]
    names = [f"rewards-{index}" for index in range(rewards.count)]
    workers = [place(RewardWorker, name=n, max_restarts=-1)(folder, load_task) for n in names]
    try:
        urls = _start_servers(fleet, servers.arguments)
        ray.get([worker.ready.remote() for worker in workers])
        context = ray.get_runtime_context()
        placed = {"urls": urls, "workers": names, "namespace": context.namespace}
        placed |= {"address": context.gcs_address}
        told = {PLACED: json.dumps(placed), "NYBBLE_JOB_TOKEN": secrets.token_hex(16)}
        meeting = _joined(*ray.get(nodes[0].actor.address.remote()))
        joining = ["--nnodes", str(len(nodes)), "--nccl-init-addr", meeting, "--node-rank"]
        for index, node in enumerate(nodes):
            node.start([*trainer.arguments, *([*joining, str(index)] if nodes[1:] else [])], told)
    except ray.exceptions.RayError as error:
        raise Error(f"the job could not start on the cluster: {error}") from error
    return _follow(nodes, fleet, out)


def _reserve(parts: Sequence[Part], patience: float) -> Callable[..., Callable[..., Any]]:
    """Takes room for all or for none. Each call of the result gives the next place to a class."""
    bundles = [{"CPU": p.cpus, "GPU": p.gpus} for p in parts for _ in range(p.count)]
    group = ray.util.placement_group([{k: float(v) for k, v in b.items() if v} for b in bundles])
    if not group.wait(patience):
        free = {name: ray.available_resources().get(name, 0) for name in ("CPU", "GPU")}
        raise Error(f"within {patience:g} s (--ray-timeout), no room for {bundles}; {free} is free")
    places = enumerate(bundles)

    def place(kind: type, **options: Any) -> Any:  # noqa: ANN401
        index, bundle = next(places)
        where = PlacementGroupSchedulingStrategy(group, index)
        room = {"num_cpus": bundle["CPU"], "num_gpus": bundle["GPU"], "scheduling_strategy": where}
        return ray.remote(kind).options(**room, **options).remote

    return place


class _Command:
    def __init__(self, name: str, actor: Any) -> None:  # noqa: ANN401
        self.name, self.actor, self.starts = name, actor, 0
        self.status: int | None = None

    def start(self, arguments: Sequence[str], environment: dict[str, str]) -> None:
        self.again = partial(self.actor.start.remote, arguments, environment)
        self.restart()

    def restart(self) -> None:
        self.again()
        self.status, self.starts, self._poll = None, self.starts + 1, self.actor.poll.remote()

    def output(self) -> bytes:
        """What is new on standard output; standard error is passed on. It waits for no node."""
        if self.status is not None or not ray.wait([self._poll], timeout=0)[0]:
            return b""
        try:
            self.status, (output, errors) = ray.get(self._poll)
        except ray.exceptions.RayError as error:
            _log.warning("Lost %s: %s", self.name, str(error).partition("\n")[0])
            self.status, self.starts, output, errors = 1, _RESTARTS + 1, b"", b""
        self._poll = self.actor.poll.remote()
        os.write(sys.stderr.fileno(), errors)
        return bytes(output)


def _joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _start_servers(fleet: list[_Command], arguments: Sequence[str]) -> list[str]:
    """Returns once each has printed its address."""
    addresses = ray.get([server.actor.address.remote() for server in fleet])
    for server, (host, port) in zip(fleet, addresses, strict=True):
        server.start([*arguments, "--json", "--host", host, "--port", str(port)], {})
    waiting = fleet
    while waiting := [server for server in waiting if not server.output()]:
        if failed := [server for server in waiting if server.status is not None]:
            raise Error(f"{failed[0].name} did not start")
        time.sleep(_POLL_SECONDS)
    return [f"http://{_joined(*address)}" for address in addresses]


def _follow(nodes: list[_Command], fleet: list[_Command], out: int) -> int:
    """The first node leads the others, and is the one that saves when it gets a signal."""
    leader, signals = nodes[0], list[int]()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    while leader.status is None:
        while signals:
            leader.actor.send.remote(signals.pop())
        for node in nodes:
            os.write(out, node.output())
        for server in fleet:
            server.output()
            if server.status is not None and server.starts <= _RESTARTS:
                _log.warning("Starting %s again: it ended with %d", server.name, server.status)
                server.restart()
        time.sleep(_POLL_SECONDS)
    return leader.status if leader.status >= 0 else 128 - leader.status
