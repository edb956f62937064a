"""Incremental text, against the tokenizers library's decoding of whole sequences."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from nybble.serve.text import Detokenizer, Vocabulary
from nybble.text.chat import Chat

seeded = settings(derandomize=True, database=None, deadline=None)

PIECES = ["▁the", "<0xC3>", "<0xA9>", "▁", "a", "<0x0A>", "<s>"]
# Few letters, of one to four bytes, so that stop strings overlap each other and themselves.
LETTERS = "abé🙂"


@pytest.fixture(scope="module")
def chat(checkpoint):
    return Chat(checkpoint)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """As Llama 2's: it spells rare characters in bytes, and drops the first space."""
    vocabulary = {piece: number for number, piece in enumerate(PIECES)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    folder = tmp_path_factory.mktemp("sentencepiece")
    tokenizer.save(str(folder / "tokenizer.json"))
    return Chat(folder)


def pieces(tokenizer, tokens, **options):
    detokenizer = Detokenizer(Vocabulary(tokenizer), **options)
    return [*map(detokenizer.add, tokens), detokenizer.finish()]


@seeded
@given(parts=st.lists(st.integers(0, 319) | st.text(max_size=3)), skip=st.booleans())
def test_any_tokens_decode_as_they_do_whole(chat, parts, skip):
    runs = [chat.encode(part) if isinstance(part, str) else [part] for part in parts]
    tokens = [token for run in runs for token in run]
    whole = chat.tokenizer.decode(tokens, skip_special_tokens=skip)
    assert "".join(pieces(chat.tokenizer, tokens, skip_special=skip)) == whole
    tokens += chat.encode(".")
    assert "".join(map(chat.stream(), tokens)) == chat.decode(tokens)


def test_a_character_comes_once_it_is_whole(chat):
    assert pieces(chat.tokenizer, chat.encode("世!")) == ["", "", "世", "!", ""]


def test_sentencepiece_keeps_its_spaces_and_bytes(sentencepiece):
    assert pieces(sentencepiece.tokenizer, [0, 3, 1, 2, 0]) == [" the", " ", "", "é", " the", ""]


@seeded
@given(tokens=st.lists(st.integers(0, len(PIECES) - 1)))
@example(tokens=[0, 1, 2, 1, 0, 0])
def test_a_stray_byte_costs_a_stream_no_other_text(sentencepiece, tokens):
    """The library gives up a whole run of bytes for one bad one; a stream has shown its start."""
    tokens = [*tokens, PIECES.index("a")]
    whole = sentencepiece.decode(tokens)
    streamed = "".join(map(sentencepiece.stream(), tokens))
    for shown, final in zip(streamed, whole, strict=True):
        assert shown == final or final == "\N{REPLACEMENT CHARACTER}"


def first_stop(texts, stops, least):
    """The token that completes a stop string, where that string begins, and the string."""
    for index in range(least, len(texts)):
        text, old = "".join(texts[: index + 1]), len("".join(texts[:index]))
        for start in range(len(text)):
            for stop in sorted(stops):
                if text.startswith(stop, start) and start + len(stop) > old:
                    return index, start, stop
    return None


@seeded
@given(
    spelled=st.lists(st.text(LETTERS, max_size=3), max_size=12),
    stops=st.lists(st.text(LETTERS, min_size=1, max_size=4), min_size=1, max_size=3),
    least=st.integers(0, 4),
    keep=st.booleans(),
)
@example(spelled=["ab", "a"], stops=["abb", "b"], least=1, keep=False)
def test_text_ends_at_the_first_stop_string_and_waits_for_no_other(spelled, stops, least, keep):
    vocabulary = Vocabulary(None)
    vocabulary.update(enumerate(text.encode() for text in spelled))
    detokenizer = Detokenizer(vocabulary, stops, keep_stop=keep)
    last, start, stop = first_stop(spelled, stops, least) or (len(spelled), None, None)
    shown = ""
    for token in range(last):
        shown += detokenizer.add(token, may_stop=token >= least)
        text = "".join(spelled[: token + 1])
        ends = (text[cut:] for cut in range(len(text) + 1))
        waiting = next(end for end in ends if any(s != end and s.startswith(end) for s in stops))
        assert (shown + waiting, detokenizer.matched) == (text, None)
    if stop:
        shown += detokenizer.add(last)
    assert detokenizer.matched == stop
    assert shown + detokenizer.finish() == "".join(spelled)[:start] + (stop or "") * keep


@seeded
@given(text=st.text(LETTERS), stop=st.text(LETTERS, min_size=1, max_size=3))
def test_a_stop_string_may_span_the_bytes_of_characters(chat, text, stop):
    detokenizer, shown = Detokenizer(Vocabulary(chat.tokenizer), [stop]), ""
    for token in chat.encode(text):
        shown += "" if detokenizer.matched else detokenizer.add(token)
    assert shown + detokenizer.finish() == text.partition(stop)[0]
