"""What the live view and report.html show of a run."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from nybble.reports.plots import Bars, Lines, Plot
from nybble.run.journal import Metrics, Transcript

Points = list[tuple[float, float]]

# A title, the unit, and the metrics with their labels.
_CHARTS = (
    ("Reward", "mean reward", {"reward": "training", "eval_reward": "held out"}),
    ("Loss", "nats a token", {"loss": "training", "eval_loss": "held out"}),
    ("Held-out KL", "nats a token", {"eval_kl": "held out"}),
    ("Entropy", "nats a token", {"entropy": "entropy"}),
    ("Length of episodes", "sampled tokens", {"length": "mean", "longest": "longest"}),
    (
        "Each loss term's share of the gradient",
        "share",
        {"policy_share": "policy", "kl_share": "KL", "entropy_share": "entropy"},
    ),
    (
        "Lost signal",
        "fraction",
        {"flat": "groups with equal rewards", "truncated": "episodes cut short"},
    ),
    ("Log-probability gap", "largest |trainer - sampler|", {"logprob_gap": "gap"}),
    ("Gradient norm", "before clipping", {"gradient_norm": "norm"}),
    ("Learning rate", "rate", {"learning_rate": "rate"}),
)
_MOST_POINTS = 400
_SAMPLED_STEPS = 5
_EPISODES_A_STEP = 4


def series(history: Sequence[Metrics], name: str) -> Points:
    """A metric's finite values by step. One that was measured before training is at step 0."""
    if name == "flat":
        return [(h["step"], h["flat_groups"] / h["groups"]) for h in history if h.get("groups")]
    points = [(0.0, line.get(f"initial_{name}", math.nan)) for line in history[:1]]
    points += [(line["step"], line[name]) for line in history if name in line]
    return [point for point in points if math.isfinite(point[1])]


def thinned(points: Points, most: int) -> Points:
    """Means of neighbours."""
    size = max(math.ceil(len(points) / most), 1)
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(run[-1][0], fmean(value for _, value in run)) for run in runs]


def time_spent(history: Sequence[Metrics]) -> dict[str, float]:
    """Seconds by stage, the longest first."""
    stages: dict[str, float] = defaultdict(float)
    for line in history:
        for name, value in line.items():
            if name.endswith("_seconds"):
                stages[name.removesuffix("_seconds")] += value
    stages["other"] = max(sum(line["seconds"] for line in history) - sum(stages.values()), 0)
    return dict(sorted(stages.items(), key=lambda stage: -stage[1]))


def plots(history: Sequence[Metrics]) -> Iterator[Plot]:
    """A policy's loss is left out: it is about zero however well training goes."""
    rewarded = bool(series(history, "reward"))
    for title, unit, labels in _CHARTS:
        lines = {label: series(history, name) for name, label in labels.items()}
        if not (rewarded and title == "Loss"):
            shown = {label: thinned(own, _MOST_POINTS) for label, own in lines.items() if own}
            yield Lines(title, "step", unit, shown)
    yield Bars("Where the time goes, in seconds", time_spent(history))


def transcripts(episodes: Sequence[Transcript]) -> Iterator[tuple[str, Mapping[str, str]]]:
    """Of a few steps from the last back to the first: each title, and the text of each message."""
    steps = sorted({episode.step for episode in episodes})
    places = (n * (len(steps) - 1) // (_SAMPLED_STEPS - 1) for n in range(_SAMPLED_STEPS))
    for step in sorted({steps[place] for place in places if steps}, reverse=True):
        for episode in [e for e in episodes if e.step == step][:_EPISODES_A_STEP]:
            messages = enumerate(episode.messages, 1)
            yield episode.title, {f"{n}. {m['role']}": m["content"] for n, m in messages}
