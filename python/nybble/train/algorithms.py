"""The options of `rl`: an algorithm's name, and the settings that override it."""

import re
from dataclasses import dataclass, field
from typing import Literal, TypeVar, get_args

from nybble import _core
from nybble._core import Error
from nybble.run import TrainOptions

Algorithm = Literal["grpo", "dapo", "dr-grpo", "gspo", "cispo"]
Averaging = Literal["episodes", "tokens", "constant"]
Correction = Literal["none", "truncate", "mask"]
Reference = Literal["start", "base"]
_T = TypeVar("_T")

_URL = r"https?://([\w.-]+|\[[\w:.%]+\])(:\d{1,5})?(/[^\s?#]*)?"
_DAPO_REDRAWS = 4
_DAPO_OVERLONG = 5  # the last fifth of a reply's limit is penalized
_LOSS_SETTINGS = (
    *("scale_advantages", "episode_ratio", "clip_weight", "clip_low", "clip_high"),
    *("mask_truncated", "kl", "entropy", "correction_low", "correction_high"),
)


def _flag(default: _T, text: str) -> _T:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True, kw_only=True)
class LossOptions:
    """A setting that is None is the algorithm's own."""

    algorithm: Algorithm = _flag("grpo", "Sets the defaults of the loss.")
    scale_advantages: bool | None = _flag(None, "Divide advantages by their group's deviation.")
    averaging: Averaging | None = _flag(None, "What the summed loss is divided by.")
    episode_ratio: bool | None = _flag(None, "One ratio for a whole episode, as in GSPO.")
    clip_weight: bool | None = _flag(None, "Clip the ratio as a weight, as in CISPO.")
    clip_low: float | None = _flag(None, "Ratios are clipped at 1 less this.")
    clip_high: float | None = _flag(None, "Ratios are clipped at 1 plus this.")
    mask_truncated: bool | None = _flag(None, "Do not train episodes that were cut off.")
    kl: float = _flag(0.0, "Weight of the KL term.")
    entropy: float = _flag(0.0, "Weight of the entropy bonus.")
    correction: Correction = _flag("truncate", "Of importance weights outside their bounds.")
    correction_low: float = _flag(0.0, "The least weight, trainer's over sampler's probability.")
    correction_high: float = _flag(2.0, "The greatest.")

    def __post_init__(self) -> None:
        for flag, value in (("--kl", self.kl), ("--entropy", self.entropy)):
            if not 0 <= value < 2**31:
                raise Error(f"{flag} must be from 0 to 2^31, not {value}")
        for flag, choice, choices in (
            ("--averaging", self.averaging or "tokens", get_args(Averaging)),
            ("--correction", self.correction, get_args(Correction)),
        ):
            if choice not in choices:
                raise Error(f"{flag} must be one of {', '.join(choices)}, not {choice}")
        self.loss(1).check()

    def loss(self, episode_tokens: int) -> _core.PolicyLoss:
        """`episode_tokens` is the most that an episode may sample."""
        loss = _core.PolicyLoss(self.algorithm)
        for name in _LOSS_SETTINGS:
            if (value := getattr(self, name)) is not None:
                setattr(loss, name, value)
        if self.averaging is not None:
            loss.averaging = _core.Averaging[self.averaging]
        loss.correction = _core.Correction[self.correction]
        loss.max_tokens = episode_tokens
        return loss


@dataclass(frozen=True, kw_only=True)
class RlOptions(LossOptions, TrainOptions):
    steps: int = _flag(100, "Batches of episodes to play and learn from.")
    learning_rate: float = 2e-5
    save_every: int = 10
    prompts: int = _flag(4, "Prompts or games a step.")
    samples: int = _flag(16, "Episodes of each.")
    temperature: float = _flag(1.0, "Of sampling, and so of the policy that is trained.")
    top_p: float = 1.0
    thinking_tokens: int = 0
    max_length: int | None = _flag(None, "Of a turn with its prompt. By default the model's.")

    redraws: int | None = _flag(None, "Most extra draws to replace groups of equal rewards.")
    overlong_tokens: int | None = _flag(None, "Penalize a reply within this many of its limit.")
    overlong_penalty: float = _flag(1.0, "The penalty on a reply that reaches its limit.")
    kl_to: Reference = _flag("start", "The KL term's policy: --adapter's, or the base model.")
    passes: int = _flag(1, "Times that a step goes over its episodes.")
    minibatches: int = _flag(1, "Updates in each pass.")

    eval_episodes: int | None = _flag(None, "Held-out games; by default all of --eval-data.")
    eval_every: int = _flag(50, "Steps between evaluations; 0 is only the first and last.")
    env_workers: int = _flag(32, "Calls to rewards or environments at once; 0 uses no threads.")
    env_timeout: float = _flag(120.0, "Seconds that one such call may take; 0 is no limit.")

    rollout_url: tuple[str, ...] = _flag((), "Servers that generate, with commas or repeated.")
    rollout_ahead: bool = _flag(False, "They play the next step while this one is trained.")
    rollout_timeout: float = _flag(60.0, "Seconds without progress after which a server is out.")

    def __post_init__(self) -> None:
        TrainOptions.__post_init__(self)
        LossOptions.__post_init__(self)
        self._require(0, "thinking_tokens", "temperature", "redraws")
        self._require(0, "overlong_tokens", "overlong_penalty", "eval_episodes", "eval_every")
        self._require(0, "env_workers", "env_timeout")
        self._require(1, "steps", "prompts", "passes", "minibatches")
        self._require(2, "samples", "max_length")
        if self.temperature == 0:
            raise Error("--temperature must be above 0, or all samples of a game are the same")
        if not 0 < self.top_p <= 1:
            raise Error(f"--top-p must be above 0 and at most 1, not {self.top_p}")
        if self.minibatches > self.prompts:
            raise Error(
                f"--minibatches cannot exceed --prompts ({self.prompts}): groups stay whole"
            )
        self._require_choice("kl_to", Reference)
        self._check_rollouts()

    def _check_rollouts(self) -> None:
        if isinstance(self.rollout_url, str):
            raise Error("rollout_url takes a list of URLs, not one string")
        for url in self.rollout_url:
            if not re.fullmatch(_URL, url):
                raise Error(f"--rollout-url takes addresses such as http://host:30000, not {url!r}")
        if not 0 < self.rollout_timeout < 2**31:
            raise Error(f"--rollout-timeout must be above 0, not {self.rollout_timeout}")
        if self.rollout_ahead and not self.env_workers:
            raise Error("--rollout-ahead cannot keep to the main thread, as --env-workers 0 asks")

    @property
    def most_redraws(self) -> int:
        usual = _DAPO_REDRAWS if self.algorithm == "dapo" else 0
        return usual if self.redraws is None else self.redraws

    def length_penalty(self, length: int, limit: int) -> float:
        """DAPO's: it rises evenly over the last `overlong_tokens` of a reply's limit."""
        usual = limit // _DAPO_OVERLONG if self.algorithm == "dapo" else 0
        zone = usual if self.overlong_tokens is None else self.overlong_tokens
        return self.overlong_penalty * max(length - (limit - zone), 0) / zone if zone else 0.0
