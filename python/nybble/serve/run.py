"""Runs a server until a signal comes."""

import asyncio
import gc
import logging
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

from nybble._core import Error
from nybble.model import Model
from nybble.serve.options import ServeOptions

_ECHO_SECONDS = 0.5  # A signal to all ranks comes again from the others, and counts once.
_log = logging.getLogger(__name__)


def serve(
    model: Model,
    options: ServeOptions | None = None,
    *,
    on_ready: Callable[[str], None] | None = None,
) -> None:
    """Returns after SIGTERM or SIGINT, once the requests under way have ended.

    Call it from the main thread. `on_ready` is given the URL.
    """
    _allow_connections()
    asyncio.run(_serve(model, options or ServeOptions(), on_ready))


def require_free_port(options: ServeOptions) -> None:
    """For use before a model is loaded, which can take many minutes."""
    try:
        family, *_, address = socket.getaddrinfo(options.host, options.port)[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot listen on {options.host}, port {options.port}: {error}") from error


def _allow_connections() -> None:
    """Each is an open file, and the usual limit of 1,024 is far below what the queue holds."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # Some systems refuse an unlimited number.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


async def _serve(
    model: Model, options: ServeOptions, on_ready: Callable[[str], None] | None
) -> None:
    # aiohttp takes a while to import, and no other command needs it.
    from nybble.serve.lifecycle import drain, listening  # noqa: PLC0415
    from nybble.serve.server import Server  # noqa: PLC0415

    server = Server(model, options)
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    gc.freeze()  # Keeps the collector's pauses, which stall every stream, short.
    async with listening(server) as url:
        if not options.on_loopback and not options.api_key:
            _log.warning("There is no --api-key: anyone who can reach %s can use the model", url)
        _log.info("Serving %s at %s", server.name, url)
        if on_ready:
            on_ready(url)
        await signalled.wait()
        if model.ranks is not None:
            await asyncio.sleep(_ECHO_SECONDS)
        signalled.clear()
        await drain(server, signalled)
