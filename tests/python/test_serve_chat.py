"""What a chat request's prompt becomes, and forced calls on the schemas that real clients send."""

import enum
import json

import openai
import pydantic
import pytest
from serving import CHAT, COMPLETIONS, load, running
from tiny import QWEN, conversation, shared, write_tokenizer

from nybble.serve.errors import ApiError
from nybble.serve.grammar import Calls
from nybble.serve.guidance import Guidance
from nybble.serve.text import Vocabulary

OPENS_THINKING = """\
{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}\
<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content | trim }}{% endfor %}\
{% if add_generation_prompt %}<|assistant|><think>{% endif %}"""
OPENED = "<|user|>hi<|assistant|><think>"
QWEN_START = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n<think>\n"


class Unit(enum.Enum):
    CELSIUS = "celsius"
    KELVIN = "kelvin"


class Place(pydantic.BaseModel):
    known: bool


class Forecast(pydantic.BaseModel):
    unit: Unit
    second_unit: Unit | None
    place: Place | None


@pytest.mark.parametrize("parser", ["glm47", "qwen", "qwen3_coder"])
@pytest.mark.parametrize("by_reference", [False, True])
def test_a_forced_call_is_valid_for_pydantic(own_checkpoint, parser, by_reference):
    write_tokenizer(own_checkpoint, "{{ tools | length if tools }}" + QWEN)
    tool = json.loads(json.dumps(openai.pydantic_function_tool(Forecast)))
    if by_reference:
        schema = tool["function"]["parameters"]
        definitions = schema.pop("$defs") | {"Forecast": schema}
        tool["function"]["parameters"] = {"$ref": "#/$defs/Forecast", "$defs": definitions}
    request = {"tools": [tool], "tool_choice": tool, "reasoning_effort": "none", "n": 8, "seed": 1}
    with running(own_checkpoint, tool_call_parser=parser) as served:
        answer = served.post(CHAT, messages=conversation("hi"), **request)
    calls = [choice["message"]["tool_calls"][0]["function"] for choice in answer["choices"]]
    forecasts = [Forecast.model_validate_json(call["arguments"]) for call in calls]
    assert {type(forecast.second_unit) for forecast in forecasts} == {Unit, type(None)}


@pytest.fixture(scope="module")
def allows(checkpoint):
    """Whether a strict tool's argument of that schema may be written so in GLM's format."""
    model = load(checkpoint)
    guidance = Guidance(model, Vocabulary(model.chat.tokenizer))

    def check(schema, text):
        parameters = {"properties": {"a": schema}, "required": ["a"]}
        function = {"name": "f", "strict": True, "parameters": parameters}
        matcher = guidance.matcher(None, Calls([function], "glm47", True, False), "closed")
        call = f"<tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>"
        return matcher.consume_tokens(model.chat.encode(call)) and matcher.is_accepting()

    return check


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({"type": ["string", "null"]}, ["Paris", "10 km", "null"], []),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, ["Paris", "null"], []),
        ({"allOf": [{"enum": ["K"]}]}, ["K"], ['"K"']),
        ({"type": ["string", "integer"], "minimum": 5}, ["Paris", "7"], ["3", "7.5", "[]"]),
        ({"type": ["integer", "null"]}, ["3", "null"], ["Paris", "1.5"]),
    ],
)
def test_a_string_is_raw_text_wherever_the_schema_allows_one(allows, schema, allowed, refused):
    assert [text for text in allowed + refused if allows(schema, text)] == allowed


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": ["string", "null"], "maxLength": 3}, "cannot be enforced"),
        ({"allOf": [{"type": "string"}, {"minLength": 3}]}, "cannot be enforced"),
        ({"$ref": "#/$defs/absent"}, "leads to nothing"),
        ({"$ref": "#/properties/a"}, "not valid"),
    ],
)
def test_a_schema_that_cannot_be_kept_is_refused(allows, schema, cause):
    with pytest.raises(ApiError, match=cause):
        allows(schema, "")


@pytest.mark.parametrize(
    ("template", "begun", "prompt", "part"),
    [
        (OPENS_THINKING, {"content": "the "}, f"{OPENED}</think>the ", "content"),
        (
            OPENS_THINKING,
            {"content": "the", "reasoning_content": "sky"},
            f"{OPENED}sky</think>the",
            "content",
        ),
        (OPENS_THINKING, {"reasoning_content": "sky"}, f"{OPENED}sky", "reasoning_content"),
        (OPENS_THINKING, {"content": "<think>sky"}, f"{OPENED}sky", "reasoning_content"),
        (QWEN, {"content": "the"}, f"{QWEN_START}\n</think>\n\nthe", "content"),
        (QWEN, {"reasoning_content": "sky"}, f"{QWEN_START}sky", "reasoning_content"),
    ],
    ids=range(6),
)
def test_a_thinking_models_reply_can_be_continued(own_checkpoint, template, begun, prompt, part):
    write_tokenizer(own_checkpoint, template)
    messages = [*conversation("hi"), {"role": "assistant", "content": "", **begun}]
    with running(own_checkpoint) as served:
        [letter] = served.post("/tokenize", prompt="z")["tokens"]
        common = {"max_tokens": 1, "logit_bias": {letter: 100}}
        [chat] = served.post(
            CHAT, messages=messages, continue_final_message=True, logprobs=True, **common
        )["choices"]
        [plain] = served.post(COMPLETIONS, prompt=prompt, logprobs=0, **common)["choices"]
    assert [chat["logprobs"]["content"][0]["logprob"]] == plain["logprobs"]["token_logprobs"]
    assert chat["message"][part] == "z"


def test_a_part_that_glms_template_would_skip_is_refused(own_checkpoint):
    write_tokenizer(own_checkpoint, shared("models/GLM-5.2/chat_template.jinja").read_text())

    def request(part):
        return {"messages": conversation([{"type": "text", "text": "a"}, part]), "max_tokens": 1}

    with running(own_checkpoint) as served:
        assert served.post(CHAT, **request({"type": "image_url"}))["choices"]
        for part in ({"type": "file", "file": {}}, {"output": "b"}, 5):
            assert "only text" in served.refusal(CHAT, request(part))
