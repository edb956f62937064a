"""The demo's settings. docs/demo.md gives the reasons for them."""

from dataclasses import dataclass, replace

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
    length=64,
    difficulty=1,
    random_episodes=1000,
    pretraining=SftOptions(
        steps=600,
        batch_size=64,
        learning_rate=6e-3,
        warmup_steps=20,
        decay="linear",
        beta2=0.98,
        recompute=False,
        save_every=0,
    ),
    demonstrations=2,
    sft=SftOptions(
        steps=200,
        batch_size=96,
        learning_rate=3e-3,
        warmup_steps=10,
        decay="linear",
        beta2=0.98,
        rank=16,
        targets=("all-linear", "lm_head"),
        recompute=False,
        save_every=0,
    ),
    rl=RlOptions(
        steps=150,
        prompts=8,
        samples=16,
        temperature=1.5,
        learning_rate=1e-3,
        warmup_steps=5,
        decay="linear",
        beta2=0.98,
        recompute=False,
        save_every=0,
    ),
)

FULL = replace(
    QUICK,
    length=128,
    difficulty=2,
    pretraining=replace(QUICK.pretraining, steps=2000),
    random_episodes=4000,
    rl=replace(QUICK.rl, steps=400),
)
