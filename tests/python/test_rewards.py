"""Reward functions, the files that hold them, and their faults."""

import asyncio
import json
import math
import runpy
import shutil
import signal
import sys
import threading
from dataclasses import replace

import pytest
from tiny import ROOT, conversation, read_rows, run_cli, shared, write_rows

import nybble
from nybble import ChatTask, Error, RlOptions, load_task
from nybble.play.rollout import Playing, Rollout, mean_metrics, play

ROWS = [{"prompt": f"say {n}", "number": n} for n in range(4)]
RL = RlOptions(steps=1, prompts=4, samples=2, learning_rate=1e-2, rank=4, save_every=0)


def task(rewards, **more):
    return ChatTask(**{"data": ROWS, "rewards": rewards, "reply_tokens": 4} | more)


def test_a_prompt_that_cannot_be_played_is_named_by_its_line(load, tmp_path):
    rows = [{"prompt": "a"}, {"prompt": "a " * 99}, {"prompt": "\ud83d"}, {"input_ids": [10**6]}]
    file = tmp_path / "rows.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    asked = task(lambda completion: 1, data=file)
    sound, *failed = play(load(), asked, range(4), max_length=64, playing=Playing())
    assert not sound.fault
    causes = {2: "no room", 3: "not valid Unicode", 4: "holds 1000000"}
    for rollout, (line, cause) in zip(failed, causes.items(), strict=True):
        assert rollout.fault.startswith(f"{file}:{line}: ") and cause in rollout.fault


def test_a_damaged_template_is_found_before_the_run_begins(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages }")
    model = nybble.Model(folder, device="cpu", threads=1)
    with pytest.raises(Error, match=r"^\S+chat_template.jinja:1: not valid Jinja"):
        nybble.rl(model, task(lambda completion: 1), tmp_path / "run", RL)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("as_messages", [False, True])
def test_a_reward_gets_trls_arguments(load, as_messages):
    model, seen = load(), {}
    prompts = [conversation(text) if as_messages else text for text in ("one", "two")]

    def reward(prompts, completions, **others):
        seen.update(others, prompts=prompts, completions=completions)
        return [1, 2]

    rows = [{"prompt": prompts[0], "answer": {"x": 1}}, {"prompt": prompts[1], "level": 3}]
    rollouts = play(model, task(reward, data=rows), [0, 1], playing=Playing(step=5))
    texts = [model.chat.decode(rollout.sampled) for rollout in rollouts]
    assert seen.pop("trainer_state").global_step == 5
    assert seen == {
        "prompts": prompts,
        "completions": [[{"role": "assistant", "content": t}] if as_messages else t for t in texts],
        "completion_ids": [rollout.sampled for rollout in rollouts],
        "answer": [{"x": 1}, None],
        "level": [None, 3],
    }
    assert [rollout.episode.reward for rollout in rollouts] == [1, 2]


def test_a_reward_may_take_only_the_messages(load):
    rollouts = play(load(), task(lambda messages: len(messages[0]["content"])), [0, 1])
    assert [rollout.reward for rollout in rollouts] == [5, 5]


def test_rewards_are_weighted_and_may_be_none_or_asynchronous(load):
    loops = set()

    def odd(completions, number):
        return [1.0 if n % 2 else None for n in number]

    async def itself(completion, number):
        loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0)
        return number

    rollouts = play(load(), task([odd, itself], reward_weights=[10, 0.5]), range(4))
    assert [rollout.reward for rollout in rollouts] == [0, 10.5, 1, 11.5]
    assert mean_metrics(rollouts).items() >= {"rewards/odd": 1, "rewards/itself": 1.5}.items()
    assert len(loops) == 1


def test_columns_beside_a_prompt_are_hidden_from_the_model():
    row = {"prompt": "Sort.", "input": [3, 1], "context": "secret", "messages": conversation("old")}
    assert task(lambda completion: 0, data=[row]).game(0).messages() == conversation("Sort.")


def test_prompts_may_be_plain_text_or_token_ids(load):
    model = load()
    rows = [{"prompt": "the sky"}, {"input_ids": [0, 40, 41], "attention_mask": [0, 1, 1]}]
    rollouts = play(model, task(lambda completion: 0, data=rows, plain=True), [0, 1])
    prompts = [list(r.context[: -len(r.sampled)]) for r in rollouts]
    assert prompts == [model.chat.encode("the sky"), [40, 41]]


def test_a_prompt_of_other_things_than_token_ids_is_refused_by_its_row():
    with pytest.raises(nybble.Error, match=r"row 2.*holds 'a'"):
        task(lambda completion: 0, data=[{"input_ids": [1]}, {"input_ids": [1, "a"]}])


