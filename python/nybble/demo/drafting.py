"""How many of the prediction layer's drafts the full demo's model accepts."""

from typing import Any

from nybble import _core
from nybble.demo import base
from nybble.games.platformer import Platformer
from nybble.model import Model
from nybble.seeds import evaluation_seeds

_MOST_TOKENS = 16


def measure_drafts(model: Model, task: Platformer, episodes: int, steps: int) -> dict[str, Any]:
    """A move is one token, so the model writes on through what it expects to see after it."""
    turns = base.random_play(task, evaluation_seeds(episodes), seed=0)
    prompts = [model.chat.prompt(base.question(seen)) for seen in sorted({t[0] for t in turns})]
    requests = [
        _core.Request(prompt, max_tokens=_MOST_TOKENS, temperature=0, stop_tokens=[base.END_TOKEN])
        for prompt in prompts
    ]
    plain, drafted = (
        _core.Engine(model.core, draft_steps=count).generate(requests, adapter=model.adapter)
        for count in (0, steps)
    )
    offered, accepted = sum(c.drafted for c in drafted), sum(c.accepted for c in drafted)
    checks = sum(c.verifications for c in drafted)
    return {
        "prompts": len(prompts),
        "drafted": offered,
        "accepted": accepted,
        "acceptance": accepted / max(offered, 1),
        "tokens_per_step": 1 + accepted / max(checks, 1),
        "same_output": [c.tokens for c in plain] == [c.tokens for c in drafted],
    }
