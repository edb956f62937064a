"""Results that tests/oracle/record.py took from transformers, checked without torch."""

import array
import json
import math
import shutil
import statistics
from pathlib import Path

import pytest

from nybble import _core

TESTS = Path(__file__).resolve().parents[1]
FIXTURES = TESTS / "fixtures"
PUBLISHED = TESTS.parents[1] / "shared" / "models"

# In bf16 we may be this many times as far from the f32 results as transformers' bf16 is.
BF16_ALLOWANCE = 1.5

every_recording = pytest.mark.parametrize(
    "recording",
    [
        "glm-modelopt-all/own",
        "glm-modelopt-all/wide",
        "qwen3-moe-compressed/own",
        "qwen3-moe-compressed/wide",
        "llama3-f16/own",
    ],
)
every_mode = pytest.mark.parametrize(
    ("device", "precision"), [("cpu", "f32"), ("cpu", "bf16"), ("cuda", "bf16")]
)


@pytest.fixture
def expected(recording):
    return json.loads((FIXTURES / f"{recording}.json").read_text())


@pytest.fixture
def model(recording, expected, device, precision, tmp_path):
    if device == "cuda" and (obstacle := _core.gpu_obstacle()):
        pytest.skip(obstacle)
    folder = shutil.copytree((FIXTURES / recording).parent / "model", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | expected["config_changes"]))
    return _core.Model(folder, device=device, precision=precision, threads=1, latent_norm_eps=1e-6)


def read_f32_tensors(file):
    contents = file.read_bytes()
    start = 8 + int.from_bytes(contents[:8], "little")
    data = memoryview(contents)[start:]
    return {
        name: array.array("f", bytes(data[slice(*entry["data_offsets"])]))
        for name, entry in json.loads(contents[8:start]).items()
    }


@every_recording
@every_mode
def test_logprobs(model, expected, precision):
    rows = zip(model.score(expected["rows"]), expected["logprobs"], strict=True)
    gaps = [abs(ours - theirs) for row in rows for ours, theirs in zip(*row, strict=True)]
    if precision == "f32":
        assert all(gap < 1e-3 for gap in gaps), max(gaps)
    else:
        assert statistics.fmean(gaps) < BF16_ALLOWANCE * expected["bf16_mean_gap"]


@every_recording
@every_mode
def test_lora_gradients(model, expected, precision, recording):
    adapter = _core.Adapter.load(model, (FIXTURES / recording).parent / "adapter", trainable=True)
    trainer = _core.Trainer(model, adapter)
    ours = trainer.sft_gradients(list(map(_core.Example, expected["rows"], expected["trained"])))
    theirs = read_f32_tensors(FIXTURES / f"{recording}.safetensors")

    assert ours.keys() == theirs.keys()
    errors = {key: math.dist(ours[key], theirs[key]) for key in theirs}
    sizes = {key: math.hypot(*theirs[key]) for key in theirs}
    if precision == "f32":
        assert [key for key in theirs if not errors[key] <= 1e-3 * sizes[key]] == []
    else:
        error = math.hypot(*errors.values()) / math.hypot(*sizes.values())
        assert error < BF16_ALLOWANCE * expected["bf16_gradient_error"]


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("GLM-5.2", 743_377_019_904),
        ("GLM-5.2-NVFP4", 743_377_019_904),
        ("Qwen3-30B-A3B", 30_532_122_624),
    ],
)
def test_published_configs_give_the_published_sizes(name, parameters):
    if not (PUBLISHED / name).is_dir():
        pytest.skip(f"the config of {name} is not in {PUBLISHED}")
    assert json.loads(_core.inspect(PUBLISHED / name))["parameters"] == parameters
