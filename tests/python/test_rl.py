"""The algorithms' settings, and the faults that users of other trainers have met."""

import math
from dataclasses import replace

import pytest
from tiny import read_rows

import nybble
from nybble import ChatTask, Error, RlOptions, _core
from nybble.play.rollout import Playing, play
from nybble.train.batches import draw_batch

ROWS = [{"prompt": f"say {n}", "number": n} for n in range(8)]
RL = RlOptions(steps=2, prompts=2, samples=4, learning_rate=1e-2, rank=4, save_every=0)


def letters(completion):
    return sum(c.isascii() and c.isalpha() for c in completion)


def task(reward=letters, **more):
    return ChatTask(**{"data": ROWS, "rewards": reward, "reply_tokens": 6} | more)


def weights(out):
    return (out / "adapter" / "adapter_model.safetensors").read_bytes()


def timeless(out):
    lines = read_rows(out / "metrics.jsonl")
    return [{k: v for k, v in line.items() if "seconds" not in k} for line in lines]


def test_each_algorithm_trains_differently_and_is_its_settings(load, tmp_path):
    def trained(name, **settings):
        options = replace(RL, passes=2, **{"mask_truncated": False} | settings)
        lines = nybble.rl(load(), task(), tmp_path / name, options)
        assert all(line["gradient_norm"] > 0 for line in lines)
        return weights(tmp_path / name)

    spelled = {
        "grpo": {},
        "dapo": {"averaging": "tokens", "clip_high": 0.28, "redraws": 4, "overlong_tokens": 1},
        "dr-grpo": {"averaging": "constant", "scale_advantages": False},
        "gspo": {"episode_ratio": True, "clip_low": 3e-4, "clip_high": 4e-4},
        "cispo": {"averaging": "tokens", "clip_weight": True, "clip_low": 1, "clip_high": 4},
    }
    named = {name: trained(name, algorithm=name) for name in spelled}
    assert len(set(named.values())) == 5
    assert named == {name: trained(f"as {name}", **spelled[name]) for name in spelled}


def test_settings_reach_the_loss():
    loss = RlOptions(algorithm="dapo", clip_low=0.1, correction="mask", correction_low=0.5).loss(9)
    assert (loss.clip_low, loss.clip_high, loss.mask_truncated) == (0.1, 0.28, True)
    assert (loss.correction, loss.correction_low) == (_core.Correction.mask, 0.5)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"algorithm": "ppo"}, "--algorithm must be one of .*, not ppo"),
        ({"clip_low": 2}, "lower clip"),
        ({"averaging": "mean"}, "--averaging must be one of"),
        ({"top_p": 0}, "--top-p"),
        ({"minibatches": 5}, "--minibatches cannot exceed"),
        ({"correction_high": 0.5}, "bounds"),
        ({"env_timeout": math.nan}, "--env-timeout"),
    ],
)
def test_a_bad_setting_is_named(settings, cause):
    with pytest.raises(Error, match=cause):
        RlOptions(**settings)


def test_dynamic_sampling_replaces_flat_groups_within_its_bound(load):
    model, options = load(), replace(RL, prompts=3, redraws=20)
    few = task(lambda completion, number: letters(completion) * (number < 2))
    batch = draw_batch(model, few, options, Playing())
    assert [len({r.reward for r in group}) > 1 for group in batch.trained] == [True] * 3
    assert 3 < len(batch.groups) < 63
    never = draw_batch(model, task(lambda completion: 1), replace(options, redraws=2), Playing())
    assert never.figures().items() >= {"groups": 9, "flat_groups": 9, "trained_groups": 3}.items()


def test_each_pass_over_the_data_takes_every_prompt_once(load):
    model, numbered = load(), task(lambda completion, number: number)
    batches = [draw_batch(model, numbered, RL, Playing(step=step)) for step in range(8)]
    order = [group[0].reward for batch in batches for group in batch.trained]
    assert sorted(order[:8]) == sorted(order[8:]) == list(range(8))
    assert order[:8] != order[8:]


def test_overlong_replies_are_penalized_or_masked(load, tmp_path):
    dapo = RlOptions(algorithm="dapo")
    assert [dapo.length_penalty(n, 100) for n in (1, 80, 85, 100)] == [0, 0, 0.25, 1]
    options = replace(RL, overlong_tokens=4, overlong_penalty=2)
    for rollout in draw_batch(load(), task(), options, Playing()).rollouts:
        assert rollout.episode.reward == rollout.reward - max(len(rollout.sampled) - 2, 0) / 2

    model, masked = load(), replace(RL, steps=1, samples=8, mask_truncated=True)
    model.stop_tokens = list(range(32))
    rollouts = draw_batch(model, task(), masked, Playing()).rollouts
    whole = [rollout for rollout in rollouts if rollout.sampled[-1] < 32]
    [line] = nybble.rl(model, task(), tmp_path, masked)
    assert 0 < line["tokens"] == sum(len(rollout.sampled) for rollout in whole)
    assert line["truncated"] == 1 - len(whole) / 16 > 0


def test_the_kl_term_is_to_the_warm_start_or_the_base(load, tmp_path):
    nybble.rl(load(), task(), tmp_path / "warm", RL)

    def first(kl_to):
        options = replace(RL, steps=1, kl=0.1, entropy=0.1, kl_to=kl_to)
        return nybble.rl(load(adapter=tmp_path / "warm"), task(), tmp_path / kl_to, options)[0]

    start, base = first("start"), first("base")
    assert start["kl"] == start["kl_share"] == 0 < start["entropy_share"]
    assert base["kl"] > 0 and base["kl_share"] > 0


