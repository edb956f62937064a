"""Listening, the watchdog, and draining."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from nybble.serve.app import HEARD, make_app
from nybble.serve.errors import ApiError
from nybble.serve.options import IDLE_SECONDS
from nybble.serve.server import Server

_BACKLOG = 4096
_POLL_SECONDS = 0.02
_log = logging.getLogger(__name__)


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp answers malformed HTTP with a 400, and would log a traceback too."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


_http_log = logging.getLogger("aiohttp.server.nybble")
_http_log.addFilter(_is_our_fault)


@asynccontextmanager
async def listening(server: Server) -> AsyncIterator[str]:
    """Gives the server's URL. Leaving aborts what still runs, and stops the engine."""
    loop, options = asyncio.get_running_loop(), server.options
    runner = web.AppRunner(
        make_app(server),
        handler_cancellation=True,
        access_log=None,
        logger=_http_log,
        keepalive_timeout=IDLE_SECONDS,
        shutdown_timeout=2,
    )
    await runner.setup()
    loop.add_reader(server.service.fileno(), server.dispatcher.deliver)
    watchdog = asyncio.create_task(_watch(server))
    sweeper = asyncio.create_task(_close_silent(runner))
    try:
        await web.TCPSite(runner, options.host, options.port, backlog=_BACKLOG).start()
        host = f"[{options.host}]" if ":" in options.host else options.host
        yield f"http://{host}:{runner.addresses[0][1]}"
    finally:
        server.draining = True
        server.dispatcher.abort(error=ApiError("the server is shutting down", 503))
        await runner.cleanup()
        loop.remove_reader(server.service.fileno())
        await asyncio.to_thread(server.service.close, False)
        watchdog.cancel()
        sweeper.cancel()


async def drain(server: Server, give_up: asyncio.Event) -> None:
    """Refuses new requests, and waits for the others for up to --drain-timeout."""
    server.draining = True
    deadline = time.monotonic() + server.options.drain_timeout
    if server.answering:
        _log.info("Finishing %d requests; signal again to abort them", server.answering)
    while server.answering and time.monotonic() < deadline and not give_up.is_set():
        if server.service.stats()["paused"]:
            await asyncio.to_thread(server.service.resume)
        await asyncio.sleep(_POLL_SECONDS)
    if server.answering:
        _log.warning("Aborting %d requests", server.answering)


async def _close_silent(runner: web.AppRunner) -> None:
    """Before 3.14.4, aiohttp times a connection only once it has made a request."""
    heard = runner.app[HEARD]
    while runner.server:
        heard &= set(runner.server.connections)
        silent = set(runner.server.connections) - heard
        await asyncio.sleep(IDLE_SECONDS)
        for connection in silent - heard:
            connection.force_close()


async def _watch(server: Server) -> None:
    """A thread that hangs in a kernel cannot be stopped or joined, so the process ends."""
    limit = server.options.watchdog_timeout
    while server.service.stats()["step_seconds"] <= limit:
        await asyncio.sleep(min(limit / 2, 1))
    message = f"a step of the engine took more than {limit:g} s (--watchdog-timeout)"
    _log.error("Error: %s", message)
    server.draining = True
    server.dispatcher.abort(error=ApiError(message, 500))
    await asyncio.sleep(0.2)  # for those errors to go out
    os._exit(1)
