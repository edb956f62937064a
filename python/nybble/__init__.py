"""Compress, post-train and run 4-bit mixture-of-experts models."""

from nybble import evaluation
from nybble._core import Error, __version__
from nybble.algorithms import LossOptions
from nybble.distill import DistillOptions, cache_teacher, distill
from nybble.inspection import inspect
from nybble.learner import Learner, Reply
from nybble.merge import merge
from nybble.model import Generation, Model
from nybble.planning import PlanOptions, plan
from nybble.prediction import PredictionOptions, train_prediction_layer
from nybble.prune import PruneOptions, prune
from nybble.quantize import quantize
from nybble.rl import RlOptions, rl
from nybble.rollout import Game, Task
from nybble.run import LearnerOptions
from nybble.sampling import Sampling
from nybble.sft import SftOptions, sft
from nybble.tasks import ChatTask, Environment, load_task
from nybble.verify import Check, verify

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