def test_the_sampler_has_the_adapter_after_one_large_step(load, tmp_path):
    model = load()
    prompt = model.chat.prompt([{"role": "user", "content": "say 1"}])
    sampling = nybble.Sampling(max_tokens=8, temperature=1)
    before = model.generate(prompt, sampling)
    nybble.rl(model, task(), tmp_path, replace(RL, steps=1, learning_rate=0.3))
    after = model.generate(prompt, sampling)
    assert after.logprobs != before.logprobs
    [scores] = load(adapter=tmp_path).score([[*prompt, *after.tokens]])
    assert after.logprobs == scores[len(prompt) - 1 :]


def test_training_leaves_the_quantized_base_as_it_was(load, checkpoint, tmp_path):
    nybble.quantize(checkpoint, tmp_path / "nvfp4")
    model, row = load(tmp_path / "nvfp4"), [list(range(320))]
    before = model.score(row)
    nybble.rl(model, task(), tmp_path / "zero", replace(RL, steps=10, learning_rate=0))
    assert model.score(row) == before
    nybble.rl(model, task(), tmp_path / "real", RL)
    assert model.score(row) != before
    model.use_adapter(None)
    assert model.score(row) == before


@pytest.mark.parametrize("batch_tokens", [1, 4096])
@pytest.mark.parametrize("top_p", [1, 0.8])
def test_ratios_are_exactly_one_on_the_first_update(load, tmp_path, top_p, batch_tokens):
    exact = {"clip_low": 1e-12, "clip_high": 1e-12, "correction_low": 1, "correction_high": 1}
    options = replace(RL, batch_tokens=batch_tokens, temperature=0.6, top_p=top_p, **exact)
    for line in nybble.rl(load(), task(), tmp_path, options):
        assert line["logprob_gap"] == line["clipped"] == line["corrected"] == 0


def test_top_p_narrows_the_samples(load):
    model = load()
    narrow, wide = (play(model, task(), [0] * 4, top_p=top_p) for top_p in (1e-6, 1))
    assert len({tuple(r.sampled) for r in narrow}) == 1 < len({tuple(r.sampled) for r in wide})


def test_no_token_of_a_long_reply_is_discarded(load, tmp_path):
    model = load()
    model.stop_tokens = []
    options = replace(RL, steps=1, prompts=1, samples=2, correction="mask")
    options = replace(options, correction_low=1, correction_high=1)
    [line] = nybble.rl(model, task(reply_tokens=2000), tmp_path, options)
    assert (line["tokens"], line["corrected"], line["logprob_gap"]) == (4000, 0, 0)


def test_later_updates_are_measured_against_the_policy_that_played(load, tmp_path):
    options = replace(RL, steps=1, prompts=4, minibatches=2, learning_rate=0.1)
    [line] = nybble.rl(load(), task(), tmp_path, options)
    assert (line["updates"], line["logprob_gap"], line["corrected"]) == (2, 0, 0)
    assert line["clipped"] > 0


def test_six_batches_of_several_updates_are_three_a_restart_and_three(load, tmp_path):
    options = replace(RL, steps=6, passes=2, minibatches=2, decay="cosine", save_every=3)
    options = replace(options, algorithm="dapo", mask_truncated=False, eval_every=2)
    held_out = task(eval_data=[{"prompt": "more"}, {"prompt": "again"}])
    whole = nybble.rl(load(), held_out, tmp_path / "whole", options)
    rates = [0.005 * (1 + math.cos(math.pi * n / 6)) for n in range(6)]
    assert [line["learning_rate"] for line in whole] == pytest.approx(rates)
    assert [line["updates"] for line in whole] == [4] * 6
    assert [line["step"] for line in whole if "eval_reward" in line] == [2, 4, 6]

    def stop(line):
        if line["step"] == 3:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        nybble.rl(load(), held_out, tmp_path / "parts", options, on_step=stop)
    nybble.rl(load(), held_out, tmp_path / "parts", replace(options, resume=True))
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole")
    assert timeless(tmp_path / "parts") == timeless(tmp_path / "whole")
    with pytest.raises(Error, match="data_digest"):
        nybble.rl(load(), task(data=ROWS[1:]), tmp_path / "parts", replace(options, resume=True))


@pytest.mark.parametrize("algorithm", ["grpo", "dapo", "gspo"])
def test_a_constant_reward_gives_finite_values_and_a_diagnosis(load, tmp_path, caplog, algorithm):
    options = replace(RL, steps=1, algorithm=algorithm, overlong_tokens=0)
    [line] = nybble.rl(load(), task(lambda completion: 0.1), tmp_path, options)
    assert all(map(math.isfinite, line.values()))
    assert line["flat_groups"] == line["groups"] and line["gradient_norm"] == 0
    assert "same reward" in caplog.text


def test_training_prompts_are_never_taken_for_held_out_ones(load, tmp_path, caplog):
    with pytest.raises(Error, match="give --eval-data"):
        nybble.rl(load(), task(), tmp_path, replace(RL, eval_episodes=4))
    task(eval_data=ROWS[:3])
    assert "3 of the held-out prompts are also in the training data" in caplog.text
