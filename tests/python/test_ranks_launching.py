"""The ways in which a job starts, and in which it ends."""

import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
from several import CPU, GPU, ROWS, finish, free_port, lines_of, mpiexec, start, start_python
from tiny import read_rows, write_rows
from typer.testing import CliRunner

from nybble import Error
from nybble.cli.commands import app
from nybble.ranks import Parallel
from nybble.ranks.seats import Launch, Seat

DEVICES = [pytest.param(CPU, id="cpu"), pytest.param(("--device", "cuda"), id="cuda", marks=GPU)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    file = tmp_path_factory.mktemp("rows") / "rows.jsonl"
    return write_rows(file, [{"input_ids": row} for row in ROWS])


@pytest.fixture(scope="module", params=DEVICES)
def score(request, divisible, data):
    return "score", divisible, "--data", data, "--json", "--tp", 2, *request.param


@pytest.fixture(scope="module")
def expected(score):
    lines = lines_of(start(*score))
    assert len(lines) == len(ROWS)
    return lines


def test_under_mpiexec(score, expected):
    assert lines_of(start(*score, launcher=mpiexec(2))) == expected


def test_mpiexec_exits_as_the_command_does(divisible):
    process = start("score", divisible, "--data", "absent.jsonl", *CPU, launcher=mpiexec(2))
    assert finish(process) == (1, [], "Error: absent.jsonl: no such file\n")


@pytest.mark.parametrize("status", [0, 3])
def test_rank_0_outlives_the_others_under_mpiexec(divisible, status):
    program = f"""if True:
        import atexit, sys, time
        atexit.register(print, '"the last word"')  # Both run once the job has ended.
        atexit.register(time.sleep, 1)
        import nybble
        model = nybble.Model(sys.argv[1], device="cpu", threads=1, tp=2)
        sys.exit({status})
    """
    process = start_python("-c", program, divisible, launcher=mpiexec(4))
    assert finish(process) == (status, ["the last word"], "")


def test_a_plan_is_printed_once_under_mpiexec(divisible):
    assert len(lines_of(start("plan", divisible, "--json", launcher=mpiexec(2)))) == 1


def test_on_two_nodes(score, expected):
    nodes = ("--nnodes", 2, "--nccl-init-addr", f"127.0.0.1:{free_port()}")
    second = start(*score, *nodes, "--node-rank", 1)
    assert lines_of(start(*score, *nodes)) == expected
    assert lines_of(second) == []


def test_with_slurm_s_variables(score, expected):
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
    step["SLURM_JOB_ID"] = str(os.getpid())
    tasks = [start(*score, environment=step | {"SLURM_PROCID": rank}) for rank in "01"]
    assert list(map(lines_of, tasks)) == [expected, []]


def test_slurm_s_first_node_is_rank_0_s(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NODELIST", "gpu[03-06,09]-ib,spare")
    assert Seat.under_slurm(Launch("Slurm", 5, 16, one_machine=False), 1).host == "gpu03-ib"


def test_the_number_of_ranks():
    layouts = [{}, {"ep": 8}, {"tp": 4, "ep": 4, "etp": 2}, {"tp": 2, "dp": 3}, {"tp": 2, "pp": 2}]
    assert [Parallel(**layout).ranks for layout in layouts] == [1, 8, 8, 6, 4]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp 3", "One that can is --tp 1"),
        ("--ep 4 --dp 3", "One that works is --dp 4"),
        ("--tp 2 --nnodes 2", "--nccl-init-addr"),
        ("--nnodes 2 --node-rank 2 --nccl-init-addr 127.0.0.1:9", "below --nnodes"),
    ],
)
def test_what_cannot_work_is_refused(divisible, data, flags, message):
    result = CliRunner().invoke(app, ["score", str(divisible), "--data", str(data), *flags.split()])
    assert isinstance(result.exception, Error)
    assert message in str(result.exception)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve MIXTURE --port 0 --ep 2 --speculative-algo NEXTN", "data-parallel replicas"),
        ("serve DENSE --port 0 --speculative-algo NEXTN", "DENSE has no prediction"),
        ("serve MIXTURE --port 0 --speculative-num-steps 9", "--speculative-num-steps"),
        ("serve MIXTURE --port 0 --context-length 1025", "the model's 1024 tokens"),
        ("serve MIXTURE --port 0 --mem-fraction-static 1", "--mem-fraction-static"),
        ("eval MIXTURE --task loops --ep 2 --against DENSE", "DENSE: the layout"),
    ],
)
def test_refusals_come_before_any_weight(
    divisible, checkpoint, tmp_path, monkeypatch, line, message
):
    monkeypatch.chdir(tmp_path)
    for name, source in (("MIXTURE", divisible), ("DENSE", checkpoint)):
        shutil.copytree(source, name, ignore=shutil.ignore_patterns("*.safetensors"))
    result = CliRunner().invoke(app, [*line.split(), *CPU])
    assert isinstance(result.exception, Error)
    assert message in str(result.exception)


