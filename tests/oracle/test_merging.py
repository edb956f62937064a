import json

import pytest

pytest.importorskip("torch")
pytest.importorskip("peft")

import packers
import reference
import small_models
import torch
from test_peft import PEFT_ADAPTERS, save_peft_adapter

import nybble
from nybble import _core

ROWS = small_models.token_rows([9, 40])

ADAPTERS = {
    "dense": PEFT_ADAPTERS["dense"],
    "rslora-and-patterns": PEFT_ADAPTERS["rslora-and-patterns"],
    "head": PEFT_ADAPTERS["head"],
    "router": PEFT_ADAPTERS["router"],
    "experts-and-kv_b_proj": ("glm", PEFT_ADAPTERS["stacks"][1]),
    "f16": ("llama3-f16", {"target_modules": ["q_proj", "down_proj"]}),
    "granite": ("granite", {"target_modules": ["q_proj", "o_proj"]}),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_16_bit_merge_is_pefts_rounded_once(built, tmp_path, kind):
    name, settings = ADAPTERS[kind]
    case = built(name)
    theirs = save_peft_adapter(case, tmp_path / "adapter", **settings).merge_and_unload()
    report = nybble.merge(case.folder, tmp_path / "adapter", tmp_path / "out", threads=1)
    assert report["survived"] == pytest.approx(1, abs=1e-2)
    assert report["warnings"] == []

    before, after = (reference.read_tensors(folder) for folder in (case.folder, tmp_path / "out"))
    assert {k: (v.dtype, v.shape) for k, v in after.items()} == {
        k: (v.dtype, v.shape) for k, v in before.items()
    }
    dtype = small_models.CASES[name].dtype
    ours = reference.load_theirs(tmp_path / "out")
    for key, exact in theirs.named_parameters():
        # Sums in another order may fall on the other side of a tie.
        apart = ours.get_parameter(key) != exact.to(dtype)
        assert apart.float().mean() < 2e-3, key
        torch.testing.assert_close(
            ours.get_parameter(key), exact, rtol=torch.finfo(dtype).eps, atol=1e-7
        )


def test_a_tied_head_is_untied_so_that_the_embedding_stays(built, tmp_path):
    case = built("llama3-f16")
    theirs = save_peft_adapter(case, tmp_path / "adapter", target_modules=["lm_head"])
    assert nybble.merge(case.folder, tmp_path / "adapter", tmp_path / "out")["untied_head"]
    ours = reference.load_theirs(tmp_path / "out")
    assert torch.equal(ours.get_input_embeddings().weight, theirs.get_input_embeddings().weight)
    assert reference.gaps(reference.score(ours, ROWS), reference.score(theirs, ROWS)).max() < 1e-2


def test_stacked_experts_and_their_router_merge_in_place(built, tmp_path):
    case = built("granite")
    model = reference.load_ours(case.folder)
    adapter = _core.Adapter.create(model, rank=4, targets=["experts", "router"])
    _core.Trainer(model, adapter).sft_step(reference.examples(ROWS), 1e-2)
    adapter.save(tmp_path / "adapter", "base")
    nybble.merge(case.folder, tmp_path / "adapter", tmp_path / "out", threads=1)

    before, after = (reference.read_tensors(folder) for folder in (case.folder, tmp_path / "out"))
    assert after.keys() == before.keys()
    unmerged = model.score(ROWS, adapter=adapter)
    merged = reference.score(reference.load_theirs(tmp_path / "out"), ROWS)
    effect = reference.gaps(unmerged, model.score(ROWS)).median()
    assert reference.gaps(unmerged, merged).median() < effect / 20


def updates(adapter, scale):
    factors = reference.read_factors(adapter)
    return {
        name.replace(".lora_A.", "."): scale * factors[name.replace("lora_A", "lora_B")] @ a
        for name, a in factors.items()
        if ".lora_A." in name
    }


@pytest.mark.parametrize("scale", [0.02, 20])
@pytest.mark.parametrize("name", ["glm-modelopt-all", "glm-compressed-all"])
def test_the_reported_survival_is_what_the_formats_owner_decodes(built, tmp_path, name, scale):
    case = built(name)
    before = reference.read_tensors(case.unpacked)
    adapter = reference.write_random_adapter(before, tmp_path / "adapter", 4, scale)
    report = nybble.merge(case.folder, adapter, tmp_path / "out", threads=1)

    after = packers.unpack(reference.read_tensors(tmp_path / "out"))
    wanted = updates(adapter, scale)
    update = torch.cat([value.flatten() for value in wanted.values()]).double()
    change = torch.cat([(after[key] - before[key]).flatten() for key in wanted]).double()
    survived = (change @ update / (update @ update)).item()
    noise = ((change - survived * update).norm() / update.norm()).item()
    assert (report["survived"], report["noise"]) == pytest.approx((survived, noise), rel=1e-3)
    # About an eighth of these weights have their block's top code, and cannot move outwards.
    assert survived == pytest.approx(1 if scale > 1 else 1 - 1 / 16, abs=0.05)
    # Random rounding has at most twice the squared error of quantizing the sum afresh.
    exact = torch.cat([(before[key] + wanted[key]).flatten() for key in wanted])
    assert (change - update).norm() < 2**0.5 * 0.083 * exact.norm()
    assert bool(report["warnings"]) == (scale < 1)


def test_a_dequantized_merge_loads_in_plain_transformers(built, tmp_path):
    case = built("glm-modelopt-all")
    weights = reference.read_tensors(case.unpacked)
    adapter = reference.write_random_adapter(weights, tmp_path / "adapter", 4, 1)
    out = tmp_path / "out"
    nybble.merge(case.folder, adapter, out, options=nybble.MergeOptions(dequantize=True), threads=1)
    assert "quantization_config" not in json.loads((out / "config.json").read_text())

    after, wanted = reference.read_tensors(out), updates(adapter, 1)
    assert not [key for key in after if "_scale" in key]
    for key, old in weights.items():
        torch.testing.assert_close(
            after[key].float(), old + wanted.get(key, 0), rtol=2**-8, atol=1e-6
        )
    theirs = reference.score(reference.load_theirs(out), ROWS)
    assert reference.gaps(reference.load_ours(out).score(ROWS), theirs).max() < 1e-3
