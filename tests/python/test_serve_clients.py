"""Clients that stall, read slowly or do not speak HTTP."""

import http.client
import json
import socket
import time
from contextlib import closing, contextmanager

import pytest
from serving import COMPLETIONS, read, running

from nybble.serve import exchange, fields, lifecycle, sending

# About 6 MB, which is more than the sockets between the two ends hold.
LARGE = {"prompt": [40] * 1600, "max_tokens": 0, "echo": True, "logprobs": 128}


@pytest.fixture(scope="module")
def served(checkpoint):
    with running(checkpoint) as client:
        yield client


def connect(served):
    host, port = served.url.removeprefix("http://").split(":")
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    connection.settimeout(60)
    connection.connect((host, int(port)))
    return connection


@contextmanager
def unread_reply(served, body):
    """Gives the reply once it has begun."""
    connection = http.client.HTTPConnection(served.url.removeprefix("http://"))
    connection.sock = connect(served)
    connection.request("POST", COMPLETIONS, json.dumps(body))
    with closing(connection):
        yield connection.getresponse()


def wait_until_idle(served):
    deadline = time.monotonic() + 60
    while served.server.answering:
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_body_that_never_comes_gets_a_408(served, monkeypatch):
    monkeypatch.setattr(fields, "CLIENT_SECONDS", 0.05)
    status, answer = read(served.open(COMPLETIONS, b"{", {"Content-Length": "9"}))
    assert (status, "did not arrive" in answer["error"]["message"]) == (408, True)


def test_a_connection_that_begins_no_request_is_closed(checkpoint, monkeypatch):
    monkeypatch.setattr(lifecycle, "IDLE_SECONDS", 0.05)
    with running(checkpoint) as served, connect(served) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\n")
        assert connection.recv(1) == b""


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_not_read_is_dropped(served, monkeypatch, stream):
    monkeypatch.setattr(sending, "CLIENT_SECONDS", 0.05)
    with unread_reply(served, LARGE | {"stream": stream}) as response:
        wait_until_idle(served)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            response.read()


def test_a_drain_waits_until_the_system_has_all_of_a_reply(served, monkeypatch):
    left, whole = [], exchange._whole

    async def spy(request, *rest):
        """The small socket buffer leaves the reply's end in this process."""
        transport = request.transport
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        response = await whole(request, *rest)
        left.append(transport.get_write_buffer_size())
        return response

    monkeypatch.setattr(exchange, "_whole", spy)
    with unread_reply(served, LARGE | {"prompt": [40] * 200}) as response:
        served.get("/health")
        assert not left
        assert len(json.load(response)["choices"][0]["logprobs"]["tokens"]) == 200
    wait_until_idle(served)
    assert left == [0]


@pytest.mark.parametrize(
    "rest",
    [
        b"X: " + b"a" * 20_000 + b"\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"Content-Encoding: gzip\r\nContent-Length: 4\r\n\r\nabcd",
    ],
    ids=["header", "chunk", "gzip"],
)
def test_malformed_http_gets_a_400_and_logs_no_traceback(served, caplog, rest):
    with connect(served) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nHost: a\r\n" + rest)
        assert connection.recv(1000).split()[1] == b"400"
    served.get("/health")
    assert not caplog.records
