"""The check to run first on new weights or new hardware."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import chain, islice
from statistics import fmean
from typing import Literal

from nybble import _core
from nybble._core import Error
from nybble.data.rows import Data
from nybble.data.sets import iter_tokens
from nybble.files import read_object
from nybble.model import Model
from nybble.ranks import on_ranks
from nybble.seeds import derive_seed

MAX_BITS = 1.25  # a byte; docs/figures/accuracy.md has the figures that these limits lie between
_MOST_REPEAT_LOSS = 0.25  # of the first reading's
_TOKENS = 512
_TRAINED_TOKENS = 128
_LEARNING_RATES = (3e-4, 3e-5)  # the second is for a model that the first overshoots
_PROMPT_LENGTHS = (5, 17, 40, 64)
_SAMPLED_TOKENS = 16


@dataclass(frozen=True)
class Check:
    check: str
    verdict: Literal["passed", "failed", "skipped"]
    detail: str
    figures: dict[str, float] = field(default_factory=dict)


_Finding = tuple[bool | None, str, dict[str, float]]  # None is skipped


def verify(
    model: Model,
    data: Data | None = None,
    *,
    max_bits: float = MAX_BITS,
    seed: int = 0,
    on_check: Callable[[Check], None] | None = None,
) -> list[Check]:
    """Runs every check, on the start of `data` or on a built-in text. The model is unchanged."""
    subject = _Subject(model, data, max_bits, seed)
    staged = model.parallel.pp > 1
    checks = []
    for name, run in (
        *([("collectives", subject.collectives)] if model.ranks is not None else []),
        ("perplexity", subject.perplexity),
        ("recall", subject.recall),
        ("gradient_step", _untrainable if staged else subject.gradient_step),
        ("logprob_gap", _untrainable if staged else subject.logprob_gap),
    ):
        try:
            passed, detail, figures = run()
        except Error as error:
            passed, detail, figures = False, str(error), {}
        if passed is None:
            checks.append(Check(name, "skipped", detail))
        else:
            checks.append(Check(name, "passed" if passed else "failed", detail, figures))
        if on_check:
            on_check(checks[-1])
    return checks


def _untrainable() -> _Finding:
    return None, "pipeline stages do not train", {}


class _Subject:
    def __init__(self, model: Model, data: Data | None, max_bits: float, seed: int) -> None:
        self._model, self._max_bits, self._seed = model, max_bits, seed
        self._own_text = data is None
        self._tokens = list(islice(self._read(data), min(_TOKENS, model.max_positions // 2)))
        if len(self._tokens) < 16:
            raise Error(f"verify needs 16 tokens of text, and has {len(self._tokens)}")
        self._adapter = model.adapter

    def _read(self, data: Data | None) -> Iterator[int]:
        model = self._model
        if data is None and not model.has_tokenizer:
            return (derive_seed("verify", self._seed, n) % model.vocabulary for n in range(_TOKENS))
        if data is None:
            sample = files("nybble.evaluation") / "verify.txt"
            data = [{"text": sample.read_text(encoding="utf-8")}]
        return chain.from_iterable(iter_tokens(model, data))

    def _losses(self, tokens: list[int]) -> list[float]:
        losses = [-logprob for logprob in self._model.score([tokens])[0]]
        if not all(map(math.isfinite, losses)):
            raise Error("the model's output is not finite: a weight or a scale is NaN or too large")
        return losses

    def collectives(self) -> _Finding:
        ranks = self._model.ranks
        assert ranks is not None
        rate = ranks.self_test()
        detail = f"exact among {ranks.description}; 4 MiB are summed at {rate / 1e9:.3g} GB/s"
        return True, detail, {"ranks": ranks.size, "sum_bytes_per_second": rate}

    def perplexity(self) -> _Finding:
        """In bits a byte, which do not depend on the tokenizer."""
        losses = self._losses(self._tokens)
        if not self._model.has_tokenizer:
            return None, "the output is finite, but with no tokenizer there is no text to judge", {}
        text = self._model.chat.tokenizer.decode(self._tokens[1:], skip_special_tokens=False)
        bits = sum(losses) / math.log(2) / len(text.encode())
        perplexity = math.exp(min(fmean(losses), 700))
        detail = f"{perplexity:.4g}, or {bits:.2f} bits a byte; the limit is {self._max_bits:g}"
        if bits > self._max_bits:
            detail += ". The weights, the config or the tokenizer are likely wrong"
            detail += "; if the model was not taught English, give --data" * self._own_text
        return bits <= self._max_bits, detail, {"perplexity": perplexity, "bits_per_byte": bits}

    def recall(self) -> _Finding:
        """A text is easy the second time, even where sparse attention has begun to choose keys."""
        if not self._model.has_tokenizer or not self._own_text:
            return None, "it needs the built-in text and a tokenizer", {}
        length = len(self._tokens)
        dense = read_object(self._model.folder / "config.json").get("index_topk") or 1
        copies = min(math.ceil(dense / length) + 1, self._model.max_positions // length)
        losses = self._losses(self._tokens * copies)
        first, last = fmean(losses[: length - 1]), fmean(losses[1 - length :])
        passed = last <= _MOST_REPEAT_LOSS * first
        detail = f"the loss is {first:.2f} on the text, and {last:.2f} on it again "
        detail += f"from position {(copies - 1) * length}"
        detail += "" if passed else ". Attention or its positions (RoPE) are likely wrong"
        return passed, detail, {"first_loss": first, "repeated_loss": last}

    def gradient_step(self) -> _Finding:
        """An adapter on attention alone is small, and its gradient passes through every layer."""
        core, folder = self._model.core, self._model.adapter_folder
        tokens = self._tokens[:_TRAINED_TOKENS]
        examples = [_core.Example(tokens, [True] * len(tokens))]
        for rate in _LEARNING_RATES:
            self._adapter = (
                on_ranks(_core.Adapter.create)(
                    core, targets=["attention"], seed=derive_seed(self._seed)
                )
                if folder is None
                else on_ranks(_core.Adapter.load)(core, folder, trainable=True)
            )
            trainer = on_ranks(_core.Trainer)(core, self._adapter)
            step = trainer.sft_step(examples, rate)
            after = trainer.sft_loss(examples)
            if not math.isfinite(step.gradient_norm + after):
                raise Error("the loss or its gradient is not finite")
            if after < step.loss:
                break
        detail = f"one step took the loss from {step.loss:.4f} to {after:.4f}"
        figures = {"loss": step.loss, "loss_after": after, "gradient_norm": step.gradient_norm}
        return after < step.loss, detail, figures

    def logprob_gap(self) -> _Finding:
        """With the adapter that has just been trained, so that its arithmetic is checked too."""
        prompts = [self._tokens[:length] for length in _PROMPT_LENGTHS]
        requests = [
            _core.Request(prompt, max_tokens=_SAMPLED_TOKENS, seed=derive_seed(self._seed, n))
            for n, prompt in enumerate(prompts)
        ]
        completions = self._model.engine.generate(requests, adapter=self._adapter)
        episodes = [_core.Episode() for _ in prompts]
        for episode, prompt, completion in zip(episodes, prompts, completions, strict=True):
            if not all(map(math.isfinite, completion.logprobs)):
                raise Error("the sampler's log-probabilities are not finite")
            episode.add_turn(prompt, completion)
        trainer = on_ranks(_core.Trainer)(self._model.core, self._adapter)
        step = on_ranks(_core.PolicyBatch)(trainer, [episodes]).step(0.0)
        gap = step.logprob_gap
        detail = f"sampler and trainer differ by {gap:.3g} on {step.tokens} tokens; it must be 0"
        return gap == 0, detail, {"logprob_gap": gap}
