"""What the peers' scripts share: the way `nybble bench` keeps time, and its kind of output."""

import json
import statistics
import time
from collections.abc import Callable

import torch

ROUNDS = 5
MOST_SECONDS = 0.7
REST_SECONDS = 0.1


def counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",") if count]


def median_seconds(work: Callable[[], object]) -> float:
    """Over a few rounds of queueing the work and waiting for it. The caller warms up."""
    rounds: list[float] = []
    torch.cuda.synchronize()
    time.sleep(REST_SECONDS)
    while len(rounds) < ROUNDS and sum(rounds) < MOST_SECONDS:
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        rounds.append(time.perf_counter() - start)
    return statistics.median(rounds)


def report(**figures: object) -> None:
    print(json.dumps(figures | {"device": torch.cuda.get_device_name()}), flush=True)
