import json
import shutil

import pytest
from tiny import run_cli

import nybble

TEXT = "The river turns, and the mill stands near it. We run and jump under the sky."


@pytest.fixture(scope="module")
def learned(checkpoint, tmp_path_factory):
    """A model that knows TEXT."""
    out = tmp_path_factory.mktemp("learned")
    model = nybble.Model(checkpoint, device="cpu", threads=1, trainable=True)
    nybble.sft(
        model, [{"text": TEXT}], out, nybble.SftOptions(steps=30, batch_size=1, learning_rate=0.01)
    )
    return out / "model"


def verdicts(model, data=({"text": TEXT},)):
    return {check.check: check.verdict for check in nybble.verify(model, data)}


def overwrite(folder, tensor, pattern):
    for shard in folder.glob("*.safetensors"):
        content = bytearray(shard.read_bytes())
        start = 8 + int.from_bytes(content[:8], "little")
        if entry := json.loads(content[8:start]).get(tensor):
            begin, end = (start + offset for offset in entry["data_offsets"])
            content[begin:end] = pattern * ((end - begin) // len(pattern))
            shard.write_bytes(content)


def test_a_sound_model_passes_and_is_left_as_it_was(load, learned):
    model = load(learned)
    before = model.score([TEXT])
    assert verdicts(model) == {
        "perplexity": "passed",
        "recall": "skipped",
        "gradient_step": "passed",
        "logprob_gap": "passed",
    }
    assert model.score([TEXT]) == before


def test_a_lost_tensor_fails(load, learned, tmp_path):
    folder = shutil.copytree(learned, tmp_path / "broken")
    overwrite(folder, "model.layers.0.mlp.down_proj.weight", b"\0")
    assert verdicts(load(folder))["perplexity"] == "failed"


def test_a_weight_that_is_not_a_number_fails_every_check(load, learned, tmp_path):
    folder = shutil.copytree(learned, tmp_path / "broken")
    overwrite(folder, "model.layers.1.mlp.up_proj.weight", b"\xff")
    assert set(verdicts(load(folder), None).values()) == {"failed"}


def test_with_no_tokenizer_the_arithmetic_is_still_checked(load, own_checkpoint):
    (own_checkpoint / "tokenizer.json").unlink()
    found = verdicts(load(own_checkpoint), None)
    assert list(found.values()) == ["skipped", "skipped", "passed", "passed"]


def test_random_weights_fail_the_command(checkpoint):
    result = run_cli("verify", checkpoint, "--device", "cpu", "--threads", 1, "--json")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [line["verdict"] for line in lines] == ["failed", "failed", "passed", "passed"]
    assert lines[-1]["logprob_gap"] == 0
    assert result.returncode == 1
    assert "perplexity, recall" in result.stderr
