"""`rl` with --rollout-url, against servers in this process."""

import shutil
import socket
import threading
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest
from runs import RL, Letters, outcome
from serving import running, write_adapter, write_glm
from sglang_like import sglang_like
from tiny import read_rows

import nybble
from nybble import ChatTask, Error, RlOptions, _core
from nybble.play.rollout import Playing
from nybble.train.batches import draw_batch

AHEAD = replace(RL, rollout_ahead=True)


@pytest.fixture(scope="module")
def local(checkpoint, tmp_path_factory):
    """The run that shares its device."""
    out = tmp_path_factory.mktemp("local")
    nybble.rl(nybble.Model(checkpoint, device="cpu", threads=1), Letters(), out, RL)
    return comparable(out)


@pytest.fixture
def serve(load):
    with ExitStack() as servers:
        yield lambda *folder, **options: servers.enter_context(running(load(*folder), **options))


@pytest.fixture
def train(load, tmp_path):
    def run(servers, options=RL, out="run", on_step=None, task=None, **changes):
        urls = tuple(getattr(server, "url", server) for server in servers)
        options = replace(options, rollout_url=urls, **changes)
        return nybble.rl(load(), task or Letters(), tmp_path / out, options, on_step=on_step)

    return run


@pytest.fixture
def silent_url():
    """A port of this test's own that refuses connections."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{holder.getsockname()[1]}"


def comparable(out):
    found = outcome(out)
    for line in found["metrics"]:
        line.pop("servers", None)
        line.pop("adapter_version", None)
    return found


def adapters(server):
    return [card["id"] for card in server.get("/v1/models")["data"][1:]]


def after(step, action):
    return lambda line: action() if line["step"] == step else None


def stop():
    raise Error("stopped by the test")


def test_servers_give_the_bits_of_a_local_run_and_hold_one_version(serve, train, local, tmp_path):
    servers, held = [serve(), serve()], []
    lines = train(servers, on_step=lambda _: held.append([adapters(one) for one in servers]))
    assert comparable(tmp_path / "run") == local
    assert [line["adapter_version"] for line in lines] == [0, 1, 2, 3, 4, 5]
    assert {(line["servers"], line["logprob_gap"]) for line in lines} == {(2, 0)}
    for version, ([first], [second]) in enumerate(held):
        assert first == second and first.endswith(f"-version-{version}")
    assert [adapters(server) for server in servers] == [[], []]
    assert [server.stats()["requests"] for server in servers] == [1 + 6 * 4] * 2
    assert [file.name for file in tmp_path.glob("run/rollouts/*")] == ["id"]


def test_dialogues_thinking_and_evaluation_run_on_the_servers(serve, load, tmp_path):
    class Twice:
        def reset(self, seed):
            return f"say {seed % 5}"

        def step(self, reply):
            return "again", len(reply), False

    (tmp_path / "glm").mkdir()
    glm = write_glm(tmp_path / "glm")
    task = ChatTask(environment=Twice, reply_tokens=3, max_turns=2)
    options = replace(RL, steps=2, thinking_tokens=2, top_p=0.9, temperature=0.7, eval_episodes=2)
    options = replace(options, shared_outer=True)
    nybble.rl(load(glm), task, tmp_path / "local", options)
    model = load(glm)
    nybble.rl(model, task, tmp_path / "run", replace(options, rollout_url=(serve(glm).url,)))
    assert comparable(tmp_path / "run") == comparable(tmp_path / "local")
    assert "eval_reward" in read_rows(tmp_path / "run" / "metrics.jsonl")[-1]
    assert "engine" not in vars(model)


def test_a_trainer_of_two_ranks_sends_its_whole_adapter(load, tmp_path):
    glm = write_glm(tmp_path)
    with running(load(glm, precision="f32")) as server:
        options = replace(RL, steps=3, rollout_url=(server.url,))
        lines = nybble.rl(load(glm, precision="f32", tp=2), Letters(), tmp_path / "run", options)
    assert all(line["gradient_norm"] > 0 and line["logprob_gap"] < 1e-4 for line in lines)


def test_a_step_ahead_is_played_by_the_version_before_and_corrected(serve, train, load, tmp_path):
    server, run = serve(), tmp_path / "run"
    keep = after(2, lambda: shutil.copytree(run / "adapter", tmp_path / "second"))
    lines = train([server], AHEAD, on_step=keep)
    assert [line["adapter_version"] for line in lines] == [0, 0, 1, 2, 3, 4]
    tags = {(row["step"], row["adapter_version"]) for row in read_rows(run / "episodes.jsonl")}
    assert tags == {(line["step"], line["adapter_version"]) for line in lines}
    assert lines[0]["logprob_gap"] == 0 < min(line["logprob_gap"] for line in lines[1:])

    again = draw_batch(load(adapter=tmp_path / "second"), Letters(), RL, Playing(step=3))
    best = max(again.trained[0], key=lambda rollout: rollout.reward)
    assert lines[3]["reward"] == sum(r.reward for r in again.rollouts) / len(again.rollouts)
    assert read_rows(run / "episodes.jsonl")[6]["reward"] == best.reward

    plain = train([server], AHEAD, "plain", steps=2, correction="none")
    assert plain[0]["gradient_norm"] == lines[0]["gradient_norm"]
    assert plain[1]["reward"] == lines[1]["reward"]
    assert plain[1]["gradient_norm"] != lines[1]["gradient_norm"]


def test_the_next_step_is_played_while_this_one_is_not_over(serve, train):
    second_played = threading.Event()

    def reward(completion, trainer_state):
        if trainer_state.global_step == 1:
            second_played.set()
        return len(completion)

    task, seen = ChatTask(data=[{"prompt": "go"}], rewards=reward, reply_tokens=3), []
    wait = after(1, lambda: seen.append(second_played.wait(60)))
    train([serve()], AHEAD, task=task, steps=2, on_step=wait)
    assert seen == [True]


def test_a_run_that_is_ahead_resumes_bit_for_bit_on_other_servers(serve, train, tmp_path):
    options = replace(AHEAD, eval_episodes=2, eval_every=2)
    train([serve()], options, "whole")
    with pytest.raises(Error, match="stopped by the test"):
        train([serve()], options, on_step=after(3, stop))
    train([serve()], options, resume=True)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("fault", ["gone", "stuck", "restarted"])
def test_a_lost_servers_work_goes_to_the_other(fault, serve, train, load, local, tmp_path, caplog):
    with ExitStack() as lifetime:
        victim = lifetime.enter_context(running(load()))
        action, cause = {
            "gone": (lifetime.close, ""),
            "stuck": (lambda: victim.post("/pause_generation", mode="in_place"), "no token within"),
            "restarted": (
                lambda: victim.post("/unload_lora_adapter", lora_name=adapters(victim)[0]),
                None,
            ),
        }[fault]
        lines = train([victim, serve()], on_step=after(2, action), rollout_timeout=3)
    assert comparable(tmp_path / "run") == local
    assert lines[2]["servers"] == (2 if cause is None else 1)
    assert cause is None or f"{victim.url} is out: {cause}" in caplog.text


def test_the_only_server_may_come_back(serve, train, load, local, tmp_path, caplog):
    with ExitStack() as lifetime:
        first = lifetime.enter_context(running(load()))

        def revive():
            deadline = time.monotonic() + 60
            while "is out" not in caplog.text and time.monotonic() < deadline:
                time.sleep(0.05)
            serve(port=int(first.url.rpartition(":")[2]))

        revival = threading.Thread(target=revive)
        train([first], on_step=after(2, lambda: (lifetime.close(), revival.start())))
        revival.join()
    assert comparable(tmp_path / "run") == local
    assert f"{first.url} is out" in caplog.text


def test_with_no_server_left_the_run_saves_and_resumes(serve, train, load, local, tmp_path):
    with ExitStack() as lifetime:
        only = lifetime.enter_context(running(load()))
        with pytest.raises(Error, match=f"no rollout server can be used:\n  {only.url}"):
            train([only], on_step=after(3, lifetime.close), rollout_timeout=3)
    assert [file.name for file in tmp_path.glob("run/checkpoints/*")] == ["step-3"]
    train([serve()], resume=True)
    assert comparable(tmp_path / "run") == local


def test_what_a_killed_trainer_left_is_unloaded_and_no_more(serve, train, checkpoint, tmp_path):
    other = write_adapter(checkpoint, tmp_path / "other", 1)
    server, names = serve(lora_paths=(f"default={other}",)), []
    train([server], steps=2, on_step=after(2, lambda: names.extend(adapters(server)[1:])))
    for version in (2, 7):  # The first has the name of the version that plays next.
        server.post("/load_lora_adapter", lora_name=f"{names[0][:-1]}{version}", lora_path=other)
    assert train([server], steps=3, resume=True)[-1]["logprob_gap"] == 0
    assert adapters(server) == ["default"]


def test_a_server_that_is_down_at_the_start_is_left_out(serve, train, silent_url, caplog):
    assert train([silent_url, serve()], steps=1)[0]["servers"] == 1
    assert f"{silent_url} is out" in caplog.text


def test_another_model_is_refused(serve, train, own_checkpoint, tmp_path):
    assert train([serve(own_checkpoint)], out="copy", steps=1)
    (own_checkpoint / "model.safetensors").unlink()
    _core.write_random_checkpoint(own_checkpoint, seed=2)
    other = serve(own_checkpoint)
    for servers in ([other], [serve(), other]):
        with pytest.raises(Error, match=f"{other.url}.*serves another model"):
            train(servers)
    with sglang_like(other, tmp_path) as url, pytest.raises(Error, match="of a fixed text"):
        train([url])
    assert other.stats()["generated_tokens"] == 1


def test_a_key_comes_from_the_environment(serve, train, monkeypatch, tmp_path):
    server = serve(api_key="open sesame")
    monkeypatch.delenv("NYBBLE_API_KEY", raising=False)
    with pytest.raises(Error, match="NYBBLE_API_KEY"):
        train([server])
    monkeypatch.setenv("NYBBLE_API_KEY", "open sesame")
    assert train([server.url + "/v1/"], steps=1)
    assert not any(b"sesame" in f.read_bytes() for f in (tmp_path / "run").glob("*.*"))


def test_a_request_that_no_server_takes_ends_the_run(serve, train):
    task = ChatTask(data=[{"prompt": "go"}], rewards=lambda completion: 1, reply_tokens=100)
    with pytest.raises(Error, match=r"keep failing.*maximum context length is 64"):
        train([serve(context_length=64)], task=task)


@pytest.mark.parametrize("older", [False, True])
def test_sglangs_routes_carry_the_adapter_whole(older, serve, train, tmp_path):
    server = serve()
    with sglang_like(server, tmp_path, older=older) as url:
        lines = train([url], steps=3)
    assert [line["logprob_gap"] for line in lines] == [0, 0, 0]
    assert all(line["gradient_norm"] > 0 for line in lines)
    assert adapters(server) == []


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rollout_url": ("host:30000",)}, "such as http://"),
        ({"rollout_url": ("http://a:b@host",)}, "such as http://"),
        ({"rollout_url": ("http://host:port",)}, "such as http://"),
        ({"rollout_url": "http://host"}, "a list"),
        ({"rollout_timeout": 0}, "--rollout-timeout"),
        ({"rollout_ahead": True, "env_workers": 0}, "main thread"),
    ],
)
def test_a_bad_setting_is_named(settings, cause):
    with pytest.raises(Error, match=cause):
        RlOptions(**settings)


def test_running_ahead_needs_servers(train):
    with pytest.raises(Error, match="--rollout-ahead needs"):
        train([], AHEAD)


def upload(server, parts, key=None):
    body = b"".join(
        b'--edge\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n' % (name.encode(), data)
        for name, data in parts.items()
    )
    headers = {"Content-Type": "multipart/form-data; boundary=edge"}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    return server.call("/upload_lora_adapter", body + b"--edge--\r\n", headers)


def test_an_upload_is_loaded_or_refused_and_leaves_no_file(serve, checkpoint, tmp_path):
    folder, root = tmp_path / "adapter", tmp_path / "root"
    write_adapter(checkpoint, folder, 1)
    root.mkdir()
    server = serve(adapter_root=str(root), lora_paths=(f"disk={folder}",), max_body_bytes=1000)
    parts = {"lora_name": b"sent", **{file.name: file.read_bytes() for file in folder.iterdir()}}
    for bad, cause in (
        ({"lora_name": b"sent"}, "with the parts"),
        (parts | {"../escape": b""}, "with the parts"),
        (parts | {"lora_name": b"\xff"}, "Unicode"),
        (parts | {"adapter_model.safetensors": b"torn"}, "adapter_model.safetensors"),
    ):
        status, answer = upload(server, bad)
        assert status == 400 and cause in answer["error_message"]
    assert server.call("/upload_lora_adapter", {})[0] == 400
    assert adapters(server) == ["disk"]

    assert upload(server, parts)[0] == 200
    request = {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 4, "temperature": 0}}
    sent, disk, base = (
        server.post("/generate", **request, lora_path=name)["output_ids"]
        for name in ("sent", "disk", None)
    )
    assert sent == disk != base
    assert list(root.iterdir()) == []

    server.server.adapters._options = replace(server.server.options, host="a.public.name")
    assert upload(server, parts)[0] == 403
