"""W4A4 against transformers, whose linear layers' inputs ModelOpt rounds."""

import json
import re

import pytest

pytest.importorskip("torch")

import packers
import reference
import small_models
import torch
from safetensors.torch import save_file

from nybble import _core

# Short, because one value that falls the other way at a rounding boundary changes all after it.
ROWS = small_models.token_rows([5, 14])
FUSED = {
    r"experts\.\d+\.": "experts.",
    r"(gate|up)_proj": "gate_up",
    r"\.[qkv]_proj": ".qkv",
    r"(q_a_proj|kv_a_proj_with_mqa)": "qkv_a",
}


def engine_module(module):
    """SGLang gives each of its modules the largest input scale of the layers that it holds."""
    for pattern, fused in FUSED.items():
        module = re.sub(pattern, fused, module)
    return module


class RoundedInputs(torch.overrides.TorchFunctionMode):
    def __init__(self, model, scales):
        super().__init__()
        parameters = dict(model.named_parameters())
        self.scales, self.modules = {}, {}
        for module in scales:
            key, index = reference.locate(parameters, f"{module}.weight")
            address = parameters[key][index].data_ptr()
            shared = [s for m, s in scales.items() if engine_module(m) == engine_module(module)]
            self.scales[address], self.modules[address] = max(shared), engine_module(module)
        self.saturated = dict.fromkeys(self.modules.values(), 0)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and args[1].data_ptr() in self.scales:
            scale, x = self.scales[args[1].data_ptr()], args[0]
            tensor = packers.modelopt_quantization().qtensor.NVFP4QTensor
            packed, blocks, _ = tensor.quantize(x.clone(), 16, weights_scaling_factor_2=scale)
            rounded = packed.dequantize(scale=blocks, double_scale=scale, block_sizes={-1: 16})
            over = x.reshape(-1, 16).abs().amax(1) > scale * 6 * 448
            self.saturated[self.modules[args[1].data_ptr()]] += int(over.sum())
            args = (rounded, *args[1:])
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "also"),
    [
        ("glm", ["mlp", "q_?_proj", "o_proj"]),
        ("qwen3-moe", ["mlp", "self_attn"]),
        ("llama-biased", []),
    ],
)
def test_scores_and_saturation_match(built, tmp_path, figure, name, also):
    out = tmp_path / "out"
    calibrator = _core.calibrator(small_models.token_rows([60]), device="cpu", threads=1)
    report = _core.quantize(built(name).folder, out, also=also, calibrator=calibrator, threads=1)
    assert json.loads(report)["input_scales"]["estimated"] == 0

    # As in ModelOpt's exports, each layer gets a scale of its own. Some are too small.
    tensors = reference.read_tensors(out)
    random = torch.Generator().manual_seed(0)
    scales = {}
    for key in sorted(key for key in tensors if key.endswith(".input_scale")):
        tensors[key] = tensors[key] / 16 * (0.2 + torch.rand((), generator=random) / 2)
        scales[key.removesuffix(".input_scale")] = tensors[key]
    save_file(tensors, out / "edited")
    (out / "edited").replace(out / "model.safetensors")

    model = reference.load_theirs(reference.write_unpacked(out, tmp_path / "unpacked"))
    with RoundedInputs(model, scales):
        theirs = reference.score(model, ROWS)
    ours = reference.load_ours(out, activations="nvfp4")
    gap = reference.gaps(ours.score(ROWS), theirs).max()
    figure("log-probability", gap)
    assert gap < 1e-3
    assert reference.gaps(reference.load_ours(out).score(ROWS), theirs).max() > 1e-2

    with RoundedInputs(model, scales) as mode:
        reference.score(model, [row[:-1] for row in ROWS])  # Scoring never runs a last token.
    counts = {
        layer["module"]: layer["saturated"]
        for layer in _core.saturation(ours)
        if layer["module"].endswith(("o_proj", "down_proj"))
    }
    assert sum(counts.values()) > 0
    assert counts == {key: mode.saturated[engine_module(key.replace("*", "0"))] for key in counts}
