import json

import pytest
from tiny import CHATML, QWEN, conversation, shared, write_tokenizer

from nybble import Error
from nybble._core import LoopGuard
from nybble.text.chat import Chat
from nybble.text.replies import ReplyFormat

ARGUMENTS = {"code": "10", "count": 10, "text": ' a "b"\n天', "more": {"x": [1.5, None, True]}}
TYPES = {"code": "string", "count": "integer", "text": "string", "more": "object"}
PROPERTIES = {name: {"type": kind} for name, kind in TYPES.items()}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": PROPERTIES}}}]


@pytest.fixture
def chat_with(tmp_path):
    def make(template):
        write_tokenizer(tmp_path, template)
        return Chat(tmp_path)

    return make


@pytest.fixture
def glm(chat_with):
    return chat_with(shared("models/GLM-5.2/chat_template.jinja").read_text())


@pytest.mark.parametrize(
    ("template", "names"),
    [
        (CHATML, ("none", "none")),
        (QWEN + "{# <tool_call> #}", ("qwen3", "qwen")),
        (CHATML + "{# <tool_call><parameter= #}", ("none", "qwen3_coder")),
    ],
)
def test_the_template_chooses_the_parsers(chat_with, template, names):
    chosen = ReplyFormat(chat_with(template))
    assert (chosen.reasoning, chosen.tool_calls) == names


def test_an_unknown_name_lists_the_known(chat_with):
    with pytest.raises(Error, match="'mistral'; choose from auto, none, glm47"):
        ReplyFormat(chat_with(CHATML), tool_calls="mistral")


def test_what_glms_template_writes_is_read_back(glm):
    chosen = ReplyFormat(glm)
    assert (chosen.reasoning, chosen.tool_calls) == ("glm45", "glm47")
    calls = [{"name": "f", "arguments": ARGUMENTS}, {"name": "f", "arguments": {}}]
    question, answer = conversation("q", "One moment.")
    answer |= {"reasoning_content": "Hm.", "tool_calls": calls}
    prompt = glm.prompt([question], thinking=None, tools=TOOLS)
    written = glm.render([question, answer], tools=TOOLS).rpartition("<|assistant|><think>")[2]
    parser = chosen.parser(prompt, TOOLS)
    parts = [*map(parser.feed, written), parser.finish()]
    assert "".join(part.reasoning for part in parts) == "Hm."
    assert "".join(part.content for part in parts) == "One moment."
    found = [(c.index, c.name, json.loads(c.arguments)) for part in parts for c in part.calls]
    assert found == [(0, "f", ARGUMENTS), (1, "f", {})]


def test_the_prompt_says_whether_reasoning_is_open(glm):
    def opens(**choices):
        return ReplyFormat(glm).parser(glm.prompt(conversation("q"), **choices)).in_reasoning

    assert [opens(thinking=choice) for choice in (True, None, False)] == [True, True, False]
    assert not opens(thinking=None, enable_thinking=False)
    assert "High" in glm.decode(
        glm.prompt(conversation("q"), thinking=True, reasoning_effort="high")
    )


def test_the_guard_passes_real_text_and_stops_its_repetition():
    text = shared("data/tinyshakespeare.txt").read_text()[:100_000]
    guard = LoopGuard()
    assert not guard.feed(text)
    assert guard.feed(text[-150:] * 10)
    assert len(text) < guard.offset < len(text) + 1200
    assert "repeat" in guard.reason
