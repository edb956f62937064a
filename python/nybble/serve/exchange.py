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
from nybble.serve.options import CLIENT_SECONDS, MOST_BODIES
from nybble.serve.server import SERVER, Server

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_NEVER_BLOCKS = 16 << 10  # bytes in a socket's buffer; asyncio pauses a writer at 64 KiB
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
        return web.json_response(text=await asyncio.to_thread(lambda: _encode(exchange.whole())))

    return handle


async def _stream(request: web.Request, exchange: Exchange, job: Job) -> web.StreamResponse:
    response = web.StreamResponse(headers=_STREAM_HEADERS)
    transport = request.transport

    async def send(events: Iterable[object], after: str = "") -> None:
        data = ("".join(f"data: {_encode(event)}\n\n" for event in events) + after).encode()
        if transport and transport.get_write_buffer_size() + len(data) > _NEVER_BLOCKS:
            await asyncio.wait_for(response.write(data), CLIENT_SECONDS)
        elif data:
            await response.write(data)

    try:
        await response.prepare(request)
        try:
            async for changed in job.changes():
                await send(event for change in changed for event in exchange.events(*change))
            last = exchange.last_events()
        except (ConnectionError, asyncio.TimeoutError):
            raise
        except Exception as error:  # The status has gone out already.
            last = [as_api_error(error).body]
        await send(last, "data: [DONE]\n\n")
        await response.write_eof()
    except (ConnectionError, asyncio.TimeoutError):
        if transport:
            transport.abort()
    return response