def spin():
    while True:
        pass


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: 1 / 0, f"ZeroDivisionError: division by zero, at {__file__}"),
        (sys.exit, "SystemExit"),
        (lambda: math.nan, "returned nan"),
        (lambda: "1", "returned '1'"),
        (lambda: None, "every reward function returned None"),
        (spin, f"no answer within 2 s (--env-timeout), at {__file__}"),
    ],
    ids=["raises", "exits", "nan", "text", "none", "hangs"],
)
def test_a_faulty_sample_is_reported_and_the_others_train(load, tmp_path, caplog, fault, cause):
    def reward(completions, number, completion_ids):
        return [
            fault() if n == 2 else ids[0] for n, ids in zip(number, completion_ids, strict=True)
        ]

    [line] = nybble.rl(load(), task(reward), tmp_path, replace(RL, env_timeout=2))
    assert (line["faults"], line["trained_groups"]) == (2, 3) and line["gradient_norm"] > 0
    assert cause in caplog.text and "user: 'say 2'" in caplog.text
    kept = [row for row in read_rows(tmp_path / "episodes.jsonl") if row.get("fault")]
    assert len(kept) == 2 and all("say 2" in str(row) for row in kept)
    for thread in threading.enumerate():
        if "_serve" in thread.name:
            thread.join(10)
            assert not thread.is_alive()


def test_a_coroutine_that_hangs_is_cancelled(load):
    cancelled = threading.Event()

    async def reward(completion, number):
        try:
            await asyncio.sleep(1000 * number)
        except asyncio.CancelledError:
            cancelled.set()
        return 1

    fine, hung = play(load(), task(reward), [0, 1], playing=Playing(timeout=2))
    assert (fine.reward, fine.fault) == (1, "") and "no answer" in hung.fault
    assert cancelled.wait(10)


def test_a_reward_that_stops_working_costs_no_step(load, tmp_path):
    broken_from = 2

    def reward(completion, completion_ids, trainer_state):
        if trainer_state.global_step >= broken_from:
            raise ConnectionError("the judge is down")
        return completion_ids[0]

    options = replace(RL, steps=4)
    with pytest.raises(Error, match=r"step 3 has nothing to train on.*the judge is down"):
        nybble.rl(load(), task(reward), tmp_path / "parts", options)
    assert (tmp_path / "parts" / "checkpoints" / "step-2").is_dir()
    broken_from = math.inf
    nybble.rl(load(), task(reward), tmp_path / "parts", replace(options, resume=True))
    nybble.rl(load(), task(reward), tmp_path / "whole", options)
    files = [tmp_path / run / "adapter/adapter_model.safetensors" for run in ("parts", "whole")]
    assert files[0].read_bytes() == files[1].read_bytes()


def test_with_no_workers_rewards_run_on_the_main_thread(load):
    on_main = task(lambda completion: threading.current_thread() is threading.main_thread())
    rewards = [play(load(), on_main, [0], playing=Playing(workers=n))[0].reward for n in (0, 1)]
    assert rewards == [1, 0]


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ([1.0], "must return a list of 2 numbers"),
        ({0: 5.0, 1: 5.0}, "must return a list of 2 numbers"),
        ([0, -sys.float_info.max], "returned -1.79"),
    ],
)
def test_what_is_no_list_of_rewards_is_refused(load, result, cause):
    with pytest.raises(Error, match=cause):
        play(load(), task(lambda completions: result), [0, 1])


@pytest.mark.parametrize(
    ("source", "flags", "cause"),
    [
        ("x = (", {}, "SyntaxError"),
        ("x = 1\nimport absent", {}, r"No module named 'absent', at .*own\.py:2"),
        ("x = 1", {}, "neither a reward"),
        ("def f(completion): ...", {}, "give --data"),
        ("def f(completion, gold): ...", {"data": ROWS}, "needs 'gold', which is not a column"),
        ("def f(completion): ...", {"data": ROWS, "level": "x"}, "does not take --level"),
        ("def f(completion): ...", {"data": [{"x": 1}]}, 'row 1: a row needs a "prompt"'),
        ("def f(completion): ...", {"data": [{"question": None}]}, r"\['question'\] empty$"),
        ("def f(completion): ...", {"data": [{"input_ids": []}]}, r"has \['input_ids'\]$"),
        ("def f(completion): ...\nreward_weights = [1, 2]", {"data": ROWS}, "must be 1 numbers"),
        ("def f(completion): ...\nfrom os import system", {"data": ROWS}, "must be a string"),
        (
            "def parse(completion): ...\ndef f(completions): [parse(c) for c in completions]",
            {"data": ROWS},
            r"parse is used by other code.*rewards = \[f\]",
        ),
        (
            "def parse(completion): ...\nclass E:\n  def reset(s): ...\n  def step(s, r): parse(r)",
            {},
            r"parse is used by other code.*rewards = \[\]",
        ),
        ("def f(completion): ...\ntools = f", {"data": ROWS}, "must be a list of functions"),
    ],
)
def test_a_mistake_in_a_file_is_named_before_any_model_loads(tmp_path, source, flags, cause):
    (tmp_path / "own.py").write_text(source)
    with pytest.raises(Error, match=cause):
        load_task(tmp_path / "own.py", **flags)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(Error, match=r"platformer, .*gsm8k.*not 'mario'"):
        load_task("mario")


