"""OpenAI's own client, against a tiny model that is trained here to give fixed replies."""

import json
import shutil

import openai
import pydantic
import pytest
from serving import load, openai_client, running
from tiny import write_json, write_tokenizer

from nybble import _core

# GLM's forms, with the tools by name alone to keep the prompts short.
TEMPLATE = """\
{% for tool in tools or [] %}{{ tool.function.name[-1] }}{% endfor %}
{% for m in messages %}
<|{{ 'observation' if m.role == 'tool' else m.role }}|>{{ m.content }}
{%- for call in m.tool_calls %}
<tool_call>{{ call.function.name }}
{%- for key in call.function.arguments %}<arg_key>{{ key }}{% endfor %}
{% endfor %}
{% endfor %}
{% if add_generation_prompt %}
<|assistant|><think>{% if enable_thinking is false %}</think>{% endif %}
{% endif %}
"""


def tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def call(name, **arguments):
    pairs = (f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in arguments.items())
    return f"<tool_call>{name}{''.join(pairs)}</tool_call>"


TOOLS = [tool("get"), tool("get_weather", n={"type": "number"}, s={"type": "string"})]
GREETING = "Olá 世界 🙂"
REPLIES = {
    "A": f"Hm.</think>{GREETING}",
    "B": "Go.</think>" + call("get"),
    "C": "So " + call("get_weather", n=10, s=10),
    "D": "</think>Two:" + call("get") * 2,
}


