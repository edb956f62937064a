"""Seeds and orders as pure functions of a position: a resumed run has no generator to restore."""

import random
from array import array
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b


def derive_seed(*parts: int | str) -> int:
    """A 48-bit seed that depends on every part."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=6).digest(), "little")


def digest(value: object) -> str:
    """Tells plain data from other data. Runs store the result, so it must never change."""
    return blake2b(ascii(value).encode(), digest_size=8).hexdigest()


def shuffled(rows: int, seed: int, step: int, size: int) -> list[int]:
    """The rows of a step, counted from 1. The steps go round them, in a new order each time."""
    places = range((step - 1) * size, step * size)
    return [_order(rows, seed, place // rows)[place % rows] for place in places]


@lru_cache(maxsize=16)
def _order(rows: int, seed: int, epoch: int) -> Sequence[int]:
    return array("q", random.Random(derive_seed("order", seed, epoch)).sample(range(rows), rows))


def training_seeds(count: int, seed: int = 0, start: int = 0) -> list[int]:
    """Seeds of games to learn from. They are even, so none is ever an evaluation seed."""
    return [2 * derive_seed("training", seed, index) for index in range(start, start + count)]


def evaluation_seeds(count: int, seed: int = 0) -> list[int]:
    """Seeds of held-out games. They are odd."""
    return [2 * derive_seed("evaluation", seed, index) + 1 for index in range(count)]
