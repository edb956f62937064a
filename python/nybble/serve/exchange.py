"""The life of a generating request: read it, run it, and answer whole or as server-sent events."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol

from aiohttp import web

from nybble.serve.choice import Choice
from nybble.serve.dispatcher import Job
from nybble.serve.errors import ApiError, as_api_error
from nybble.serve.fields import Fields, read_fields
from nybble.serve.options import MOST_BODIES
from nybble.serve.sending import CLIENT_LOST, sending
from nybble.serve.server import SERVER, Server

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_WHOLE_HEADERS = {"Content-Type": "application/json; charset=utf-8"}
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Exchange(Protocol):
    """One request in one API's shapes. It is made in a worker thread, since that tokenizes."""

    choices: list[Choice]
    streamed: bool

    def whole(self) -> object: ...
    def events(self, index: int, choice: Choice) -> Iterable[object]: ...
    def last_events(self) -> Iterable[object]: ...


def handler(
    read: Callable[[Server, Fields], Exchange],
) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
    async def handle(request: web.Request) -> web.StreamResponse:
        server, started = request.app[SERVER], time.monotonic()
        server.dispatcher.require_room(1)
        fields, size = await read_fields(request), request.content.total_bytes
        if server.unread_bytes + size > MOST_BODIES * server.options.max_body_bytes:
            raise ApiError("too much text waits to be tokenized; try again", 503, code="queue_full")
        server.unread_bytes += size
        try:
            exchange = await asyncio.to_thread(read, server, fields)
        finally:
            server.unread_bytes -= size
        with server.dispatcher.run(exchange.choices, started, exchange.streamed) as job:
            if exchange.streamed:
                return await _stream(request, exchange, job)
            await job.wait()
        return await _whole(request, exchange)

    return handle


async def _whole(request: web.Request, exchange: Exchange) -> web.StreamResponse:
    body = await asyncio.to_thread(lambda: _encode(exchange.whole()).encode())
    response = web.StreamResponse(headers=_WHOLE_HEADERS)
    response.content_length = len(body)
    async with sending(request, response) as send:
        await send(body)
    return response


async def _stream(request: web.Request, exchange: Exchange, job: Job) -> web.StreamResponse:
    response = web.StreamResponse(headers=_STREAM_HEADERS)
    async with sending(request, response) as send:
        try:
            async for changed in job.changes():
                await send(_framed(event for one in changed for event in exchange.events(*one)))
            last = exchange.last_events()
        except CLIENT_LOST:
            raise
        except Exception as error:  # The status has gone out already.
            last = [as_api_error(error).body]
        await send(_framed(last) + b"data: [DONE]\n\n")
    return response


def _framed(events: Iterable[object]) -> bytes:
    return "".join(f"data: {_encode(event)}\n\n" for event in events).encode()
