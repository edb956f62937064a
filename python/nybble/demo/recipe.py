"""The demo's settings. docs/reference/demo.md gives the reasons for them."""

from dataclasses import dataclass, replace

from nybble.compress.teaching import DistillOptions
from nybble.games.platformer import Platformer
from nybble.train.algorithms import RlOptions
from nybble.train.prediction import PredictionOptions
from nybble.train.sft import SftOptions


@dataclass(frozen=True, kw_only=True)
class Pruning:
    keep: int
    distillation: DistillOptions  # of the routers, on the samples that pruning measures


@dataclass(frozen=True, kw_only=True)
class Recipe:
    experts: int
    length: int
    difficulty: int
    random_episodes: int  # the pretraining text
    pretraining: SftOptions
    demonstrations: int
    sft: SftOptions
    rl: RlOptions
    evaluation_episodes: int = 200
    rl_length: int | None = None  # of GRPO's levels, if they are shorter than the others
    prediction: PredictionOptions | None = None  # trains a layer that drafts tokens
    pruning: Pruning | None = None


QUICK = Recipe(
    experts=4,
    length=Platformer.length,
    difficulty=Platformer.difficulty,
    random_episodes=1500,
    pretraining=SftOptions(
        steps=1000,
        batch_size=64,
        learning_rate=6e-3,
        warmup_steps=20,
        decay="linear",
        beta2=0.98,
        recompute=False,
        save_every=0,
    ),
    demonstrations=16,
    sft=SftOptions(
        steps=600,
        batch_size=80,
        learning_rate=3e-3,
        warmup_steps=10,
        decay="linear",
        beta2=0.98,
        rank=16,
        targets=("mlp", "lm_head"),
        recompute=False,
        save_every=0,
    ),
    rl=RlOptions(
        steps=300,
        prompts=8,
        samples=16,
        temperature=1.7,
        learning_rate=6e-4,
        warmup_steps=5,
        decay="linear",
        beta2=0.98,
        recompute=False,
        save_every=0,
    ),
)

FULL = replace(
    QUICK,
    experts=12,
    length=200,
    difficulty=4,
    pretraining=replace(QUICK.pretraining, steps=2000),
    random_episodes=4000,
    demonstrations=500,
    sft=replace(QUICK.sft, steps=3000, rank=32, targets=("all-linear", "lm_head")),
    rl=replace(QUICK.rl, steps=1000, prompts=16, samples=8, learning_rate=4e-4),
    rl_length=56,
    prediction=PredictionOptions(steps=600, depth=3, batch_size=64, learning_rate=4e-3),
    pruning=Pruning(
        keep=8,
        distillation=DistillOptions(
            train="router",
            samples=4096,
            held_out=512,
            steps=300,
            batch_size=64,
            learning_rate=5e-4,
            warmup_steps=10,
            decay="linear",
            eval_every=0,
            recompute=False,
            save_every=0,
        ),
    ),
)
