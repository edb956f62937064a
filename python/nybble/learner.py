"""The primitives of training, for a loop of your own: sample, forward-backward and step."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nybble import _core
from nybble._core import Error
from nybble.files import StrPath
from nybble.model import Model, Prompt
from nybble.run import LearnerOptions
from nybble.seeds import derive_seed

# Given a reply's index and its tokens' log-probabilities, the loss's derivative by each.
Derivatives = Callable[[int, list[float]], Sequence[float]]

_OPTIMIZER = "optimizer.safetensors"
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
        if len({reply.temperature for reply in replies}) != 1:
            raise Error("forward_backward takes one or more replies, all of one temperature")
        if not callable(loss) and len(loss) != len(replies):
            raise Error(f"there are {len(replies)} replies, but {len(loss)} weights")
        examples = [self._example(reply, index) for index, reply in enumerate(replies)]
        scores: list[list[float]] = [[] for _ in replies]

        def derive(index: int, logprobs: list[float], _: object) -> tuple[list[float], list[float]]:
            scores[index] = list(logprobs)
            slopes = loss(index, logprobs) if callable(loss) else [-loss[index]] * len(logprobs)
            return list(map(float, slopes)), []

        self._trainer.forward_backward(examples, derive, temperature=replies[0].temperature)
        return scores

    def step(self, learning_rate: float) -> float:
        """Clips the gradient, updates the adapter and returns the norm before clipping.

        A gradient that is not finite is dropped, with a warning.
        """
        if not 0 <= learning_rate < math.inf:
            raise Error(f"the learning rate must be finite and not negative, not {learning_rate}")
        norm = self._trainer.update(learning_rate)
        if fault := self._trainer.fault:
            _log.warning("Skipped an update whose gradient is not finite. It arose %s", fault)
        return norm

    def save(self, folder: StrPath) -> None:
        """Writes a PEFT adapter, with the optimizer's state beside it."""
        self._adapter.save(folder, self._model.name)
        self._trainer.save_state(Path(folder, _OPTIMIZER))

    def _example(self, reply: Reply, index: int) -> _core.Example:
        if not len(reply.prompt) or not len(reply.tokens):
            raise Error(f"reply {index} needs a prompt and at least one token")
        tokens = self._model.checked_tokens([*reply.prompt, *reply.tokens], f"reply {index}")
        return _core.Example(tokens, [False] * len(reply.prompt) + [True] * len(reply.tokens))
