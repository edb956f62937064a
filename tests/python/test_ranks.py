"""Several ranks against one: real processes, over MPI on the CPU and over NCCL on a GPU."""

import math
import re
import shutil
import struct
from dataclasses import replace

import pytest
from runs import RL, SFT, Letters, factors, spans, train
from several import GPU, ROWS, write_model

import nybble
from nybble import Error, Sampling, _core
from nybble.ranks import on_ranks

LAYOUTS = {
    "tp2": {"tp": 2},
    "ep4": {"ep": 4},
    "tp4-ep4-etp2": {"tp": 4, "ep": 4, "etp": 2},
    "tp8": {"tp": 8},
}
EXAMPLES = [_core.Example(row, [True] * len(row)) for row in ROWS]
TEN_STEPS = replace(SFT, steps=10, learning_rate=3e-3, save_every=5, eval_every=0)
# Relative to the length of what is compared. A GPU has only bf16, whose step is 2^-8, and there a
# rounding can also change a token's experts.
TOLERANCE = {"cpu": 2e-5, "cuda": 0.1}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=GPU)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def load(divisible, device):
    precision = "f32" if device == "cpu" else "bf16"
    return lambda folder=None, **options: nybble.Model(
        folder or divisible, device=device, precision=precision, threads=1, **options
    )


@pytest.fixture(scope="module", params=LAYOUTS)
def layout(request):
    return LAYOUTS[request.param]


@pytest.fixture(scope="module")
def alone(load, tmp_path_factory):
    """One rank's run of ten steps: its folder and its metrics."""
    out = tmp_path_factory.mktemp("alone")
    return out, train(load(), out, TEN_STEPS)


@pytest.fixture(scope="module")
def smooth(tmp_path_factory):
    """Every token takes every expert and key. In bf16 a rounding can change those choices, which
    moves even one rank's gradient a quarter away from f32's, and would hide a smaller fault."""
    return write_model(tmp_path_factory.mktemp("smooth"), num_experts_per_tok=10, index_topk=64)


@pytest.fixture
def check_close(device):
    def check(found, expected, tolerance=None):
        found, expected = flat(found), flat(expected)
        assert math.hypot(*expected) > 0
        assert math.dist(found, expected) / math.hypot(*expected) < (tolerance or TOLERANCE[device])

    return check


def flat(values):
    if isinstance(values, dict):
        values = [values[name] for name in sorted(values)]
    return [x for part in values for x in flat(part)] if isinstance(values, list) else [values]


def losses(lines):
    return [line["loss"] for line in lines]


def test_log_probabilities_match_one_rank(load, layout, alone, check_close):
    one, many = load(adapter=alone[0]), load(adapter=alone[0], **layout)
    check_close(many.score(ROWS), one.score(ROWS))
    assert many.core.weight_bytes < one.core.weight_bytes


def test_a_rank_that_gets_no_token_changes_no_bit(load, layout):
    model = load(**layout)
    assert model.score(ROWS[:1]) == model.score(ROWS)[:1]


@pytest.fixture
def check_gradients(load, alone, device, check_close):
    def gradients(model):
        adapter = on_ranks(_core.Adapter.load)(model.core, alone[0] / "adapter", trainable=True)
        return on_ranks(_core.Trainer)(model.core, adapter).sft_gradients(EXAMPLES)

    def check(folder, layout):
        tolerance = 0.04 if device == "cuda" else None  # twice bf16's distance from f32
        found, expected = gradients(load(folder, **layout)), gradients(load(folder))
        assert found.keys() == expected.keys()
        for kind in ("q_a_proj", "kv_b_proj", "o_proj", ".experts.", "shared_experts"):
            check_close(*({n: g[n] for n in g if kind in n} for g in (found, expected)), tolerance)

    return check


def test_gradients_match_one_rank(layout, divisible, smooth, device, check_gradients):
    check_gradients(smooth if device == "cuda" else divisible, layout)


