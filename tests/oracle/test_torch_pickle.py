"""The form in which SGLang takes an adapter, as torch reads it."""

import pickle

import pytest

pytest.importorskip("torch")

import torch
from safetensors.torch import save_file

from nybble import _core


@pytest.mark.filterwarnings("error")
def test_the_pickle_gives_the_files_tensors(tmp_path):
    tensors = {"a.lora_A.weight": torch.randn(3, 300), "é.lora_B.weight": torch.randn(70000, 1)}
    save_file(tensors, tmp_path / "file")
    _core.write_torch_pickle(tmp_path / "file", tmp_path / "pickle")
    found = pickle.loads((tmp_path / "pickle").read_bytes())
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
