"""Compress, post-train and run 4-bit mixture-of-experts models."""

from nybble import evaluation, serve
from nybble._core import Error, __version__
from nybble.compress.distill import cache_teacher, distill
from nybble.compress.inspection import inspect
from nybble.compress.merge import MergeOptions, merge
from nybble.compress.prune import PruneOptions, prune
from nybble.compress.quantize import QuantizeOptions, quantize
from nybble.compress.teaching import DistillOptions
from nybble.evaluation.checks import Check, verify
from nybble.games.nes import Nes
from nybble.games.platformer import Platformer, demonstrate
from nybble.model import Generation, Model
from nybble.planning import PlanOptions, plan
from nybble.play.episodes import Game, Task
from nybble.run import LearnerOptions
from nybble.sampling import Sampling
from nybble.tasks import ChatTask, Environment, load_task
from nybble.train.algorithms import LossOptions, RlOptions
from nybble.train.learner import Learner, Reply
from nybble.train.prediction import PredictionOptions, train_prediction_layer
from nybble.train.rl import rl
from nybble.train.sft import SftOptions, sft

__all__ = [
    "ChatTask",
    "Check",
    "DistillOptions",
    "Environment",
    "Error",
    "Game",
    "Generation",
    "Learner",
    "LearnerOptions",
    "LossOptions",
    "MergeOptions",
    "Model",
    "Nes",
    "PlanOptions",
    "Platformer",
    "PredictionOptions",
    "PruneOptions",
    "QuantizeOptions",
    "Reply",
    "RlOptions",
    "Sampling",
    "SftOptions",
    "Task",
    "__version__",
    "cache_teacher",
    "demonstrate",
    "distill",
    "evaluation",
    "inspect",
    "load_task",
    "merge",
    "plan",
    "prune",
    "quantize",
    "rl",
    "serve",
    "sft",
    "train_prediction_layer",
    "verify",
]
