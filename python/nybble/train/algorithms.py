"""The options of `rl`: an algorithm's name, and the settings that override it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from nybble import _core
from nybble._core import Error
from nybble.options import AT_ONCE, Options, option, require_number
from nybble.run import TrainOptions

Algorithm = Literal["grpo", "dapo", "dr-grpo", "gspo", "cispo"]
Averaging = Literal["episodes", "tokens", "constant"]
Correction = Literal["none", "truncate", "mask"]
Reference = Literal["start", "base"]

_URL = r"https?://([\w.-]+|\[[\w:.%]+\])(:\d{1,5})?(/[^\s?#]*)?"
_DAPO_REDRAWS = 4
_DAPO_OVERLONG = 5  # the last fifth of a reply's limit is penalized
_LOSS_SETTINGS = (
    *("scale_advantages", "episode_ratio", "clip_weight", "clip_low", "clip_high"),
    *("mask_truncated", "kl", "entropy", "correction_low", "correction_high"),
)


@dataclass(frozen=True, kw_only=True)
class LossOptions(Options):
    """A setting that is None is the algorithm's own."""

    algorithm: Algorithm = option("grpo", "Sets the defaults of the loss.")
    scale_advantages: bool | None = option(None, "Divide advantages by their group's deviation.")
    averaging: Averaging | None = option(None, "What the summed loss is divided by.")
    episode_ratio: bool | None = option(None, "One ratio for a whole episode, as in GSPO.")
    clip_weight: bool | None = option(None, "Clip the ratio as a weight, as in CISPO.")
    clip_low: float | None = option(None, "Ratios are clipped at 1 less this.")
    clip_high: float | None = option(None, "Ratios are clipped at 1 plus this.")
    mask_truncated: bool | None = option(None, "Do not train episodes that were cut off.")
    kl: float = option(0.0, "Weight of the KL term.", least=0)
    entropy: float = option(0.0, "Weight of the entropy bonus.", least=0)
    correction: Correction = option("truncate", "Of importance weights outside their bounds.")
    correction_low: float = option(0.0, "The least weight, trainer's over sampler's probability.")
    correction_high: float = option(2.0, "The greatest.")

    def __post_init__(self) -> None:
        super().__post_init__()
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
    steps: int = option(100, "Batches of episodes to play and learn from.", least=1)
    learning_rate: float = 2e-5
    save_every: int = 10
    prompts: int = option(4, "Prompts or games a step.", least=1)
    samples: int = option(16, "Episodes of each.", least=2)
    temperature: float = option(1.0, "Of sampling, and so of the policy that is trained.", least=0)
    top_p: float = 1.0
    thinking_tokens: int = option(0, "A budget for each turn; 0 turns thinking off.", least=0)
    max_length: int | None = option(None, "Of a turn with its prompt; or the model's.", least=2)

    redraws: int | None = option(None, "Most extra draws for groups of equal rewards.", least=0)
    overlong_tokens: int | None = option(None, "Penalize a reply this near its limit.", least=0)
    overlong_penalty: float = option(1.0, "The penalty on a reply that reaches its limit.", least=0)
    kl_to: Reference = option("start", "The KL term's policy: --adapter's, or the base model.")
    passes: int = option(1, "Times that a step goes over its episodes.", least=1, below=1000)
    minibatches: int = option(1, "Updates in each pass.", least=1)

    eval_episodes: int | None = option(None, "Held-out games; or all of --eval-data.", least=0)
    env_workers: int = option(32, "Calls to users' code at once; 0 uses no threads.", least=0)
    env_timeout: float = option(120.0, "Seconds that such a call may take; 0 is no limit.", least=0)

    rollout_url: Sequence[str] = option((), "Servers that generate, with commas or repeated.")
    rollout_ahead: bool = option(False, "They play the next step while this one is trained.")
    rollout_timeout: float = option(60.0, "Seconds of no progress that put a server out.", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("prompts times --samples", self.prompts * self.samples, below=AT_ONCE)
        require_number("eval_episodes", self.eval_episodes or 1, below=AT_ONCE)
        if self.temperature == 0:
            raise Error("--temperature must be above 0, or all samples of a game are the same")
        if not 0 < self.top_p <= 1:
            raise Error(f"--top-p must be above 0 and at most 1, not {self.top_p}")
        if self.minibatches > self.prompts:
            raise Error(
                f"--minibatches cannot exceed --prompts ({self.prompts}): groups stay whole"
            )
        for url in self.rollout_url:
            if not re.fullmatch(_URL, url):
                raise Error(f"--rollout-url takes addresses such as http://host:30000, not {url!r}")
        if self.rollout_ahead and not self.env_workers:
            raise Error("--rollout-ahead cannot keep to the main thread, as --env-workers 0 asks")

    @property
    def most_redraws(self) -> int:
        usual = _DAPO_REDRAWS if self.algorithm == "dapo" else 0
        return usual if self.redraws is None else self.redraws

    def overlong_zone(self, limit: int) -> int:
        usual = limit // _DAPO_OVERLONG if self.algorithm == "dapo" else 0
        return usual if self.overlong_tokens is None else self.overlong_tokens

    def length_penalty(self, length: int, limit: int) -> float:
        """DAPO's: it rises evenly over the last `overlong_tokens` of a reply's limit."""
        zone = self.overlong_zone(limit)
        return self.overlong_penalty * max(length - (limit - zone), 0) / zone if zone else 0.0