def test_a_missing_library_is_named_with_its_extra(divisible, data):
    absent = {"NYBBLE_MPI_LIBRARY": "libabsent.so"}
    process = start("score", divisible, "--data", data, "--tp", 2, *CPU, environment=absent)
    status, _, messages = finish(process)
    assert status == 1
    assert messages.count("nybble[mpi]") == 1


def test_an_error_on_one_node_ends_both_and_names_its_rank(divisible, data):
    score = ("score", divisible, "--data", data, "--tp", 2, *CPU)
    nodes = ("--nnodes", 2, "--nccl-init-addr", f"127.0.0.1:{free_port()}")
    absent = {"NYBBLE_MPI_LIBRARY": "libabsent.so"}
    for node in (
        start(*score, *nodes),
        start(*score, *nodes, "--node-rank", 1, environment=absent),
    ):
        status, _, messages = finish(node)
        assert status == 1
        assert re.search(r"Error: rank 1 .* failed: .*libabsent", messages)


class Training:
    """A run of two ranks that lasts until something ends it."""

    def __init__(self, model, data, out, device):
        self._command = ("sft", model, "--data", data, "--out", out, "--rank", 4, *device, "--json")
        self.metrics = out / "metrics.jsonl"
        self.start("--tp", 2)

    def start(self, *flags):
        """Returns once it has taken three steps."""
        endless = ("--steps", 10**6, "--save-every", 2, "--dist-timeout", 15)
        self.process = start(*self._command, *endless, *flags)
        for _ in range(3):
            assert self.process.stdout.readline(), finish(self.process)
        pid = self.process.pid
        self.ranks = [pid, int(Path(f"/proc/{pid}/task/{pid}/children").read_text())]

    def end(self, rank, number):
        os.kill(self.ranks[rank], number)
        began = time.monotonic()
        _, messages = self.process.communicate(timeout=240)
        return self.process.returncode, messages, time.monotonic() - began


@pytest.fixture(params=DEVICES)
def training(request, divisible, data, tmp_path):
    training = Training(divisible, data, tmp_path / "run", request.param)
    yield training
    training.process.kill()


def test_a_dead_rank_ends_the_job_and_the_run_resumes_until_any_rank_is_stopped(training):
    status, messages, seconds = training.end(1, signal.SIGKILL)
    assert status == 1
    assert re.findall(r"Error: rank (\d) \(process (\d+) .* has died", messages) == [
        ("1", str(training.ranks[1]))
    ]
    assert seconds < 10

    training.start("--ep", 2, "--resume")
    status, messages, _ = training.end(1, signal.SIGTERM)
    assert status == 128 + signal.SIGTERM, messages
    steps = [line["step"] for line in read_rows(training.metrics)]
    assert steps == list(range(1, len(steps) + 1))
    assert len(steps) > 4
    assert (training.metrics.parent / "checkpoints" / f"step-{steps[-1]}").exists()


def test_the_others_end_with_rank_0(training):
    _, messages, seconds = training.end(0, signal.SIGKILL)
    assert re.search(r"Error: rank 0 .* has died", messages)
    assert seconds < 10


def test_a_frozen_rank_ends_the_job_in_time(training):
    status, messages, seconds = training.end(1, signal.SIGSTOP)
    assert status == 1
    assert re.search(r"Error: rank 1 .* has not answered for 15 s", messages)
    assert seconds < 25
