import json
from datetime import datetime
from itertools import groupby

import pytest
from tiny import CHATML, LLAMA, QWEN, conversation, shared, write_tokenizer
from tokenizers import Tokenizer

from nybble import Error
from nybble.chat import Chat

TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<b> & 天気"}}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Paris"}}}
FEATURES = """\
{{ bos_token }}{{ tools | tojson }}{{ tools | tojson(indent=2) }}{{ documents is none }}
{% for m in messages %}
    {% if m.role == 'user' %}{% continue %}{% endif %}
    {% generation %}
  {{ m.content }}{{ eos_token }}
    {% endgeneration %}
{% endfor %}
{{ strftime_now('%Y') }}
"""


@pytest.fixture
def chat_with(tmp_path):
    def make(template, **config):
        if template == "glm":
            template = shared("models/GLM-5.2/chat_template.jinja").read_text()
        write_tokenizer(tmp_path, template, **config)
        return Chat(tmp_path)

    return make


@pytest.fixture
def marked(tmp_path):
    """Each sample as text, with what is trained in braces."""

    def mark(samples):
        tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
        texts = []
        for sample in samples:
            text = ""
            pairs = zip(sample.tokens, sample.trained, strict=True)
            for trained, run in groupby(pairs, key=lambda pair: pair[1]):
                piece = tokenizer.decode([token for token, _ in run], skip_special_tokens=False)
                text += "{" + piece + "}" if trained else piece
            texts.append(text)
        return texts

    return mark


def thinking_twice():
    messages = conversation("q1", "a1", "q2", "a2")
    messages[1]["reasoning_content"] = "r1"
    messages[3]["reasoning_content"] = "r2"
    return messages


def test_glm_renders_as_recorded(chat_with):
    chat = chat_with("glm")
    cases = json.loads(shared("models/GLM-5.2/chat_template_cases.json").read_text())
    assert len(cases) == 10
    for case in cases:
        assert chat.render(**case["input"]) == case["expected"], case["name"]


@pytest.mark.parametrize(
    "template",
    [CHATML, LLAMA, QWEN, FEATURES, "glm"],
    ids=["chatml", "llama", "qwen", "all", "glm"],
)
def test_tokens_match_transformers(chat_with, tmp_path, template):
    transformers = pytest.importorskip("transformers")
    chat = chat_with(template, bos_token={"__type": "AddedToken", "content": "<sop>"})
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    for messages in (conversation(" héllo\n"), conversation("q", " 你好 ", "r"), thinking_twice()):
        for variables in (
            {},
            {"add_generation_prompt": True},
            {"add_generation_prompt": True, "enable_thinking": False, "tools": TOOLS},
        ):
            text = chat.render(messages, **variables)
            assert text == theirs.apply_chat_template(messages, tokenize=False, **variables)
            assert chat.encode(text) == theirs.apply_chat_template(messages, **variables).input_ids


def test_template_functions(chat_with):
    text = chat_with(FEATURES).render(conversation("q", "a"), tools=TOOLS)
    assert text.startswith("<|begin_of_text|>" + json.dumps(TOOLS, ensure_ascii=False))
    assert text.endswith(f"True\n  a<|endoftext|>\n{datetime.now().year}")
    with pytest.raises(Error, match="roles must alternate"):
        chat_with("{{ raise_exception('roles must alternate') }}").render([])


@pytest.mark.parametrize("source", ["{{ messages.append(1) }}", "{{ ''.__class__.__mro__ }}"])
def test_templates_are_sandboxed(chat_with, source):
    with pytest.raises(Error, match="unsafe"):
        chat_with(source).render([])


def test_where_templates_are_found(chat_with, tmp_path):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    chat = chat_with(named)
    assert (chat.render([]), chat.render([], tools=TOOLS)) == ("plain", "tools")
    (tmp_path / "chat_template.jinja").write_text("file")
    assert Chat(tmp_path).render([]) == "file"


