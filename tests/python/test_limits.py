"""The limits of docs/reference/limits.md that the shell keeps, and how its work grows."""

import json
import random
import re
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import typer
from prometheus_client.parser import text_string_to_metric_families
from serving import CHAT, COMPLETIONS, running
from tiny import CHATML, QWEN, conversation, write_tokenizer
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from nybble import Error, _core
from nybble.cli.commands import app
from nybble.data.sets import load_dataset
from nybble.decoding import decoded
from nybble.files import read_object
from nybble.run.journal import Journal
from nybble.serve.grammar import Calls, reply_grammar
from nybble.serve.text import Detokenizer, Vocabulary
from nybble.text.chat import Chat

HI = {"messages": conversation("hi")}
NAME = 'a"} 1\nforged_metric{b="\\'


def assert_linear(size, prepare):
    """Ten times the size may take forty times as long; a quadratic job takes a hundred."""

    def time_of(job):
        start = time.process_time()
        job()
        return time.process_time() - start

    small, large = prepare(size), prepare(10 * size)
    assert any(time_of(large) <= 40 * min(time_of(small), time_of(small)) for _ in range(3))


def nested(depth):
    return "[" * depth + "]" * depth


def lengths_tokenized(chat, monkeypatch):
    lengths, encode = [], chat.encode

    def counted(text, **options):
        lengths.append(len(text))
        return encode(text, **options)

    monkeypatch.setattr(chat, "encode", counted)
    return lengths


@pytest.fixture(scope="module")
def served(checkpoint):
    with running(checkpoint, served_model_name=NAME) as client:
        yield client


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, HI | {"metadata": json.loads(nested(128))}, "129 levels deep, and the limit is 128"),
        (CHAT, HI | {"json_schema": nested(129)}, "json_schema is nested 129 levels"),
        (CHAT, {"messages": conversation("a") * 65_537}, "the limit is 65,536"),
        (CHAT, HI | {"stop": ["a"] * 65}, "up to 64 strings"),
        (CHAT, HI | {"stop": "a" * 1025}, "up to 1024 characters"),
        (CHAT, HI | {"stop_token_ids": [1] * 1025}, "stop_token_ids may hold up to 1024"),
        (CHAT, HI | {"top_logprobs": 129}, "from 0 to 128"),
        (CHAT, HI | {"cache_salt": "a" * 4097}, "cache_salt may have up to 4096"),
        ("/generate", {"text": ["a", "b"], "rid": "a" * 4097}, "rid may have up to 4096"),
        ("/generate", {"text": "a", "token_ids_logprob": [1] * 1025}, "up to 1024"),
        (COMPLETIONS, {"prompt": [1] * 131_073, "n": 128}, "up to 16777216 prompt tokens"),
        (COMPLETIONS, {"prompt": [1] * 600, "n": 128, "echo": True, "logprobs": 128}, "8388608"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_past_a_limit_is_refused(served, path, body, cause):
    assert cause in served.refusal(path, body)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_a_text_far_past_the_context_is_not_tokenized_whole(served, path, monkeypatch):
    lengths, text = lengths_tokenized(served.server.model.chat, monkeypatch), "word " * 2_000_000
    body = {"messages": conversation(text)} if path == CHAT else {"prompt": text}
    assert "maximum context length is 2048" in served.refusal(path, body)
    assert sum(lengths) < 100_000


def test_a_models_name_stays_a_label(served):
    families = text_string_to_metric_families(served.get("/metrics"))
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels["model_name"] for sample in samples} == {NAME}
    assert all(sample.name.startswith("sglang") for sample in samples)


def test_a_usage_error_cannot_drive_the_terminal():
    with pytest.raises(typer.BadParameter) as refusal:
        app(["sft", "model", "--steps", "\x1b[2J"], standalone_mode=False)
    assert "\ufffd[2J" in refusal.value.format_message()


def doubling(count):
    steps = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(count)}
    return {"$defs": steps | {str(count): {}}, "properties": {"a": {"$ref": "#/$defs/0"}}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (doubling(60), "expand to more than"),
        (
            {"$defs": {"a": "b" * 100_000}, "properties": {str(n): {} for n in range(10_000)}},
            "expand to more than",
        ),
        ({"properties": {"a": {"anyOf": [{}] * 1025}}}, "more than 1024 alternatives"),
    ],
)
def test_a_small_schema_cannot_make_a_vast_grammar(schema, cause):
    calls = Calls([{"name": "f", "parameters": schema}], "glm47", required=True, parallel=False)
    with pytest.raises(ValueError, match=cause):
        reply_grammar(None, calls, "closed")


def test_stop_strings_cost_a_token_the_same_whatever_their_length():
    vocabulary = Vocabulary(None)
    vocabulary[0] = b"a"

    def prepare(length):
        def job():
            stops = ["a" * length + "!", *(f"a{n}" + "b" * length for n in range(15))]
            detokenizer = Detokenizer(vocabulary, stops)
            assert "".join(detokenizer.add(0) for _ in range(2 * length)) == "a" * length

        return job

    assert_linear(100, prepare)


