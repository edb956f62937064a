"""NVFP4 packing and unpacking, by ModelOpt and by compressed-tensors themselves."""

import functools
from unittest import mock

import pytest
import torch


@functools.cache
def modelopt_quantization():
    # ModelOpt 0.49 decorates one helper with torch.jit.script, which the newest torch lacks.
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        return pytest.importorskip("modelopt.torch.quantization")


def _modelopt_tensor():
    return modelopt_quantization().qtensor.NVFP4QTensor


def pack_modelopt(weight):
    packed, scale, overall = _modelopt_tensor().quantize(weight, 16)
    return {
        "weight": packed._quantized_data,
        "weight_scale": scale,
        "weight_scale_2": overall,
        "input_scale": torch.tensor(0.01),
    }


def pack_compressed_tensors(weight):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme("NVFP4", ["Linear"])
    blocks = weight.float().unflatten(1, (-1, 16))
    overall = generate_gparam(blocks.min(), blocks.max())
    scale, _ = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme.weights, overall)
    tensors = {"weight": weight, "weight_scale": scale, "weight_global_scale": overall}
    packed = NVFP4PackedCompressor.compress(tensors, scheme)
    return {**packed, "input_global_scale": torch.tensor([100.0])}


def _unpack_modelopt(tensors, module):
    codes = tensors[f"{module}.weight"]
    shape = torch.Size((codes.shape[0], 2 * codes.shape[1]))
    return _modelopt_tensor()(shape, torch.float32, codes).dequantize(
        scale=tensors[f"{module}.weight_scale"],
        double_scale=tensors[f"{module}.weight_scale_2"],
        block_sizes={-1: 16},
    )


def _unpack_compressed_tensors(tensors, module):
    """The steps of its `decompress`, in f32 where that rounds to bf16."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    codes = tensors[f"{module}.weight_packed"]
    return dequantize(
        x_q=unpack_fp4_from_uint8(codes, codes.shape[0], 2 * codes.shape[1]).float(),
        scale=tensors[f"{module}.weight_scale"].float(),
        args=preset_name_to_scheme("NVFP4", ["Linear"]).weights,
        global_scale=tensors[f"{module}.weight_global_scale"],
        dtype=torch.float32,
    )


def unpack(tensors):
    """A checkpoint's weights in f32, without their scales."""
    weights = {}
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if leaf == "weight_packed":
            weights[f"{module}.weight"] = _unpack_compressed_tensors(tensors, module)
        elif tensor.dtype == torch.uint8:
            weights[name] = _unpack_modelopt(tensors, module)
        elif "scale" not in leaf:
            weights[name] = tensor.float()
    return weights
