"""Incremental text, against the tokenizers library's decoding of whole sequences."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models

from nybble.serve.text import Detokenizer, Vocabulary
from nybble.text.chat import Chat


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return Chat(checkpoint).tokenizer


def pieces(tokenizer, tokens, *arguments, **options):
    detokenizer = Detokenizer(Vocabulary(tokenizer), *arguments, **options)
    found = []
    for token in tokens:
        found.append(detokenizer.add(token))
        if detokenizer.matched:
            break
    return [*found, detokenizer.finish()]


@pytest.mark.parametrize("skip", [True, False])
def test_any_tokens_decode_as_they_do_whole(tokenizer, skip):
    chance = random.Random(0)
    for _ in range(100):
        tokens = chance.choices(range(320), k=30)
        whole = tokenizer.decode(tokens, skip_special_tokens=skip)
        assert "".join(pieces(tokenizer, tokens, skip_special=skip)) == whole


def test_a_character_comes_once_it_is_whole(tokenizer):
    assert pieces(tokenizer, tokenizer.encode("世!").ids) == ["", "", "世", "!", ""]


def test_sentencepiece_keeps_its_spaces_and_bytes():
    vocabulary = {"▁the": 0, "<0xC3>": 1, "<0xA9>": 2, "▁": 3}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    assert pieces(tokenizer, [0, 3, 1, 2, 0]) == [" the", " ", "", "é", " the", ""]


@pytest.mark.parametrize("keep", [False, True])
def test_text_ends_at_the_first_stop_string(tokenizer, keep):
    chance = random.Random(1)
    for _ in range(300):
        text = "".join(chance.choices("abé", k=12))
        stop = "".join(chance.choices("abé", k=chance.randint(1, 4)))
        before, found, _ = text.partition(stop)
        written = pieces(tokenizer, tokenizer.encode(text).ids, [stop, "bz"], keep_stop=keep)
        assert "".join(written) == before + found * keep
