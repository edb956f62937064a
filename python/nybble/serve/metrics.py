"""Prometheus metrics, under SGLang's names."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from nybble import _core
from nybble.serve.choice import Choice

_GAUGES = {
    "num_running_reqs": "Sequences in the batch.",
    "num_queue_reqs": "Sequences that wait.",
    "num_used_tokens": "Tokens of the cache that sequences hold.",
    "max_total_num_tokens": "Tokens that the cache has room for.",
    "token_usage": "The share of the cache that sequences hold.",
    "gen_throughput": "Tokens written a second, since the previous scrape.",
    "cache_hit_rate": "The share of all prompt tokens that came from the cache.",
    "num_retracted_reqs": "Pre-emptions so far.",
    "spec_accept_length": "Tokens written for each check of a draft.",
    "spec_accept_rate": "The share of drafted tokens that were kept.",
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens of ended sequences.",
    "generation_tokens": "Tokens that ended sequences wrote.",
    "cached_tokens": "Prompt tokens that came from the cache.",
    "num_requests": "Sequences that have ended.",
    "num_aborted_requests": "Sequences that were aborted, failed or lost their client.",
    "num_looping_requests": "Sequences that the loop guard ended.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "Between a sequence's tokens.",
    "e2e_request_latency_seconds": "From a request's arrival to its sequence's end.",
}
_BUCKETS = [digit / 1000 * 10**power for power in range(7) for digit in (1, 2, 4, 7)]


class Metrics:
    def __init__(self, service: _core.Service, model_name: str) -> None:
        self._service = service
        self._registry = registry = CollectorRegistry()
        label = ["model_name"]
        self._gauges = {
            name: Gauge(f"sglang:{name}", text, label, registry=registry).labels(model_name)
            for name, text in _GAUGES.items()
        }
        self._counters = {
            name: Counter(f"sglang:{name}", text, label, registry=registry).labels(model_name)
            for name, text in _COUNTERS.items()
        }
        self._to_first, self._between, self._to_end = (
            Histogram(f"sglang:{name}", text, label, registry=registry, buckets=_BUCKETS).labels(
                model_name
            )
            for name, text in _HISTOGRAMS.items()
        )
        self._scraped = (time.monotonic(), 0.0)

    def observe_tokens(self, count: int, seconds: float, *, first: bool) -> None:
        if first:
            self._to_first.observe(seconds)
        else:
            for _ in range(count):
                self._between.observe(seconds / count)

    def observe_end(self, choice: Choice, seconds: float) -> None:
        assert choice.ending
        self._to_end.observe(seconds)
        amounts = {
            "prompt_tokens": len(choice.prompt),
            "generation_tokens": choice.count,
            "cached_tokens": choice.cached_tokens,
            "num_requests": 1,
            "num_aborted_requests": choice.ending.reason == "abort",
            "num_looping_requests": bool(choice.ending.loop),
        }
        for name, amount in amounts.items():
            self._counters[name].inc(amount)

    def render(self) -> bytes:
        stats = self._service.stats()
        then, before = self._scraped
        now, written = self._scraped = (time.monotonic(), stats["generated_tokens"])
        checks = stats["verifications"]
        values = {
            "num_running_reqs": stats["running"],
            "num_queue_reqs": stats["waiting"],
            "num_used_tokens": stats["used_tokens"],
            "max_total_num_tokens": stats["cache_tokens"],
            "token_usage": _share(stats["used_tokens"], stats["cache_tokens"]),
            "gen_throughput": _share(written - before, now - then),
            "cache_hit_rate": _share(stats["cached_tokens"], stats["prompt_tokens"]),
            "num_retracted_reqs": stats["preemptions"],
            "spec_accept_length": _share(stats["accepted"] + checks, checks),
            "spec_accept_rate": _share(stats["accepted"], stats["drafted"]),
        }
        for name, value in values.items():
            self._gauges[name].set(value)
        return generate_latest(self._registry)


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
