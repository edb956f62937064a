"""A rank other than 0. It repeats rank 0's calls, and sleeps between them."""

import json
import os
import re
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from nybble import _core
from nybble._core import Error
from nybble.decoding import printable
from nybble.ranks.member import Member, find_callable
from nybble.ranks.messages import HELD, decode
from nybble.ranks.seats import Seat

_RETRY_SECONDS = 0.1
_SECONDS_TO_END_A_CALL = 5


def follow(seat: Seat, mpi: _core.Mpi | None = None, *, launched: bool = False) -> NoReturn:
    """Joins the job, and ends the process with it."""
    crew = _join(seat)
    neighbours = seat.start_neighbours(crew.size) if seat.place == 0 else []
    follower = _Follower(Member(crew, mpi))
    _pass_on_signals(crew, [signal.SIGTERM, signal.SIGINT] if seat.place == 0 else [signal.SIGTERM])
    worker = threading.Thread(target=follower.obey, daemon=True)
    worker.start()

    while crew.await_stop():
        pass
    if crew.fault is not None and _reports(crew, seat, launched):
        print(printable(f"Error: {crew.fault}"), file=sys.stderr, flush=True)
    for process in neighbours:
        process.kill()
    if crew.fault is None and mpi is not None:
        worker.join(_SECONDS_TO_END_A_CALL)
        mpi.exit()
    os._exit(0 if crew.fault is None else 1)  # A call may still be running.


def _reports(crew: _core.Crew, seat: Seat, launched: bool) -> bool:
    """Each terminal gets a fault once. In rank 0's, rank 1 gives it if rank 0 cannot."""
    if seat.node > 0 and not launched:
        return seat.place == 0
    return crew.rank == 1 and bool(
        re.match(r"rank 0 \(.*\) has (died|not answered)", crew.fault or "")
    )


def _join(seat: Seat) -> _core.Crew:
    deadline = time.monotonic() + seat.timeout
    while (crew := _core.Crew.join(seat.core())) is None:
        if seat.place > 0:
            sys.exit(1)  # Rank 0 was listening, and has gone.
        if time.monotonic() > deadline:
            raise Error(
                f"rank 0 did not answer at {seat.host}:{seat.port} within {seat.timeout:g} s "
                "(--dist-timeout)"
            )
        time.sleep(_RETRY_SECONDS)
    return crew


def _pass_on_signals(crew: _core.Crew, signals: list[signal.Signals]) -> None:
    """Rank 0 needs every rank to save its run, so it is rank 0 that stops the job."""
    if threading.current_thread() is not threading.main_thread():
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)  # The main thread sleeps in the engine, and runs no handler.
    for number in signals:
        signal.signal(number, lambda _number, _frame: None)

    def listen() -> None:
        while os.read(reader, 1):
            crew.ask_to_stop()

    threading.Thread(target=listen, daemon=True).start()


class _Follower:
    def __init__(self, member: Member) -> None:
        self._member, self._crew = member, member.crew
        self._held: dict[int, object] = {0: member}

    def obey(self) -> None:
        try:
            while (order := self._crew.receive()) is not None:
                self._crew.set_error("")
                error = self._attempt(order)
                self._crew.set_error(error)
                report = {"error": error, "surplus": self._member.surplus()}
                self._crew.send(json.dumps(report).encode())
        except BaseException as error:
            self._crew.fail_here(str(error) or type(error).__name__)

    def _attempt(self, order: bytes) -> str:
        number, name, arguments, named, released, folder = decode(order, self._held, self._answer)
        for gone in released:
            del self._held[gone]
        with suppress(OSError):
            os.chdir(folder)
        try:
            result = find_callable(name, arguments)(**named)
        except Exception as error:
            return str(error) or type(error).__name__
        if isinstance(result, HELD):
            self._held[number] = result
        return ""

    def _answer(self, *_arguments: object) -> object:
        """In place of a callback: what rank 0's has answered."""
        message = self._crew.receive()
        answered, answer = decode(message, {}, self._answer) if message else (False, None)
        if not answered:
            raise Error("rank 0 has given up the call")
        return answer
