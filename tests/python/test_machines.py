"""The platformer on several hosts, which are namespaces, and on a real Ray cluster in one."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path

import pytest
from runs import outcome
from serving import write_glm
from tiny import ROOT, read_rows, write_rows
from typer.testing import CliRunner

import nybble
from nybble.cli.commands import app
from nybble.games.platformer import Platformer, demonstrate

sys.path.append(str(ROOT / "bench"))
from hosts import NYBBLE, Host, obstacle

pytestmark = pytest.mark.skipif(bool(obstacle()), reason=f"needs namespaces: {obstacle()}")
needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="needs nybble[ray]")

CPU = ("--device", "cpu", "--threads", 1)
CACHE = ("--max-total-tokens", 8192)
STEPS = 5

# A step does not end while a file of its number lies beside this one, which sets the tests' pace.
GAME = """\
import pathlib, time
from nybble.games.platformer import Platformer

class Held(Platformer):
    def judge(self, rollouts, how):
        while pathlib.Path(__file__).with_name(str(how.step + 1)).exists():
            time.sleep(0.02)

task = Held(length=48, reply_tokens=8)
"""

REWARDS = """\
import os, pathlib, time

def letters(completion, number, trainer_state):
    with open("workers", "a") as file:
        print(os.getpid(), os.getppid(), file=file)
    print("marking", flush=True)
    if number == 1 and not pathlib.Path("crashed").exists():
        pathlib.Path("crashed").touch()
        os._exit(1)
    if number == 2:
        raise ValueError("no good")
    if number == 3 and not pathlib.Path("hung").exists():
        pathlib.Path("hung").touch()
        time.sleep(600)
    return sum(c.isascii() and c.isalpha() for c in completion)
