import json
from datetime import datetime
from itertools import groupby

import pytest
from tiny import CHATML, LLAMA, QWEN, conversation, shared, write_tokenizer
from tokenizers import Tokenizer

from nybble import Error
from nybble.text.chat import Chat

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
STRIPS_THINKING = (
    "{% for m in messages %}{{ m.content.split('</think>')[-1] }}<|eot_id|>{% endfor %}"
)
KEEPS_EMPTY_THINKING = (
    "{% for m in messages %}{{ '<think>\\n</think>' if m.role == 'assistant' }}"
    "{{ m.content }}<|eot_id|>{% endfor %}"
)
OPENS_THINKING = "{{ '<think>\\n' if add_generation_prompt }}"


def only_roles(*roles, otherwise=""):
    return (
        f"{{% for m in messages %}}{{% if m.role in {list(roles)} %}}"
        "{{ m.content }}<|eot_id|>{% else %}" + otherwise + "{% endif %}{% endfor %}"
    )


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
    (tmp_path / "chat_template.json").write_text('{"chat_template": "last resort"}')
    assert chat_with(None).render([]) == "last resort"
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    chat = chat_with(named)
    assert (chat.render([]), chat.render([], tools=TOOLS)) == ("plain", "tools")
    (tmp_path / "chat_template.jinja").write_text("file")
    assert Chat(tmp_path).render([]) == "file"
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("tools file")
    assert Chat(tmp_path).render([], tools=TOOLS) == "tools file"


@pytest.mark.parametrize("template", [3, ["text"], [{"name": "default"}]])
def test_a_malformed_template_entry_is_named(chat_with, template):
    with pytest.raises(Error, match="a chat_template must be a string"):
        chat_with(template)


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


def test_a_reply_that_is_the_end_of_the_closing_still_gets_its_end_token(chat_with, marked):
    [text] = marked(chat_with(CHATML).samples(conversation("q", "\n")))
    assert text.endswith("{\n<|im_end|>}")
    [text] = marked(chat_with(LLAMA).samples(conversation("q", ">")))
    assert text.endswith("{><|eot_id|>}")


def test_a_reply_that_the_template_ends_otherwise_gets_no_second_end(chat_with, marked):
    chat = chat_with(
        "{% for m in messages %}{{ m.content }}"
        "{{ 'call<|observation|>' if m.tool_calls else '<|eot_id|>' }}{% endfor %}"
    )
    messages = [*conversation("q"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    assert marked(chat.samples(messages)) == ["q<|eot_id|>{call<|observation|>}"]


@pytest.mark.parametrize("opens", [False, True])
@pytest.mark.parametrize(
    "reply",
    [{"content": "<think>\nr\n</think>\n\na"}, {"content": "a", "reasoning_content": "r"}],
    ids=["inline", "apart"],
)
def test_reasoning_is_trained_where_the_template_drops_it(chat_with, marked, opens, reply):
    chat = chat_with(STRIPS_THINKING + OPENS_THINKING * opens)
    start = "<think>\n{" if opens else "{<think>\n"
    assert marked(chat.samples([*conversation("q"), {"role": "assistant", **reply}])) == [
        f"q<|eot_id|>{start}r\n</think>\n\na<|eot_id|>}}"
    ]


@pytest.mark.parametrize(
    ("history", "closed"),
    [
        (STRIPS_THINKING, "<think>\n\n</think>\n\n"),
        (KEEPS_EMPTY_THINKING, "<think>\n</think>"),
    ],
    ids=["dropped", "kept"],
)
def test_thinking_is_off_even_if_the_prompt_always_opens_it(chat_with, marked, history, closed):
    chat = chat_with(history + OPENS_THINKING)
    assert chat.decode(chat.prompt(conversation("q"), thinking=True)) == "q<think>\n"
    assert chat.decode(chat.prompt(conversation("q"))) == "q" + closed
    assert marked(chat.samples(conversation("q", "a"))) == [f"q<|eot_id|>{closed}{{a<|eot_id|>}}"]


@pytest.mark.parametrize("otherwise", ["", "{{ raise_exception('no such role') }}"])
def test_a_template_with_no_system_role_still_shows_the_message(chat_with, marked, otherwise):
    chat = chat_with(only_roles("user", "assistant", otherwise=otherwise))
    messages = [{"role": "system", "content": "rules"}, *conversation("q", "a")]
    assert chat.decode(chat.prompt(messages[:2])) == "rules\n\nq"
    assert marked(chat.samples(messages)) == ["rules\n\nq<|eot_id|>{a<|eot_id|>}"]


def test_a_developer_speaks_as_the_system_where_the_template_has_none(chat_with):
    chat = chat_with("glm")
    developer, system = (
        [{"role": role, "content": "rules"}, *conversation("q")] for role in ("developer", "system")
    )
    assert chat.prompt(developer) == chat.prompt(system)


def test_what_a_template_would_leave_out_is_refused(chat_with):
    chat = chat_with(only_roles("user", "assistant"))
    question, answer = conversation("q", "a")
    with pytest.raises(Error, match='leaves out "tool_calls"'):
        chat.samples([question, answer | {"tool_calls": [CALL]}])
    with pytest.raises(Error, match='leaves out "tools"'):
        chat.samples([question, answer], tools=TOOLS)
    with pytest.raises(Error, match='leaves out message 3, of "tool"'):
        chat.samples([question, answer, {"role": "tool", "content": "sun"}, answer])


def test_a_prompt_is_cleaned_as_a_row_is(chat_with):
    chat = chat_with(CHATML)
    assert chat.prompt(conversation("q", None, "r")) == chat.prompt(conversation("q", "", "r"))
    with pytest.raises(Error, match='"role"'):
        chat.prompt([{"content": "q"}])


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
