"""Rollout servers as one sampler. A lost server's work goes to the others, and it may return."""

import asyncio
import logging
import os
import threading
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from nybble import _core
from nybble._core import Error
from nybble.remote.connection import Connection, Expected, Unsuitable

_T = TypeVar("_T")

_RETRY_SECONDS = 0.5
_MOST_DOUBLINGS = 10
_SPARE_TRIES = 2  # of a bundle, beyond one for each server
_FAREWELL_SECONDS = 5
_log = logging.getLogger(__name__)


class Fleet:
    """It works on a thread of its own, which users' asynchronous rewards cannot hold up."""

    def __init__(self, urls: Sequence[str], timeout: float, expected: Expected) -> None:
        self._urls = list(dict.fromkeys(url.rstrip("/").removesuffix("/v1") for url in urls))
        self._timeout, self._expected = timeout, expected
        self._connections: dict[str, Connection] = {}  # each server's last that was admitted
        self._causes: dict[str, Error] = {}  # why a server is out
        self._started = self._closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._submitting = threading.Lock()
        self._thread.start()

    @property
    def live(self) -> list[Connection]:
        known = (self._connections.get(url) for url in self._urls)
        return [server for server in known if server and not server.lost.done()]

    def start(self) -> None:
        """Asks every server once. One that is unsuitable is an error; one that is down is not."""
        self._wait(self._start())

    def generate(self, batch: _core.Round, places: Sequence[float], adapter: Path) -> None:
        """Calls must not overlap, since a server holds one adapter of a run at a time."""
        self._wait(self._generate(batch, places, adapter))

    def close(self) -> None:
        """Unloads the run's adapter. A call that is under way on another thread fails."""
        with self._submitting:
            self._closed = True
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _wait(self, work: Coroutine[Any, Any, _T]) -> _T:
        with self._submitting:
            if self._closed:
                work.close()
                raise Error("the run has ended")
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        return future.result()

    async def _start(self) -> None:
        key = os.environ.get("NYBBLE_API_KEY")
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            # SGLang closes an idle connection after 5 s.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        )
        self._keepers = [asyncio.create_task(self._keep(url)) for url in self._urls]
        while len(self._causes) + len(self.live) < len(self._urls):
            await asyncio.sleep(0.01)
        await self._available()
        for url, cause in self._causes.items():
            if isinstance(cause, Unsuitable):
                raise Error(f"the rollout server {url} is refused: {cause}")
        self._started = True

    async def _keep(self, url: str) -> None:
        """While others can work, each loss doubles the time that a server stays out."""
        losses = 0
        while True:
            server = Connection(self._session, url, self._timeout)
            if await server.attempt(server.admit(self._expected)):
                if self._causes.pop(url, None):
                    _log.info("The rollout server %s has joined", url)
                self._connections[url], losses = server, losses + 1
                await server.attempt(server.watch())
            cause = server.lost.result()
            news = type(cause) is not type(self._causes.get(url))
            if news and (self._started or not isinstance(cause, Unsuitable)):
                _log.warning("The rollout server %s is out: %s", url, cause)
            self._causes[url] = cause
            for _ in range(2 ** min(losses, _MOST_DOUBLINGS)):
                await asyncio.sleep(_RETRY_SECONDS)
                if not self.live:
                    break

    async def _available(self) -> list[Connection]:
        deadline = self._loop.time() + self._timeout
        while not (servers := self.live):
            refused = any(isinstance(cause, Unsuitable) for cause in self._causes.values())
            if self._loop.time() > deadline or (refused and not self._started):
                causes = "".join(f"\n  {url}: {cause}" for url, cause in self._causes.items())
                raise Error(f"no rollout server can be used:{causes}")
            await asyncio.sleep(0.05)
        return servers

    async def _generate(self, batch: _core.Round, places: Sequence[float], adapter: Path) -> None:
        async def deliver(bundle: _core.Bundle, server: Connection, tries: int) -> None:
            if await server.attempt(server.generate(batch, bundle, adapter)):
                return
            if not tries:
                raise Error(f"rollouts keep failing, last on {server.url}: {server.lost.result()}")
            others = await self._available()
            await send(batch.redeal(bundle, len(others)), others, tries - 1)

        async def send(bundles: list[_core.Bundle], servers: list[Connection], tries: int) -> None:
            tasks = [asyncio.create_task(deliver(p, servers[p.server], tries)) for p in bundles]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

        servers = await self._available()
        await send(batch.deal(places, len(servers)), servers, len(self._urls) + _SPARE_TRIES)

    async def _close(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        unloads = (server.unload() for server in self._connections.values())
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(
                asyncio.gather(*unloads, return_exceptions=True), _FAREWELL_SECONDS
            )
        await self._session.close()
