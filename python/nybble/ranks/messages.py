"""Calls and their arguments as bytes. Objects that live on every rank go by number."""

import io
import os
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nybble import _core
from nybble._core import Error

# What a rank holds its own part of.
HELD = (
    *(_core.Model, _core.Adapter, _core.Parameters, _core.Student, _core.Teacher),
    *(_core.Engine, _core.Service, _core.Trainer, _core.PolicyBatch, _core.PredictionTrainer),
    *(_core.Communicator, _core.Division),
)
_RECORDS = (_core.Example, _core.Request, _core.Episode, _core.PolicyLoss, _core.Memory)


@dataclass(frozen=True)
class Reference:
    number: int


class Callback:
    """Stands for a function of rank 0's, whose answers the others are sent."""


def encode(message: object) -> bytes:
    stream = io.BytesIO()
    _Encoder(stream).dump(message)
    return stream.getvalue()


def decode(data: bytes, held: Mapping[int, object], callback: Callable[..., object]) -> Any:  # noqa: ANN401
    return _Decoder(data, held, callback).load()


class _Encoder(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:  # noqa: ANN401
        """Only for what is not one of Python's plain types."""
        if isinstance(value, Reference):
            return Reference, (value.number,)
        if isinstance(value, Callback):
            return Callback, ()
        if isinstance(value, _RECORDS):
            return _record, (type(value).__name__, _core.pack_record(value))
        if isinstance(value, os.PathLike):
            return str, (os.fspath(value),)
        if isinstance(value, range):
            return list, (list(value),)
        if isinstance(value, HELD):
            raise Error(f"this {type(value).__name__} belongs to a model on other ranks")
        if value in (Reference, Callback, _record, str, list, int, float):
            return NotImplemented
        if hasattr(value, "__index__"):
            return int, (value.__index__(),)
        if hasattr(value, "__float__"):
            return float, (value.__float__(),)
        raise Error(f"a {type(value).__name__} cannot be sent to the other ranks")


class _Decoder(pickle.Unpickler):
    """It makes plain values and the engine's, and nothing else."""

    def __init__(
        self, data: bytes, held: Mapping[int, object], callback: Callable[..., object]
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._makers: dict[str, object] = {
            "Reference": held.__getitem__,
            "Callback": lambda: callback,
            **{maker.__name__: maker for maker in (_record, str, list, int, float)},
        }

    def find_class(self, _module: str, name: str, /) -> object:
        return self._makers[name]


def _record(kind: str, packed: bytes) -> object:
    return _core.unpack_record(getattr(_core, kind), packed)
