"""The loop guard's false alarms on files that people wrote, and its speed.

Each file's first 64 KiB stands for one reply. Give folders, or files of JSON lines whose rows do.
"""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path

from nybble._core import LoopGuard

LONGEST = 65536
SHORTEST = 1024  # The guard cannot stop less, so counting it would flatter the rate.


def replies(source: Path, pattern: str) -> Iterator[tuple[str, str]]:
    if source.is_file():
        for number, line in enumerate(source.read_text().splitlines(), 1):
            yield f"{source}:{number}", "\n".join(map(str, json.loads(line).values()))
        return
    for file in sorted(source.rglob(pattern)):
        if file.is_file() and "site-packages" not in file.relative_to(source).parts:
            with file.open("rb") as stored:
                yield str(file), stored.read(LONGEST).decode(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("pattern", nargs="?", default="*", help="of the files, such as '*.py'")
    arguments = parser.parse_args()
    texts = alarms = read = 0
    seconds = 0.0
    for place, text in replies(arguments.source, arguments.pattern):
        if len(text) < SHORTEST:
            continue
        guard, began = LoopGuard(), time.process_time()
        if guard.feed(text):
            alarms += 1
            print(f"{place}: at byte {guard.offset}, {guard.reason}")
        seconds += time.process_time() - began
        texts, read = texts + 1, read + guard.offset
    print(f"{alarms} alarms in {texts} texts of {read} bytes; {1e9 * seconds / read:.0f} ns a byte")


if __name__ == "__main__":
    main()
