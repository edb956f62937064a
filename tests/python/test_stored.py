"""What users stored with a release opens in this one, and gives what it gave then."""

import json
import shutil

import pytest
from stored import READINGS
from tiny import ROOT

RELEASES = {
    file.parent: json.loads(file.read_text())
    for file in sorted((ROOT / "tests" / "stored").glob("*/expected.json"))
}


def test_each_format_has_a_sample():
    assert {name for expected in RELEASES.values() for name in expected} == READINGS.keys()


@pytest.mark.parametrize(
    ("release", "name"),
    [
        pytest.param(release, name, id=f"{release.name} {name}")
        for release, expected in RELEASES.items()
        for name in expected
    ],
)
def test_a_sample_gives_what_it_gave(release, name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "moved"))
    assert READINGS[name]() == pytest.approx(RELEASES[release][name], abs=1e-3)
