import json
import math
from dataclasses import replace

import pytest
from tiny import conversation, read_rows

import nybble
from nybble import Error, RlOptions, SftOptions, _core
from nybble.games.platformer import Platformer
from nybble.play.rollout import play
from nybble.seeds import evaluation_seeds, training_seeds

ROWS = [{"prompt": f"say {n}", "completion": "the sky"} for n in range(7)]
SFT = SftOptions(steps=6, batch_size=3, learning_rate=1e-2, rank=4, save_every=3)
RL = RlOptions(steps=6, prompts=2, samples=4, learning_rate=1e-2, rank=4, save_every=3)


class Letters:
    """Pays for ASCII letters, over one turn or two as the seed says. Its own task."""

    reply_tokens = 6

    def __init__(self, seed=0):
        self.seed, self.replies = seed, []

    def game(self, seed):
        return type(self)(seed)

    def messages(self):
        return conversation(f"turn {len(self.replies)}")

    def step(self, reply):
        self.replies.append(reply)
        return self.reward() if len(self.replies) > self.seed // 2 % 2 else None

    def reward(self):
        return sum(c.isascii() and c.isalpha() for c in "".join(self.replies)) / len(self.replies)

    def metrics(self):
        return {"characters": len("".join(self.replies))}


class Crash(Exception):
    pass


def crash_after(step):
    def on_step(line):
        if line["step"] == step:
            raise Crash

    return on_step


def train(model, out, options, **more):
    if isinstance(options, SftOptions):
        return nybble.sft(model, ROWS, out, options, **more)
    return nybble.rl(model, Letters(), out, options, **more)


def outcome(out):
    """All of a run that does not depend on the clock."""
    lines = read_rows(out / "metrics.jsonl")
    timeless = [{k: v for k, v in line.items() if "seconds" not in k} for line in lines]
    return timeless, (out / "adapter" / "adapter_model.safetensors").read_bytes()


def test_sft_lowers_the_held_out_loss_and_saves_what_it_trained(load, tmp_path):
    model = load()
    held_out = [{"prompt": "say more", "completion": "the sky"}]
    lines = nybble.sft(model, ROWS, tmp_path, SFT, eval_data=held_out)
    assert lines == read_rows(tmp_path / "metrics.jsonl")
    assert lines[-1]["eval_loss"] < lines[0]["initial_eval_loss"] - 0.1

    [sample] = model.chat.samples(conversation("say more", "the sky"))
    [logprobs] = load(adapter=tmp_path / "adapter").score([sample.tokens])
    assert [logprobs] == model.score([sample.tokens])
    targets = logprobs[-sum(sample.trained) :]
    assert lines[-1]["eval_loss"] == pytest.approx(-sum(targets) / len(targets), rel=1e-5)


def test_each_pass_takes_every_row_once(load, tmp_path):
    rows = [{"input_ids": [1] * (length + 1)} for length in range(1, 7)]
    lines = nybble.sft(load(), rows, tmp_path, replace(SFT, steps=12, batch_size=1))
    first, second = ([line["tokens"] for line in half] for half in (lines[:6], lines[6:]))
    assert sorted(first) == sorted(second) == [1, 2, 3, 4, 5, 6]
    assert first != second


