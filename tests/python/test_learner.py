"""The primitives for a loop of one's own."""

import math
import runpy
from dataclasses import replace
from statistics import fmean

import pytest
from runs import factors
from tiny import ROOT

import nybble
from nybble import Error, Learner, LearnerOptions, LossOptions, Reply

OPTIONS = LearnerOptions(rank=4)
REPLIES = [Reply([1, 2], [3, 4, 5]), Reply([6], [7])]


@pytest.mark.parametrize("temperature", [0, 0.6])
def test_the_trainer_scores_what_was_sampled_after_every_step(load, temperature):
    learner = Learner(load(), OPTIONS)
    for step in range(2):
        settings = {"max_tokens": 5, "temperature": temperature, "top_p": 0.8}
        groups = learner.sample(["hi", [1, 2, 3]], 3, seed=step, **settings)
        assert [len(group) for group in groups] == [3, 3]
        replies = groups[0] + groups[1]
        assert learner.forward_backward(replies, [1] * 6) == [r.logprobs for r in replies]
        assert learner.step(1e-2) > 0


def test_weights_give_the_step_that_sft_takes(load, tmp_path):
    row = {"input_ids": [1, 2, 3, 4, 5], "loss_mask": [0, 0, 1, 1, 1]}
    options = nybble.SftOptions(rank=4, steps=2, batch_size=1, learning_rate=0.01)
    nybble.sft(load(), [row], tmp_path, options)
    learner = Learner(load(), OPTIONS)
    for _ in range(2):
        learner.forward_backward(REPLIES[:1], [1 / 3])
        learner.step(0.01)
    learner.save(tmp_path / "own")
    assert factors(tmp_path / "own") == factors(tmp_path / "adapter")


def test_calls_accumulate_and_a_function_gives_derivatives(load):
    whole, parts = (Learner(load(precision="f32"), OPTIONS) for _ in range(2))
    whole.forward_backward(REPLIES, [2, 3])
    parts.forward_backward(REPLIES[:1], lambda _, logprobs: [-2] * len(logprobs))
    parts.forward_backward(REPLIES[1:], [3])
    assert parts.step(0.01) == pytest.approx(whole.step(0.01), rel=1e-5)


def test_a_saved_learner_goes_on_with_the_same_bits(load, tmp_path):
    def step(learner, out):
        learner.forward_backward(REPLIES, [1, 1])
        learner.step(0.01)
        learner.save(tmp_path / out)
        return factors(tmp_path / out)

    learner = Learner(load(), OPTIONS)
    step(learner, "first")
    resumed = Learner(load(adapter=tmp_path / "first"), OPTIONS, resume=True)
    assert step(resumed, "resumed") == step(learner, "second")


def test_replies_from_another_sampler_are_weighed_by_their_importance(load):
    def metrics(shift, **settings):
        learner = Learner(load(precision="f32"), OPTIONS)
        [group] = learner.sample(["hi"], 4, seed=0, max_tokens=3, temperature=0.7)
        group = [replace(r, logprobs=[p - shift for p in r.logprobs]) for r in group]
        return learner.policy_step([group], [[0, 1, 2, 4]], 0.01, LossOptions(**settings))[0]

    own = metrics(0)
    assert own["logprob_gap"] == own["corrected"] == 0 < own["gradient_norm"]
    for shift, correction, weight, corrected in [
        (math.log(1.5), "truncate", 1.5, 0),
        (math.log(3), "truncate", 2, 1),
        (math.log(3), "mask", 0, 1),
        (math.log(3), "none", 1, 0),
    ]:
        other = metrics(shift, correction=correction)
        assert other["gradient_norm"] == pytest.approx(weight * own["gradient_norm"], rel=1e-4)
        assert other["corrected"] == corrected


def test_later_passes_are_clipped_and_the_kl_term_is_to_the_reference(load, tmp_path):
    model = load()
    learner = Learner(model, OPTIONS)
    groups, rewards = learner.sample(["hi"], 4, seed=0, max_tokens=3), [[0, 1, 2, 4]]
    first, second = learner.policy_step(groups, rewards, 0.05, passes=2)
    assert first["clipped"] == 0 < second["clipped"]
    learner.save(tmp_path)
    same, loss = model.with_adapter(tmp_path), LossOptions(kl=0.1)
    assert learner.policy_step(groups, rewards, 0, loss, reference=same)[0]["kl"] == 0
    assert learner.policy_step(groups, rewards, 0, loss)[0]["kl"] > 0

    for arguments, cause in [
        ((groups, [[1]]), "one a reply"),
        (([REPLIES], [[0, 1]]), "sampler's log-probability"),
        ((groups, [[0, 1, 2, math.nan]]), "reward is nan"),
    ]:
        with pytest.raises(Error, match=cause):
            learner.policy_step(*arguments, 0.01)
    learner.forward_backward(REPLIES, [1, 1])
    with pytest.raises(Error, match="call step first"):
        learner.policy_step(groups, rewards, 0.01)


def test_mistakes_are_named(load, caplog):
    learner = Learner(load(), OPTIONS)
    for replies, loss, cause in [
        (REPLIES, [1], "2 replies, but 1 weights"),
        ([], [], "one or more"),
        ([REPLIES[0], replace(REPLIES[1], temperature=2)], [1, 1], "one temperature"),
        ([Reply([], [1])], [1], "needs a prompt"),
        ([Reply([1], [9999])], [1], "reply 0"),
        (REPLIES, lambda *_: [1], "a derivative for each"),
    ]:
        with pytest.raises(Error, match=cause):
            learner.forward_backward(replies, loss)
    learner.forward_backward(REPLIES, [math.nan, 1])
    assert not math.isfinite(learner.step(0.01))
    assert "in the loss's derivatives" in caplog.text
    assert learner.steps == 0
    with pytest.raises(Error, match="no gradient"):
        learner.step(0.01)


def test_the_example_raises_its_reward(checkpoint, load, tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "custom_loop.py"))
    rewards = example["train"](load(), str(tmp_path), steps=20, learning_rate=1e-2, max_tokens=4)
    assert fmean(rewards[-3:]) > 2 * fmean(rewards[:3])
    assert load(adapter=tmp_path).adapter.parameter_count > 0
