"""A real mixture of experts. It takes a download of 2.7 GB and 8 GB of memory, so it is opt-in."""

import os

import pytest

pytest.importorskip("torch")

import reference
import transformers
from test_pretrained import CONVERSATION

import nybble

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.mark.skipif(not os.environ.get("NYBBLE_LARGE_TESTS"), reason="set NYBBLE_LARGE_TESTS=1")
def test_granite_matches_transformers(figure):
    folder = nybble.Model(NAME, device="cpu", threads=1).folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [tokenizer.apply_chat_template(CONVERSATION, return_dict=True)["input_ids"]]
    exact = reference.score(reference.load_theirs(folder), rows)
    gap = reference.gaps(reference.load_ours(folder).score(rows), exact).max()
    ours = reference.gaps(reference.load_ours(folder, precision="bf16").score(rows), exact)
    peer = reference.gaps(reference.score(reference.load_theirs(folder, "bfloat16"), rows), exact)
    figure("tokens", len(rows[0]))
    figure("largest gap in f32", gap)
    figure("our mean gap in bf16", ours.mean())
    figure("transformers' mean gap in bf16", peer.mean())
    assert gap < 1e-3
    assert ours.mean() < 1.5 * peer.mean()
