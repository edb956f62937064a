"""Jobs of several ranks. Rank 0 runs the program, and the others repeat its calls of the engine."""

from nybble.ranks.calls import on_ranks
from nybble.ranks.parallel import FLAGS, Parallel

__all__ = ["FLAGS", "Parallel", "on_ranks"]
