"""A real model, downloaded by name."""

from pathlib import Path

import pytest

pytest.importorskip("torch")

import reference
import torch
import transformers

import nybble
from nybble import _core

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

CONVERSATION = [
    {
        "role": "user",
        "content": "A baker has 48 rolls and sells three quarters. How many are left?",
    },
    {
        "role": "assistant",
        "content": "Three quarters of 48 is 36, so the baker sells 36 rolls. That leaves "
        "48 - 36 = 12 rolls, which is one quarter of what there was in the morning.",
    },
]


@pytest.fixture(scope="module")
def folder():
    try:
        config = transformers.utils.cached_file(NAME, "config.json")
        for file in ["model.safetensors", "tokenizer.json", "tokenizer_config.json"]:
            transformers.utils.cached_file(NAME, file)
    except OSError as error:
        pytest.skip(f"{NAME} cannot be downloaded: {error}")
    return Path(config).parent


@pytest.fixture(scope="module")
def tokens(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(CONVERSATION, return_dict=True)["input_ids"]


@pytest.fixture(scope="module")
def theirs(folder):
    return reference.load_theirs(folder)


def test_loads_by_name(theirs):
    report = nybble.inspect(NAME)
    assert report["problems"] == []
    assert report["parameters"] == theirs.num_parameters()


def test_logprobs_match_transformers_in_f32(folder, tokens, theirs, figure):
    ours = reference.load_ours(folder).score([tokens])
    gap = reference.gaps(ours, reference.score(theirs, [tokens])).max()
    figure("largest gap", gap)
    assert gap < 1e-3


def test_bf16_is_as_accurate_as_in_transformers(folder, tokens, theirs, figure):
    exact = reference.score(theirs, [tokens])
    ours = reference.gaps(reference.load_ours(folder, precision="bf16").score([tokens]), exact)
    peer = reference.gaps(
        reference.score(reference.load_theirs(folder, "bfloat16"), [tokens]), exact
    )
    figure("our mean gap from f32", ours.mean())
    figure("transformers' mean gap from f32", peer.mean())
    assert ours.mean() < 1.5 * peer.mean()


def test_greedy_generation_matches_transformers(folder, tokens, theirs):
    prompt = tokens[:-20]
    request = _core.Request(prompt, max_tokens=12, temperature=0)
    (ours,) = _core.Engine(reference.load_ours(folder)).generate([request])
    expected = theirs.generate(
        torch.tensor([prompt]), max_new_tokens=12, do_sample=False, eos_token_id=None
    )
    assert prompt + ours.tokens == expected[0].tolist()


def test_the_quantized_model_scores_the_same_in_transformers(folder, tokens, tmp_path, figure):
    _core.quantize(folder, tmp_path / "nvfp4")
    ours = reference.load_ours(tmp_path / "nvfp4").score([tokens])
    unpacked = reference.write_unpacked(tmp_path / "nvfp4", tmp_path / "unpacked")
    gap = reference.gaps(ours, reference.score(reference.load_theirs(unpacked), [tokens])).max()
    figure("largest gap", gap)
    assert gap < 1e-3
