import pytest
from tiny import conversation, write_rows, write_tokenizer
from tokenizers import Tokenizer

from nybble import Error, evaluation
from nybble.data.sets import load_dataset, load_tokens, windows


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
    assert digest(model, {"messages": conversation("q", None, None, "a")}) == digest(
        model, {"messages": conversation("q", "", "", "a")}
    )


def test_a_null_column_is_absent(load):
    model = load()
    row = {"messages": conversation("q", "a")}
    assert digest(model, row | {"input_ids": None, "tools": None}) == digest(model, row)


def test_a_turn_of_no_weight_is_only_a_prompt(load):
    model = load()
    messages = conversation("q1", "a1", "q2", "a2")
    expected = digest(model, {"prompt": messages[:3], "completion": messages[3:]})
    assert digest(model, {"messages": messages}) != expected
    messages[1]["weight"] = 0
    assert digest(model, {"messages": messages}) == expected


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_kept_under_each_of_its_names(load, key):
    model = load()
    question, answer = conversation("q", "a")
    assert digest(model, {"messages": [question, answer | {key: "r"}]}) == digest(
        model, {"messages": conversation("q", "<think>\nr\n</think>\n\na")}
    )


@pytest.mark.parametrize("key", ["completion_mask", "assistant_masks", "loss_mask"])
def test_masks_choose_the_targets_and_padding_goes(load, key):
    model = load()
    row = {"input_ids": [0, 1, 2, 3, 0], "attention_mask": [0, 1, 1, 1, 0], key: [0, 0, 0, 1, 1]}
    assert digest(model, row) == digest(model, {"input_ids": [1, 2, 3], "labels": [-100, -100, 3]})
    assert load_tokens(model, [row]) == [[1, 2, 3]]


def test_a_token_with_no_embedding_is_found_before_training(load, own_checkpoint):
    tokenizer = Tokenizer.from_file(str(own_checkpoint / "tokenizer.json"))
    tokenizer.add_tokens([f"<extra {n}>" for n in range(40)])
    tokenizer.save(str(own_checkpoint / "tokenizer.json"))
    with pytest.raises(Error, match="row 2: the tokenizer gives the id 3"):
        digest(load(own_checkpoint), {"text": "fine"}, {"text": "a <extra 39>"})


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


def test_a_higher_max_length_is_not_advised_beyond_the_context(load):
    model = load()
    context = model.max_positions
    row = {"input_ids": [1] * (context + 1), "labels": [-100] * context + [1]}
    with pytest.raises(Error, match=f"within {context} tokens, the model's context$"):
        load_dataset(model, [row], 2 * context)


def test_windows_score_each_token_once():
    assert windows(list(range(8)), 4) == [[0, 1, 2, 3], [3, 4, 5, 6], [6, 7]]


def test_a_blank_row_has_no_scores_and_is_counted(load):
    model, rows = load(), [{"text": "the sky"}, {"text": ""}, {"text": None}, {"text": "run run"}]
    first, last = model.score(["the sky", "run run"])
    assert model.score(load_tokens(model, rows)) == [first, [], [], last]
    figures = evaluation.perplexity(model, rows).figures
    assert figures == evaluation.perplexity(model, rows[::3]).figures | {"skipped": 2}


def test_byte_order_mark_blank_lines_and_windows_line_ends(load, tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_bytes(b'\xef\xbb\xbf{"input_ids": [1, 2]}\r\n\r\n{"input_ids": [3]}')
    assert load_tokens(load(), file) == [[1, 2], [3]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": ', "not valid JSON"),
        (b"[1]", "expected a JSON object"),
        (b'{"text": "\xff"}', "not UTF-8"),
        (b'{"text": "\\ud800"}', "not valid Unicode"),
        (b'{"text": 3}', '"text" must be a string'),
        (b'{"words": "a"}', "this one has \\['words'\\]"),
        (b'{"input_ids": [1, 320]}', "holds 320"),
        (b'{"input_ids": [1.0]}', "holds 1.0"),
        (b'{"input_ids": [1, 2], "labels": [2, 3]}', "unshifted"),
        (b'{"input_ids": [1, 2], "attention_mask": [1]}', "0s and 1s"),
        (b'{"prompt": "a", "completion": "b", "tools": {"name": "f"}}', "list of objects"),
        (b'{"messages": [{"role": "user", "content": "a", "weight": 0.5}]}', "0 or 1"),
        (b'{"messages": [{"role": "user", "tool_calls": [{}]}]}', '"name"'),
        (b'{"messages": [{"role": "user", "function_call": {"name": "f"}}]}', "function_call"),
        (b'{"messages": "hi"}', "list of one or more"),
        (b'{"messages": [{"role": "robot", "content": "a"}]}', "not 'robot'"),
        (b'{"messages": [{"role": "user"}]}', '"content"'),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', "no prompt"),
    ],
)
def test_errors_name_the_file_and_line(load, tmp_path, line, cause):
    file = write_rows(tmp_path / "rows.jsonl", [{"text": "fine"}])
    file.write_bytes(file.read_bytes() + b"\n" + line)
    with pytest.raises(Error, match=f"rows.jsonl:3: .*{cause}"):
        load_dataset(load(), file, 64)