def test_queued_requests_take_linear_time(load):
    service = _core.Service(load().core, cache_tokens=1024, max_running=4)
    service.pause()
    request = _core.Request([1, 2], max_tokens=1)

    def prepare(count):
        def job():
            numbers = [service.submit(request, None) for _ in range(count)]
            for number in numbers:
                service.abort(number)
            service.pause()  # It returns once the engine has done all that came before.
            assert len(service.events()) == count

        return job

    assert_linear(4096, prepare)


def test_a_journal_is_written_and_rewound_in_linear_time(tmp_path):
    def prepare(steps):
        def job():
            journal = Journal(tmp_path, 0, tensorboard=False)
            for step in range(1, steps + 1):
                journal.add({"step": step, "loss": 1.0}, [])
            assert len(Journal(tmp_path, steps - 1, tensorboard=False).history) == steps - 1

        return job

    assert_linear(500, prepare)


def test_settings_and_texts_past_a_limit_are_refused(checkpoint, tmp_path):
    file = tmp_path / "generation_config.json"
    file.write_text(f'{{"a": {nested(128)}}}')
    with pytest.raises(Error, match=r"generation_config\.json is nested 129 levels"):
        read_object(file)
    with file.open("wb") as stream:
        stream.truncate(2**29 + 1)
    with pytest.raises(Error, match="512 MiB"):
        read_object(file)
    with pytest.raises(Error, match="67,108,864 characters"):
        Chat(checkpoint).encode("a" * (2**26 + 1))


def test_each_turn_of_a_conversation_is_tokenized_a_few_times(checkpoint, monkeypatch):
    chat, texts = Chat(checkpoint), [f"turn {n} " * 20 for n in range(200)]
    lengths = lengths_tokenized(chat, monkeypatch)
    assert len(chat.samples(conversation(*texts))) == 1
    assert sum(lengths) < 3 * sum(map(len, texts))


@pytest.mark.parametrize("scheme", ["first", "always"])
@pytest.mark.parametrize("flag", [None, "lstrip", "rstrip", "single_word", "normalized"])
def test_tokenizing_by_parts_gives_the_tokens_of_the_whole(tmp_path, scheme, flag):
    letters = "▁ab<>\n"
    vocabulary = {text: n for n, text in enumerate([*letters, "?", "ab", "▁a"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    odd = AddedToken("<a>", **{"normalized": False, **({flag: True} if flag else {})})
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<a>b", "b<a"])
    tokenizer.add_tokens([odd])
    write_tokenizer(tmp_path, CHATML, eos_token="<|im_end|>")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    by_parts, whole, chance = Chat(tmp_path), Chat(tmp_path), random.Random(0)
    whole._markers = re.compile("(?!)")
    for _ in range(20):
        texts = ("".join(chance.choices([*" ab<>\n", "<a>"], k=12)) for _ in range(4))
        messages = conversation(*texts)
        assert by_parts.samples(messages) == whole.samples(messages)


@pytest.mark.parametrize("template", [CHATML, QWEN], ids=["continuing", "rewriting"])
def test_turns_past_the_length_limit_are_not_rendered(tmp_path, template):
    write_tokenizer(tmp_path, template)
    chat = Chat(tmp_path)
    model = SimpleNamespace(chat=chat, vocabulary=320, max_positions=2048)

    def load(turns):
        rows = [{"messages": conversation(*["say it", "<think>hm</think>the sky"] * turns)}]
        return load_dataset(model, rows, 100)

    everything = chat.samples(conversation(*["say it", "<think>hm</think>the sky"] * 30))
    kept = [sample for sample in everything if any(sample.trained[:100])]
    dataset = load(30)
    assert dataset.trained_tokens == sum(sum(sample.trained[:100]) for sample in kept)
    assert (dataset.truncated, dataset.longest) == (1, len(everything[-1].tokens))
    assert_linear(100, lambda turns: lambda: load(turns))


def test_the_solver_gives_up_on_a_level_full_of_enemies():
    """Each state holds its own copy of them. The flag is behind a wall."""
    rows = [*["E" * 2000] * 60, "X" * 2000, "P" + "-" * 1996 + "X-F", "X" * 2000]
    start = time.process_time()
    assert _core.Level.parse("\n".join(rows)).solve() is None
    assert time.process_time() - start < 20


def test_an_endless_line_from_a_pipe_is_refused():
    endless = [sys.executable, "-c", "while True: print('a' * 65536, end='')"]
    with subprocess.Popen(endless, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as writer:
        with pytest.raises(Error, match="input:1: over 67,108,864 characters"):
            next(decoded(writer.stdout, "input", by_line=True))
        writer.kill()