def ask(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def talker(checkpoint, tmp_path_factory):
    untrained = shutil.copytree(checkpoint, tmp_path_factory.mktemp("talker") / "untrained")
    write_tokenizer(untrained, TEMPLATE)
    write_json(untrained / "generation_config.json", {"temperature": 0})
    model = load(untrained, trainable=True)
    end = model.chat.token_id("<|user|>")
    examples = []
    for question, tools in [("A", None), *((question, TOOLS) for question in REPLIES)]:
        prompt = model.chat.prompt(ask(question), thinking=True, tools=tools)
        answer = [*model.chat.encode(REPLIES[question]), end]
        trained = [False] * len(prompt) + [True] * len(answer)
        examples.append(_core.Example([*prompt, *answer], trained))
    trainer = _core.Trainer(model.core, None, beta2=0.95, recompute=False)
    for step in range(200):
        loss = trainer.sft_step(examples, 0.02 * min(1, 2 - step / 100)).loss
    assert loss < 0.01
    model.save(untrained.parent / "trained")
    return untrained.parent / "trained"


@pytest.fixture(scope="module")
def client(talker):
    with running(talker) as served:
        yield openai_client(served)


def reply(client, question, **options):
    """The reasoning, content, calls and reason to end, which streaming must not change."""
    request = {"model": "tiny", "messages": ask(question), "tools": TOOLS, "max_tokens": 300}
    request |= {"seed": 0, **options}
    whole = client.chat.completions.create(**request)
    [choice] = whole.choices
    message = choice.message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]

    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    deltas = [chunk.choices[0].delta for chunk in chunks]
    streamed = [c for delta in deltas for c in delta.tool_calls or ()]
    assert deltas[0].role == "assistant"
    assert "".join(delta.content or "" for delta in deltas) == (message.content or "")
    reasoning = "".join(getattr(delta, "reasoning_content", "") for delta in deltas)
    assert reasoning == (message.reasoning_content or "")
    assert [(c.function.name, json.loads(c.function.arguments)) for c in streamed] == calls
    assert [c.index for c in streamed] == list(range(len({c.id for c in streamed})))
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + [choice.finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    return reasoning, message.content, calls, choice.finish_reason


def test_reasoning_and_characters_that_span_tokens(client):
    assert reply(client, "A") == ("Hm.", GREETING, [], "stop")


def test_reasoning_can_come_whole_or_be_turned_off_as_z_ai_does(client):
    request = {"model": "tiny", "messages": ask("A"), "max_tokens": 20}
    chunks = client.chat.completions.create(
        **request, stream=True, extra_body={"stream_reasoning": False}
    )
    assert next(chunks).choices[0].delta.role == "assistant"
    assert next(chunks).choices[0].delta.reasoning_content == "Hm."
    chunks.close()
    off = client.chat.completions.create(**request, extra_body={"thinking": {"type": "disabled"}})
    assert off.usage.completion_tokens_details.reasoning_tokens == 0


def test_usage_and_logprobs(client):
    whole = client.chat.completions.create(
        model="tiny", messages=ask("A"), tools=TOOLS, logprobs=True, top_logprobs=2
    )
    entries = whole.choices[0].logprobs.content
    assert b"".join(bytes(e.bytes) for e in entries).decode() == REPLIES["A"] + "<|user|>"
    assert all(e.logprob == e.top_logprobs[0].logprob > e.top_logprobs[1].logprob for e in entries)
    assert whole.usage.completion_tokens == len(entries)
    assert whole.usage.completion_tokens_details.reasoning_tokens == len(
        ["H", "m", ".", "</think>"]
    )


def test_reasoning_can_stay_in_the_content(client):
    assert reply(client, "A", extra_body={"separate_reasoning": False})[:2] == ("", REPLIES["A"])


def test_a_call_with_no_arguments_that_is_spelled_in_bytes(client):
    assert reply(client, "B") == ("Go.", None, [("get", {})], "tool_calls")


def test_a_call_within_thinking_keeps_its_whole_name_and_its_schemas_types(client):
    assert reply(client, "C") == ("So", None, [("get_weather", {"n": 10, "s": "10"})], "tool_calls")


def test_parallel_calls_can_be_turned_off(client):
    assert reply(client, "D") == ("", "Two:", [("get", {})] * 2, "tool_calls")
    assert reply(client, "D", parallel_tool_calls=False)[2:] == ([("get", {})], "tool_calls")


def test_a_call_that_is_cut_off_is_not_lost(client):
    assert reply(client, "B", max_tokens=9)[1:] == ("<tool", [], "length")


def test_the_clients_stream_helper_and_a_tools_result(client):
    request = {"model": "tiny", "tools": TOOLS}
    with client.chat.completions.stream(messages=ask("C"), **request) as stream:
        message = stream.get_final_completion().choices[0].message
    [made] = message.tool_calls
    assert json.loads(made.function.arguments) == {"n": 10, "s": "10"}
    history = [*ask("C"), message, {"role": "tool", "tool_call_id": made.id, "content": "Sunny"}]
    answer = client.chat.completions.create(messages=history, max_tokens=1, **request)
    assert answer.usage.prompt_tokens > len("<tool_call>get_weather<arg_key>n<arg_key>sSunny")


def test_a_forced_call_comes_after_the_reasoning(client):
    named = {"type": "function", "function": {"name": "get"}}
    assert reply(client, "A", tool_choice=named) == ("Hm.", None, [("get", {})], "tool_calls")
    required = reply(client, "B", tool_choice="required")
    assert required == ("Go.", None, [("get", {})], "tool_calls")


def test_tool_choice_none_leaves_the_tools_out(client):
    assert reply(client, "B", tool_choice="none", max_tokens=40) == reply(
        client, "B", tools=[], max_tokens=40
    )


def test_strict_tools_leave_the_choice_to_the_model(client):
    strict = [{**t, "function": {**t["function"], "strict": True}} for t in TOOLS]
    for question in "AC":
        assert reply(client, question, tools=strict) == reply(client, question)


def test_a_schema_applies_after_the_reasoning(client):
    class Verdict(pydantic.BaseModel):
        sunny: bool

    result = client.chat.completions.parse(
        model="tiny",
        messages=ask("A"),
        response_format=Verdict,
    )
    message = result.choices[0].message
    assert message.reasoning_content == "Hm."
    assert isinstance(message.parsed, Verdict)


def test_a_stop_string_within_a_character_run(client):
    assert reply(client, "A", stop=["界 🙂", "never"]) == ("Hm.", "Olá 世", [], "stop")


def test_the_loop_guard_stops_thinking_and_says_why(client, talker):
    [word] = load(talker).chat.encode(" the")
    request = {"model": "tiny", "messages": ask("A"), "logit_bias": {word: 100}, "max_tokens": 400}
    free, guarded = (
        client.chat.completions.create(**request, extra_body={"loop_guard": on})
        for on in (False, True)
    )
    assert guarded.usage.completion_tokens < free.usage.completion_tokens == 400
    [choice] = guarded.choices
    assert (choice.finish_reason, choice.message.content) == ("length", "")
    assert "repeat" in choice.loop_guard
    assert set(choice.message.reasoning_content.split()) == {"the"}


def test_models_and_errors(client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").max_model_len == 2048
    with pytest.raises(openai.NotFoundError, match="no adapter named 'absent'"):
        client.chat.completions.create(model="tiny:absent", messages=ask("A"))
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="tiny", messages=ask("A"), max_tokens=2048)
    assert caught.value.code == "context_length_exceeded"


def test_the_stream_helper_counts_each_logprob_once(client):
    request = {"model": "tiny", "messages": [{"role": "user", "content": "hi"}], "n": 3}
    request |= {"logprobs": True, "max_tokens": 2, "extra_body": {"ignore_eos": True}}
    with client.chat.completions.stream(**request) as stream:
        stream.until_done()
        choices = stream.current_completion_snapshot.choices
    assert [len(choice.logprobs.content) for choice in choices] == [2, 2, 2]
