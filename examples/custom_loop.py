"""A training loop of your own, from the three primitives: custom_loop.py MODEL OUT

It is REINFORCE with a leave-one-out baseline, and teaches the model to write in capitals.
"""

import sys
from statistics import fmean

import nybble

QUESTIONS = ["Name a colour.", "Name an animal.", "Name a city.", "Name a fruit."]
SAMPLES = 8


def reward(text: str) -> float:
    return sum(letter.isupper() for letter in text) / max(len(text), 1)


def advantages(rewards: list[float]) -> list[float]:
    return [own - (sum(rewards) - own) / (len(rewards) - 1) for own in rewards]


def train(
    model: nybble.Model,
    out: str,
    steps: int = 50,
    learning_rate: float = 1e-4,
    max_tokens: int = 16,
) -> list[float]:
    learner = nybble.Learner(model, nybble.LearnerOptions(rank=8))
    history = []
    for step in range(1, steps + 1):
        groups = learner.sample(QUESTIONS, SAMPLES, seed=step, max_tokens=max_tokens)
        means = []
        for group in groups:
            rewards = [reward(reply.text) for reply in group]
            weights = [advantage / (SAMPLES * len(groups)) for advantage in advantages(rewards)]
            learner.forward_backward(group, weights)
            means.append(fmean(rewards))
        norm = learner.step(learning_rate)
        history.append(fmean(means))
        print(f"step {step}: reward {history[-1]:.3f}, gradient norm {norm:.3g}")
    learner.save(out)
    return history


if __name__ == "__main__":
    train(nybble.Model(sys.argv[1]), sys.argv[2])
