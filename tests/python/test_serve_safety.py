"""Keys, limits, bad requests, lost clients, and steering a running server."""

import asyncio
import json
import shutil
import socket
import threading
import time
from types import SimpleNamespace

import pytest
from serving import CHAT, COMPLETIONS, lengthen, openai_client, read, running, write_adapter
from tiny import conversation

from nybble.serve import ServeOptions
from nybble.serve.adapters import Adapters
from nybble.serve.app import make_app
from nybble.serve.errors import ApiError
from nybble.serve.text import Detokenizer

HI = {"messages": conversation("hi")}
LONG = {"prompt": [40], "max_tokens": 60_000, "ignore_eos": True}
TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}


@pytest.fixture(scope="module")
def served(checkpoint):
    with running(checkpoint, max_body_bytes=1 << 20) as client:
        yield client


@pytest.fixture(scope="module")
def roomy(checkpoint, tmp_path_factory):
    """A server on which LONG lasts until something ends it."""
    folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("roomy") / "model")
    lengthen(folder)
    with running(folder, max_total_tokens=2**18) as client:
        yield client


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, b"{", "not valid JSON"),
        (CHAT, b"\xff\xfe{", "not valid JSON"),
        (CHAT, b"[" * 100_000, "nested 100000 levels deep"),
        (CHAT, [], "must be a JSON object"),
        (CHAT, {}, '"messages" must be a list'),
        (CHAT, {"messages": conversation("\ud800")}, "not valid Unicode"),
        (CHAT, {"messages": [IMAGE]}, "only text"),
        (CHAT, HI | {"temperature": float("nan")}, "temperature must be a number"),
        (CHAT, HI | {"top_p": "1"}, "top_p must be a number"),
        (CHAT, HI | {"n": 129}, "n must be a whole number from 1 to 128"),
        (CHAT, HI | {"max_tokens": 10**30}, "max_tokens must be"),
        (CHAT, HI | {"stream": "yes"}, "stream must be true or false"),
        (CHAT, HI | {"stop": [1]}, "stop must be"),
        (CHAT, HI | {"logit_bias": {"320": 1}}, "logit_bias"),
        (CHAT, HI | {"logit_bias": {"a": 1}}, "logit_bias"),
        (CHAT, HI | {"max_tokens": 2, "min_tokens": 3}, "least length"),
        (CHAT, HI | {"temprature": 0}, "temprature is not supported"),
        (CHAT, HI | {"custom_logit_processor": "code"}, "not supported"),
        (CHAT, HI | {"thinking": {"type": "auto"}}, "thinking.type must be one of"),
        (CHAT, HI | {"tools": [TOOL]}, "needs a --tool-call-parser"),
        (CHAT, HI | {"tools": [{"function": {}}]}, "name is required"),
        (CHAT, HI | {"tool_choice": TOOL}, "does not declare"),
        (CHAT, HI | {"chat_template_kwargs": {"messages": []}}, "cannot be set"),
        (CHAT, HI | {"response_format": {"type": "xml"}}, "must be one of"),
        (CHAT, HI | {"regex": "("}, "not valid"),
        (CHAT, HI | {"regex": "a", "ebnf": "b"}, "exclude each other"),
        (CHAT, HI | {"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": [1, 320]}, "token ids run from 0 to 319"),
        (COMPLETIONS, {"prompt": [[1], []]}, "prompt"),
        (COMPLETIONS, {"prompt": [1] * 2048}, "maximum context length is 2048"),
        (COMPLETIONS, {"prompt": [[1]] * 9, "n": 128}, "up to 1024 sequences"),
        (COMPLETIONS, {"prompt": "a", "best_of": 3}, "best_of"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix is not supported"),
        (COMPLETIONS, {"prompt": "a", "rid": "\ud800"}, "not valid Unicode"),
        ("/generate", {"text": "a", "input_ids": [1]}, "either text or input_ids"),
        ("/generate", {"text": ["a", "b"], "rid": ["x"]}, "1 entries for 2 prompts"),
        ("/generate", {"text": "a", "return_indexer_topk": True}, "--enable-return-indexer-topk"),
        ("/generate", {"text": "a", "return_hidden_states": True}, "not supported"),
        ("/generate", {"text": "a", "sampling_params": {"max_tokens": 1}}, "params.max_tokens"),
        ("/load_lora_adapter", {"lora_name": "a", "lora_path": "owner/name"}, "no such folder"),
        ("/load_lora_adapter", {"lora_name": "a", "lora_path": "a\0"}, "lora_path"),
        ("/unload_lora_adapter", {"lora_name": "a"}, "no adapter named"),
        ("/abort_request", {}, "give a rid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_its_cause(served, path, body, cause):
    before = served.stats()["requests"]
    assert cause in served.refusal(path, body)
    assert served.stats()["requests"] == before


def test_options_that_ask_for_nothing_are_accepted(served):
    idle = {"user": "a", "store": True, "return_hidden_states": False, "unheard_of": None}
    idle["lora_path"] = ""
    assert served.post(CHAT, **HI, **idle, max_tokens=1)["usage"]["completion_tokens"] == 1


def test_other_errors_have_openais_shape(served):
    assert "not found" in served.refusal("/v1/embeddings", {}, 404)
    assert "not allowed" in served.refusal(CHAT, None, 405)
    assert "/load_lora_adapter" in served.refusal("/update_weights_from_disk", {}, 501)
    assert "web page" in served.refusal("/flush_cache", {}, 403, {"Origin": "null"})


def test_a_large_body_is_refused_before_it_is_sent(served):
    host, port = served.url.removeprefix("http://").split(":")
    with socket.create_connection((host, port), timeout=10) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nHost: a\r\nContent-Length: 9999999\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_the_key_guards_every_route_but_health(checkpoint):
    with running(checkpoint, api_key="sesame") as served:
        routes = {(r.method, r.resource.canonical) for r in make_app(served.server).router.routes()}
        assert len(routes) > 20
        for method, path in routes:
            if method in ("GET", "POST"):
                for headers in ({}, {"Authorization": "Bearer sésame"}):
                    status, _ = served.call(path, {} if method == "POST" else None, headers)
                    assert status == (200 if path.startswith(("/health", "/ready")) else 401)
        assert [model.id for model in openai_client(served, "sesame").models.list()] == ["tiny"]
        status, info = served.call("/server_info", None, {"Authorization": "Bearer sesame"})
        assert (status, "sesame" in str(info)) == (200, False)


def test_adapters_load_only_from_the_stated_folder(checkpoint, tmp_path):
    root, outside = tmp_path / "root", write_adapter(checkpoint, tmp_path / "outside", 1)
    write_adapter(checkpoint, root / "inside", 2)
    (root / "link").symlink_to(outside)
    (root / "files").mkdir()
    (root / "files" / "adapter_config.json").symlink_to(f"{outside}/adapter_config.json")
    with running(checkpoint, adapter_root=str(root), max_loaded_loras=1) as served:
        for path in (outside, "../outside", "../absent", "link", "files"):
            body = {"lora_name": "a", "lora_path": path}
            assert "outside --adapter-root" in served.refusal("/load_lora_adapter", body, 403)
        assert served.post("/load_lora_adapter", lora_name="a", lora_path="inside")["success"]
        second = {"lora_name": "b", "lora_path": "inside"}
        assert "--max-loaded-loras" in served.refusal("/load_lora_adapter", second)


@pytest.mark.parametrize("key", [None, "sesame"])
@pytest.mark.parametrize("rooted", [False, True])
def test_off_loopback_loading_needs_the_key_and_the_folder(checkpoint, tmp_path, key, rooted):
    folder, loaded = write_adapter(checkpoint, tmp_path / "a", 1), []
    service = SimpleNamespace(load_adapter=lambda name, _: loaded.append(name))
    root = str(tmp_path) if rooted else None
    options = ServeOptions(host="0.0.0.0", api_key=key, adapter_root=root)
    adapters = Adapters(service, options, None, "tiny")
    if key and rooted:
        asyncio.run(adapters.load("a", folder))
    else:
        with pytest.raises(ApiError, match="needs --api-key and --adapter-root"):
            asyncio.run(adapters.load("a", folder))
    assert loaded == (["a"] if key and rooted else [])


def test_an_adapter_cannot_take_the_models_name(served, checkpoint, tmp_path):
    body = {"lora_name": "tiny", "lora_path": write_adapter(checkpoint, tmp_path / "a", 1)}
    assert "the model's own name" in served.refusal("/load_lora_adapter", body)


def test_a_full_queue_answers_503_at_once(checkpoint):
    with running(checkpoint, max_running_requests=1, max_queued_requests=2) as served:
        served.post("/pause_generation", mode="in_place")
        waiting = [served.open(COMPLETIONS, {"prompt": "a"}) for _ in range(3)]
        served.wait_for(waiting=3)
        assert "queue is full" in served.refusal(COMPLETIONS, {"prompt": "a"}, 503)
        served.post("/continue_generation")
        assert [read(connection)[0] for connection in waiting] == [200] * 3
        assert "the server holds 3" in served.refusal(COMPLETIONS, {"prompt": "a", "n": 4})


def test_text_that_waits_to_be_tokenized_is_bounded(checkpoint, monkeypatch):
    body = {"prompt": [1], "max_tokens": 1, "user": "a" * 900}
    with running(checkpoint, max_body_bytes=len(json.dumps(body)) + 1) as served:
        free = threading.Event()
        monkeypatch.setattr(served.server, "tokens_of", lambda prompt, _: free.wait(60) and prompt)
        held = [served.open(COMPLETIONS, body) for _ in range(16)]
        while served.server.unread_bytes < 16 * 900:
            time.sleep(0.005)
        assert "waits to be tokenized" in served.refusal(COMPLETIONS, body, 503)
        free.set()
        assert {read(connection)[0] for connection in held} == {200}


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_client_frees_its_memory(roomy, stream):
    before = roomy.stats()["aborted"]
    connection = roomy.open(COMPLETIONS, LONG | {"n": 4, "stream": stream})
    roomy.wait_for(running=4)
    connection.close()
    roomy.wait_for(running=0, waiting=0, used_tokens=0, aborted=before + 4)


def test_abort_ends_one_request_and_pause_ends_all(roomy):
    first, second = (roomy.open(COMPLETIONS, LONG | {"rid": rid, "n": 8}) for rid in "ab")
    roomy.wait_for(running=16)
    roomy.post("/pause_generation", mode="in_place")
    roomy.post("/abort_request", rid="a")
    assert {choice["finish_reason"] for choice in read(first)[1]["choices"]} == {"abort"}
    roomy.wait_for(running=8)
    roomy.post("/continue_generation")
    assert "while requests run" in roomy.refusal("/flush_cache", {})
    roomy.post("/pause_generation")
    assert {choice["finish_reason"] for choice in read(second)[1]["choices"]} == {"abort"}
    roomy.post("/continue_generation")
    roomy.wait_for(running=0, used_tokens=0)


def test_a_fault_in_one_requests_text_harms_no_other(served, monkeypatch):
    request = {"prompt": "a", "seed": 1, "max_tokens": 300, "ignore_eos": True}
    alone = served.post(COMPLETIONS, **request)["choices"]
    monkeypatch.setattr(Detokenizer, "_before_stop", lambda *_: 1 / 0)
    good = served.open(COMPLETIONS, request)
    assert "internal error" in served.refusal(COMPLETIONS, request | {"stop": "z"}, 500)
    *_, last = served.post(COMPLETIONS, **request, stop="z", stream=True)
    assert last["error"]["type"] == "server_error"
    assert read(good)[1]["choices"] == alone
