"""The demo's settings. docs/demo.md gives the reasons for them."""

from dataclasses import dataclass, replace

from nybble.platformer import Platformer
from nybble.rl import RlOptions
from nybble.sft import SftOptions


@dataclass(frozen=True, kw_only=True)
class Recipe:
    length: int
    difficulty: int
    random_episodes: int  # the pretraining text
    pretraining: SftOptions
    demonstrations: int
    sft: SftOptions
    rl: RlOptions
    evaluation_episodes: int = 200


QUICK = Recipe(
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
    length=160,
    difficulty=3,
    pretraining=replace(QUICK.pretraining, steps=2000),
    random_episodes=4000,
    rl=replace(QUICK.rl, steps=600),
)
