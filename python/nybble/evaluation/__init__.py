"""Measures of a model's quality, with confidence intervals, and paired comparison of two runs."""

from nybble.evaluation.arithmetic import gsm8k
from nybble.evaluation.games import platformer
from nybble.evaluation.likelihood import kl, perplexity
from nybble.evaluation.repetition import loops
from nybble.evaluation.results import Evaluation, compare
from nybble.evaluation.rewards import reward

__all__ = ["Evaluation", "compare", "gsm8k", "kl", "loops", "perplexity", "platformer", "reward"]
