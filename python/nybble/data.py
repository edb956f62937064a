"""Data sets: rows of JSON to tokens, with every row used or accounted for."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import compress
from os import PathLike
from pathlib import Path
from typing import Any

from nybble import _core
from nybble._core import Error
from nybble.chat import Sample
from nybble.files import StrPath, read_text
from nybble.messages import Message, clean_messages, clean_tools
from nybble.model import Model

Row = Mapping[str, Any]
Data = StrPath | Iterable[Row]

_PAIRS = (("prompt", "completion"), ("question", "answer"))
_TARGET_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_IGNORED_LABEL = -100


@dataclass
class Dataset:
    examples: list[_core.Example] = field(default_factory=list)
    rows: int = 0
    truncated: int = 0  # rows that lost some of their targets to the length limit
    skipped: int = 0  # rows that have no target, or none within the limit
    digest: str = ""

    def __str__(self) -> str:
        return (
            f"{self.rows} rows, {len(self.examples)} sequences; "
            f"{self.truncated} truncated, {self.skipped} skipped"
        )


def describe(data: Data) -> str:
    return str(data) if isinstance(data, str | PathLike) else "the data"


def load_dataset(model: Model, data: Data, max_length: int) -> Dataset:
    """Sequences to train on. Plain text is cut into windows; other rows lose their ends."""
    limit = min(max_length, model.core.max_positions)
    dataset = Dataset()
    digest = blake2b(digest_size=8)
    too_long = False
    for place, row in _rows(data):
        with _located(place):
            samples = [s for s in _samples(model, row, limit) if any(s.trained[1:])]
            for sample in samples:
                _require_embeddings(model, sample.tokens)
        kept = [sample for sample in samples if any(sample.trained[1:limit])]
        cut = any(any(sample.trained[limit:]) for sample in samples)
        too_long |= cut
        dataset.rows += 1
        dataset.truncated += bool(kept) and cut
        dataset.skipped += not kept
        for sample in kept:
            dataset.examples.append(_core.Example(sample.tokens[:limit], sample.trained[:limit]))
            digest.update(repr((sample.tokens[:limit], sample.trained[:limit])).encode())
    if not dataset.examples:
        cause = (
            f"no reply starts within {limit} tokens; raise --max-length"
            if too_long
            else "no row has an assistant's message, or two tokens of text"
        )
        raise Error(f"{describe(data)}: nothing to train on: {cause}")
    dataset.digest = digest.hexdigest()
    return dataset


def load_tokens(model: Model, data: Data, *, window: int | None = None) -> list[list[int]]:
    """Each row's tokens as it stands: one list a row, or as many as `window` cuts it into."""
    result = []
    limit = model.core.max_positions
    for place, row in _rows(data):
        with _located(place):
            tokens = _tokens(model, row)
            if not tokens:
                raise Error("the row has no tokens")
            _require_embeddings(model, tokens)
            if window is None and len(tokens) > limit:
                raise Error(f"the row has {len(tokens)} tokens, and the model takes {limit}")
        result += [tokens] if window is None else _windows(tokens, min(window, limit))
    return result


@contextmanager
def _located(place: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"{place}: {error}") from error


def _rows(data: Data) -> Iterator[tuple[str, Row]]:
    """Each row, after the place to name in an error."""
    if isinstance(data, str | PathLike):
        rows = _read(Path(data))
    else:
        rows = ((f"row {number}", row) for number, row in enumerate(data, 1))
    place = None
    for place, row in rows:
        if not isinstance(row, Mapping):
            raise Error(f"{place}: expected a JSON object, one to a line")
        # Tables of mixed rows are exported with a null for each column that a row lacks.
        yield place, {key: value for key, value in row.items() if value is not None}
    if place is None:
        raise Error(f"{describe(data)}: there are no rows")


def _read(file: Path) -> Iterator[tuple[str, object]]:
    if not file.exists():
        raise Error(f"{file}: no such file")
    if file.suffix.lower() == ".txt":
        yield str(file), {"text": read_text(file)}
        return
    with file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if text := line.decode("utf-8-sig").strip():
                    yield f"{file}:{number}", json.loads(text)
            except UnicodeDecodeError as error:
                raise Error(f"{file}:{number}: not UTF-8 text") from error
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise Error(f"{file}:{number}: not one JSON object to a line: {cause}") from error


def _windows(tokens: list[int], length: int) -> list[list[int]]:
    """Neighbours share one token, so that each token after the first is a target exactly once."""
    return [tokens[start : start + length] for start in range(0, len(tokens) - 1, length - 1)]


