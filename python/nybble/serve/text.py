"""Tokens to text as they arrive: whole characters only, and nothing of a stop string."""

import codecs
import re
from collections.abc import Sequence

from tokenizers import Tokenizer, decoders

# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)
}
# The reply parsers need these, even where a tokenizer calls them special.
_TAGS = re.compile("</?(think|tool_call|arg_key|arg_value)>")


class Vocabulary(dict[int, bytes]):
    """Each token's bytes, found when first asked for. An id that has no token has none."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        added = tokenizer.get_added_tokens_decoder() if tokenizer else {}
        super().__init__({number: token.content.encode() for number, token in added.items()})
        self.special_by_text = {
            token.content: number
            for number, token in added.items()
            if token.special and not _TAGS.fullmatch(token.content)
        }
        self.special = set(self.special_by_text.values())
        self.has_text = tokenizer is not None
        self._tokenizer = tokenizer

    def __missing__(self, token: int) -> bytes:
        self[token] = self._bytes(token)
        return self[token]

    def name(self, token: int) -> str:
        """As OpenAI writes it: a part of a character is spelled out in bytes."""
        try:
            return self[token].decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self[token])

    def _bytes(self, token: int) -> bytes:
        if self._tokenizer is None or (piece := self._tokenizer.id_to_token(token)) is None:
            return b""
        decoder = self._tokenizer.decoder
        if isinstance(decoder, decoders.ByteLevel) and _BYTE_OF.keys() >= set(piece):
            return bytes(_BYTE_OF[character] for character in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        # After another piece, since decoders drop the first one's leading space.
        return str(decoder.decode(["a", piece])[1:] if decoder else f" {piece}").encode()


class Detokenizer:
    """It looks at one token at a time, so how the tokens were batched changes nothing."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str] = (),
        *,
        skip_special: bool = True,
        keep_stop: bool = False,
    ) -> None:
        self.matched: str | None = None
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special if skip_special else ()
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._stops = stops
        self.keeps_stop = keep_stop
        self._held = ""  # could be the start of a stop string
        self._open = [0] * len(stops)  # for each, the first place in that which could

    def add(self, token: int, *, may_stop: bool = True) -> str:
        """The text that has become certain."""
        if token in self._skipped:
            return ""
        text = self._decode(self._vocabulary[token])
        return self._before_stop(self._held + text, may_stop) if self._stops else text

    def finish(self) -> str:
        return "" if self.matched else self._held + self._decode(b"", True)

    def _before_stop(self, text: str, may_stop: bool) -> str:
        # One that lies wholly in the held text came too early to count.
        old = len(self._held)
        starts = ((text.find(stop, max(old - len(stop) + 1, 0)), stop) for stop in self._stops)
        found = [(start, stop) for start, stop in starts if start >= 0]
        if found and may_stop:
            start, self.matched = min(found)
            return text[: start + len(self.matched) * self.keeps_stop]
        opens = [_open_match(text, *pair) for pair in zip(self._stops, self._open, strict=True)]
        certain = min(opens)
        self._open = [start - certain for start in opens]
        self._held = text[certain:]
        return text[:certain]


def _open_match(text: str, stop: str, first: int) -> int:
    """Where the longest end of `text` begins that more text could make into `stop`."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, first))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
