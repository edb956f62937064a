import shutil
from pathlib import Path

import numpy as np
import pytest
from tiny import conversation, write_json

import nybble
from nybble import Error, Sampling

SHORT = Sampling(max_tokens=12)


def test_the_sampler_and_the_scorer_agree_to_the_bit(load):
    model = load()
    result = model.generate([5, 6, 7], Sampling(max_tokens=12, temperature=1))
    assert model.score([[5, 6, 7, *result.tokens]])[0][2:] == result.logprobs


def test_a_string_is_a_users_message(load):
    model = load()
    expected = model.generate(model.chat.prompt(conversation("hi")), SHORT)
    assert model.generate("hi", SHORT) == expected
    assert model.generate(conversation("hi"), SHORT) == expected


def test_streamed_text_is_the_whole_text(load):
    model = load()
    for seed in range(8):
        pieces = []
        sampling = Sampling(max_tokens=20, temperature=1)
        text = model.generate("hi", sampling, seed=seed, on_text=pieces.append).text
        assert "".join(pieces) == text


@pytest.mark.parametrize(
    ("config", "samples"),
    [
        ({}, False),
        ({"do_sample": False, "temperature": 0.9}, False),
        ({"do_sample": True, "top_k": 1}, False),
        ({"do_sample": True, "top_k": None}, True),
        ({"temperature": 0.9}, True),
    ],
)
def test_the_checkpoint_gives_the_sampling_defaults(load, own_checkpoint, config, samples):
    write_json(own_checkpoint / "generation_config.json", {"max_new_tokens": 9, **config})
    model = load(own_checkpoint)
    greedy = load().generate("hi", Sampling(max_tokens=9, temperature=0)).tokens
    assert (model.generate("hi").tokens != greedy) == samples
    assert model.generate("hi", Sampling(temperature=0)).tokens == greedy


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"temperature": "0.7"}, "temperature must be a number"),
        ({"top_k": 1.5}, "top_k must be a whole number"),
        ({"max_new_tokens": 10**30}, "max_new_tokens must be a whole number"),
        ({"eos_token_id": [[1]]}, "eos_token_id must be"),
    ],
)
def test_a_bad_sampling_default_is_named(load, own_checkpoint, config, cause):
    write_json(own_checkpoint / "generation_config.json", config)
    with pytest.raises(Error, match=f"generation_config.json: {cause}"):
        load(own_checkpoint).generate("hi")


def test_a_sampling_default_that_is_not_applied_is_reported(load, own_checkpoint, caplog):
    config = {"top_k": 1.0, "num_beams": 1, "typical_p": 0.5}
    write_json(own_checkpoint / "generation_config.json", config)
    assert load(own_checkpoint).generate("hi", SHORT) == load().generate("hi", SHORT)
    assert caplog.text.endswith("does not apply typical_p\n")


def test_token_ids_may_be_of_any_integer_type(load):
    class Id:  # as NumPy's and PyTorch's are
        def __init__(self, value):
            self.value = value

        def __index__(self):
            return self.value

    model = load()
    assert model.generate([Id(1), Id(2)], SHORT) == model.generate([1, 2], SHORT)
    assert model.score([[Id(1), Id(2)]]) == model.score([[1, 2]])
    for rows in ([[1, 2**40]], [[1.5]], [1, 2]):
        with pytest.raises(Error, match="row 1"):
            model.score(rows)


def test_the_checkpoint_and_its_template_give_the_stop_tokens(load, own_checkpoint):
    first = load().generate("hi", SHORT).tokens[0]
    write_json(own_checkpoint / "generation_config.json", {"eos_token_id": [first, 319]})
    model = load(own_checkpoint)
    assert set(model.stop_tokens) == {first, 319, model.chat.token_id("<|im_end|>")}
    result = model.generate("hi", SHORT)
    assert (result.text, result.tokens, result.stopped) == ("", [first], True)


def test_token_ids_need_no_tokenizer(load, own_checkpoint, tmp_path):
    (own_checkpoint / "tokenizer.json").unlink()
    model = load(own_checkpoint)
    assert len(model.generate([1, 2], SHORT).tokens) == 12
    assert model.score([[1, 2, 3]]) == load().score([[1, 2, 3]])
    assert len(nybble.sft(model, [{"input_ids": [1, 2, 3]}], tmp_path / "run")) == 1
    with pytest.raises(Error, match="has no tokenizer"):
        model.generate("hi")


def test_a_name_downloads_only_what_is_needed(load, checkpoint, tmp_path, monkeypatch):
    asked = []

    def download(name, allow_patterns, revision):
        assert name == "owner/model"
        asked.extend(allow_patterns)
        for file in checkpoint.iterdir():
            if file.name in allow_patterns:
                shutil.copy(file, tmp_path)
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert load("owner/model").generate("hi", SHORT) == load().generate("hi", SHORT)
    assert not any("*" in pattern for pattern in asked)
    for mistake in ("./owner/model", "model", "/no/such", Path("owner/model")):
        with pytest.raises(Error, match="no such folder"):
            load(mistake)


def test_a_model_that_cannot_run_is_refused_before_its_weights_are_fetched(tmp_path, monkeypatch):
    asked = []

    def download(name, allow_patterns, revision):
        asked.extend(allow_patterns)
        write_json(tmp_path / "config.json", {"model_type": "mamba"})
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(Error, match="mamba"):
        nybble.Model("owner/model")
    assert "model.safetensors" not in asked


def test_an_empty_name_is_not_the_working_folder(checkpoint, load, monkeypatch):
    monkeypatch.chdir(checkpoint)
    with pytest.raises(nybble.Error, match="is empty"):
        load("")


def test_sampling_takes_numpy_s_numbers(load):
    given = Sampling(temperature=np.float32(0.5), max_tokens=np.int64(3))
    assert load().generate("hi", given) == load().generate(
        "hi", Sampling(temperature=0.5, max_tokens=3)
    )