def test_the_schedule():
    options = SftOptions(learning_rate=1, warmup_steps=2)

    def rates(decay):
        return [replace(options, decay=decay).rate_at(step, 6) for step in range(1, 7)]

    assert rates("constant") == [0.5, 1, 1, 1, 1, 1]
    assert rates("linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rates("cosine") == pytest.approx([0.5, 1, 1, 0.853553, 0.5, 0.146447], abs=1e-6)


@pytest.mark.parametrize("last_step", [2, 4])
@pytest.mark.parametrize("options", [SFT, replace(RL, kl=0.1)], ids=["sft", "rl"])
def test_a_crashed_run_resumes_to_the_same_bits(load, tmp_path, options, last_step):
    start, whole, broken = tmp_path / "start", tmp_path / "whole", tmp_path / "broken"
    train(load(), start, SFT)
    options = replace(options, warmup_steps=1, decay="cosine")
    train(load(adapter=start), whole, options)
    with pytest.raises(Crash):
        train(load(adapter=start), broken, options, on_step=crash_after(last_step))
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    (broken / "checkpoints" / "partial" / "adapter").mkdir(parents=True)

    train(load(), broken, replace(options, resume=True))
    assert outcome(broken) == outcome(whole)
    assert [path.name for path in (broken / "checkpoints").iterdir()] == ["step-6"]


def test_a_finished_run_can_be_extended(load, tmp_path):
    train(load(), tmp_path / "whole", SFT)
    train(load(), tmp_path / "parts", replace(SFT, steps=2))
    train(load(), tmp_path / "parts", replace(SFT, resume=True))
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_a_run_is_neither_overwritten_nor_resumed_as_another(load, tmp_path):
    train(load(), tmp_path, SFT)
    before = outcome(tmp_path)
    resume = replace(SFT, resume=True)
    for options, cause in [
        (SFT, "already holds a run"),
        (replace(resume, rank=8), "--rank was 4"),
        (replace(resume, steps=2), "already at step 6"),
        (replace(RL, resume=True), "command was sft"),
    ]:
        with pytest.raises(Error, match=cause):
            train(load(), tmp_path, options)
    with pytest.raises(Error, match="data_digest"):
        nybble.sft(load(), ROWS[1:], tmp_path, resume)
    record = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(record | {"format": 2}))
    with pytest.raises(Error, match="not of format 1"):
        train(load(), tmp_path, resume)
    assert outcome(tmp_path) == before


def test_a_run_resumes_only_on_its_model_and_its_task(load, checkpoint, own_checkpoint, tmp_path):
    task, out = Platformer(length=48, reply_tokens=1), tmp_path / "run"
    options = replace(RL, steps=1, prompts=1, samples=2, resume=True)
    nybble.rl(load(), task, out, options)
    with pytest.raises(Error, match="the task's length was 48, and is now 64"):
        nybble.rl(load(), replace(task, length=64), out, options)
    with pytest.raises(Error, match="the kind of task was Platformer, and is now Task"):
        train(load(), out, options)
    nybble.quantize(checkpoint, tmp_path / "nvfp4")
    with pytest.raises(Error, match="config_digest"):
        nybble.rl(load(tmp_path / "nvfp4"), task, out, options)
    assert len(nybble.rl(load(own_checkpoint), task, out, options)) == 1


def test_the_best_adapter_is_judged_on_one_held_out_set(load, tmp_path):
    def resume(eval_data):
        task = nybble.ChatTask(
            data=ROWS[2:], eval_data=eval_data, rewards=lambda completion: 1, reply_tokens=1
        )
        nybble.rl(load(), task, tmp_path, replace(RL, steps=1, resume=True))

    resume(ROWS[:1])
    resume(None)
    with pytest.raises(Error, match="eval_data_digest"):
        resume(ROWS[1:2])


def test_a_warm_start_says_which_flags_it_ignores(load, tmp_path, caplog):
    train(load(), tmp_path / "a", replace(SFT, steps=1))
    train(load(), tmp_path / "a", replace(SFT, steps=2, resume=True))
    assert "Ignoring" not in caplog.text
    train(load(adapter=tmp_path / "a"), tmp_path / "b", replace(SFT, steps=1, rank=64))
    assert "Ignoring --rank:" in caplog.text
    again = replace(SFT, steps=2, rank=64, resume=True)
    train(load(adapter=tmp_path / "a"), tmp_path / "b", again)
    assert "Ignoring --adapter" not in caplog.text
    train(load(adapter=tmp_path / "a" / "checkpoints" / "step-2"), tmp_path / "b", again)
    assert "Ignoring --adapter" in caplog.text


def test_an_adapter_warm_starts_sft(load, tmp_path):
    first = nybble.sft(load(), ROWS, tmp_path / "a", SFT, eval_data=ROWS)
    second = nybble.sft(load(adapter=tmp_path / "a"), ROWS, tmp_path / "b", SFT, eval_data=ROWS)
    assert second[0]["initial_eval_loss"] == first[-1]["eval_loss"]


