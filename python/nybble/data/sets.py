"""Data sets: rows to tokens, with every row used or accounted for."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from itertools import compress
from pathlib import Path
from typing import Any, Protocol

from nybble import _core
from nybble._core import Error
from nybble.data.layouts import REPLIES, Columns, Conversation, read_conversation
from nybble.data.rows import Data, describe, read_rows
from nybble.files import read_object
from nybble.text.chat import Chat, Sample, checked_tokens

_TARGET_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_IGNORED_LABEL = -100
_PREVIEWED_ROWS = 3


class Tokenizing(Protocol):
    """What turning rows into tokens needs of a model."""

    @property
    def chat(self) -> Chat: ...
    @property
    def vocabulary(self) -> int: ...
    @property
    def max_positions(self) -> int: ...


class Tokenization:
    """Stands in for a model whose weights are not loaded."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        file = folder / "config.json"
        config = read_object(file)
        self.vocabulary = _size(file, config, "vocab_size")
        self.max_positions = _size(file, config, "max_position_embeddings", 2**31 - 1)
        with suppress(Error):  # YaRN may lengthen it. If the config cannot run, loading says why.
            self.max_positions = _core.Outline(folder).max_positions

    @cached_property
    def chat(self) -> Chat:
        return Chat(self._folder)


def _size(file: Path, config: dict[str, Any], key: str, usual: int | None = None) -> int:
    value = config.get(key) or usual
    if not isinstance(value, int | float) or value < 2 or value % 1 != 0:
        raise Error(f"{file}: {key} is {value!r:.40}: expected a whole number above 1")
    return int(value)


@dataclass
class Dataset:
    examples: list[_core.Example] = field(default_factory=list)
    origins: list[int] = field(default_factory=list)  # each example's row, counted from 1
    lengths: list[int] = field(default_factory=list)  # each one's tokens, up to its last target
    rows: int = 0
    truncated: int = 0  # rows that lost some of their targets to the length limit
    skipped: int = 0  # rows that have no target, or none within the limit
    tokens: int = 0
    trained_tokens: int = 0
    joined: int = 0  # pairs that became plain text, for want of a chat template
    longest: int = 0  # sequence, before truncation
    unused_columns: set[str] = field(default_factory=set)
    preview: list[tuple[str, Sample]] = field(default_factory=list)  # the first, with their places
    digest: str = ""

    def __str__(self) -> str:
        unused = ", ".join(sorted(self.unused_columns))
        text = f"{self.rows} rows, {len(self.examples)} sequences; "
        text += f"{self.truncated} truncated, {self.skipped} skipped"
        if self.joined:
            text += f"; {self.joined} joined as plain text, since the model has no chat template"
        return text + (f"; columns not used: {unused:.200}" if unused else "")


def load_dataset(model: Tokenizing, data: Data, max_length: int) -> Dataset:
    """Sequences to train on. Plain text is cut into windows; other rows lose their ends."""
    limit = min(max_length, model.max_positions)
    dataset = Dataset()
    digest = blake2b(digest_size=8)
    too_long = False
    for place, row in read_rows(data):
        columns = Columns(row)
        with located(place):
            samples = [s for s in _samples(model, columns, limit) if any(s.trained[1:])]
            for sample in samples:
                _require_embeddings(model, sample.tokens)
        kept = [Sample(s.tokens[:limit], s.trained[:limit]) for s in samples]
        kept = [sample for sample in kept if any(sample.trained[1:])]
        cut = any(any(sample.trained[limit:]) for sample in samples)
        too_long |= cut
        dataset.rows += 1
        dataset.truncated += bool(kept) and cut
        dataset.skipped += not kept
        dataset.joined += _is_pair(columns) and not model.chat.has_template
        dataset.longest = max([dataset.longest, *(len(sample.tokens) for sample in samples)])
        dataset.unused_columns |= columns.unused
        for sample in kept:
            dataset.examples.append(_core.Example(sample.tokens, sample.trained))
            dataset.origins.append(dataset.rows)
            dataset.lengths.append(len(sample.trained) - sample.trained[::-1].index(True))
            dataset.tokens += len(sample.tokens)
            dataset.trained_tokens += sum(sample.trained[1:])
            if len(dataset.preview) < _PREVIEWED_ROWS:
                dataset.preview.append((place, sample))
            digest.update(repr((sample.tokens, sample.trained)).encode())
    if not dataset.examples:
        remedy = "; raise --max-length" if limit < model.max_positions else ", the model's context"
        cause = (
            f"no reply starts within {limit} tokens{remedy}"
            if too_long
            else "no row has a reply that is not blank, or two tokens of text"
        )
        raise Error(f"{describe(data)}: nothing to train on: {cause}")
    dataset.digest = digest.hexdigest()
    return dataset


