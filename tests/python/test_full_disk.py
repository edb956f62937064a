"""A write that fails loses nothing that was saved, and the same call finishes the job later.

A limit on the size of files stands in for a full disk. Each size lets more of the files through.
"""

import errno
import resource
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pytest
from runs import RL, SFT, outcome, train
from serving import write_adapter, write_glm

import nybble
from nybble import Error
from nybble.reports import page


@contextmanager
def failing_past(size, folder):
    """Expects an error that names the cause, and a file in the folder."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with pytest.raises((Error, OSError), match="File too large") as failure:
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert str(folder) in str(failure.value)


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def just_too_small(folder, count=5):
    """Limits that stop a spread of the folder's files, the largest among them."""
    sizes = sorted({len(data) - 1 for data in contents(folder).values() if len(data) > 300})
    return sorted({sizes[place * (len(sizes) - 1) // (count - 1)] for place in range(count)})


@pytest.mark.parametrize("options", [SFT, RL], ids=["sft", "rl"])
def test_a_run_keeps_its_checkpoint_and_resumes_to_the_same_bits(load, tmp_path, options):
    def stop(line):
        if line["step"] == 2:
            raise KeyboardInterrupt

    options = replace(options, steps=4)
    again, whole, begun = replace(options, resume=True), tmp_path / "whole", tmp_path / "begun"
    train(load(), whole, options)
    with pytest.raises(KeyboardInterrupt):
        train(load(), begun, options, on_step=stop)
    for size in just_too_small(whole):
        out = shutil.copytree(begun, tmp_path / str(size))
        with failing_past(size, out):
            train(load(), out, again)
        for saved in ("checkpoints", "adapter"):
            assert contents(out / saved) in (contents(begun / saved), contents(whole / saved))
        train(load(), out, again)
        assert outcome(out) == outcome(whole)


def test_an_adapter_outlives_a_failed_save_over_it(load, tmp_path):
    nybble.Learner(load()).save(tmp_path)
    before = contents(tmp_path)
    with failing_past(1000, tmp_path):
        nybble.Learner(load(), nybble.LearnerOptions(rank=2)).save(tmp_path)
    assert contents(tmp_path) == before


def test_demonstrations_outlive_a_failed_write_over_them(tmp_path):
    task, out = nybble.Platformer(length=48), tmp_path / "rows.jsonl"
    (tmp_path / "rows.partial").write_text("the user's own")
    nybble.demonstrate(task, out, episodes=1)
    before = contents(tmp_path)
    assert before.keys() == {"rows.jsonl", "rows.partial"}
    with failing_past(1000, out):
        nybble.demonstrate(task, out, episodes=1, seed=1)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("command", ["quantize", "prune", "merge"])
def test_a_written_model_is_whole_or_absent(tmp_path, command):
    source, whole = tmp_path / "source", tmp_path / "whole"
    source.mkdir()
    write_glm(source)
    arguments, keywords = [source], {"threads": 1}
    if command == "merge":
        arguments.append(write_adapter(source, tmp_path / "adapter", 1))
    if command == "prune":
        rows = [{"input_ids": list(range(start, start + 20))} for start in range(6)]
        keywords |= {"keep": 2, "data": rows, "options": nybble.PruneOptions(samples=4, held_out=1)}

    def write(out):
        getattr(nybble, command)(*arguments, out, **keywords)

    before = contents(source)
    write(whole)
    for size in just_too_small(whole, 3):
        out = tmp_path / str(size)
        with failing_past(size, out):
            write(out)
        assert not (out / "config.json").exists()
        write(out)
        assert contents(out) == contents(whole)
    assert contents(source) == before


def test_a_disk_that_fills_after_the_model_says_that_it_is_whole(tmp_path):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    source = tmp_path / "source"
    source.mkdir()
    write_glm(source)
    for step in ("write_json", "page"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(page, step, fail)
            with pytest.raises(Error, match=r"No space left.* model there is whole"):
                nybble.quantize(source, tmp_path / step, threads=1)
        assert nybble.Model(tmp_path / step, device="cpu").score([[1, 2, 3]])
