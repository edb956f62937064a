"""Compress, post-train and run 4-bit mixture-of-experts models."""

from nybble import evaluation
from nybble._core import Error, __version__
from nybble.compress.distill import DistillOptions, cache_teacher, distill
from nybble.compress.inspection import inspect
from nybble.compress.merge import merge
from nybble.compress.prune import PruneOptions, prune
from nybble.compress.quantize import quantize
from nybble.evaluation.checks import Check, verify
from nybble.model import Generation, Model
from nybble.planning import PlanOptions, plan
from nybble.play.rollout import Game, Task
from nybble.run import LearnerOptions
from nybble.sampling import Sampling
from nybble.tasks import ChatTask, Environment, load_task
from nybble.train.algorithms import LossOptions
from nybble.train.learner import Learner, Reply
from nybble.train.prediction import PredictionOptions, train_prediction_layer
from nybble.train.rl import RlOptions, rl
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
    "Model",
    "PlanOptions",
    "PredictionOptions",
    "PruneOptions",
    "Reply",
    "RlOptions",
    "Sampling",
    "SftOptions",
    "Task",
    "__version__",
    "cache_teacher",
    "distill",
    "evaluation",
    "inspect",
    "load_task",
    "merge",
    "plan",
    "prune",
    "quantize",
    "rl",
    "sft",
    "train_prediction_layer",
    "verify",
]