def _tokens(model: Model, row: Row) -> list[int]:
    if "input_ids" in row:
        return _tokenized(model, row).tokens
    if _is_text(row):
        return model.chat.encode(_string(row, "text"), special=True)
    if pair := _plain_pair(model, row):
        return model.chat.encode("".join(pair), special=True)
    text = model.chat.render(_conversation(row), tools=clean_tools(row.get("tools")))
    return model.chat.encode(text)


def _samples(model: Model, row: Row, limit: int) -> list[Sample]:
    if "input_ids" in row:
        return [_tokenized(model, row)]
    chat = model.chat
    end = [] if chat.eos is None else [chat.eos]
    if _is_text(row):
        tokens = _tokens(model, row)
        tokens += end if tokens and tokens[-1:] != end else []
        return [Sample(window, [True] * len(window)) for window in _windows(tokens, limit)]
    if pair := _plain_pair(model, row):
        sample = Sample()
        sample.extend(chat.encode(pair[0], special=True), trained=False)
        sample.extend(chat.encode(pair[1]) + end, trained=True)
        return [sample]
    return chat.samples(_conversation(row), tools=clean_tools(row.get("tools")))


def _is_text(row: Row) -> bool:
    return "text" in row and "messages" not in row and _pair_keys(row) is None


def _pair_keys(row: Row) -> tuple[str, str] | None:
    return next((keys for keys in _PAIRS if all(key in row for key in keys)), None)


def _plain_pair(model: Model, row: Row) -> tuple[str, str] | None:
    """A prompt and its completion, for a model that has no template to put them in."""
    keys = _pair_keys(row)
    if keys is None or "messages" in row or model.chat.has_template:
        return None
    return _string(row, keys[0]), _string(row, keys[1])


def _string(row: Row, key: str) -> str:
    if not isinstance(value := row[key], str):
        raise Error(f'"{key}" must be a string')
    return value


def _require_embeddings(model: Model, tokens: list[int]) -> None:
    if (token := max(tokens)) >= model.core.vocabulary:
        raise Error(
            f"the tokenizer gives the id {token}, and the model has {model.core.vocabulary} tokens"
        )


def _tokenized(model: Model, row: Row) -> Sample:
    """A row of token ids, without its padding, and with the targets that all its masks allow."""
    if not isinstance(row["input_ids"], list):
        raise Error('"input_ids" must be a list of token ids')
    tokens = model.checked_tokens(row["input_ids"], '"input_ids"')
    masks = [_labelled(tokens, row.get("labels", tokens))]
    masks += [_mask(row, key) for key in _TARGET_MASKS]
    trained = map(all, zip(*masks, strict=True))
    present = _mask(row, "attention_mask")
    return Sample(list(compress(tokens, present)), list(compress(trained, present)))


def _mask(row: Row, key: str) -> list[bool]:
    length = len(row["input_ids"])
    mask = row.get(key, [1] * length)
    if not isinstance(mask, list) or len(mask) != length or any(m not in (0, 1) for m in mask):
        raise Error(f'"{key}" must be a list of 0s and 1s, as long as "input_ids"')
    return [bool(mark) for mark in mask]


def _labelled(tokens: list[int], labels: object) -> list[bool]:
    if not isinstance(labels, list) or len(labels) != len(tokens):
        raise Error('"labels" must be a list as long as "input_ids"')
    if any(
        label not in (token, _IGNORED_LABEL) for token, label in zip(tokens, labels, strict=True)
    ):
        raise Error(f'each of "labels" must be its own token, unshifted, or {_IGNORED_LABEL}')
    return [label != _IGNORED_LABEL for label in labels]


def _conversation(row: Row) -> list[Message]:
    """The messages, with a weight of 0 on those that are only a prompt."""
    if "messages" in row:
        messages = clean_messages(row["messages"])
    elif keys := _pair_keys(row):
        prompt, reply = (
            [{"role": role, "content": row[key]}]
            if isinstance(row[key], str)
            else clean_messages(row[key], key)
            for key, role in zip(keys, ("user", "assistant"), strict=True)
        )
        messages = [*({**message, "weight": 0} for message in prompt), *reply]
    else:
        raise Error(
            'a row needs "messages", "text", "input_ids", "prompt" and "completion", or '
            f'"question" and "answer"; this one has {sorted(row)!r:.200}'
        )
    if messages[0]["role"] == "assistant" and messages[0].get("weight") != 0:
        raise Error(
            'the first message is the assistant\'s, so it has no prompt: give it "weight": 0'
        )
    return messages
