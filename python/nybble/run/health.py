"""Watches a run's metrics, and says plainly what is going wrong and what the likely cause is."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from statistics import fmean

from nybble.run.journal import Metrics

WINDOW = 5  # steps, over which figures are averaged
_STANDARD_ERRORS = 6  # of a fall that is not chance
_DOMINANT, _SUSPECT = 0.5, 0.25  # a regularizer's share of the gradient
_OVERFIT = 1.1  # the held-out loss over its lowest
_TERMS = {"kl": "the KL term", "entropy": "the entropy bonus"}


class Trend:
    """Tells whether a noisy figure, of which more is better, has lost what it had gained."""

    def __init__(self, window: int) -> None:
        self._window = window
        self._recent: deque[float] = deque(maxlen=window)
        self._count, self._squared_changes = 0, 0.0
        self._early, self._peak = math.nan, -math.inf  # means of a window
        self.first = self.now = math.nan

    def add(self, value: float) -> None:
        if self._recent:
            self._squared_changes += (value - self._recent[-1]) ** 2
        else:
            self.first = value
        self._recent.append(value)
        self._count += 1
        self.now = fmean(self._recent)
        if self._count == self._window:
            self._early = self.now
        if self._count >= self._window:
            self._peak = max(self._peak, self.now)

    def fall(self) -> tuple[float, float] | None:
        """From where to where. Noise is judged by the changes from one step to the next."""
        if self._count <= self._window:
            return None
        noise = math.sqrt(self._squared_changes / (2 * (self._count - 1)))
        noise *= 1 + WINDOW / self._count  # A few steps can understate it.
        chance = _STANDARD_ERRORS * noise * math.sqrt(2 / self._window)
        least = max(chance, (self._peak - self._early) / 2, abs(self._peak) / 10)
        return (self._peak, self.now) if self._peak - self.now > least else None


class Watch:
    """Its warnings depend on the metrics alone, so a resumed run finds the same ones."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=WINDOW))
        self._trends = (Trend(WINDOW), Trend(4 * WINDOW))  # The second sees through more noise.
        self._entropy, self._entropy_range = math.nan, (math.inf, 0.0)
        self._lowest_held_out = (math.inf, 0)
        self._flat_steps = self._masked_steps = 0
        self._quiet_until: dict[str, int] = {}

    def add(self, line: Metrics) -> list[str]:
        """The new warnings. One that still holds is repeated when the run is four times as long."""
        step, new = int(line["step"]), []
        self._record(line)
        for kind, text in self._findings(line):
            if step >= self._quiet_until.get(kind, 0):
                self._quiet_until[kind] = max(4 * step, step + 4 * WINDOW)
                new.append(f"Step {step}: {text}")
        self.warnings += new
        return new

    def _record(self, line: Metrics) -> None:
        flat = line.get("flat_groups", 0) >= line.get("groups", math.inf)
        self._flat_steps = self._flat_steps + 1 if flat else 0
        masked = line.get("truncated") == 1 and not line.get("tokens")
        self._masked_steps = self._masked_steps + 1 if masked else 0
        for name, value in line.items():
            # Where no reward pulls, any regularizer has the whole gradient.
            idle = flat if name.endswith("_share") else name == "entropy" and not line.get("tokens")
            if math.isfinite(value) and not idle:
                self._recent[name].append(value)
        if math.isfinite(score := line["reward"] if "reward" in line else -line.get("loss", 0)):
            for trend in self._trends:
                trend.add(score)
        if math.isfinite(entropy := self._mean("entropy")):
            low, high = self._entropy_range
            self._entropy = self._recent["entropy"][-1]
            self._entropy_range = (min(low, entropy), max(high, entropy))
        for name, step in (("initial_eval_loss", 0), ("eval_loss", int(line["step"]))):
            if line.get(name, math.inf) < self._lowest_held_out[0]:
                self._lowest_held_out = (line[name], step)

    def _findings(self, line: Metrics) -> Iterator[tuple[str, str]]:
        enough = min(WINDOW, line["step"])
        if falls := [fall for trend in self._trends if (fall := trend.fall())]:
            level, now = falls[0]
            if "reward" in line:
                drop = f"the reward has collapsed, from {level:.3g} to {now:.3g}."
                yield "collapse", f"{drop} The likely cause: {self._cause_of_collapse()}"
            else:
                rise = f"the loss has diverged, from {-level:.3g} to {-now:.3g}."
                yield "collapse", f"{rise} The likely cause: --learning-rate is too high."
        elif line.get("eval_loss", 0) > _OVERFIT * self._lowest_held_out[0] + 0.01:
            lowest, step = self._lowest_held_out
            rise = f"from {lowest:.3g} at step {step} to {line['eval_loss']:.3g}"
            cause = "overfitting. Take fewer steps, or lower --learning-rate."
            yield "overfit", f"the held-out loss has risen, {rise}. The likely cause: {cause}"
        if self._flat_steps >= enough:
            flat = f"all samples of each group got the same reward (mean {line['reward']:.4g})"
            cause = self._cause_of_no_signal(line["reward"])
            yield "flat", f"{flat}, so there is nothing to learn from. The likely cause: {cause}"
        elif self._masked_steps >= enough:
            yield "masked", f"nothing was trained, since {self._truncation()}"
        if len(self._recent["policy_share"]) == WINDOW and (term := self._regularizer(_DOMINANT)):
            yield "regularizer", f"the reward no longer steers training: {term}"

    def _cause_of_collapse(self) -> str:
        entropy, low = self._entropy, self._entropy_range[0]
        if term := self._regularizer(_SUSPECT):
            return term
        if entropy > max(2 * low, low + 1):
            growth = f"entropy has exploded, from {low:.3g} to {entropy:.3g}"
            return f"{growth}, so replies are turning into noise. Lower --learning-rate."
        fallback = "updates are too large. Lower --learning-rate, or raise --prompts."
        return self._vanished_entropy() or self._truncation() or fallback

    def _cause_of_no_signal(self, reward: float) -> str:
        if reward > self._trends[0].first:
            return "the task is learned, or the model has settled on one answer. Make it harder."
        fallback = (
            "the task is too hard or too easy, or the reward is constant. If the model always "
            "fails, warm-start it with sft and --adapter."
        )
        return self._vanished_entropy() or self._truncation() or fallback

    def _regularizer(self, least: float) -> str | None:
        term = max(_TERMS, key=lambda term: self._mean(f"{term}_share", 0))
        if (share := self._mean(f"{term}_share", 0)) <= least:
            return None
        return f"{_TERMS[term]} is {share:.0%} of the gradient. Lower --{term}, or set it to 0."

    def _vanished_entropy(self) -> str | None:
        entropy, high = self._entropy, self._entropy_range[1]
        if entropy < max(high / 10, 0.01):
            advice = "Lower --learning-rate, or raise --temperature."
            return f"entropy has vanished ({entropy:.2g}), so all samples are alike. {advice}"
        return None

    def _truncation(self) -> str | None:
        if (share := self._mean("truncated")) > 0.5:
            return f"{share:.0%} of episodes are cut short. Raise --reply-tokens or --max-length."
        return None

    def _mean(self, name: str, default: float = math.nan) -> float:
        return fmean(self._recent[name]) if self._recent[name] else default
