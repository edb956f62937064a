"""The primitives of training, for a loop of your own: sample, forward-backward and step."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nybble import _core
from nybble._core import Error
from nybble.files import StrPath, at_home
from nybble.model import Model, Prompt
from nybble.ranks import on_ranks
from nybble.run import LearnerOptions, Metrics
from nybble.seeds import derive_seed
from nybble.train.algorithms import LossOptions

# Given a reply's index and its tokens' log-probabilities, the loss's derivative by each.
Derivatives = Callable[[int, list[float]], Sequence[float]]

_OPTIMIZER = "optimizer.safetensors"
_POLICY_METRICS = (
    *("loss", "reward", "tokens", "gradient_norm", "logprob_gap"),
    *("entropy", "kl", "clipped", "corrected"),
)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reply:
    """A prompt and its continuation. Only the continuation is trained."""

    prompt: Sequence[int]
    tokens: Sequence[int]  # with the stop token
    logprobs: Sequence[float] = ()  # the sampler's, at its temperature
    text: str = ""
    stopped: bool = True  # by a stop token, and not by the limit
    temperature: float = 1.0


class Learner:
    """Trains the model's adapter, or a new one. From here on, the model uses that adapter.

    With `resume`, it also takes the optimizer's state from the folder of the model's adapter.
    """

    def __init__(
        self, model: Model, options: LearnerOptions | None = None, *, resume: bool = False
    ) -> None:
        self._model, self._options = model, options or LearnerOptions()
        start = model.adapter_folder
        if model.trainable:
            raise Error("a Learner trains an adapter: load the model without trainable=True")
        if start is None and (resume or model.adapter):
            raise Error("to go on from an adapter, save it and give its folder to use_adapter")
        if start is not None and not resume:
            self._options.warn_of_unused_shape()
        self._adapter = self._options.make_adapter(model.core, start)
        self._trainer = self._options.make_trainer(model.core, self._adapter)
        if start is not None and resume:
            self._trainer.load_state(start / _OPTIMIZER)
        model.adapter, model.adapter_folder = self._adapter, None
        self._accumulating = False

    @property
    def steps(self) -> int:
        """Those that were taken, and not skipped."""
        return self._trainer.steps

    def sample(
        self,
        prompts: Sequence[Prompt],
        samples: int = 1,
        *,
        seed: int,
        max_tokens: int = 256,
        temperature: float = 1.0,
        top_p: float = 1.0,
        thinking: bool = False,
    ) -> list[list[Reply]]:
        """A group of replies for each prompt, all drawn as one batch."""
        if isinstance(prompts, str) or samples < 1:
            raise Error("sample takes a list of prompts, and at least one sample of each")
        model = self._model
        encoded = [list(model.prompt_tokens(prompt, thinking)) for prompt in prompts]
        copies = [tokens for tokens in encoded for _ in range(samples)]
        requests = [
            _core.Request(
                tokens,
                max_tokens=max_tokens,
                stop_tokens=model.stop_tokens,
                temperature=temperature,
                top_p=top_p,
                seed=derive_seed("sample", seed, index),
            )
            for index, tokens in enumerate(copies)
        ]
        replies = []
        completions = model.engine.generate(requests, adapter=self._adapter)
        for prompt, done in zip(copies, completions, strict=True):
            text = model.text_of(done) if model.has_tokenizer else ""
            scored_at = temperature or 1.0  # A greedy draw has the model's own log-probability.
            replies.append(Reply(prompt, done.tokens, done.logprobs, text, done.stopped, scored_at))
        return [replies[start : start + samples] for start in range(0, len(replies), samples)]

    def forward_backward(
        self, replies: Sequence[Reply], loss: Sequence[float] | Derivatives
    ) -> list[list[float]]:
        """Adds to the gradient, and returns the log-probabilities of each reply's tokens.

        `loss` is a function, or a weight w for each reply, which means -Σ w log p.
        """
        temperature = _temperature(replies)
        if not callable(loss) and len(loss) != len(replies):
            raise Error(f"there are {len(replies)} replies, but {len(loss)} weights")
        examples = [self._example(reply, index) for index, reply in enumerate(replies)]
        scores: list[list[float]] = [[] for _ in replies]

        def derive(index: int, logprobs: list[float], _: object) -> tuple[list[float], list[float]]:
            scores[index] = list(logprobs)
            slopes = loss(index, logprobs) if callable(loss) else [-loss[index]] * len(logprobs)
            return list(map(float, slopes)), []

        try:
            self._trainer.forward_backward(examples, derive, temperature=temperature)
        except BaseException:
            if self._accumulating:
                _log.warning(
                    "This failure also drops the gradient of the calls since the last step"
                )
            self._accumulating = False
            raise
        self._accumulating = True
        return scores

    def step(self, learning_rate: float) -> float:
        """Clips the gradient, updates the adapter and returns the norm before clipping.

        A gradient that is not finite is dropped, with a warning.
        """
        _check_rate(learning_rate)
        norm = self._trainer.update(learning_rate)
        self._after_update()
        return norm

    def policy_step(
        self,
        groups: Sequence[Sequence[Reply]],
        rewards: Sequence[Sequence[float]],
        learning_rate: float,
        loss: LossOptions | None = None,
        *,
        passes: int = 1,
        reference: Model | None = None,
        max_tokens: int = 256,
    ) -> list[Metrics]:
        """Updates the adapter `passes` times by the loss of `rl`, and returns each one's metrics.

        The replies may come from another sampler or from older weights: their `logprobs` give the
        importance weights. The KL term is to the adapter of `reference`, or else to the base model.
        `max_tokens` is the constant that Dr. GRPO divides by.
        """
        _check_rate(learning_rate)
        if self._accumulating:
            raise Error("policy_step would drop the gradient of forward_backward: call step first")
        if list(map(len, groups)) != list(map(len, rewards)):
            raise Error("policy_step takes a list of rewards for each group, with one a reply")
        if passes < 1:
            raise Error(f"passes must be at least 1, not {passes}")
        if reference is not None and reference.core is not self._model.core:
            raise Error("the reference must share this model's weights: make it by with_adapter")
        temperature = _temperature([reply for group in groups for reply in group])
        episodes = [
            [self._episode(*pair, index) for index, pair in enumerate(zip(*sides, strict=True))]
            for sides in zip(groups, rewards, strict=True)
        ]
        batch = on_ranks(_core.PolicyBatch)(
            self._trainer,
            episodes,
            (loss or LossOptions()).loss(max_tokens),
            temperature=temperature,
            reference=None if reference is None else reference.adapter,
        )
        history = []
        for _ in range(passes):
            result = batch.step(learning_rate)
            self._after_update()
            history.append({name: getattr(result, name) for name in _POLICY_METRICS})
        return history

    def save(self, folder: StrPath) -> None:
        """Writes a PEFT adapter, with the optimizer's state beside it."""
        self._adapter.save(at_home(folder), self._model.name)
        self._trainer.save_state(at_home(folder) / _OPTIMIZER)

    def _after_update(self) -> None:
        self._accumulating = False
        if fault := self._trainer.fault:
            _log.warning("Skipped an update whose gradient is not finite. It arose %s", fault)

    def _episode(self, reply: Reply, reward: float, index: int) -> _core.Episode:
        tokens, start = self._tokens(reply, index), len(reply.prompt)
        if len(reply.logprobs) != len(reply.tokens):
            raise Error(f"reply {index} needs its sampler's log-probability of each token")
        episode = _core.Episode()
        episode.add_tokens(tokens[:start], tokens[start:], list(map(float, reply.logprobs)))
        episode.reward, episode.truncated = float(reward), not reply.stopped
        return episode

    def _example(self, reply: Reply, index: int) -> _core.Example:
        trained = [False] * len(reply.prompt) + [True] * len(reply.tokens)
        return _core.Example(self._tokens(reply, index), trained)

    def _tokens(self, reply: Reply, index: int) -> list[int]:
        if not len(reply.prompt) or not len(reply.tokens):
            raise Error(f"reply {index} needs a prompt and at least one token")
        return self._model.checked_tokens([*reply.prompt, *reply.tokens], f"reply {index}")


def _temperature(replies: Sequence[Reply]) -> float:
    if len({reply.temperature for reply in replies}) != 1:
        raise Error("a gradient takes one or more replies, all of one temperature")
    return replies[0].temperature


def _check_rate(learning_rate: float) -> None:
    if not 0 <= learning_rate < math.inf:
        raise Error(f"the learning rate must be finite and not negative, not {learning_rate}")
