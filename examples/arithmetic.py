"""A reward with TRL's signature: nybble rl MODEL --env examples/arithmetic.py --out DIR

The prompts are made here; --data and --eval-data would replace them.
"""

import random
import re
from itertools import combinations_with_replacement

reply_tokens = 12
system = "Answer briefly."


def correct(completions: list[str], answer: list[int], **columns: object) -> list[float]:
    """1 for a reply whose last number is the answer. Each column of the data comes as a list."""
    numbers = [re.findall(r"\d+", completion)[-1:] for completion in completions]
    return [float(last == [str(right)]) for last, right in zip(numbers, answer, strict=True)]


def _sums(pairs: list[tuple[int, int]]) -> list[dict[str, object]]:
    return [{"prompt": f"What is {a} + {b}?", "answer": a + b} for a, b in pairs]


# A pair occurs in one order only, so that no held-out sum is a training sum turned round.
_random = random.Random(0)
_pairs = [
    (a, b) if _random.random() < 0.5 else (b, a)
    for a, b in combinations_with_replacement(range(1, 50), 2)
]
_random.shuffle(_pairs)
eval_data, data = _sums(_pairs[:200]), _sums(_pairs[200:])
