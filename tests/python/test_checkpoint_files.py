"""Checkpoints and adapters as they arrive: each works as a clean one does, or is explained."""

import json
import os
import shutil
from pathlib import Path

import pytest
from runs import ROWS
from several import CPU, start
from tiny import CHATML, write_json, write_rows

import nybble
from nybble import Error, Sampling, SftOptions

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def reply(model):
    return model.generate("hi", Sampling(max_tokens=6))


@pytest.fixture(scope="module")
def run(checkpoint, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    model = nybble.Model(checkpoint, device="cpu", threads=1)
    nybble.sft(model, ROWS, out, SftOptions(steps=1, learning_rate=0.1))
    return out


def cache(source, repository, revision="a1"):
    """Lays a folder out as the hub's cache does."""
    snapshot = repository / "snapshots" / revision
    snapshot.mkdir(parents=True)
    shutil.copytree(source, repository / "blobs", dirs_exist_ok=True)
    for file in source.iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    return snapshot


def test_the_hubs_cache_is_read_by_snapshot_or_by_repository(load, checkpoint, run, tmp_path):
    model, adapter = tmp_path / "models--a--model", tmp_path / "models--a--adapter"
    snapshots = cache(checkpoint, model), cache(run / "adapter", adapter)
    expected = reply(load(adapter=run))
    assert reply(load(snapshots[0], adapter=snapshots[1])) == expected
    assert reply(load(model, adapter=adapter)) == expected

    newer = cache(checkpoint, model, "b2")
    with pytest.raises(Error, match="several revisions"):
        load(model)
    (model / "refs").mkdir()
    (model / "refs" / "main").write_text("b2")
    assert load(model).folder == newer


@pytest.mark.parametrize("name", ["chat_template.jinja", "config.json", "model.safetensors"])
def test_a_link_that_leads_nowhere_is_not_taken_for_an_absent_file(load, own_checkpoint, name):
    (own_checkpoint / name).unlink(missing_ok=True)
    (own_checkpoint / name).symlink_to("../../blobs/gone")
    with pytest.raises(Error, match=f"{name} is a link to a file that is gone"):
        load(own_checkpoint)


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "tokenizer.json", "generation_config.json", "config.json"]
)
def test_a_git_lfs_pointer_is_explained(load, own_checkpoint, name):
    (own_checkpoint / name).write_text(POINTER)
    with pytest.raises(Error, match=f"{name} is a Git LFS pointer"):
        reply(load(own_checkpoint))


def test_a_tokenizer_s_pointer_is_not_copied_to_a_new_checkpoint(own_checkpoint, tmp_path):
    (own_checkpoint / "tokenizer.json").write_text(POINTER)
    with pytest.raises(Error, match=r"tokenizer\.json is a Git LFS pointer"):
        nybble.quantize(own_checkpoint, tmp_path / "out")


def test_a_shard_that_is_cut_short_while_in_use_is_explained(own_checkpoint, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"text": "the sky"}])
    endless = ("--out", tmp_path / "run", "--steps", 10**6, "--json")
    process = start("sft", own_checkpoint, "--data", data, *endless, *CPU)
    assert process.stdout.readline()
    (own_checkpoint / "model.safetensors").write_bytes(b"")
    _, messages = process.communicate(timeout=60)
    assert process.returncode == 1
    assert "was cut short" in messages


def test_a_folder_of_the_wrong_kind_is_explained(load, checkpoint, run, tmp_path):
    for folder in (run, run / "adapter"):
        with pytest.raises(Error, match=f"is an adapter, not a model: give {checkpoint} with"):
            load(folder)
    with pytest.raises(Error, match="is a model, not an adapter"):
        load(adapter=checkpoint)
    shutil.copytree(checkpoint, tmp_path / "model")
    shutil.copytree(run / "adapter", tmp_path / "checkpoint-500")
    with pytest.raises(Error, match=r"no config\.json; did you mean .*/model\?"):
        load(tmp_path)
    with pytest.raises(Error, match=r"no adapter_config\.json; did you mean .*/checkpoint-500\?"):
        load(adapter=tmp_path)
    (tmp_path / "Q4.GGUF").write_bytes(b"GGUF")
    for name in (tmp_path, tmp_path / "Q4.GGUF"):
        with pytest.raises(Error, match=r"Q4\.GGUF: nybble reads only .* safetensors"):
            load(name)


