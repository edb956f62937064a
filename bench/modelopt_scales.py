"""Quantizes a model's attention and MLP weights with NVIDIA ModelOpt, on the CPU.

`accuracy.py` calls this. ModelOpt's calibration, searches and export run as they are. The one
stand-in is for its Triton kernel that rounds weights under given scales, which needs a GPU.
"""

import shutil
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

# ModelOpt 0.49 decorates one helper with torch.jit.script, which the newest torch lacks.
with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.nn.modules import tensor_quantizer
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

RECIPES = {
    "default": mtq.NVFP4_DEFAULT_CFG,
    "mse": mtq.NVFP4_W4A4_WEIGHT_MSE_FP8_SWEEP_CFG,
    "local-hessian": mtq.NVFP4_W4A4_WEIGHT_LOCAL_HESSIAN_CFG,
}
WEIGHTS = "model.safetensors"


def round_blocks(
    x: torch.Tensor, amax: torch.Tensor, global_amax: torch.Tensor, *_: object
) -> torch.Tensor:
    """x in NVFP4, where each block's `amax` sets its scale."""
    unit = global_amax.float() / (6 * 448)
    scales = (amax.float().reshape(-1, 1) / (6 * unit)).clamp_(2**-9, 448)
    scales = scales.to(torch.float8_e4m3fn).float().mul_(unit)
    y = (x.float().reshape(len(scales), -1) / scales).clamp_(-6, 6)
    # Adding a number whose last place is the grid's step does the rounding.
    power = (y.view(torch.int32) & 0x7F800000).view(torch.float32)
    carrier = power.clamp_(min=1).mul_(1.5 * 2**22)
    return y.add_(carrier).sub_(carrier).mul_(scales).view(x.shape).to(x.dtype)


def check_stand_in() -> None:
    """Against ModelOpt's own packing and unpacking, which do run on the CPU."""
    x = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    packed, scales, unit = NVFP4QTensor.quantize(x.clone(), 16)
    theirs = packed.dequantize(scale=scales, double_scale=unit, block_sizes={-1: 16})
    ours = round_blocks(x, x.view(-1, 16).abs().amax(1), x.abs().max())
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0)


def quantize(source: Path, out: Path, method: str, sequences: list[list[int]]) -> None:
    """The searches see unrounded inputs, and take the input scales of the default beside `out`."""
    check_stand_in()
    model = AutoModelForCausalLM.from_pretrained(
        source,
        dtype=torch.bfloat16,
        attn_implementation="eager",  # The default is many times slower on a CPU.
    ).eval()
    recipe = RECIPES[method]
    if method != "default":
        off = {"quantizer_name": "*input_quantizer", "enable": False}
        recipe = recipe | {"quant_cfg": [*recipe["quant_cfg"], off]}

    def calibrate(model: torch.nn.Module) -> None:
        if method != "mse":  # Its search reads only the weights.
            for tokens in sequences:
                model.model(torch.tensor([tokens]), use_cache=False)

    unfinished = out.with_name(out.name + ".partial")
    shutil.rmtree(unfinished, ignore_errors=True)
    stand_in = mock.patch.object(tensor_quantizer, "static_blockwise_fp4_fake_quant", round_blocks)
    with torch.no_grad(), stand_in:
        mtq.quantize(model, recipe, calibrate)
        export_hf_checkpoint(model, export_dir=unfinished)
    if method != "default":
        default = load_file(out.with_name("modelopt-default") / WEIGHTS)
        scales = {name: value for name, value in default.items() if name.endswith("input_scale")}
        save_file(load_file(unfinished / WEIGHTS) | scales, unfinished / "both", {"format": "pt"})
        (unfinished / "both").replace(unfinished / WEIGHTS)
    unfinished.rename(out)
