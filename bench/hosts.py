"""Several hosts on one Linux machine, each with a network, mounts and processes of its own.

They reach only each other. It takes util-linux and iproute2, and user namespaces in place of root.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

NYBBLE = (sys.executable, "-m", "nybble")
_UNSHARE = ("unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
_OWN_USERS = ("--user", "--map-root-user")


def obstacle() -> str:
    """Why hosts cannot be made here, or nothing."""
    trial = [*_UNSHARE, *_OWN_USERS, "ip", "link", "add", "type", "veth"]
    try:
        result = subprocess.run(trial, capture_output=True, text=True, check=False)
    except OSError as error:
        return str(error)
    return result.stderr.strip() or "unshare failed" if result.returncode else ""


class Host:
    """The first has no `hub`. Each of the others has a cable to it, and cannot see `hidden`."""

    def __init__(
        self, hub: "Host | None" = None, number: int = 0, hidden: Path | None = None
    ) -> None:
        self.address = f"10.77.{number}.2"
        self.environment = {**os.environ, "NYBBLE_API_KEY": "between these hosts"}
        self._started: list[subprocess.Popen[str]] = []
        make = [*hub._enter("--user"), *_UNSHARE] if hub else [*_UNSHARE, *_OWN_USERS]
        # It reads its input, and so ends with the process that made it.
        self._holder = subprocess.Popen(
            [*make, "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        if not self._holder.stdout or not self._holder.stdout.readline():
            raise OSError("could not make namespaces")
        self._ip("link set lo up")
        if hub:
            cable = ["link", "add", f"to{number}", "type", "veth", "peer", "name", "eth0", "netns"]
            subprocess.run(
                [*hub._enter("--user", "--net"), "ip", *cable, str(self._holder.pid)], check=True
            )
            hub._ip(f"address add 10.77.{number}.1/30 dev to{number}", f"link set to{number} up")
            self._ip(f"address add {self.address}/30 dev eth0", "link set eth0 up")
        with NamedTemporaryFile("w") as lookups:  # There is no name server to ask.
            print("hosts: files", file=lookups, flush=True)
            self.run("mount", "--bind", lookups.name, "/etc/nsswitch.conf").check_returncode()
        if hidden:
            self.run("mount", "-t", "tmpfs", "none", hidden).check_returncode()

    def start(self, *command: object, **options: Any) -> "subprocess.Popen[str]":  # noqa: ANN401
        processes = f"--pid=/proc/{self._holder.pid}/ns/pid_for_children"
        enter = self._enter("--user", "--net", "--mount", processes)
        options = {"stdout": subprocess.PIPE, "text": True, "env": self.environment, **options}
        within = ["env", "--chdir", str(Path.cwd()), *map(str, command)]
        self._started.append(subprocess.Popen([*enter, *within], **options))
        return self._started[-1]

    def run(self, *command: object) -> "subprocess.CompletedProcess[str]":
        process = self.start(*command, stderr=subprocess.PIPE)
        output, errors = process.communicate(timeout=600)
        return subprocess.CompletedProcess(process.args, process.returncode, output, errors)

    def serve(self, model: Path, flags: Sequence[object]) -> str:
        """Starts a server, and returns its URL."""
        server = self.start(*NYBBLE, "serve", model, "--host", self.address, "--json", *flags)
        return str(json.loads(server.stdout.readline() if server.stdout else "")["url"])

    def processes(self, command: str) -> list[int]:
        """Those of this host that run a command of nybble, the oldest first."""
        own, found = Path(f"/proc/{self._holder.pid}/ns/net").readlink(), []
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (folder / "ns/net").readlink() == own:
                    words = (folder / "cmdline").read_text().split("\0")
                    if words[1:4] == [*NYBBLE[1:], command]:
                        began = int((folder / "stat").read_text().rpartition(")")[2].split()[19])
                        found.append((began, int(folder.name)))
        return [number for _, number in sorted(found)]

    def kill(self, command: str) -> None:
        os.kill(self.processes(command)[0], signal.SIGKILL)

    def unplug(self) -> None:
        self._ip("link set eth0 down")

    def start_ray(self, home: Path, cpus: int) -> str:
        """Starts a cluster of one node, and returns its address. Keep `home` short.

        Ray finds its address by a route to a public one, unless it is kept to loopback. Even with
        no usage statistics it asks the clouds' metadata services, unless it finds a cluster's file.
        """
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.environment |= {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_worker_niceness": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        head = ["--head", "--node-ip-address=127.0.0.1"]
        quiet = ["--include-dashboard=false", "--disable-usage-stats"]
        size = [f"--num-cpus={cpus}", "--num-gpus=0", "--object-store-memory=100000000"]
        ray = [sys.executable, "-m", "ray.scripts.scripts"]
        for port in (6379, 6380, 6381):  # Ray gives its node 30 s, which a busy machine may exceed.
            if self.start(*ray, "start", *head, f"--port={port}", *quiet, *size).wait(300) == 0:
                return f"127.0.0.1:{port}"
        raise OSError("Ray did not start")

    def close(self) -> None:
        """Kills all that runs on it."""
        for process in (self._holder, *self._started):
            process.kill()
            with process:
                pass

    def _enter(self, *kinds: str) -> list[str]:
        return ["nsenter", f"--target={self._holder.pid}", "--preserve-credentials", *kinds]

    def _ip(self, *commands: str) -> None:
        for command in commands:
            self.run("ip", *command.split()).check_returncode()
