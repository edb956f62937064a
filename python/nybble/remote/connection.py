"""One rollout server, from its admission to its first failure."""

import asyncio
import base64
import json
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any

import aiohttp

from nybble import _core
from nybble._core import Error
from nybble.files import ADAPTER_FILES

_BUNDLES_AT_ONCE = 8
_LOAD_RATE = 10e6  # bytes a second: the slowest that a server may take an adapter in
_BLOCK = 3 << 20  # which base64 does not pad


class Unsuitable(Error):
    """Waiting will not mend it."""


@dataclass(frozen=True)
class Expected:
    """What a server must have, and how the names of this run's adapters begin."""

    digest: str
    probe: _core.Probe
    prefix: str


class Connection:
    """Every failure is an `Error`. `timeout` is how long the server may show no progress."""

    def __init__(self, session: aiohttp.ClientSession, url: str, timeout: float) -> None:
        self.url, self._session, self._timeout = url, session, timeout
        self.lost: asyncio.Future[Error] = asyncio.get_running_loop().create_future()  # the cause
        self._native = False  # nybble's server, and not SGLang
        self._prefix = self._adapter = ""
        self._publishing, self._slots = asyncio.Lock(), asyncio.Semaphore(_BUNDLES_AT_ONCE)
        self._generating = 0

    async def admit(self, expected: Expected) -> None:
        info = await self._get("/model_info")
        self._native, self._prefix = "checkpoint_digest" in info, expected.prefix
        if self._native and info["checkpoint_digest"] != expected.digest:
            difference = "its config or its weights differ from the trainer's"
        else:
            reply = await self._call("/generate", expected.probe.body())  # So its engine works.
            difference = "" if self._native else expected.probe.difference(reply)
        if difference:
            raise Unsuitable(f"it serves another model, {info.get('model_path')}: {difference}")

    async def watch(self) -> None:
        """Ends only by failing. A long reply is no fault while the engine works."""
        seen, since = None, time.monotonic()
        while True:
            await asyncio.sleep(min(self._timeout / 4, 5))
            if not self._native:  # SGLang judges its own progress, and answers 503 without any.
                await self._call("/health_generate" if self._generating else "/model_info")
                continue
            steps = [part["steps"] for part in (await self._get("/server_info"))["internal_states"]]
            if steps != seen or not self._generating:
                seen, since = steps, time.monotonic()
            elif time.monotonic() > since + self._timeout:
                raise Error(f"no token within {self._timeout:g} s (--rollout-timeout)")

    async def attempt(self, work: Coroutine[Any, Any, None]) -> bool:
        """Whether `work` succeeded. Its failure loses the server, and any loss ends it at once."""
        task = asyncio.create_task(work)
        awaited: list[asyncio.Future[Any]] = [task, self.lost]
        try:
            await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
        if task.done() and (error := task.exception()) and not self.lost.done():
            # Anything may answer at an address.
            self.lost.set_result(error if isinstance(error, Error) else Error(repr(error)))
        return task.done() and not task.exception()

    async def generate(self, batch: _core.Round, bundle: _core.Bundle, adapter: Path) -> None:
        name = self._prefix + adapter.name
        async with self._publishing:
            if name != self._adapter:
                await self.unload()  # first, so that the server never holds two
                await (self._upload if self._native else self._send_tensors)(name, adapter)
                self._adapter = name
        async with self._slots:
            self._generating += 1
            try:
                body = batch.body(bundle, name, raw_seed=self._native)
                batch.receive(bundle, await self._call("/generate", body, None))
            finally:
                self._generating -= 1

    async def unload(self) -> None:
        """Every version of this run, with those that a killed trainer left."""
        self._adapter = ""
        for card in (await self._get("/v1/models")).get("data", ()):
            if card["id"].startswith(self._prefix):
                await self._call("/unload_lora_adapter", json.dumps({"lora_name": card["id"]}))

    async def _upload(self, name: str, adapter: Path) -> None:
        with ExitStack() as files:
            form = aiohttp.FormData({"lora_name": name})
            for file in ADAPTER_FILES:
                form.add_field(file, files.enter_context((adapter / file).open("rb")))
            await self._call("/upload_lora_adapter", form, self._time_to_load(adapter))

    async def _send_tensors(self, name: str, adapter: Path) -> None:
        info = await self._get("/server_info")
        ranks = info["tp_size"] * info.get("pp_size", 1)
        route, seconds = "/load_lora_adapter_from_tensors", self._time_to_load(adapter) * ranks
        with NamedTemporaryFile() as file:
            config = await asyncio.to_thread(_core.write_sglang_adapter, adapter, file.name)
            pinned = info.get("attn_dp_size", 1) > 1  # Its attention replicas take no other.
            fields = {"lora_name": name, "config_dict": json.loads(config), "pinned": pinned}
            try:
                await self._call(route, _tensors_body(fields, file, ranks), seconds)
            except Error as error:  # Older releases ask for one copy under another name.
                if "serialized_tensors" not in str(error):
                    raise
                await self._call(route, _tensors_body(fields, file, 0), seconds)

    def _time_to_load(self, adapter: Path) -> float:
        return self._timeout + (adapter / ADAPTER_FILES[1]).stat().st_size / _LOAD_RATE

    async def _get(self, route: str) -> dict[str, Any]:
        try:
            return dict(json.loads(await self._call(route)))
        except (ValueError, TypeError) as error:
            raise Unsuitable(f"{route} does not answer as nybble or SGLang does") from error

    async def _call(self, route: str, body: object = None, seconds: float | None = 0) -> str:
        """Waits for `seconds`: by default the timeout, and with None as long as it takes."""
        limit = aiohttp.ClientTimeout(total=self._timeout if seconds == 0 else seconds)
        kind = {} if isinstance(body, aiohttp.FormData) else {"Content-Type": "application/json"}
        method, url = "GET" if body is None else "POST", self.url + route
        try:
            async with self._session.request(
                method, url, data=body, headers=kind, timeout=limit, allow_redirects=False
            ) as response:
                text = await response.text("utf-8", errors="replace")
        except asyncio.TimeoutError as error:
            raise Error(f"no answer within {limit.total:g} s (--rollout-timeout)") from error
        except (aiohttp.ClientError, OSError) as error:
            raise Error(str(error) or type(error).__name__) from error
        if response.status == 401:
            raise Unsuitable("it needs its API key in NYBBLE_API_KEY")
        if response.status != 200:
            failure = Unsuitable if response.status == 403 else Error
            raise failure(f"{route} answered {response.status}: {text:.400}")
        return text


async def _tensors_body(
    fields: dict[str, Any], pickled: IO[bytes], copies: int
) -> AsyncIterator[bytes]:
    """JSON in pieces, since an adapter may not fit in memory."""
    key = '"serialized_named_tensors": [' if copies else '"serialized_tensors": '
    yield f"{json.dumps(fields)[:-1]}, {key}".encode()
    for copy in range(copies or 1):
        yield b', "' if copy else b'"'
        pickled.seek(0)
        while block := pickled.read(_BLOCK):
            yield base64.b64encode(block)
        yield b'"'
    yield b"]}" if copies else b"}"
