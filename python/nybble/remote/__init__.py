"""Reinforcement learning on several machines: rollout servers, and placing a job with Ray."""

PLACED = "NYBBLE_PLACED"  # tells a trainer on a cluster, in JSON, what has been placed for it
