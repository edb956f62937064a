"""The form in which SGLang takes an adapter, as torch reads it."""

import io
import json
import pickle

import pytest

pytest.importorskip("torch")

import torch
from safetensors.torch import save_file

from nybble import _core


class StrictUnpickler(pickle.Unpickler):
    """Like SGLang's, it allows only a few names, and reads storages with `weights_only`."""

    def find_class(self, module, name):
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda data: torch.load(io.BytesIO(data), weights_only=True)
        assert name in ("_rebuild_tensor_v2", "OrderedDict")
        return super().find_class(module, name)


def send(folder, ranks, **settings):
    """The factors of an adapter with these modules, and the config and tensors that SGLang gets."""
    factors = {}
    for module, rank in ranks.items():
        factors[f"base_model.model.{module}.lora_A.weight"] = torch.randn(rank, 300)
        factors[f"base_model.model.{module}.lora_B.weight"] = torch.randn(7000, rank)
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 3, "lora_alpha": 5} | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))
    config = json.loads(_core.write_sglang_adapter(folder, folder / "pickle"))
    return factors, config, StrictUnpickler(io.BytesIO((folder / "pickle").read_bytes())).load()


def product(factors, module):
    name = f"base_model.model.{module}"
    return factors[f"{name}.lora_B.weight"] @ factors[f"{name}.lora_A.weight"]


def test_an_adapter_of_one_rank_and_scale_arrives_as_it_is(tmp_path):
    factors, config, found = send(tmp_path, {"é.o_proj": 3, "mlp.experts.0.down_proj": 3})
    torch.testing.assert_close(found, factors, rtol=0, atol=0)
    assert (config["r"], config["lora_alpha"]) == (3, pytest.approx(5))
    assert config["target_modules"] == ["down_proj", "gate_proj", "o_proj"]


def test_other_ranks_and_scales_keep_their_products(tmp_path):
    ranks = {"a.q_proj": 3, "a.v_proj": 8, "a.o_proj": 3}
    patterns = {"rank_pattern": {"v_proj": 8}, "alpha_pattern": {"o_proj": 1}}
    factors, config, found = send(tmp_path, ranks, **patterns)
    assert config["r"] == 8
    assert all(8 in tensor.shape for tensor in found.values())
    for module, scale in {"a.q_proj": 5 / 3, "a.v_proj": 5 / 8, "a.o_proj": 1 / 3}.items():
        theirs = config["lora_alpha"] / config["r"] * product(found, module)
        torch.testing.assert_close(theirs, scale * product(factors, module))


@pytest.mark.parametrize(
    ("given", "missing"),
    [
        ("q_proj k_proj", "v_proj"),
        ("v_proj", "q_proj"),
        ("up_proj down_proj", "gate_proj"),
        ("q_a_proj", "kv_a_proj_with_mqa"),
        ("kv_a_proj_with_mqa", "q_a_proj"),
    ],
)
def test_half_of_what_sglang_fuses_is_refused(tmp_path, given, missing):
    with pytest.raises(_core.Error, match=f"without one on {missing}"):
        send(tmp_path, {f"a.{name}": 3 for name in given.split()})
