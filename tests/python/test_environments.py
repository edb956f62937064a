"""Episodes of several turns: environments, Gymnasium and tools."""

import math
import random
import shutil
import sys
import threading
import time
from dataclasses import replace
from typing import Literal

import pytest
from tiny import CHATML, LLAMA, QWEN, ROOT, conversation, shared, write_tokenizer

import nybble
from nybble import ChatTask, Error, RlOptions, _core, load_task
from nybble.play.rollout import Playing, play
from nybble.tasks.tools import declaration, respond
from nybble.text.chat import Chat

RL = RlOptions(steps=2, prompts=2, samples=4, learning_rate=1e-2, rank=4, save_every=0)

WITH_TOOLS = """\
{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}
{% for m in messages %}
<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls or [] %}
<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""


class Three:
    """Three turns, each paid by its length."""

    def reset(self, seed):
        self.seed, self.turn = seed, 0
        return f"game {seed}"

    def step(self, reply):
        self.turn += 1
        self.pause()
        return f"turn {self.turn}", len(reply), self.turn == 3, {"turn": self.turn, "name": "x"}

    def pause(self):
        pass


def task(environment=Three, **more):
    return ChatTask(environment=environment, reply_tokens=6, **more)


def test_turns_keep_their_tokens_and_reuse_the_cache(load):
    model = load()
    model.engine = _core.Engine(model.core, cache_tokens=4096)  # One that grows starts empty.
    rollouts = play(model, task(), range(8))
    for seed, rollout in enumerate(rollouts):
        assert rollout.turns == 3 and rollout.metrics == {"env/turn": 3}
        assert rollout.reward == sum(len(m["content"]) for m in rollout.messages[1::2])
        if len(rollout.sampled) == 18:
            first = model.chat.prompt(conversation(f"game {seed}"))
            text = "<|im_end|>\n<|im_start|>user\nturn {}<|im_end|>\n<|im_start|>assistant\n"
            one, two = (model.chat.encode(text.format(turn)) for turn in (1, 2))
            own = rollout.sampled
            assert rollout.context == (*first, *own[:6], *one, *own[6:12], *two, *own[12:])
            # All but the last token of each earlier turn, in whole pages of 4.
            reusable = (len(first) + 5, len(first) + len(one) + 11)
            assert rollout.cached_tokens >= sum(count // 4 * 4 for count in reusable)
    assert sum(len(rollout.sampled) == 18 for rollout in rollouts) >= 4
    assert any(r.context[:-6] != model.chat.prompt(r.messages[:-1]) for r in rollouts)


def test_only_the_models_own_tokens_are_trained(load, tmp_path):
    lines = nybble.rl(load(), task(), tmp_path, replace(RL, temperature=0.7, thinking_tokens=2))
    assert [(line["tokens"], line["logprob_gap"]) for line in lines] == [
        (line["length"] * 8, 0) for line in lines
    ]


@pytest.mark.parametrize("family", ["chatml", "llama", "qwen", "glm"])
@pytest.mark.parametrize("role", ["user", "tool"])
def test_what_follows_a_reply_is_the_templates(tmp_path, family, role):
    templates = {"chatml": CHATML, "llama": LLAMA, "qwen": QWEN}
    template = templates.get(family) or shared("models/GLM-5.2/chat_template.jinja").read_text()
    write_tokenizer(tmp_path, template)
    chat, later = Chat(tmp_path), [{"role": role, "content": "the sky"}]
    whole = chat.prompt([*conversation("run", "jump"), *later])
    ending = [*chat.encode("jump"), *chat.after_reply(later, thinking=False)]
    assert list(whole[-len(ending) :]) == ending


def test_results_do_not_depend_on_timing(load, tmp_path):
    class Jittery(Three):
        def pause(self):
            time.sleep(random.random() / 50)

    results = set()
    for workers in (0, 3, 32):
        out = tmp_path / str(workers)
        nybble.rl(load(), task(Jittery), out, replace(RL, env_workers=workers))
        results.add((out / "adapter" / "adapter_model.safetensors").read_bytes())
    assert len(results) == 1


def test_a_slow_episode_holds_up_no_other_and_keeps_its_thread(load):
    other_finished, threads = threading.Event(), {0: set(), 1: set()}

    class Waiting(Three):
        def pause(self):
            threads[self.seed].add(threading.get_ident())
            if self.seed == 0:
                assert other_finished.wait(20)
            elif self.turn == 3:
                other_finished.set()

    assert [rollout.turns for rollout in play(load(), task(Waiting), [0, 1])] == [3, 3]
    assert [len(own) for own in threads.values()] == [1, 1]


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda: int("x"), "ValueError"),
        (lambda: time.sleep(4), "no answer within 2 s"),
        (lambda: ("next", math.nan, False), "gave the reward nan"),
        (lambda: (7, 0, False), "must be text or a list of messages, not 7"),
        (lambda: "next", "must return (observation, reward, done)"),
    ],
    ids=["raises", "hangs", "nan", "number", "no tuple"],
)
def test_a_faulty_environment_loses_one_episode_and_is_closed(load, step, cause):
    closed = threading.Semaphore(0)

    class Faulty(Three):
        def step(self, reply):
            return step() if (self.seed, self.turn) == (1, 1) else super().step(reply)

        def close(self):
            closed.release()

    playing = Playing(workers=1, timeout=2)
    good, bad, other = play(load(), task(Faulty), range(3), playing=playing)
    assert cause in bad.fault and len(bad.messages) == 4
    assert (good.fault, good.turns, other.fault, other.turns) == ("", 3, "", 3)
    assert all(closed.acquire(timeout=10) for _ in range(3))


def test_an_episode_out_of_turns_or_room_keeps_what_it_earned(load):
    model = load()
    [two] = play(model, task(max_turns=2), [0])
    [cut] = play(model, task(), [0], max_length=len(two.context) + 1)
    assert (cut.turns, cut.reward, cut.episode.truncated) == (2, two.reward, True)
    assert two.reward > 0


def test_an_environment_may_take_the_datas_columns_and_be_asynchronous(load):
    class Echo:
        async def reset(self, word):
            return f"say {word}"

        async def step(self, reply):
            return "", 1, True

    rows = [{"word": "sky"}, {"prompt": "Listen.", "word": "run"}]
    both = task(Echo, data=rows, rewards=lambda prompt: len(prompt))
    rollouts = play(load(), both, [0, 1])
    assert [r.messages[0]["content"] for r in rollouts] == ["say sky", "Listen.\n\nsay run"]
    assert [rollout.reward for rollout in rollouts] == [8, 17]


def test_a_gymnasium_environment(load, tmp_path):
    gymnasium = pytest.importorskip("gymnasium")

    class Words(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Text(8)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return str(self.np_random.integers(10**6)), {}

        def step(self, action):
            return "more", float(len(action)), False, False, {"characters": len(action)}

    gymnasium.register("Words-v0", Words, max_episode_steps=2)
    words = load_task("gym:Words-v0", reply_tokens=4)
    first, same, other = (r.messages[0] for r in play(load(), words, [2, 2, 4]))
    assert first == same != other
    line = nybble.rl(load(), words, tmp_path, RL)[0]
    assert line["turns"] == 2 and line["reward"] > line["env/characters"] > 0
    for name, cause in (("CartPole-v1", "takes Discrete.2., not text"), ("No-v0", "doesn't exist")):
        with pytest.raises(Error, match=cause):
            load_task(f"gym:{name}")


def test_a_gymnasium_module_in_the_working_directory(tmp_path, monkeypatch):
    pytest.importorskip("gymnasium")
    (tmp_path / "own_games.py").write_text(
        "import gymnasium\n"
        "class Own(gymnasium.Env):\n"
        "    observation_space = action_space = gymnasium.spaces.Text(8)\n"
        "gymnasium.register('Own-v0', Own)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(filter(None, sys.path)))
    assert load_task("gym:own_games:Own-v0").environment().spec.id == "Own-v0"


def add(a: int, b: int = 0) -> int:
    """Adds.

    Args:
        a: The first.
    """
    return a + b


def test_a_tool_is_called_and_its_result_is_not_trained(load, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "base")
    write_tokenizer(folder, WITH_TOOLS)
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
    messages = [
        {"role": "user", "content": "sum"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": "5"},
        {"role": "assistant", "content": "five"},
    ]
    row = {"messages": messages, "tools": [declaration(add)]}
    recite = nybble.SftOptions(steps=120, batch_size=1, learning_rate=1e-2, save_every=0)
    nybble.sft(load(folder, trainable=True), [row], tmp_path / "sft", recite)

    model = load(tmp_path / "sft" / "model")
    summing = ChatTask(
        data=[{"prompt": "sum"}], tools=[add], rewards=lambda completion: completion == "five"
    )
    [rollout] = play(model, summing, [0], temperature=0)
    [sample] = model.chat.samples(messages, tools=row["tools"])
    assert (rollout.messages, rollout.reward) == (messages, 1)
    assert list(rollout.context) == sample.tokens
    assert rollout.sampled == [t for t, own in zip(*vars(sample).values(), strict=True) if own]
    [line] = nybble.rl(model, summing, tmp_path / "rl", replace(RL, steps=1, temperature=0.5))
    assert line["tool_calls"] > 0 and line["logprob_gap"] == 0

    declared = ChatTask(
        data=[{"prompt": "sum", "tools": row["tools"]}],
        rewards=lambda completions: [c == [messages[1]] for c in completions],
    )
    assert play(model, declared, [0], temperature=0)[0].reward == 1

    with pytest.raises(Error, match='leaves out "tools"'):
        play(load(), summing, [0])


def test_a_bad_call_is_answered_with_its_error():
    for name, cause in (("add", "unexpected keyword argument 'c'"), ("sub", "no tool named sub")):
        message, failed = respond([add], {"name": name, "arguments": {"c": 1}})
        assert failed and cause in message["content"]


def test_a_tools_parameters_need_types():
    def typed(unit: Literal["m", "km"], values: list[float] | None = None): ...

    assert declaration(typed)["function"]["parameters"]["properties"] == {
        "unit": {"type": "string", "enum": ["m", "km"]},
        "values": {"type": "array", "items": {"type": "number"}, "nullable": True},
    }
    with pytest.raises(Error, match="parameter x needs a type hint"):
        declaration(lambda x: x)


def test_the_example_environment_trains(load, tmp_path):
    guessing = load_task(ROOT / "examples" / "guess_the_number.py")
    [line] = nybble.rl(load(), guessing, tmp_path, replace(RL, steps=1, samples=16))
    assert 1 < line["turns"] <= 4 and line["reward"] > 0
