import pytest
from tiny import conversation, write_rows, write_tokenizer

from nybble import Error
from nybble.data import load_dataset, load_tokens


def digest(model, *rows):
    return load_dataset(model, rows, 256).digest


def test_forms_of_one_conversation_are_the_same(load):
    model = load()
    user, assistant = conversation("sky?", "blue")
    parts = {"role": "assistant", "content": [{"type": "text", "text": "blue"}], "tool_calls": None}
    expected = digest(model, {"messages": [user, assistant]})
    assert digest(model, {"prompt": "sky?", "completion": "blue"}) == expected
    assert digest(model, {"question": "sky?", "answer": "blue"}) == expected
    assert digest(model, {"prompt": [user], "completion": [assistant]}) == expected
    assert digest(model, {"messages": [user, parts]}) == expected
    assert digest(model, {"prompt": "sky?", "completion": "grey"}) != expected


def test_null_content_is_empty(load):
    model = load()
    assert digest(model, {"messages": conversation("q", None)}) == digest(
        model, {"messages": conversation("q", "")}
    )


def test_without_a_template_the_completion_follows_the_prompt(load, own_checkpoint):
    write_tokenizer(own_checkpoint, None)
    model = load(own_checkpoint)
    prompt, reply = model.chat.encode("sky?"), [*model.chat.encode(" blue"), model.chat.eos]
    tokens = {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}
    assert digest(model, {"prompt": "sky?", "completion": " blue"}) == digest(model, tokens)


def test_truncated_and_skipped_rows_are_counted(load):
    rows = [
        {"messages": conversation("q", "a")},
        {"messages": conversation("q", "a" * 99)},
        {"messages": conversation("q" * 99, "a")},
        {"messages": conversation("q")},
        {"input_ids": [1]},
    ]
    dataset = load_dataset(load(), rows, 32)
    assert str(dataset) == "5 rows, 2 sequences; 1 truncated, 3 skipped"
    with pytest.raises(Error, match="--max-length"):
        load_dataset(load(), rows[2:], 32)


def test_windows_score_each_token_once(load):
    windows = load_tokens(load(), [{"input_ids": list(range(8))}], window=4)
    assert windows == [[0, 1, 2, 3], [3, 4, 5, 6], [6, 7]]


def test_byte_order_mark_blank_lines_and_windows_line_ends(load, tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_bytes(b'\xef\xbb\xbf{"input_ids": [1, 2]}\r\n\r\n{"input_ids": [3]}')
    assert load_tokens(load(), file) == [[1, 2], [3]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": ', "not one JSON object"),
        (b"[1]", "expected a JSON object"),
        (b'{"text": "\xff"}', "not UTF-8"),
        (b'{"text": "\\ud800"}', "not valid Unicode"),
        (b'{"text": 3}', '"text" must be a string'),
        (b'{"words": "a"}', "this one has \\['words'\\]"),
        (b'{"input_ids": [1, 320]}', "holds 320"),
        (b'{"input_ids": [1.0]}', "holds 1.0"),
        (b'{"input_ids": [1, 2], "labels": [2, 3]}', "unshifted"),
        (b'{"messages": "hi"}', "list of one or more"),
        (b'{"messages": [{"role": "robot", "content": "a"}]}', '"role"'),
        (b'{"messages": [{"role": "user"}]}', '"content"'),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', "no prompt"),
    ],
)
def test_errors_name_the_file_and_line(load, tmp_path, line, cause):
    file = write_rows(tmp_path / "rows.jsonl", [{"text": "fine"}])
    file.write_bytes(file.read_bytes() + b"\n" + line)
    with pytest.raises(Error, match=f"rows.jsonl:3: .*{cause}"):
        load_dataset(load(), file, 64)
