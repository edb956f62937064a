"""The demo's report: one HTML file that needs nothing else."""

import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from nybble._core import PlatformerGame
from nybble.run import Metrics

_REPLAYS = 6  # The first held-out levels, whatever happened on them.
_CURVES = {"rl": ["reward", "flag_rate"]}  # Of any other stage, the loss.


def write_report(
    file: Path,
    summary: Mapping[str, Any],
    curves: Mapping[str, Sequence[Metrics]],
    games: Mapping[str, Sequence[PlatformerGame]],
) -> None:
    data = {
        "summary": {name: value for name, value in summary.items() if name != "report"},
        "rules": PlatformerGame.rules(),
        "curves": {
            f"{stage}.{name}": [float(f"{line[name]:.4g}") for line in lines]
            for stage, lines in curves.items()
            for name in _CURVES.get(stage, ["loss"])
        },
        "replays": {
            stage: [_replay(game) for game in played[:_REPLAYS]] for stage, played in games.items()
        },
    }
    # Pipes are drawn with < and >, which must not reach the page's parser.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    page = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    file.write_text(page.replace("{{data}}", text), encoding="utf-8")


def _replay(game: PlatformerGame) -> dict[str, Any]:
    return {
        "level": game.level.text.splitlines(),
        "observations": game.observations,
        "moves": game.moves,
        "outcome": game.outcome,
        "frames": game.replay(),
    }
