"""Writes a reply to a client, and gives up on one that has stopped reading."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from nybble.serve.options import CLIENT_SECONDS

CLIENT_LOST = (ConnectionError, asyncio.TimeoutError)

_NEVER_BLOCKS = 16 << 10  # bytes in a socket's buffer; asyncio pauses a writer at 64 KiB
_PIECE = 64 << 10  # each has its own time limit, so that a slow reader is not taken for a lost one


@asynccontextmanager
async def sending(
    request: web.Request, response: web.StreamResponse
) -> AsyncIterator[Callable[[bytes], Awaitable[None]]]:
    """On leaving, the whole reply is with the operating system, so the process may end."""
    transport = request.transport
    if transport is None:
        raise ConnectionError

    async def send(data: bytes) -> None:
        for start in range(0, len(data), _PIECE):
            piece = data[start : start + _PIECE]
            if transport.get_write_buffer_size() + len(piece) > _NEVER_BLOCKS:
                await asyncio.wait_for(response.write(piece), CLIENT_SECONDS)
            else:
                await response.write(piece)

    try:
        await response.prepare(request)
        yield send
        await asyncio.wait_for(response.write_eof(), CLIENT_SECONDS)
        if transport.get_write_buffer_size():
            transport.set_write_buffer_limits(0)
            await asyncio.wait_for(request.writer.drain(), CLIENT_SECONDS)
            transport.set_write_buffer_limits()
    except CLIENT_LOST:
        transport.abort()
