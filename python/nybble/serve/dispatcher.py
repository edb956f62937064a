"""Carries sequences to the engine's thread, and its events back to the requests that wait."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from nybble import _core
from nybble.serve.choice import Choice, Ending
from nybble.serve.errors import ApiError, as_api_error
from nybble.serve.guidance import next_mask
from nybble.serve.metrics import Metrics


class Job:
    """The sequences of one request."""

    def __init__(self, choices: Sequence[Choice], started: float, streamed: bool) -> None:
        self.choices = choices
        self.started = started
        self.streamed = streamed
        self._changed: dict[Choice, None] = {}
        self._woken = asyncio.Event()

    def notify(self, choice: Choice) -> None:
        if self.streamed or choice.ending:
            self._changed[choice] = None
            self._woken.set()

    async def changes(self) -> AsyncIterator[list[tuple[int, Choice]]]:
        """The choices that have news, by index. A reader that falls behind gets more at once."""
        unfinished = {choice: index for index, choice in enumerate(self.choices)}
        while unfinished:
            await self._woken.wait()
            self._woken.clear()
            changed = [(unfinished[choice], choice) for choice in self._changed]
            self._changed.clear()
            for _, choice in changed:
                if choice.ending and choice.ending.error:
                    raise choice.ending.error
                if choice.ending:
                    del unfinished[choice]
            yield changed

    async def wait(self) -> None:
        async for _ in self.changes():
            pass


@dataclass
class _Live:
    job: Job
    choice: Choice
    heard: float  # when its latest tokens came


class Dispatcher:
    def __init__(self, service: _core.Service, metrics: Metrics, capacity: int) -> None:
        self._service = service
        self._metrics = metrics
        self._capacity = capacity
        self._live: dict[int, _Live] = {}  # by the engine's id
        self._maskers = ThreadPoolExecutor(thread_name_prefix="mask")

    def __len__(self) -> int:
        return len(self._live)

    def require_room(self, count: int) -> None:
        limit = f"{self._capacity} (--max-running-requests and --max-queued-requests)"
        if count > self._capacity:
            raise ApiError(f"the request has {count} sequences, and the server holds {limit}")
        if len(self) + count > self._capacity:
            raise ApiError(f"the queue is full at {limit}; try again", 503, code="queue_full")

    @contextmanager
    def run(self, choices: Sequence[Choice], started: float, streamed: bool) -> Iterator[Job]:
        """Leaving, as when the client has gone, aborts what has not ended."""
        self.require_room(len(choices))
        job = Job(choices, started, streamed)
        numbers = []
        try:
            for choice in choices:
                numbers.append(self._service.submit(choice.request, choice.adapter))
                self._live[numbers[-1]] = _Live(job, choice, started)
                self._send_mask(numbers[-1], choice, [])
            yield job
        finally:
            for number in numbers:
                self._end(number, Ending("abort"))

    def abort(self, name: str | None = None, error: ApiError | None = None) -> None:
        """Ends the sequences of that name, or with None all."""
        for number, live in list(self._live.items()):
            if name not in (None, live.choice.name, live.choice.name.rpartition("_")[0]):
                continue
            if live.choice.traced and error is None:
                self._service.abort(number)  # Its last event ends it.
            else:
                self._end(number, Ending("abort", error=error))

    def deliver(self) -> None:
        """Called when the engine has events."""
        now = time.monotonic()
        for event in self._service.events():
            if live := self._live.get(event.id):
                try:
                    self._receive(live, event, now)
                except Exception as error:  # It must cost the other requests nothing.
                    self._end(event.id, Ending("abort", error=as_api_error(error)))

    def _receive(self, live: _Live, event: _core.Event, now: float) -> None:
        choice, before = live.choice, live.choice.count
        choice.receive(event)
        if choice.count > before:
            self._metrics.observe_tokens(choice.count - before, now - live.heard, first=not before)
            live.heard = now
        if choice.ending:
            self._end(event.id, choice.ending)
        elif choice.held:
            self._service.abort(event.id)
        elif choice.count > before:
            self._send_mask(event.id, choice, event.tokens)
            live.job.notify(choice)

    def _end(self, number: int, ending: Ending) -> None:
        if live := self._live.pop(number, None):
            self._service.abort(number)
            if ending.error:
                live.choice.ending = ending  # It overrides any other, and the text is dropped.
            live.choice.end(ending)
            live.job.notify(live.choice)
            self._metrics.observe_end(live.choice, time.monotonic() - live.job.started)

    def _send_mask(self, number: int, choice: Choice, tokens: list[int]) -> None:
        if (matcher := choice.matcher) is None:
            return
        loop = asyncio.get_running_loop()

        def send() -> None:
            try:
                self._service.allow(number, next_mask(matcher, tokens))
            except Exception as error:
                loop.call_soon_threadsafe(
                    self._end, number, Ending("abort", error=as_api_error(error))
                )

        self._maskers.submit(send)
