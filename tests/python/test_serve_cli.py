"""The serve command: SGLang's launch line, and how the process ends."""

import json
import resource
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from serving import COMPLETIONS, Client, lengthen, read, write_adapter, write_glm
from typer.testing import CliRunner

from nybble.cli.commands import app
from nybble.cli.sglang_flags import translate

SGLANG = """
    --served-model-name glm --quantization modelopt_fp4 --trust-remote-code --host 127.0.0.1
    --enable-metrics --tp 1 --tp-size=1 --pp-size 1 --nnodes 1 --node-rank 0
    --nccl-init-addr unused --dist-timeout 600 --context-length 1024 --kv-cache-dtype fp8_e4m3
    --mem-fraction-static 0.8 --max-running-requests 8 --schedule-policy lpm --watchdog-timeout 99
    --speculative-algo NEXTN --speculative-num-steps 3 --speculative-eagle-topk 1
    --speculative-num-draft-tokens 4 --reasoning-parser glm45 --tool-call-parser glm47
    --enable-custom-logit-processor --attention-backend dsa --dsa-decode-backend trtllm
    --dsa-prefill-backend trtllm --dsa-paged-mqa-logits-backend torch --moe-runner-backend triton
    --fp4-gemm-backend cutlass --cuda-graph-max-bs 8 --disable-piecewise-cuda-graph
    --ep 1 --etp 1 --weight-memory 512MiB --seed 3 --precision bf16
"""
LONG = {"prompt": [40], "max_tokens": 1000, "ignore_eos": True, "n": 2}


@contextmanager
def launched(*arguments, **process_options):
    own = ("--port", 0, "--json", "--device", "cpu", "--threads", 1, "--max-total-tokens", 4096)
    command = [sys.executable, "-m", "nybble", "serve", *map(str, (*own, *arguments))]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **process_options
    ) as process:
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            yield process, Client(json.loads(line)["url"])
        finally:
            process.kill()


def test_sglangs_launch_line(tmp_path):
    glm = write_glm(tmp_path)
    first, second = (write_adapter(glm, tmp_path / name, 1) for name in "ab")
    adapters = ("--lora-paths", f"a={first}", f"b={second}", "--adapter", first)
    with launched("--model-path", glm, *adapters, *shlex.split(SGLANG)) as (process, served):
        expected = {
            "served_model_name": "glm",
            "context_length": 1024,
            "max_total_num_tokens": 4096,
            "kv_cache_dtype": "fp8_e4m3",
            "schedule_policy": "lpm",
            "speculative_num_steps": 3,
            "reasoning_parser": "glm45",
            "tool_call_parser": "glm47",
        }
        assert expected.items() <= served.get("/server_info").items()
        names = [card["id"] for card in served.get("/v1/models")["data"]]
        assert names == ["glm", "default", "a", "b"]
        assert served.post(COMPLETIONS, prompt="a")["model"] == "glm:default"
        sampling = {"max_new_tokens": 8, "ignore_eos": True}
        answer = served.post("/generate", text="a", sampling_params=sampling)
        assert answer["meta_info"]["spec_verify_ct"] > 0
        process.send_signal(signal.SIGINT)
        rest, messages = process.communicate(timeout=60)
    assert (process.returncode, rest) == (0, "")
    [ignored] = [line for line in messages.splitlines() if "Ignoring" in line]
    assert "--attention-backend --dsa-decode-backend" in ignored
    assert "--trust-remote-code" in ignored


def test_other_common_flags_are_translated_or_ignored():
    line = """--dtype float32 --chunked-prefill-size -1 --log-level info --cuda-graph-bs 1 2 4
        --enable-dp-attention --chunked-prefill-size 64 --dtype=auto"""
    kept, ignored = translate(line.split())
    assert kept == ["--precision=f32", "--chunked-prefill-size=64", "--precision=bf16"]
    assert "--chunked-prefill-size -1 (chunks change no result); --log-level (" in ignored


def test_sigterm_drains(checkpoint):
    with launched(checkpoint) as (process, served):
        assert served.url.startswith("http://127.0.0.1:")
        # Holds the server in its drain: its request is admitted, and its body is not yet whole.
        body = json.dumps({"prompt": "a", "max_tokens": 1}).encode()
        slow = served.open(COMPLETIONS, body[:1], {"Content-Length": str(len(body))})
        served.post("/pause_generation")
        pending = [served.open(COMPLETIONS, LONG | {"stream": on}) for on in (False, True)]
        served.wait_for(waiting=4)
        process.terminate()
        while served.call("/health")[0] == 200:
            time.sleep(0.005)
        assert "shutting down" in served.refusal(COMPLETIONS, LONG, 503)
        (_, whole), (_, events) = map(read, pending)
        assert whole["usage"]["completion_tokens"] == 2000
        assert [event["choices"][0]["finish_reason"] for event in events].count("length") == 2
        slow.send(body[1:])
        assert read(slow)[0] == 200
        assert process.wait(60) == 0


