"""Calibration, pruning and distillation on two ranks, against one."""

import json

import pytest
from several import GPU, ROWS

import nybble
from nybble import DistillOptions, PruneOptions

DATA = [{"input_ids": row} for row in ROWS]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=GPU)])
def place(request):
    precision = "f32" if request.param == "cpu" else "bf16"
    return {"device": request.param, "precision": precision, "threads": 1}


def test_calibration_sees_every_rank_s_tokens(divisible, place, tmp_path):
    source = divisible.with_name("bf16")
    options = nybble.QuantizeOptions(held_out=0)
    one, two = (
        nybble.quantize(source, tmp_path / str(tp), DATA, options, tp=tp, **place)["inputs"]
        for tp in (1, 2)
    )
    assert one
    assert two == one


def test_pruning_keeps_the_same_experts(divisible, place, tmp_path):
    def layers(tp):
        out = tmp_path / str(tp)
        return nybble.prune(divisible, out, 6, DATA, PruneOptions(held_out=0), tp=tp, **place)[
            "layers"
        ]

    for found, expected in zip(layers(2), layers(1), strict=True):
        assert found == pytest.approx(expected)


def test_routers_are_distilled_alike(divisible, place, tmp_path):
    def first_loss(tp):
        out = tmp_path / str(tp)
        options = DistillOptions(steps=1)
        teacher = divisible.with_name("bf16")
        nybble.distill(divisible, teacher, DATA, out, options, eval_data=DATA[:3], tp=tp, **place)
        return json.loads((out / "metrics.jsonl").read_text())["loss"]

    tolerance = 1e-3 if place["device"] == "cpu" else 0.5
    assert first_loss(2) == pytest.approx(first_loss(1), rel=tolerance)


def test_ranks_cache_a_teacher_and_learn_from_the_file(divisible, place, tmp_path):
    def kl(ep):
        out, file = tmp_path / str(ep), tmp_path / f"{ep}.bin"
        given = {"eval_data": DATA[:3], "teacher_logits": file, "ep": ep, **place}
        teacher, options = divisible.with_name("bf16"), DistillOptions(steps=1)
        return nybble.distill(divisible, teacher, DATA, out, options, **given)["before"]["kl"]

    assert kl(2) == pytest.approx(kl(1), rel=1e-3 if place["device"] == "cpu" else 0.5)


def test_a_dense_student_keeps_its_own_layout_beside_a_mixture(divisible, checkpoint, tmp_path):
    def result(tp):
        options = DistillOptions(steps=2, train="lora", rank=4)
        given = {"eval_data": DATA[:3], "device": "cpu", "precision": "f32", "threads": 1, "tp": tp}
        report = nybble.distill(checkpoint, divisible, DATA, tmp_path / str(tp), options, **given)
        return [report[stage]["kl"] for stage in ("before", "unmerged")]

    assert result(2) == pytest.approx(result(1), rel=1e-4)