"""


@pytest.fixture(scope="module")
def game(tmp_path_factory):
    file = tmp_path_factory.mktemp("game") / "game.py"
    file.write_text(GAME)
    return file


@pytest.fixture
def holds(game):
    """Of steps 2 and 3, each until it is unlinked."""
    files = [game.with_name(step) for step in "23"]
    for file in files:
        file.touch()
    yield files
    for file in files:
        file.unlink(missing_ok=True)


@pytest.fixture(scope="module")
def job(checkpoint, game, tmp_path_factory):
    """The command line, from an adapter that has seen enough play for rewards to differ."""
    folder = tmp_path_factory.mktemp("platformer")
    demonstrate(Platformer(length=48), folder / "play.jsonl", episodes=4)
    model = nybble.Model(checkpoint, device="cpu", threads=1)
    targets = ("mlp", "lm_head")
    options = nybble.SftOptions(steps=40, batch_size=2, learning_rate=2e-2, rank=4, targets=targets)
    nybble.sft(model, folder / "play.jsonl", folder / "sft", options)
    size = ("--steps", STEPS, "--prompts", 1, "--samples", 4, "--learning-rate", 1e-3)
    return ("rl", checkpoint, "--adapter", folder / "sft", "--env", game, *size, *CPU, "--json")


@pytest.fixture(scope="module")
def alone(job, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    assert here(*job, "--out", out) is None
    assert sum(line["gradient_norm"] > 0 for line in read_rows(out / "metrics.jsonl")) > STEPS / 2
    return adapter(out)


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory(dir="/tmp") as home, closing(Host()) as host:
        yield host, host.start_ray(Path(home), 3)


def here(*arguments):
    """Runs a command in this process, and returns its error."""
    words = [str(word) for word in arguments if word != "--json"]
    return CliRunner().invoke(app, words).exception


def adapter(out):
    return outcome(out)["adapter/adapter_model.safetensors"]


def until(trainer, step):
    while json.loads(trainer.stdout.readline())["step"] < step:
        pass


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_trainer_outlives_a_killed_server_and_a_cut_cable(
    job, alone, holds, checkpoint, tmp_path
):
    with ExitStack() as hosts:
        hub = hosts.enter_context(closing(Host()))
        servers = [hosts.enter_context(closing(Host(hub, n, tmp_path))) for n in (1, 2, 3)]
        urls = [server.serve(checkpoint, (*CPU, *CACHE)) for server in servers]
        remote = ("--rollout-url", ",".join(urls), "--rollout-timeout", 5)
        trainer = hub.start(*NYBBLE, *job, "--out", tmp_path, *remote, stderr=subprocess.PIPE)
        until(trainer, 1)
        assert servers[2].run("ls", tmp_path).stdout == ""
        servers[0].kill("serve")
        holds[0].unlink()
        until(trainer, 2)
        servers[1].unplug()
        holds[1].unlink()
        _, errors = trainer.communicate(timeout=300)
    assert trainer.returncode == 0, errors
    assert f"{urls[0]} is out" in errors and f"{urls[1]} is out" in errors
    lines = read_rows(tmp_path / "metrics.jsonl")
    assert (lines[0]["servers"], lines[-1]["servers"]) == (3, 1)
    assert adapter(tmp_path) == alone


@needs_ray
def test_the_same_job_runs_on_ray_through_a_kill_and_a_resume(cluster, job, alone, holds, tmp_path):
    host, address = cluster
    placed = (
        "--ray",
        address,
        "--rollout-servers",
        2,
        "--rollout-flags",
        "--max-total-tokens 8192",
    )
    driver = host.start(*NYBBLE, *job, "--out", tmp_path, *placed, stderr=subprocess.PIPE)
    until(driver, 1)
    assert (len(host.processes("serve")), len(host.processes("rl"))) == (2, 2)
    victim = host.processes("serve")[0]
    os.kill(victim, signal.SIGKILL)
    holds[0].unlink()
    until(driver, 2)
    eventually(lambda: len(set(host.processes("serve")) - {victim}) == 2)
    os.kill(host.processes("rl")[0], signal.SIGTERM)
    _, errors = driver.communicate(timeout=300)
    assert driver.returncode == 143, errors
    assert "again: it ended with -9" in errors and "step 2 saved" in errors
    holds[1].unlink()
    eventually(lambda: not host.processes("serve"))

    again = host.run(*NYBBLE, "rl", "--config", tmp_path / "options.toml", "--resume")
    assert again.returncode == 0, again.stderr
    assert read_rows(tmp_path / "metrics.jsonl")[-1]["servers"] == 2
    assert adapter(tmp_path) == alone


@needs_ray
def test_reward_workers_survive_a_crash_and_a_hang(cluster, checkpoint, tmp_path, monkeypatch):
    host, address = cluster
    monkeypatch.chdir(tmp_path)
    Path("rewards.py").write_text(REWARDS)
    write_rows(Path("rows.jsonl"), [{"prompt": "go", "number": n} for n in range(4)])
    task = ("--env", "rewards.py", "--data", "rows.jsonl", "--reply-tokens", 4, "--env-timeout", 4)
    size = ("--steps", 2, "--prompts", 4, "--samples", 3)
    placed = ("--ray", address, "--reward-workers", 1, "--json")
    result = host.run(*NYBBLE, "rl", checkpoint, *task, *size, *CPU, "--out", "run", *placed)
    assert result.returncode == 0, result.stderr
    assert [line["faults"] for line in map(json.loads, result.stdout.splitlines())] == [4, 3]
    assert "ValueError: no good, at " in result.stderr and "no answer within 4 s" in result.stderr
    assert len(set(Path("workers").read_text().splitlines())) == 3


@needs_ray
def test_ray_places_a_trainers_ranks(cluster, tmp_path):
    host, address = cluster
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [n, 5, 6, 7]} for n in range(4)])
    job = ("sft", write_glm(tmp_path), "--data", rows, "--steps", 2, "--tp", 2, *CPU, "--json")
    placed = ("--ray", address, "--trainer-nodes", 2)
    result = host.run(*NYBBLE, *job, "--out", tmp_path / "there", *placed)
    assert result.returncode == 0, result.stderr
    assert [json.loads(line)["step"] for line in result.stdout.splitlines()] == [1, 2]
    assert here(*job, "--out", tmp_path / "here") is None
    assert adapter(tmp_path / "there") == adapter(tmp_path / "here")


@needs_ray
def test_a_job_that_cannot_start_says_why(cluster, job, tmp_path):
    host, address = cluster
    for flags, cause in (
        (("--rollout-servers", 3, "--ray-timeout", 1), "no room for"),
        (("--rollout-servers", 1, "--rollout-flags", "--wrong"), "rollout server 0 did not start"),
    ):
        result = host.run(*NYBBLE, *job, "--out", tmp_path, "--ray", address, *flags)
        assert (result.returncode, cause in result.stderr) == (1, True), result.stderr


def test_flags_for_ray_are_checked_before_it_is_reached(job, tmp_path):
    assert "needs --ray" in str(here(*job, "--out", tmp_path, "--rollout-servers", 1))
    flags = ("--ray", "local", "--reward-workers", 1)  # an address that is refused too
    assert "this task has none" in str(here(*job, "--out", tmp_path, *flags))
