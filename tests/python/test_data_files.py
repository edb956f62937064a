"""Every layout and file format gives the tokens that clean JSON lines give."""

import csv
import gzip
import io
import json
import math

import numpy as np
import pytest
from tiny import CHATML, conversation, run_cli, shared, write_rows, write_tokenizer

from nybble import Error
from nybble.data.sets import Tokenization, load_dataset

PAIRS = [
    {"prompt": 'Say "hi", twice;\nthen stop', "completion": "hi\thi"},
    {"prompt": "空は?", "completion": "青 😀"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in PAIRS)
TOOL = {"name": "weather", "parameters": {"type": "object"}}
SHAREGPT = {
    "conversations": [
        {"from": "human", "value": "Rain?"},
        {"from": "gpt", "value": "Let me see."},
        {"from": "function_call", "value": '{"name": "weather", "arguments": {"days": 2}}'},
        {"from": "observation", "value": "dry"},
        {"from": "gpt", "value": "No."},
    ],
    "tools": json.dumps([TOOL]),
}


def table(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.fixture
def digest(checkpoint):
    model = Tokenization(checkpoint)
    return lambda data: load_dataset(model, data, 256).digest


@pytest.fixture
def glm(own_checkpoint):
    write_tokenizer(own_checkpoint, shared("models/GLM-5.2/chat_template.jinja").read_text())
    return own_checkpoint


FILES = {
    "lines.json": LINES.encode(),
    "LINES.JSONL": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in LINES.splitlines(True)),
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
    "list.json": json.dumps(PAIRS).encode(),
    "pretty.jsonl": json.dumps(PAIRS, indent=2).encode("utf-8-sig"),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in PAIRS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": PAIRS}).encode(),
    "notepad.jsonl.txt": LINES.encode(),
    "pretty.json.txt": json.dumps(PAIRS, indent=2).encode(),
    "titled.txt": ("My data\n" + table(PAIRS, delimiter="\t")).encode("utf-16"),
    "notes.txt": table(
        [row | {"the notes of a second reader": 1} for row in PAIRS], delimiter="\t"
    ).encode(),
    "joined.csv": b"".join(
        table([row], quoting=csv.QUOTE_ALL).encode("utf-8-sig") for row in PAIRS
    ),
    "excel.txt": table(PAIRS, delimiter="\t").encode("utf-16"),
    "unnamed": table(PAIRS).encode(),
    "table.csv": table(PAIRS).encode(),
    "EXCEL.CSV": ("sep=;\n" + table(PAIRS, delimiter=";")).replace("\n", "\r\n").encode("utf-16"),
    "table.tsv": table(PAIRS, delimiter="\t").encode(),
    "titled.csv": ("My data,\n,\n" + table([row | {"": ""} for row in PAIRS]) + ",,\n").encode(),
    "spaced.csv": table(PAIRS).replace(",c", ", c").replace(",h", ", h").encode(),
    "capitals.csv": table(PAIRS).replace("prompt,completion", "Prompt, COMPLETION ").encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(digest, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert digest(tmp_path / name) == digest(PAIRS)


@pytest.mark.parametrize("spell", [json.dumps, repr, lambda items: str(np.array(items))])
def test_a_table_holds_lists_as_text(digest, tmp_path, spell):
    messages = conversation("} {", "it's")
    (tmp_path / "a.csv").write_text(table([{"messages": spell(messages)}]))
    assert digest(tmp_path / "a.csv") == digest([{"messages": messages}])
    pair = {"prompt": spell(messages[:1]), "completion": spell(messages[1:])}
    (tmp_path / "b.csv").write_text(table([pair]))
    assert digest(tmp_path / "b.csv") == digest([{"messages": messages}])
    listing = {"prompt": "q", "completion": spell([{"type": "name", "text": "Ann"}])}
    (tmp_path / "c.csv").write_text(table([listing]))
    assert digest(tmp_path / "c.csv") == digest([listing])
    parts = {"prompt": "q", "completion": spell([{"type": "text", "text": "a"}])}
    (tmp_path / "d.csv").write_text(table([parts]))
    assert digest(tmp_path / "d.csv") == digest([{"prompt": "q", "completion": "a"}])


@pytest.mark.parametrize(
    "text",
    [
        "Text\nof mine",
        "A question, an answer\nb,c",
        '{"a": 1}\n{}',
        "Input, output, and state are all that it has.\nYes",
    ],
)
def test_a_text_file_stays_text(digest, tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert digest(tmp_path / "a.txt") == digest([{"text": text}])


def test_markdown_is_always_text(digest, tmp_path):
    (tmp_path / "a.md").write_text(LINES)
    assert digest(tmp_path / "a.md") == digest([{"text": LINES}])


def test_a_table_may_hold_nested_arrays_as_pandas_prints_them(digest, tmp_path):
    turns = np.empty(2, object)
    turns[:] = [np.array([f"array({n}) {n}", "a"], object) for n in (1, 2)]
    pair = {"prompt": "q", "completion": "a"}
    rows = [pair | {"history": turns, "input_ids": ""}, {"input_ids": np.arange(5, 60)}]
    (tmp_path / "a.csv").write_text(table(rows))
    expected = [pair | {"history": list(map(list, turns))}, {"input_ids": list(range(5, 60))}]
    assert digest(tmp_path / "a.csv") == digest(expected)


def test_pandas_nan_is_null(checkpoint, digest, tmp_path):
    rows = [{"prompt": "q", "input": math.nan, "output": reply} for reply in ("a", math.nan)]
    dataset = load_dataset(Tokenization(checkpoint), write_rows(tmp_path / "a.json", rows), 256)
    assert (dataset.digest, dataset.skipped) == (digest([{"prompt": "q", "output": "a"}]), 1)


@pytest.mark.parametrize(
    "content", [42, ["4", None, "2"], [{"Type": "text", "Text": "4"}, {"text": "2"}]]
)
def test_content_may_be_a_number_or_parts(digest, content):
    expected = digest([{"prompt": "42", "completion": "42"}])
    assert digest([{"messages": conversation(content, content)}]) == expected


def test_a_pair_may_be_parts_but_not_a_list_of_choices(digest):
    row = {"prompt": [{"type": "text", "text": "q"}], "completion": "a"}
    assert digest([row]) == digest([{"prompt": "q", "completion": "a"}])
    with pytest.raises(Error, match='"completion" must be a string or a list of messages, not'):
        digest([{"prompt": "q", "completion": ["a", "b"]}])


@pytest.mark.parametrize("written", ["m.content", "m.content if m.content is string else ''"])
def test_a_part_that_the_template_would_garble_or_drop_is_refused(own_checkpoint, written):
    write_tokenizer(own_checkpoint, CHATML.replace("m.content", written))
    rows = [{"messages": conversation([{"type": "image"}, {"text": "q"}], "a")}]
    with pytest.raises(Error, match=r"row 1: the chat template has no form for .*image"):
        load_dataset(Tokenization(own_checkpoint), rows, 256)


def test_a_template_that_takes_some_parts_must_take_each_kind(own_checkpoint):
    known = "m.content if m.content is string else m.content | map(attribute='url') | join"
    write_tokenizer(own_checkpoint, CHATML.replace("m.content", known))
    model, image = Tokenization(own_checkpoint), {"type": "image", "url": "a.png"}
    assert load_dataset(model, [{"messages": conversation([image], "a")}], 256).examples
    rows = [{"messages": conversation([image, {"type": "tool_result", "content": "42"}], "a")}]
    with pytest.raises(Error, match=r"row 1: the chat template has no form for .*tool_result"):
        load_dataset(model, rows, 256)


def test_text_and_context_survive_beside_an_image(glm):
    def digest(**row):
        return load_dataset(Tokenization(glm), [row | {"completion": "a"}], 256).digest

    image = {"type": "image"}
    expected = digest(prompt=[image, {"type": "text", "text": "q\n\nmore"}])
    assert digest(prompt=[image, {"type": "input_text", "text": "q"}], context="more") == expected


@pytest.mark.parametrize("key", ["arguments", "parameters", "args", "input"])
def test_a_call_has_several_spellings(own_checkpoint, key):
    write_tokenizer(
        own_checkpoint,
        CHATML.replace(
            "m.content",
            "m.content ~ m.tool_calls | default([]) | map(attribute='function.arguments') | join",
        ),
    )

    def digest(call):
        reply = {"role": "assistant", "tool_calls": [call]}
        rows = [{"messages": [*conversation("q"), reply]}]
        return load_dataset(Tokenization(own_checkpoint), rows, 256).digest

    usual = digest({"function": {"name": "f", "arguments": {"Days": 2}}})
    assert digest({"Function": {"Name": "f", key.title(): {"Days": 2}}}) == usual
    assert digest({"function": {"name": "f", key: {"days": 2}}}) != usual


def test_a_file_that_unpacks_to_far_more_than_its_size_is_refused(digest, tmp_path, monkeypatch):
    monkeypatch.setattr("nybble.decoding._ALWAYS_READ", 1000)
    text = LINES + " \n" * 50_000
    (tmp_path / "a.jsonl").write_text(text)
    assert digest(tmp_path / "a.jsonl") == digest(PAIRS)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    with pytest.raises(Error, match=r"a\.jsonl\.gz:\d+: over .* characters"):
        digest(tmp_path / "a.jsonl.gz")


def test_parquet_adds_no_fields_to_a_call(glm, tmp_path):
    import pyarrow
    from pyarrow import parquet

    def row(**arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        reply = {"role": "assistant", "content": None, "tool_calls": [call]}
        return {"messages": [*conversation("q"), reply]}

    rows = [row(city="Paris"), row(days=2)]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    stored, given = (
        load_dataset(Tokenization(glm), d, 256) for d in (tmp_path / "a.parquet", rows)
    )
    assert stored.digest == given.digest


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Add.", "input": "2, 3", "output": "5", "system": "Be brief."},
        {"instruction": "Add.\n\n2, 3", "input": "", "output": 5, "system": "Be brief."},
        {"Instruction": "Add.", "context": "2, 3", "response": "5", "system_prompt": "Be brief."},
        {"system": "Be brief.", "messages": conversation("Add.\n\n2, 3", "5")},
        {
            "conversations": [
                {"from": "System", "value": "Be brief."},
                {"From": "HUMAN", "Value": "Add.\n\n2, 3"},
                {"from": "gpt", "value": "5", "weight": None},
            ]
        },
    ],
)
def test_layouts_of_one_conversation_are_the_same(digest, row):
    messages = [{"role": "system", "content": "Be brief."}, *conversation("Add.\n\n2, 3", "5")]
    assert digest([row]) == digest([{"messages": messages}])


def test_alpacas_history_is_part_of_the_prompt(digest):
    row = {"instruction": "q2", "output": "a2", "history": [["q1", "a1"]]}
    messages = conversation("q1", "a1", "q2", "a2")
    assert digest([row]) == digest([{"prompt": messages[:3], "completion": messages[3:]}])


def test_blank_replies_and_unused_columns_are_reported(checkpoint):
    rows = [{"prompt": "q", "completion": reply, "id": 1} for reply in ("a", "", None)]
    assert str(load_dataset(Tokenization(checkpoint), rows, 64)) == (
        "3 rows, 1 sequences; 0 truncated, 2 skipped; columns not used: id"
    )


def test_a_blank_message_is_trained_only_on_request(checkpoint):
    rows = [{"messages": conversation("q", reply)} for reply in ("a", " ", None)]
    rows.append(
        {"messages": [*conversation("q"), {"role": "assistant", "content": "", "weight": 1}]}
    )
    assert load_dataset(Tokenization(checkpoint), rows, 64).origins == [1, 4]


def test_pairs_that_get_no_template_are_reported(own_checkpoint):
    write_tokenizer(own_checkpoint, None)
    dataset = load_dataset(Tokenization(own_checkpoint), [*PAIRS, {"text": "the sky"}], 64)
    assert "2 joined as plain text, since the model has no chat template" in str(dataset)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"prompt,completion\nq,a\nq,a,b\n", "a.csv:3: 3 cells under 2 columns"),
        ("a.csv", b'prompt,completion\n"q\nq",a\nq\n', "a.csv:4: 1 cells"),
        ("a.csv", b'prompt,completion\nq,"a\nq,a\n', "a.csv:2: not valid CSV"),
        ("a.csv", b"prompt,completion\nq,caf\xe9\n", "a.csv:2: not UTF-8"),
        ("a.csv", b"text,Text\na,b\n", 'a.csv:1: two columns are named "text"'),
        ("a.csv", b"q,a\n", "no header"),
        ("a.csv", b"prompt,output\n\"[{'role':1,'Role':2}]\",a\n", "a.csv:2: two columns"),
        ("a.json", b'[\n{"text": "a"},\n\n{"text": 1}]', 'a.json:4: "text" must be'),
        ("a.json", b'[\n{"text": "a"},\n', "never closed"),
        ("a.json", b"[" * 100_000, "a.json:1: not valid JSON"),
        ("a.json", b"[]", "no rows"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "cut short"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.parquet", b"PAR1", "not a Parquet file"),
        ("a.xlsx", b"PK", "save it as"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_explained(digest, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Error, match=message):
        digest(tmp_path / name)


def test_a_dry_run_marks_what_is_trained_and_needs_no_weights(glm, tmp_path):
    for shard in glm.glob("*.safetensors"):
        shard.unlink()
    result = run_cli(
        "sft", glm, "--data", write_rows(tmp_path / "a.jsonl", [SHAREGPT]), "--dry-run"
    )
    assert result.returncode == 0, result.stderr
    assert json.dumps(TOOL) in result.stdout
    assert (
        "<|user|>Rain?<|assistant|><think></think>⟦Let me see.<tool_call>weather"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call><|observation|>⟧"
        "<tool_response>dry</tool_response><|assistant|><think></think>⟦No.<|user|>⟧\n"
    ) in result.stdout


def test_several_files_are_read_as_one_or_refused(checkpoint, tmp_path):
    def digest(data):
        return load_dataset(Tokenization(checkpoint), data, 99).digest

    parts = [write_rows(tmp_path / f"part-{n}.jsonl", [row]) for n, row in enumerate(PAIRS)]
    odd = write_rows(tmp_path / "[all].jsonl", PAIRS)
    assert digest(PAIRS) == digest(parts) == digest(tmp_path / "part-*") == digest(odd)
    for data, cause in [
        (tmp_path, "is a folder"),
        (tmp_path / "test-*", "no such file"),
        ("owner/name", "hf download owner/name"),
    ]:
        with pytest.raises(Error, match=cause):
            digest(data)
    twice = ("--data", parts[0], f"--data={parts[1]}")
    assert json.loads(run_cli("sft", checkpoint, *twice, "--dry-run", "--json").stdout)["rows"] == 2
    assert "score takes --data once" in run_cli("score", checkpoint, *twice).stderr


def test_a_published_sharegpt_file_is_used_whole(glm):
    data = shared("data/glaive_toolcall_en_demo.json")
    rows = json.loads(data.read_text())[:20]
    dataset = load_dataset(Tokenization(glm), rows, 2048)
    assert (dataset.rows, dataset.skipped, dataset.unused_columns) == (20, 0, set())


def test_a_tsv_of_one_column_may_hold_commas(checkpoint, tmp_path):
    (tmp_path / "rows.tsv").write_text("text\nthe sky, a jump\n")
    model = Tokenization(checkpoint)
    expected = load_dataset(model, [{"text": "the sky, a jump"}], 64)
    assert load_dataset(model, tmp_path / "rows.tsv", 64).digest == expected.digest


def test_a_dry_run_has_the_context_that_yarn_gives(load, own_checkpoint):
    file = own_checkpoint / "config.json"
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rope_scaling": yarn}))
    assert Tokenization(own_checkpoint).max_positions == load(own_checkpoint).max_positions == 8192


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_pair_may_spell_both_its_lists(digest, spell):
    asked, answered = [{"role": "user", "content": "a"}], [{"role": "assistant", "content": "b"}]
    spelled = {"prompt": spell(asked), "completion": spell(answered)}
    assert digest([spelled]) == digest([{"prompt": asked, "completion": answered}])
    as_text = [{"role": "user", "content": spell(asked)}, *answered]
    assert digest([spelled | {"completion": "b"}]) == digest([{"messages": as_text}])


def test_strings_that_only_look_like_a_pair_of_lists_stay_text(digest):
    def as_text(text):
        turns = [{"role": role, "content": text} for role in ("user", "assistant")]
        return digest([{"messages": turns}])

    chat = json.dumps([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
    assert digest([{"prompt": chat, "completion": chat}]) == as_text(chat)
    for records in ('[{"from": "A", "to": "B"}]', '[{"name": "A", "role": "assistant"}]'):
        assert digest([{"prompt": records, "completion": records}]) == as_text(records)
