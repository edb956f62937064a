"""GRPO on a multi-turn environment of your own: guess_the_number.py MODEL OUT"""

import random
import re
import sys

import nybble

GUESSES = 4


class Guessing:
    """One game. The model sees the whole conversation each turn."""

    def __init__(self, seed: int) -> None:
        self._secret = random.Random(seed).randint(1, 9)
        self._guesses = 0
        self._found = False
        self._messages = [{"role": "user", "content": "Guess my number, from 1 to 9."}]

    def messages(self) -> list[dict[str, str]]:
        return self._messages

    def step(self, reply: str) -> float | None:
        self._guesses += 1
        digit = re.search("[1-9]", reply)
        self._found = digit is not None and int(digit[0]) == self._secret
        if self._found or self._guesses == GUESSES:
            return self._found / self._guesses
        if digit is None:
            hint = "Answer with one digit."
        else:
            hint = "Higher." if int(digit[0]) < self._secret else "Lower."
        self._messages.append({"role": "assistant", "content": reply})
        self._messages.append({"role": "user", "content": hint})
        return None

    def metrics(self) -> dict[str, float]:
        return {"found": self._found}


class GuessTheNumber:
    reply_tokens = 8

    def game(self, seed: int) -> Guessing:
        return Guessing(seed)


def main(name: str, out: str, steps: int = 20) -> None:
    options = nybble.RlOptions(steps=steps, prompts=2)
    nybble.rl(nybble.Model(name), GuessTheNumber(), out, options, on_step=print)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