def test_chatml_trains_replies_and_their_end(chat_with, marked):
    assert marked(chat_with(CHATML).samples(conversation("q1", "a1", "q2", "a2"))) == [
        "<|im_start|>user\nq1<|im_end|>\n<|im_start|>assistant\n{a1<|im_end|>}\n"
        "<|im_start|>user\nq2<|im_end|>\n<|im_start|>assistant\n{a2<|im_end|>}"
    ]


def test_llama_trains_replies_and_their_end(chat_with, marked):
    user, assistant = (
        f"<|start_header_id|>{r}<|end_header_id|>\n\n" for r in ("user", "assistant")
    )
    assert marked(chat_with(LLAMA).samples(conversation("q1", " a1 ", "q2", ""))) == [
        f"<|begin_of_text|>{user}q1<|eot_id|>{assistant}{{a1<|eot_id|>}}"
        f"{user}q2<|eot_id|>{assistant}{{<|eot_id|>}}"
    ]


def test_glm_learns_to_stop_with_the_next_role_marker(chat_with, marked):
    messages = [
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "sun"},
        {"role": "assistant", "content": "a"},
    ]
    call = (
        "[gMASK]<sop><|user|>q<|assistant|><think></think>{<tool_call>weather<arg_key>city"
        "</arg_key><arg_value>Paris</arg_value></tool_call><|observation|>}"
    )
    chat = chat_with("glm")
    assert marked(chat.samples(messages[:2])) == [call]
    assert marked(chat.samples(messages)) == [
        call + "<tool_response>sun</tool_response><|assistant|><think></think>{a<|user|>}"
    ]


def test_glm_trains_both_turns_when_history_drops_reasoning(chat_with, marked):
    start = "[gMASK]<sop><|system|>Reasoning Effort: Max<|user|>q1<|assistant|><think>"
    assert marked(chat_with("glm").samples(thinking_twice())) == [
        start + "{r1</think>a1<|user|>}",
        start + "</think>a1<|user|>q2<|assistant|><think>{r2</think>a2<|user|>}",
    ]


def test_qwen_trains_both_turns_when_history_drops_reasoning(chat_with, marked):
    start = "<|im_start|>user\nq1<|im_end|>\n<|im_start|>assistant\n"
    chat = chat_with(QWEN)
    assert marked(chat.samples(thinking_twice())) == [
        start + "{<think>\nr1\n</think>\n\na1<|im_end|>}",
        start + "a1<|im_end|>\n<|im_start|>user\nq2<|im_end|>\n<|im_start|>assistant\n"
        "{<think>\nr2\n</think>\n\na2<|im_end|>}",
    ]
    assert marked(chat.samples(conversation("q1", "a1"))) == [
        start + "<think>\n\n</think>\n\n{a1<|im_end|>}"
    ]


def test_a_prompt_that_opens_thinking_itself(chat_with, marked):
    chat = chat_with(
        "{% for m in messages %}{{ m.content.split('</think>')[-1] }}<|eot_id|>{% endfor %}"
        "{{ '<think>\\n' if add_generation_prompt }}"
    )
    assert marked(chat.samples(conversation("q", "<think>\nr</think>a"))) == [
        "q<|eot_id|><think>\n{r</think>a<|eot_id|>}"
    ]


@pytest.mark.parametrize(
    "template", [CHATML, LLAMA, QWEN, "glm"], ids=["chatml", "llama", "qwen", "glm"]
)
def test_each_reply_follows_the_tokens_it_would_be_generated_after(chat_with, template):
    chat = chat_with(template)
    # In ChatML, the last reply's first character would merge with the prompt's last.
    messages = conversation("the sky", "run", "jump", "\n")
    contexts = [
        tuple(sample.tokens[:index])
        for sample in chat.samples(messages)
        for index in range(1, len(sample.tokens))
        if sample.trained[index] and not sample.trained[index - 1]
    ]
    assert contexts == [chat.prompt(messages[:1]), chat.prompt(messages[:3])]
