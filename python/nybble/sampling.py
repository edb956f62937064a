"""How to sample: what the caller asks for, over what the checkpoint recommends."""

import logging
from dataclasses import asdict, dataclass
from numbers import Real
from pathlib import Path
from typing import Any, cast

from nybble._core import Error
from nybble.files import read_object
from nybble.options import option

_FILE = "generation_config.json"
_DEFAULT_MAX_TOKENS = 512
_COUNTS = ("max_new_tokens", "min_new_tokens", "max_tokens", "top_k")
_PENALTIES = ("presence_penalty", "frequency_penalty")
_FRACTIONS = ("temperature", "top_p", "min_p", "repetition_penalty", *_PENALTIES)
_SHAPES = {"temperature", "top_k", "top_p", "min_p"}
# Settings of transformers and of servers that change the text, and the value that turns each off.
_NOT_IMPLEMENTED = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "stop_strings": [],
}
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """None takes the value from the checkpoint's generation_config.json."""

    max_tokens: int | None = option(
        None,
        "The most tokens to write; by default the checkpoint's limit or 512, and in eval 1024. "
        "With --thinking, 32768.",
    )
    temperature: float | None = option(None, "Of sampling; 0 is greedy.")
    top_k: int | None = option(None, "Sample among this many tokens; 0 is all.")
    top_p: float | None = option(None, "Sample among the likeliest tokens, up to this probability.")
    min_p: float | None = option(None, "Drop tokens below this share of the top probability.")
    repetition_penalty: float | None = option(None, "Above 1, makes repeated tokens less likely.")

    def __post_init__(self) -> None:
        _require_numbers(_present(asdict(self)), "")


class Defaults:
    """A checkpoint's generation_config.json."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / _FILE
        self._values = _present(read_object(self._file))
        self._warned = False
        own = "eos_token_id" in self._values
        source = self._file if own else folder / "config.json"
        ends = (self._values if own else _present(read_object(source))).get("eos_token_id", [])
        self.end_tokens: list[int] = ends if isinstance(ends, list) else [ends]
        if not all(type(token) is int for token in self.end_tokens):
            raise Error(
                f"{source}: eos_token_id must be a token id or a list of them, not {ends!r}"
            )

    def settings(self, sampling: Sampling, room: int) -> dict[str, Any]:
        """A request's keywords. `room` is how many more tokens the model's context takes."""
        _require_numbers(self._values, f"{self._file}: ")
        self._warn_once()
        asked = _present(asdict(sampling))
        names = (*asdict(sampling), *_PENALTIES)
        own = {name: self._values[name] for name in names if name in self._values}
        # Checkpoints made for servers give a temperature and leave do_sample out.
        samples = self._values.get("do_sample", bool(_SHAPES & own.keys()))
        if not samples and not _SHAPES & asked.keys():
            own["temperature"] = 0.0
        own["max_tokens"] = min(self._values.get("max_new_tokens", _DEFAULT_MAX_TOKENS), room)
        settings = own | asked
        settings["max_tokens"] = int(settings["max_tokens"])
        settings["top_k"] = max(int(settings.get("top_k", 0)), 0)  # -1 also means no limit
        if least := int(self._values.get("min_new_tokens", 0)):
            settings["min_tokens"] = min(least, settings["max_tokens"])
        return settings

    def _warn_once(self) -> None:
        names = [
            name for name, off in _NOT_IMPLEMENTED.items() if self._values.get(name, off) != off
        ]
        if names and not self._warned:
            _log.warning("%s: nybble does not apply %s", self._file, ", ".join(names))
        self._warned = True


def _present(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _require_numbers(values: dict[str, Any], place: str) -> None:
    """Ranges are the engine's to check."""
    for name in (*_COUNTS, *_FRACTIONS):
        value = values.get(name, 0)
        if not isinstance(value, Real):
            raise Error(f"{place}{name} must be a number, not {value!r}")
        if name in _COUNTS and not (-(2**31) < cast("float", value) < 2**31 and value % 1 == 0):
            raise Error(f"{place}{name} must be a whole number below 2^31, not {value!r}")
