"""A multi-turn environment: nybble rl MODEL --env examples/guess_the_number.py --out DIR"""

import random
import re

reply_tokens = 8
max_turns = 4


class Guessing:
    """One episode. The model sees the whole conversation each turn."""

    def reset(self, *, seed: int) -> str:
        self._secret = random.Random(seed).randint(1, 9)
        self._guesses = 0
        return "Guess my number, from 1 to 9."

    def step(self, reply: str) -> tuple[str, float, bool]:
        """What the model sees next, this turn's reward, and whether the episode is over."""
        self._guesses += 1
        digit = re.search("[1-9]", reply)
        if digit is None:
            return "Answer with one digit.", 0.0, False
        if int(digit[0]) == self._secret:
            return "Right.", 1 / self._guesses, True
        return "Higher." if int(digit[0]) < self._secret else "Lower.", 0.0, False
