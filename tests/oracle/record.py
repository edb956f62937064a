"""Rewrites tests/fixtures with results from transformers: python tests/oracle/record.py"""

import json
import shutil
import tempfile
from pathlib import Path

import reference
import small_models
import torch
import transformers
from safetensors.torch import save_file

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"

# In a small random model, bf16's rounding changes many tokens' keys and experts, and that noise
# would hide a fault. So the same weights also run with every expert and most keys chosen.
CASES = {
    "glm-modelopt-all": {
        "own": {},
        "wide": {"index_topk": 112, "num_experts_per_tok": 9, "topk_group": 3},
    },
    "qwen3-moe-compressed": {"own": {}, "wide": {"num_experts_per_tok": 5}},
    "llama3-f16": {"own": {}},
}
ROWS = small_models.token_rows([7, 8, 9, 64, 150])
RANK, SCALE = 2, 2


def flatten(gradients):
    return torch.cat([gradients[name].flatten() for name in sorted(gradients)])


def record_results(unpacked, out, variant, changes):
    exact = reference.load_theirs(unpacked, torch.float32, **changes)
    rounded = reference.load_theirs(unpacked, torch.bfloat16, **changes)
    logprobs = reference.score(exact, ROWS)
    gradients = reference.lora_gradients(exact, out / "adapter", SCALE, ROWS)
    rounded_gradients = reference.lora_gradients(rounded, out / "adapter", SCALE, ROWS)
    save_file(gradients, out / f"{variant}.safetensors")
    expected = {
        "recorded_with": {"torch": torch.__version__, "transformers": transformers.__version__},
        "config_changes": changes,
        "rows": ROWS,
        "trained": [reference.trained_marks(row) for row in ROWS],
        "logprobs": [[round(value, 6) for value in row] for row in logprobs],
        # How far transformers in bf16 is from itself in f32.
        "bf16_mean_gap": reference.gaps(reference.score(rounded, ROWS), logprobs).mean().item(),
        "bf16_gradient_error": reference.relative_error(
            flatten(rounded_gradients), flatten(gradients)
        ),
    }
    (out / f"{variant}.json").write_text(json.dumps(expected) + "\n")


def record(name, scratch):
    case = small_models.build(name, scratch)
    out = FIXTURES / name
    shutil.rmtree(out, ignore_errors=True)
    shutil.copytree(case.folder, out / "model")
    weights = reference.read_tensors(case.unpacked)
    reference.write_random_adapter(weights, out / "adapter", RANK, SCALE)
    for variant, changes in CASES[name].items():
        record_results(case.unpacked, out, variant, changes)


if __name__ == "__main__":
    for case_name in CASES:
        with tempfile.TemporaryDirectory() as folder:
            record(case_name, Path(folder))