def iter_tokens(model: Tokenizing, data: Data, *, limit: int | None = None) -> Iterator[list[int]]:
    """Each row's tokens as it stands, if it has any. A row with more than `limit` is an error."""
    for place, row in read_rows(data):
        with located(place):
            tokens = _tokens(model, Columns(row))
            _require_embeddings(model, tokens)
            if limit is not None and len(tokens) > limit:
                raise Error(f"the row has {len(tokens)} tokens, and the model takes {limit}")
        yield tokens


def load_tokens(model: Tokenizing, data: Data) -> list[list[int]]:
    return list(iter_tokens(model, data, limit=model.max_positions))


@contextmanager
def located(place: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"{place}: {error}") from error


def windows(tokens: list[int], length: int) -> list[list[int]]:
    """Neighbours share one token, so that each token after the first is a target exactly once."""
    return [tokens[start : start + length] for start in range(0, len(tokens) - 1, length - 1)]


def _tokens(model: Tokenizing, columns: Columns) -> list[int]:
    if columns.first("input_ids"):
        return _tokenized(model, columns).tokens
    conversation, chat = read_conversation(columns), model.chat
    if conversation is None:
        return chat.encode(columns.text("text"), special=True)
    if conversation.plain and not chat.has_template:
        return chat.encode("".join(_plain_pair(conversation)), special=True)
    return chat.encode(chat.render(conversation.messages, tools=conversation.tools))


def _samples(model: Tokenizing, columns: Columns, limit: int) -> list[Sample]:
    if columns.first("input_ids"):
        return [_tokenized(model, columns)]
    conversation, chat = read_conversation(columns), model.chat
    end = [] if chat.eos is None else [chat.eos]
    if conversation is None:
        text = columns.text("text")
        tokens = chat.encode(text, special=True) if text else []
        tokens += end if tokens and tokens[-1:] != end else []
        return [Sample(window, [True] * len(window)) for window in windows(tokens, limit)]
    if conversation.plain and not chat.has_template:
        prompt, completion = _plain_pair(conversation)
        sample = Sample()
        sample.extend(chat.encode(prompt, special=True), trained=False)
        sample.extend(chat.encode(completion) + end if completion else [], trained=True)
        return [sample]
    return chat.samples(conversation.messages, tools=conversation.tools, limit=limit)


def _is_pair(columns: Columns) -> bool:
    """Of a row that has been read."""
    return any(columns.row.get(name) and name not in columns.unused for name in REPLIES)


def _plain_pair(conversation: Conversation) -> tuple[str, str]:
    """A prompt and its completion, for a model that has no template to put them in."""
    if conversation.tools or "reasoning_content" in conversation.messages[-1]:
        raise Error("the model has no chat template, so it cannot take tools or reasoning")
    texts = [message["content"] for message in conversation.messages]
    completion = texts.pop() if conversation.messages[-1]["role"] == "assistant" else ""
    return "\n\n".join(texts), completion


def _require_embeddings(model: Tokenizing, tokens: list[int]) -> None:
    if (token := max(tokens, default=0)) >= model.vocabulary:
        raise Error(
            f"the tokenizer gives the id {token}, and the model has {model.vocabulary} tokens"
        )


def read_ids(columns: Columns, vocabulary: int = 2**31) -> tuple[list[int], list[bool]]:
    """A row's token ids, and which of them are not padding."""
    ids = columns.listed("input_ids")
    tokens = checked_tokens(ids if isinstance(ids, list) else None, vocabulary, '"input_ids"')
    return tokens, _mask(columns, "attention_mask", len(tokens))


def _tokenized(model: Tokenizing, columns: Columns) -> Sample:
    """A row of token ids, without its padding, and with the targets that all its masks allow."""
    tokens, present = read_ids(columns, model.vocabulary)
    labels = columns.listed("labels")
    masks = [_labelled(tokens, tokens if labels is None else labels)]
    masks += [_mask(columns, key, len(tokens)) for key in _TARGET_MASKS]
    trained = map(all, zip(*masks, strict=True))
    return Sample(list(compress(tokens, present)), list(compress(trained, present)))


def _mask(columns: Columns, key: str, length: int) -> list[bool]:
    if (mask := columns.listed(key)) is None:
        return [True] * length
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
