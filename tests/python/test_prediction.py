import json

import pytest
from tiny import write_json

import nybble
from nybble import _core

GLM = {
    "model_type": "glm_moe_dsa",
    "vocab_size": 24,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "index_n_heads": 2,
    "index_head_dim": 16,
    "index_topk": 8,
    "index_share_for_mtp_iteration": True,
    "initializer_range": 0.05,
}
ONE_STEP = nybble.PredictionOptions(steps=1)
DATA = [{"input_ids": [1, 2, 3, 4, 5]}]


@pytest.fixture
def trunk(tmp_path):
    (tmp_path / "bf16").mkdir()
    write_json(tmp_path / "bf16/config.json", GLM)
    _core.write_random_checkpoint(tmp_path / "bf16", seed=1)
    return tmp_path / "bf16"


def acceptance(model, requests, expected):
    completions = _core.Engine(model.core, draft_steps=3).generate(requests)
    assert [(c.tokens, c.logprobs) for c in completions] == [
        (c.tokens, c.logprobs) for c in expected
    ]
    return sum(c.accepted for c in completions) / sum(c.drafted for c in completions)


def test_a_trained_layer_drafts_what_the_trunk_will_say(trunk, load, tmp_path):
    nybble.quantize(trunk, tmp_path / "nvfp4")
    model = load(tmp_path / "nvfp4")
    prompts = [[first, second] for first in range(8) for second in range(12)]
    requests = [_core.Request(prompt, max_tokens=14, temperature=0) for prompt in prompts]
    plain = model.engine.generate(requests)
    rows = [{"input_ids": p + c.tokens} for p, c in zip(prompts, plain, strict=True)]

    nybble.train_prediction_layer(model, rows, tmp_path / "fresh", ONE_STEP)
    fresh = load(tmp_path / "fresh")
    options = nybble.PredictionOptions(steps=80, learning_rate=1e-2)
    nybble.train_prediction_layer(fresh, rows[:-12], tmp_path / "trained", options)
    before = acceptance(fresh, requests[-12:], plain[-12:])
    after = acceptance(load(tmp_path / "trained"), requests[-12:], plain[-12:])
    assert before < 0.15
    assert after > 0.6


def test_drafts_share_the_trunks_random_numbers(trunk, load, tmp_path):
    """Both distributions are nearly flat, so independent draws would agree once in 24."""
    nybble.train_prediction_layer(load(trunk), DATA, tmp_path / "out", ONE_STEP)
    model = load(tmp_path / "out")
    requests = [_core.Request([1, 2], max_tokens=30, temperature=5, seed=i) for i in range(4)]
    assert acceptance(model, requests, model.engine.generate(requests)) > 0.5


@pytest.mark.parametrize("format", ["modelopt", "compressed-tensors"])
def test_the_configs_exclude_the_new_layer_from_quantization(trunk, load, tmp_path, format):
    nybble.quantize(trunk, tmp_path / "nvfp4", options=nybble.QuantizeOptions(format=format))
    nybble.train_prediction_layer(load(tmp_path / "nvfp4"), DATA, tmp_path / "out", ONE_STEP)
    report = nybble.inspect(tmp_path / "out")
    assert (report["prediction_layers"], report["problems"]) == (1, [])
    assert report["engine_problems"] == []
    _core.Engine(load(tmp_path / "out").core, draft_steps=1)

    # The check would have noticed the old list.
    old = json.loads((tmp_path / "nvfp4/config.json").read_text())
    write_json(tmp_path / "out/config.json", old | {"num_nextn_predict_layers": 1})
    assert nybble.inspect(tmp_path / "out")["engine_problems"] != []


def test_a_bad_folder_is_refused_before_training_and_a_failure_leaves_none(trunk, load, tmp_path):
    def interrupt(metrics):
        raise KeyboardInterrupt

    model = load(trunk)
    with pytest.raises(nybble.Error, match="is the source"):
        nybble.train_prediction_layer(model, DATA, trunk, on_step=interrupt)
    with pytest.raises(KeyboardInterrupt):
        nybble.train_prediction_layer(model, DATA, tmp_path / "out", on_step=interrupt)
    with pytest.raises(nybble.Error, match="beyond its second"):
        nybble.train_prediction_layer(model, [{"input_ids": [1, 2]}], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_drafting_says_when_only_the_config_has_the_layer(trunk, load):
    write_json(trunk / "config.json", GLM | {"num_nextn_predict_layers": 1})
    with pytest.raises(nybble.Error, match=r"no file holds a tensor of model\.layers\.2"):
        _core.Engine(load(trunk).core, draft_steps=2)
