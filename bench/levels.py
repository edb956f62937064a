"""Which level files the solver clears, and how often a model does.

    python bench/levels.py MODEL --adapter DIR [--episodes N] FILE...

Prints a JSON line for each file: one greedy game, and `--episodes` games at temperature 1.
"""

import argparse
import json
from pathlib import Path

import nybble
from nybble.games.platformer import Platformer, evaluate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--adapter")
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int, default=0)
    args = parser.parse_args()

    model = nybble.Model(args.model, adapter=args.adapter, device=args.device, threads=args.threads)
    for file in args.files:
        task = Platformer(level=file)
        sampled = evaluate(model, task, episodes=args.episodes)
        figures = {
            "level": file.stem,
            "solver": task.game(0).level.solve() is not None,
            "greedy": evaluate(model, task, episodes=1, temperature=0)["flag_rate"] == 1,
            **{name: sampled[name] for name in ("flag_rate", "progress", "outcomes")},
        }
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
