"""A reward: nybble rl MODEL --env examples/triage.py --data examples/tickets.jsonl --out DIR"""

import re

system = "Which team should take this ticket? Reply with billing, shipping, account or bug."
reply_tokens = 4


def reward(completion: str, answer: str) -> float:
    """1 for naming the right team and no other. `answer` is a column of the data."""
    teams = re.findall("billing|shipping|account|bug", completion.lower())
    return float(teams == [answer])