def test_gradients_match_when_some_ranks_experts_get_no_token(check_gradients, tmp_path):
    """The routers' biases leave no choice for a rounding to change."""
    folder = write_model(tmp_path, index_topk=64)
    data = bytearray((folder / "model.safetensors").read_bytes())
    for name, span in spans(data).items():
        if name.endswith("e_score_correction_bias"):
            data[span] = struct.pack("<10f", 0, 9, 0, 0, 0, 0, 0, 0, 9, 0)
    (folder / "model.safetensors").write_bytes(data)
    check_gradients(folder, {"tp": 2, "ep": 4})


def test_ten_steps_match_one_rank_and_resume_under_another_layout(
    load, layout, alone, tmp_path, check_close
):
    def copy_as_if_killed(line):
        if line["step"] == 7:
            shutil.copytree(tmp_path / "whole", tmp_path / "killed")

    lines = train(load(**layout), tmp_path / "whole", TEN_STEPS, on_step=copy_as_if_killed)
    check_close(losses(lines), losses(alone[1]))
    assert losses(lines)[-1] < 0.9 * losses(lines)[0]
    if "etp" in layout:
        lines = train(load(tp=2), tmp_path / "killed", replace(TEN_STEPS, resume=True))
        check_close(losses(lines)[-3:], losses(alone[1])[-3:])


def test_sampler_and_trainer_agree_to_the_bit(load, layout, alone, tmp_path):
    lines = nybble.rl(load(adapter=alone[0], **layout), Letters(), tmp_path, replace(RL, steps=2))
    assert [line["logprob_gap"] for line in lines] == [0, 0]
    assert any(line["gradient_norm"] > 0 for line in lines)


