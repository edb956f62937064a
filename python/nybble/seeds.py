"""Seeds as pure functions of a position, so that a resumed run has no generator to restore."""

from hashlib import blake2b


def derive_seed(*parts: int | str) -> int:
    """A 48-bit seed that depends on every part."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=6).digest(), "little")


def training_seeds(count: int, seed: int = 0, start: int = 0) -> list[int]:
    """Seeds of games to learn from. They are even, so none is ever an evaluation seed."""
    return [2 * derive_seed("training", seed, index) for index in range(start, start + count)]


def evaluation_seeds(count: int, seed: int = 0) -> list[int]:
    """Seeds of held-out games. They are odd."""
    return [2 * derive_seed("evaluation", seed, index) + 1 for index in range(count)]