def stored_tensors(folder):
    data = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(data[8:start])
    entries.pop("__metadata__", None)
    return {name: data[start:][slice(*entry["data_offsets"])] for name, entry in entries.items()}


def test_a_trainable_model_trains_and_saves_every_weight(load, checkpoint, tmp_path):
    train(load(trainable=True), tmp_path, SFT)
    before, after = stored_tensors(checkpoint), stored_tensors(tmp_path / "model")
    assert before.keys() == after.keys()
    assert [name for name in before if before[name] == after[name]] == []
    assert load(tmp_path / "model").generate("say 1").text == "the sky"


@pytest.mark.parametrize("thinking_tokens", [0, 3])
def test_rl_trains_on_the_tokens_as_sampled(load, tmp_path, thinking_tokens):
    options = replace(RL, temperature=0.6, thinking_tokens=thinking_tokens)
    lines = train(load(), tmp_path, options)
    assert [line["logprob_gap"] for line in lines] == [0] * 6
    assert all(line["gradient_norm"] > 0 and line["characters"] > 0 for line in lines)


def test_a_turn_stays_within_the_length_limit(load, tmp_path):
    model, lengths = load(), []
    prompt = len(model.chat.prompt(conversation("go")))

    class Measuring:
        def generate(self, requests, adapter):
            completions = _core.Engine(model.core).generate(requests, adapter=adapter)
            lengths.append(len(completions[0].tokens))
            return completions

    class OneTurn:
        reply_tokens = 3

        def game(self, seed):
            return self

        def messages(self):
            return conversation("go")

        def step(self, reply):
            return 0.0

    model.engine = Measuring()
    play(model, OneTurn(), [0], temperature=0, max_length=prompt + 2)
    play(model, OneTurn(), [0], temperature=0, max_length=prompt + 6, thinking_tokens=9)
    assert lengths == [2, 2, 3]
    with pytest.raises(Error, match=f"prompt of {prompt} tokens .* --max-length is {prompt}"):
        nybble.rl(model, OneTurn(), tmp_path, replace(RL, max_length=prompt))


def test_rl_raises_the_reward(load, tmp_path):
    def reward(model):
        return sum(r.reward for r in play(model, Letters(), evaluation_seeds(64))) / 64

    model = load()
    before = reward(model)
    train(model, tmp_path, replace(RL, steps=40, samples=16, save_every=0))
    assert reward(model) > 1.2 * before


@pytest.mark.parametrize(
    ("reward", "metrics", "cause"),
    [
        ("good", {}, "the reward 'good'"),
        (1.0, {"score": math.nan}, "metric 'score' is nan"),
        (1.0, {"outcome": "won"}, "metric 'outcome' is 'won'"),
        (1.0, {"step": 3}, "metric 'step' has the name"),
    ],
)
def test_a_games_mistake_is_named(load, tmp_path, reward, metrics, cause):
    task = type("Faulty", (Letters,), {"reward": lambda _: reward, "metrics": lambda _: metrics})
    with pytest.raises(Error, match=cause):
        nybble.rl(load(), task(), tmp_path, replace(RL, steps=1))


def test_live_games_share_each_batch(load):
    model, batches = load(), []

    class Counting:
        def generate(self, requests, adapter):
            batches.append(len(requests))
            return _core.Engine(model.core).generate(requests, adapter=adapter)

    model.engine = Counting()
    rollouts = play(model, Letters(), [0, 2, 0, 2, 2])
    assert batches == [5, 3]
    assert [rollout.turns for rollout in rollouts] == [1, 2, 1, 2, 2]
    assert rollouts[0].game.replies != rollouts[2].game.replies


def test_training_never_sees_an_evaluation_seed():
    assert {seed % 2 for seed in training_seeds(200, seed=3)} == {0}
    assert {seed % 2 for seed in evaluation_seeds(200, seed=3)} == {1}
    assert len(set(training_seeds(200))) == 200
    assert training_seeds(2, start=3) == training_seeds(5)[3:]