def test_gsm8k_pays_for_the_published_answers():
    rows = read_rows(shared("data/gsm8k_test.jsonl"))[:50]
    maths = load_task("gsm8k", data=rows)

    def reward(index, reply):
        rollout = Rollout(0)
        rollout.game = maths.game(index)
        assert rollout.game.messages()[0]["content"].startswith(rows[index]["question"])
        rollout.game.step(reply)
        maths.judge([rollout], Playing(workers=0))
        return rollout.reward

    assert [reward(n, row["answer"]) for n, row in enumerate(rows)] == [1] * 50
    replies = ("She makes $18.", "#### 17", "#### 17 or 18", "")
    assert [reward(0, reply) for reply in replies] == [0.5, 0, 0, 0]


def test_the_example_reward_runs_from_the_command_line(checkpoint, tmp_path):
    data = write_rows(tmp_path / "sums.jsonl", [{"prompt": "What is 1 + 1?", "answer": 2}])
    done = run_cli(
        *("rl", checkpoint, "--env", ROOT / "examples" / "arithmetic.py", "--data", data),
        *("--out", tmp_path / "run", "--steps", 1, "--threads", 1, "--device", "cpu"),
        *("--algorithm", "dapo", "--no-mask-truncated", "--clip-high", 0.3, "--eval-episodes", 3),
    )
    assert done.returncode == 0, done.stderr
    [line] = read_rows(tmp_path / "run" / "metrics.jsonl")
    assert line["tokens"] > 0 and {"rewards/correct", "eval_reward"} <= line.keys()


def test_the_example_for_tickets_pays_for_the_team_alone():
    examples = ROOT / "examples"
    tickets = load_task(examples / "tickets.py", data=examples / "tickets.jsonl")
    rollouts = [Rollout(0), Rollout(1)]
    for rollout, reply in zip(rollouts, ("billing\n", "billing or shipping"), strict=True):
        rollout.game = tickets.game(0)
        rollout.game.messages()
        rollout.game.step(reply)
    tickets.judge(rollouts, Playing())
    assert [rollout.reward for rollout in rollouts] == [1, 0]


def test_what_a_reward_prints_stays_out_of_the_json(checkpoint, tmp_path):
    (tmp_path / "loud.py").write_text(
        "import os\nprint('loading')\ndata = [{'prompt': 'hi'}]\nreply_tokens = 2\n"
        "def reward(completion):\n    print('marking')\n    return os.system('echo child')\n"
    )
    done = run_cli(
        *("rl", checkpoint, "--env", tmp_path / "loud.py", "--out", tmp_path / "run", "--json"),
        *("--steps", 1, "--prompts", 1, "--samples", 2, "--threads", 1, "--device", "cpu"),
    )
    assert json.loads(done.stdout)["step"] == 1
    assert all(word in done.stderr for word in ("loading", "marking", "child"))


def test_a_reward_that_uses_signals_is_told_what_to_do(load):
    def timed(completion):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)

    with pytest.raises(Error, match="--env-workers 0"):
        play(load(), task(timed), [0])


def test_the_examples_held_out_sums_are_not_trained_in_either_order():
    example = runpy.run_path(str(ROOT / "examples" / "arithmetic.py"))
    trained, held_out = (
        {frozenset(row["prompt"].strip("?").split()) for row in example[name]}
        for name in ("data", "eval_data")
    )
    assert len(held_out) == 200 and not trained & held_out
    assert example["correct"](["2 + 3 = 5.", "5 or 6", ""], [5, 5, 5]) == [1, 0, 0]


def test_columns_that_only_sft_would_show_are_named(caplog):
    ChatTask(data=[{"instruction": "Sort:", "input": "b a"}], rewards=lambda completion: 0)
    assert not caplog.text
    ChatTask(data=[{"prompt": "Sort:", "input": "b a"}], rewards=lambda completion: 0)
    assert "does not see the columns input" in caplog.text