@pytest.mark.parametrize("name", ["模型 é", os.fsdecode(b"caf\xe9")], ids=["utf-8", "latin-1"])
def test_a_folder_may_have_any_name(load, checkpoint, run, tmp_path, name):
    model = shutil.copytree(checkpoint, tmp_path / name / "model")
    out = model.with_name("run")
    nybble.sft(load(model), ROWS, out, SftOptions(steps=1, learning_rate=0.1))
    assert reply(load(model, adapter=out)) == reply(load(adapter=run))
    data = write_rows(model.with_name("rows.jsonl"), ROWS[:2])
    report = nybble.merge(model, out, model.with_name("merged"), data, threads=1)
    assert "rows.jsonl" in Path(report["report"]).read_text(encoding="utf-8")
    (model / "model.safetensors").write_bytes(b"")
    with pytest.raises(Error, match=r"model\.safetensors is empty"):
        load(model)


def test_a_tilde_is_the_home_folder(load, checkpoint, monkeypatch):
    monkeypatch.setenv("HOME", str(checkpoint.parent))
    assert load(f"~/{checkpoint.name}").folder == checkpoint


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_settings_may_be_saved_as_windows_does(load, own_checkpoint, run, tmp_path, encoding):
    adapter = shutil.copytree(run / "adapter", tmp_path / "adapter")
    (own_checkpoint / "chat_template.jinja").write_text(CHATML)
    write_json(own_checkpoint / "generation_config.json", {"temperature": 0.7})
    expected = reply(load(own_checkpoint, adapter=adapter))
    for file in [*tmp_path.glob("*/*.json"), own_checkpoint / "chat_template.jinja"]:
        text = file.read_text()
        text = json.dumps(json.loads(text), indent=2) if file.suffix == ".json" else text
        file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert reply(load(own_checkpoint, adapter=adapter)) == expected

    (own_checkpoint / "chat_template.json").write_bytes(b"\xff\xfeodd")
    nybble.quantize(own_checkpoint, tmp_path / "quantized", threads=1)
    load(own_checkpoint, trainable=True).save(tmp_path / "saved")
    for out in (tmp_path / "quantized", tmp_path / "saved"):
        assert (out / "chat_template.jinja").read_text("utf-8") == CHATML
        for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
            source = json.loads((own_checkpoint / name).read_text(encoding))
            assert json.loads((out / name).read_text("utf-8")) == source
        assert (out / "chat_template.json").read_bytes() == b"\xff\xfeodd"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a\n{% for %}", ":2: not valid Jinja"),
        ("\n", " is empty"),
        ("a\ncaf\xe9", ":2: not UTF-8 text .byte 0xe9 in column 4"),
    ],
)
def test_a_broken_template_is_named(load, own_checkpoint, text, cause):
    (own_checkpoint / "chat_template.jinja").write_text(text, encoding="latin-1")
    with pytest.raises(Error, match=f"chat_template.jinja{cause}"):
        reply(load(own_checkpoint))


def test_a_tilde_is_home_in_every_path(load, divisible, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(tmp_path))
    write_rows(tmp_path / "rows.jsonl", ROWS)
    nybble.quantize(divisible.parent / "bf16", "~/packed", threads=1)
    nybble.prune("~/packed", "~/pruned", 4, "~/rows.jsonl", threads=1)
    nybble.sft(load("~/pruned"), "~/rows.jsonl", "~/run", SftOptions(steps=1))
    nybble.merge("~/pruned", "~/run", "~/merged", threads=1)
    nybble.Learner(load("~/merged")).save("~/learnt")
    nybble.demonstrate(nybble.Platformer(), "~/games.jsonl", episodes=1)
    assert not any((tmp_path / "here").iterdir())


def test_a_model_keeps_its_folder_when_the_directory_changes(
    load, checkpoint, tmp_path, monkeypatch
):
    monkeypatch.chdir(checkpoint)
    model = load(".")
    monkeypatch.chdir(tmp_path)
    assert reply(model) == reply(load())
