"""Estimates with 95% confidence intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

Interval = list[float] | None  # None where one observation cannot show its own spread

_Z = NormalDist().inv_cdf(0.975)
_FEW_DEGREES = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764}


@dataclass(frozen=True)
class Rate:
    """The share of independent trials that succeed."""

    outcomes: Sequence[bool]

    @property
    def value(self) -> float:
        return sum(self.outcomes) / len(self.outcomes)

    @property
    def interval(self) -> Interval:
        """Wilson's."""
        rate, count = self.value, len(self.outcomes)
        weight = _Z**2 / count
        centre = (rate + weight / 2) / (1 + weight)
        half = _Z * math.sqrt((rate * (1 - rate) + weight / 4) / count) / (1 + weight)
        return [centre - half if rate > 0 else 0.0, centre + half if rate < 1 else 1.0]

    def minus(self, other: "Rate") -> dict[str, object]:
        """On the same trials: Bonett and Price's interval, and McNemar's exact test."""
        pairs = list(zip(self.outcomes, other.outcomes, strict=True))
        gained, lost = pairs.count((True, False)), pairs.count((False, True))
        count, changed = len(pairs) + 2, gained + lost
        centre = (gained - lost) / count
        half = _Z * math.sqrt(((changed + 2) / count - centre**2) / count)
        tail = sum(math.comb(changed, k) for k in range(min(gained, lost) + 1))
        return {
            "difference": self.value - other.value,
            "interval": [max(centre - half, -1.0), min(centre + half, 1.0)],
            "gained": gained,
            "lost": lost,
            "p_value": min(2 * tail / 2**changed, 1.0),
        }


@dataclass(frozen=True)
class Mean:
    """A mean over values that come in clusters, of which only the clusters are independent."""

    totals: Sequence[float]
    counts: Sequence[int]
    least: float = -math.inf  # that a value can be, and so an end of the interval
    most: float = math.inf

    @property
    def value(self) -> float:
        return math.fsum(self.totals) / sum(self.counts)

    @property
    def interval(self) -> Interval:
        """Student's, with the cluster-robust standard error."""
        mean, clusters = self.value, len(self.counts)
        if clusters < 2:
            return None
        pairs = zip(self.totals, self.counts, strict=True)
        squares = math.fsum((total - mean * count) ** 2 for total, count in pairs)
        error = math.sqrt(squares * clusters / (clusters - 1)) / sum(self.counts)
        half = student_quantile(clusters - 1) * error
        return [max(mean - half, min(self.least, mean)), min(mean + half, self.most)]

    def minus(self, other: "Mean") -> dict[str, object]:
        """On the same clusters."""
        gaps = Mean([a - b for a, b in zip(self.totals, other.totals, strict=True)], self.counts)
        return {"difference": gaps.value, "interval": gaps.interval}


def student_quantile(degrees: int) -> float:
    """The 97.5th percentile of Student's t, within 0.001: the Cornish-Fisher series."""
    z = _Z
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return _FEW_DEGREES.get(degrees) or sum(term / degrees**n for n, term in enumerate(terms))