@pytest.mark.parametrize("by_signal", [False, True])
def test_a_drain_ends_at_its_timeout_or_a_second_signal(own_checkpoint, by_signal):
    lengthen(own_checkpoint)
    endless = {"prompt": [40], "max_tokens": 60_000, "ignore_eos": True}
    flags = ("--max-total-tokens", 2**17, "--drain-timeout", 300 if by_signal else 0.1)
    with launched(own_checkpoint, *flags) as (process, served):
        pending = [served.open(COMPLETIONS, endless | {"stream": on}) for on in (False, True)]
        served.wait_for(running=2)
        process.terminate()
        if by_signal:
            while served.call("/health")[0] == 200:
                time.sleep(0.005)
            process.send_signal(signal.SIGINT)
        (status, whole), (_, events) = map(read, pending)
        _, messages = process.communicate(timeout=60)
    assert (status, process.returncode) == (503, 0)
    assert whole["error"]["message"] == "the server is shutting down"
    assert events[-1] == whole
    assert "Aborting" in messages


def test_the_limit_on_open_files_does_not_limit_the_queue(checkpoint):
    def lower_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 256))

    with launched(checkpoint, preexec_fn=lower_limit) as (process, served):
        assert resource.prlimit(process.pid, resource.RLIMIT_NOFILE) == (256, 256)
        served.post("/pause_generation")
        waiting = [served.open(COMPLETIONS, {"prompt": "a", "max_tokens": 1}) for _ in range(64)]
        served.wait_for(waiting=64)
        served.post("/continue_generation")
        assert {read(connection)[0] for connection in waiting} == {200}


def test_the_watchdog_ends_the_process(checkpoint):
    with launched(checkpoint, "--watchdog-timeout", 0.0005) as (process, served):
        body = {"prompt": [[40 + row] * 2000 for row in range(64)]}
        assert "--watchdog-timeout" in served.refusal(COMPLETIONS, body, 500)
        assert process.wait(60) == 1


def test_with_dp_attention_tp_counts_all_ranks_as_in_sglang():
    kept, _ = translate(["--tp-size", "8", "--dp-size=4", "--enable-dp-attention"])
    assert kept == ["--tp", "8", "--dp=4", "--ep", "8", "--tp", "2"]  # The last --tp holds.


def test_the_flags_of_sglang_1_are_taken():
    line = """--tp-size 8 --attn-dp-size 4 --max-host-loras 3 --max-device-loras 2
        --cuda-graph-bs-decode 1 2 --disable-prefill-cuda-graph"""
    kept, _ = translate(line.split())
    assert " ".join(kept) == "--tp 8 --dp 4 --max-loaded-loras 3 --ep 8 --tp 2"


def test_a_taken_port_is_named_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = CliRunner().invoke(app, ["serve", "no-such-model", "--port", port])
    assert f"cannot listen on 127.0.0.1, port {port}" in str(result.exception)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tp-size 8", "One that can is --tp 2"),
        ("--nnodes 2 --pp-size 2", "--nccl-init-addr"),
        ("--speculative-eagle-topk 4", "chains"),
        ("--speculative-algo NGRAM", "only NEXTN"),
        ("--speculative-num-steps 2 --speculative-num-draft-tokens 5", "plus one"),
        ("--speculative-algo NEXTN", "MTP"),
        ("--kv-cache-dtype fp8_e5m2", "fp8_e4m3"),
        ("--dtype half", "bf16"),
        ("--weight-memory 1KB", "give at least"),
        ("--context-length 4096", "2048"),
        ("--reasoning-parser other", "no reasoning parser named"),
        ("--api-key=", "is empty"),
        ("--attention-backend", "needs a value"),
        ("--no-such-flag", "No such option"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(checkpoint, flags, cause):
    own = ["--device", "cpu", "--threads", "1", "--port", "0", "--max-total-tokens", "64"]
    result = CliRunner().invoke(app, ["serve", str(checkpoint), *own, *flags.split()])
    assert result.exit_code != 0
    assert cause in f"{result.output} {result.exception}"
