"""A reward of one reply at a time, for --data examples/tickets.jsonl."""

reply_tokens = 4


def correct(completion: str, answer: str) -> bool:
    """`answer` is a column of the data."""
    return completion.strip() == answer
