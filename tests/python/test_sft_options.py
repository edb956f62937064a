"""What SFT's options do to a step."""

import json
import math
import subprocess
import sys
from dataclasses import replace

import pytest
from runs import ROWS, SFT, factors, outcome
from tiny import write_json

import nybble
from nybble import Error, _core

# Row n has 2^n targets, so a count of targets tells which rows a step had.
POWERS = [{"input_ids": [n + 1] * (2**n + 1)} for n in range(8)]


def test_packed_rows_do_not_see_each_other_and_passes_accumulate(load, tmp_path):
    alone = [load(precision="f32").score([row["input_ids"]])[0] for row in POWERS]
    options = replace(SFT, steps=1, batch_size=8)
    [packed] = nybble.sft(load(precision="f32"), POWERS, tmp_path / "packed", options)
    assert packed["loss"] == pytest.approx(-sum(map(sum, alone)) / 255, rel=1e-6)
    apart = replace(options, batch_tokens=1)
    [summed] = nybble.sft(load(precision="f32"), POWERS, tmp_path / "apart", apart)
    for name in ("loss", "gradient_norm"):
        assert summed[name] == pytest.approx(packed[name], rel=1e-5)


@pytest.mark.parametrize("limit", [0, 0.01])
def test_clipping_bounds_the_gradient(load, tmp_path, limit):
    # With so large an epsilon and rate, AdamW's first step is the gradient itself.
    options = replace(SFT, steps=1, adam_epsilon=1e6, learning_rate=1e6, max_gradient_norm=limit)
    [line] = nybble.sft(load(), ROWS, tmp_path, options)
    moved = [x for name, b in factors(tmp_path / "adapter").items() if "lora_B" in name for x in b]
    assert line["gradient_norm"] > 0.1
    assert math.hypot(*moved) == pytest.approx(limit or line["gradient_norm"], rel=1e-4)


def test_a_split_is_held_out_whatever_the_seed(load, tmp_path):
    options, model = replace(SFT, steps=None, epochs=2, batch_size=6, eval_split=0.25), load()
    lines = nybble.sft(load(), POWERS, tmp_path / "a", options)
    [trained] = {line["tokens"] for line in lines}
    assert (len(lines), trained.bit_count()) == (2, 6)
    held_out = model.score([r["input_ids"] for n, r in enumerate(POWERS) if not trained >> n & 1])
    expected = -sum(map(sum, held_out)) / (255 - trained)
    assert lines[0]["initial_eval_loss"] == pytest.approx(expected, rel=1e-6)
    other = nybble.sft(load(), POWERS, tmp_path / "b", replace(options, seed=1))
    assert other[0]["tokens"] == trained


def test_a_split_that_cannot_be_made_is_refused(load, tmp_path):
    options = replace(SFT, eval_split=0.5)
    with pytest.raises(Error, match="leaves nothing to train on"):
        nybble.sft(load(), ROWS[:1], tmp_path, options)
    with pytest.raises(Error, match="not both"):
        nybble.sft(load(), ROWS, tmp_path, options, eval_data=ROWS)


def test_one_text_is_split_at_its_end(load, tmp_path):
    model, text = load(), "the sky, a jump, a run; " * 3
    tokens = [*model.chat.encode(text, special=True), model.chat.eos]
    last = tokens[(len(tokens) - 2) // 7 * 7 :]
    [scores] = model.score([last])
    options = replace(SFT, steps=1, max_length=8, eval_split=0.01)
    [line] = nybble.sft(model, [{"text": text}], tmp_path, options)
    assert line["initial_eval_loss"] == pytest.approx(-sum(scores) / len(scores), rel=1e-6)


@pytest.fixture(scope="module")
def mixture(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    config = json.loads((checkpoint / "config.json").read_text())
    config |= {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "head_dim": 16}
    config |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    write_json(folder / "config.json", config)
    _core.write_random_checkpoint(folder)
    return folder


@pytest.mark.parametrize(
    "change",
    [
        {"rslora": True, "rank": 3},
        {"shared_outer": True},
        {"optimizer_state": "bf16"},
        {"beta1": 0.5},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_option_takes_effect_and_survives_a_resume(load, mixture, tmp_path, change):
    def run(name, options):
        nybble.sft(load(mixture), POWERS[:4], tmp_path / name, options)
        return outcome(tmp_path / name)

    options = replace(SFT, steps=4, **change)
    whole = run("whole", options)
    first = next(iter(change))
    usual = run("usual", replace(options, **{first: getattr(SFT, first)}))
    assert whole["metrics"] != usual["metrics"]
    run("parts", replace(options, steps=2))
    assert run("parts", replace(options, resume=True)) == whole


def test_a_long_row_with_few_targets_needs_no_logits(tmp_path):
    length, vocabulary = 32768, 154880  # All its logits would take 20.3 GB.
    config = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 16}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": vocabulary}
    write_json(tmp_path / "config.json", config | {"max_position_embeddings": length})
    _core.write_random_checkpoint(tmp_path)
    program = f"""
import sys, nybble
row = {{"input_ids": [1] * {length}, "loss_mask": [0] * {length - 16} + [1] * 16}}
options = nybble.SftOptions(max_length={length}, batch_size=1, targets=("mlp",), recompute=False)
[line] = nybble.sft(nybble.Model(sys.argv[1], device="cpu"), [row], sys.argv[1] + "/run", options)
peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
print(line["tokens"], int(peak) * 1024)
"""
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    targets, peak = map(int, done.stdout.split())
    assert targets == 16
    assert peak < length * vocabulary * 4 / 40