def test_each_expert_keeps_its_own_factors(load, layout, alone, tmp_path):
    """Each is filled with its number. In between, it is saved under this layout."""
    data = bytearray((alone[0] / "adapter" / "adapter_model.safetensors").read_bytes())
    for name, span in spans(data).items():
        if ".experts." in name:
            number = int(name.split(".experts.")[1].split(".")[0])
            data[span] = struct.pack("<f", number) * ((span.stop - span.start) // 4)
    (tmp_path / "0").mkdir()
    (tmp_path / "0" / "adapter_model.safetensors").write_bytes(data)
    config = (alone[0] / "adapter" / "adapter_config.json").read_bytes()
    (tmp_path / "0" / "adapter_config.json").write_bytes(config)

    for hop, settings in enumerate([layout, {"tp": 2, "ep": 1, "etp": 2}]):
        core = load(**settings).core
        adapter = on_ranks(_core.Adapter.load)(core, tmp_path / str(hop), trainable=True)
        adapter.save(tmp_path / str(hop + 1), "tiny")
        assert factors(tmp_path / str(hop + 1)) == factors(tmp_path / "0")


def test_pipeline_stages_give_one_rank_s_bits(load, alone):
    one, staged = load(adapter=alone[0]), load(adapter=alone[0], pp=2)
    assert staged.generate(ROWS[2], Sampling(max_tokens=8)) == one.generate(
        ROWS[2], Sampling(max_tokens=8)
    )
    assert staged.core.weight_bytes < 0.8 * one.core.weight_bytes
    with pytest.raises(Error, match="One that can is --pp-size 2"):
        load(pp=3)


def test_the_ranks_outlive_errors_that_all_meet(load, tmp_path):
    model = load(ep=2)
    before = model.generate("the sky", Sampling(max_tokens=6))

    def interrupt(_text):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.generate("the sky", Sampling(max_tokens=6), on_text=interrupt)
    with pytest.raises(Error, match="max_position_embeddings"):
        model.core.score([[1] * 2000])
    with pytest.raises(Error):
        on_ranks(_core.Adapter.load)(model.core, tmp_path)
    assert model.generate("the sky", Sampling(max_tokens=6)) == before


def test_what_one_rank_cannot_load_is_every_rank_s_error(load, divisible, tmp_path):
    folder = shutil.copytree(divisible, tmp_path / "damaged")
    data = bytearray((folder / "model.safetensors").read_bytes())
    name = "model.layers.2.mlp.experts.9.up_proj.weight_scale"
    data[spans(data)[name].stop - 1] = 0x7F
    (folder / "model.safetensors").write_bytes(data)
    model = load(ep=2)
    with pytest.raises(Error, match=f"{name} .* NaN scale in row 31"):
        load(folder, ep=1, etp=2)
    assert model.score(ROWS[:1])


def test_the_least_bound_is_that_of_the_largest_share(load, tmp_path):
    """The first stage's only layer is dense, and smaller than the second's."""
    folder = write_model(tmp_path, intermediate_size=16, n_routed_experts=32)
    with pytest.raises(Error, match="give at least") as refusal:
        load(folder, pp=2, weight_memory=1)
    least = re.search(r"\d+KiB", str(refusal.value))[0]
    prompt, sampling = ROWS[2], Sampling(max_tokens=4)
    streamed = load(folder, pp=2, weight_memory=least)
    assert streamed.generate(prompt, sampling) == load(folder).generate(prompt, sampling)


def test_ranks_on_one_node_do_not_stand_in_for_two_nodes(load):
    load(tp=2)
    with pytest.raises(Error, match="--nccl-init-addr"):
        load(tp=2, nnodes=2)


def test_what_ranks_cannot_do_is_refused(load, tmp_path):
    with pytest.raises(Error, match="drafting does not work with data-parallel replicas"):
        on_ranks(_core.Engine)(load(ep=2).core, draft_steps=2)
    for model in (load(tp=2), load(pp=2)):
        with pytest.raises(Error, match="trained on one rank"):
            nybble.train_prediction_layer(model, [{"input_ids": ROWS[2]}], tmp_path / "out")


@pytest.mark.parametrize("settings", [{}, {"ep": 2}], ids=["alone", "ep2"])
def test_a_loss_that_fails_leaves_no_gradient(load, settings, caplog):
    """Each reply is a micro-batch, so some have ended when the last one fails."""
    learner = nybble.Learner(load(**settings), nybble.LearnerOptions(rank=4, batch_tokens=8))
    replies = [nybble.Reply(ROWS[0], ROWS[2][start : start + 5]) for start in range(4)]
    learner.forward_backward(replies, [1] * 4)
    norm = learner.step(0)

    learner.forward_backward(replies, [1] * 4)
    with pytest.raises(ZeroDivisionError):
        learner.forward_backward(replies, lambda n, logprobs: [1 / (3 - n)] * len(logprobs))
    assert "drops the gradient" in caplog.text
    learner.forward_backward(replies, [1] * 4)
    assert learner.step(0) == norm > 0


def test_a_loss_of_the_user_s_reaches_every_rank(load, check_close):
    def gradient_norm(model):
        adapter = on_ranks(_core.Adapter.create)(model.core, rank=4)
        trainer = on_ranks(_core.Trainer)(model.core, adapter)
        trainer.forward_backward(EXAMPLES, lambda n, logprobs, _: ([n + 1] * len(logprobs), []))
        return trainer.update(0.0)

    check_close(gradient_norm(load(ep=2)), gradient_norm(load()))


def test_verify_checks_the_collectives(load):
    verdicts = {
        check.check: check.verdict for check in nybble.verify(load(tp=2), [{"input_ids": ROWS[2]}])
    }
    assert verdicts["collectives"] == verdicts["logprob_gap"] == "passed"


def test_verify_skips_training_on_pipeline_stages(load):
    checks = nybble.verify(load(pp=2), [{"input_ids": ROWS[2]}])
    assert [check.verdict for check in checks[-2:]] == ["skipped", "skipped"]
