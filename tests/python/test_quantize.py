"""The quantize and inspect commands, and the report that they share with others."""

import json
import math
import re
import signal
import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from tiny import ROOT, write_json

import nybble
from nybble import _core
from nybble.cli import stages
from nybble.cli.ending import conclude
from nybble.reports.page import save_report
from nybble.reports.plots import Bars, Heatmap, Lines

PUBLISHED = ROOT.parent / "shared" / "models"

KILLED_HALFWAY = """
import os, signal, sys, nybble
def on_stage(stage, done, total):
    if done > total / 2:
        os.kill(os.getpid(), signal.SIGKILL)
options = nybble.QuantizeOptions(shard_size=4000)
nybble.quantize(sys.argv[1], sys.argv[2], options=options, threads=1, on_stage=on_stage)
"""

PEAK_MEMORY = """
import pathlib, sys, nybble
nybble.quantize(sys.argv[1], sys.argv[2], threads=1)
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("with_code", [False, True])
def test_the_output_names_no_code_that_it_lacks(own_checkpoint, tmp_path, with_code):
    config = json.loads((own_checkpoint / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "configuration_own.OwnConfig"}
    (own_checkpoint / "config.json").write_text(json.dumps(config))
    if with_code:
        (own_checkpoint / "configuration_own.py").touch()
    nybble.quantize(own_checkpoint, tmp_path / "out", threads=1)
    assert ("auto_map" in json.loads((tmp_path / "out/config.json").read_text())) == with_code


def test_a_killed_run_resumes_to_the_same_bytes(checkpoint, tmp_path):
    out = tmp_path / "out"
    killed = subprocess.run([sys.executable, "-c", KILLED_HALFWAY, checkpoint, out], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert [file.name for file in out.iterdir()] == [".partial"]

    options = nybble.QuantizeOptions(shard_size=4000)
    resumed = nybble.quantize(checkpoint, out, options=options)
    whole = nybble.quantize(checkpoint, tmp_path / "whole", options=options)
    assert 0 < resumed["resumed_files"] < resumed["files"]
    assert resumed["layers"] == whole["layers"]
    assert files_in(out) == files_in(tmp_path / "whole")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_layers(tmp_path):
    def peak_bytes(layers):  # of 3.7 MB each
        source = tmp_path / str(layers)
        source.mkdir()
        config = {"model_type": "llama", "num_hidden_layers": layers, "vocab_size": 16}
        config |= {"hidden_size": 256, "intermediate_size": 2048, "num_attention_heads": 2}
        (source / "config.json").write_text(json.dumps(config))
        _core.write_random_checkpoint(source)
        command = [sys.executable, "-c", PEAK_MEMORY, source, tmp_path / f"{layers}-out"]
        return 1024 * int(subprocess.check_output(command))

    assert peak_bytes(24) - peak_bytes(4) < 8e6


@pytest.mark.parametrize("name", ["GLM-5.2-NVFP4", "GLM-5.1-NVFP4", "GLM-5.2-FP8", "GLM-5.2"])
def test_published_configs_pass_the_engines_rules(name):
    if not (PUBLISHED / name).is_dir():
        pytest.skip("the published configs are not here")
    assert nybble.inspect(PUBLISHED / name)["engine_problems"] == []


def test_a_report_stands_alone_and_escapes_its_text(tmp_path, capsys):
    plots = [
        Lines("<a>", "layer", "error", {"x&y": [(0, 0.08), (1, math.nan), (2, 0.04)], "": []}),
        Lines("one point", "step", "KL", {"KL": [(3, 1e-4), (4, 0)]}, log=True),
        Bars("KL", {"before": 0.3, "after": 0.15, "none": 0}),
        Heatmap("saliency", "expert", "layer", {"1": [0, 1, 2], "2": [0, 0, 0]}, {"1": [0]}),
        Lines("empty", "x", "y", {}),
    ]
    summary = {"name": "<script>", "layers": [{"layer": n} for n in range(20)]}
    page = (tmp_path / save_report(tmp_path, "title", summary, plots)["report"]).read_text()
    assert not re.search("<script|<a>|src=|href=|nan", page)
    drawings = [ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", page)]
    assert [drawing.get("aria-label") for drawing in drawings] == [p.title for p in plots[:4]]
    widths = [float(bar.get("width")) for bar in drawings[2].findall("{*}rect")]
    assert widths == [2 * widths[1], widths[1], 0]

    conclude(summary, False, plots)
    shown = capsys.readouterr().out
    assert "layers" not in shown
    assert "█▅  0.04 to 0.08" in shown


def test_a_log_gets_progress_now_and_then(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(stages, "time", SimpleNamespace(monotonic=lambda: now))
    with stages.stages() as on_stage:
        on_stage("quantizing", 0, 1)
        for now in (10, 40, 50, 80):
            on_stage("quantizing", now, 100)
    assert capsys.readouterr().err == "Quantizing\nQuantizing: 40.0%\nQuantizing: 80.0%\n"


def test_a_side_file_that_is_gone_is_listed_as_skipped(own_checkpoint, tmp_path):
    (own_checkpoint / "README.md").symlink_to("../../blobs/gone")
    summary = nybble.quantize(own_checkpoint, tmp_path / "out", threads=1)
    assert summary["skipped_files"] == ["README.md"]


def test_a_dequantized_granite_is_said_to_be_for_nybble_alone(load, tmp_path):
    config = {"model_type": "granitemoe", "vocab_size": 64, "hidden_size": 32}
    config |= {"intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    source, packed, adapter = (tmp_path / name for name in ("source", "packed", "adapter"))
    source.mkdir()
    write_json(source / "config.json", config | {"num_local_experts": 4})
    _core.write_random_checkpoint(source, seed=1)
    nybble.quantize(source, packed, threads=1)
    nybble.Learner(load(packed)).save(adapter)
    options = nybble.MergeOptions(dequantize=True)
    report = nybble.merge(packed, adapter, tmp_path / "merged", options=options, threads=1)
    assert "transformers would leave them out" in report["warnings"][-1]
