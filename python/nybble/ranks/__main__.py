"""Runs a node's ranks, other than the first node's. They learn all else from rank 0."""

import argparse
import signal
import sys

from nybble._core import Error
from nybble.ranks.follower import follow
from nybble.ranks.seats import Seat

parser = argparse.ArgumentParser(prog="python -m nybble.ranks", description=__doc__)
parser.add_argument("--nnodes", type=int, required=True)
parser.add_argument("--node-rank", type=int, required=True)
parser.add_argument("--nccl-init-addr", metavar="HOST:PORT", required=True)
parser.add_argument("--dist-timeout", type=float, metavar="SECONDS", default=Seat.timeout)
parser.add_argument("--place", type=int, default=0, help=argparse.SUPPRESS)
flags = parser.parse_args()
if flags.place > 0:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The process that started it decides.
try:
    follow(
        Seat.at(
            flags.nccl_init_addr, flags.nnodes, flags.node_rank, flags.dist_timeout, flags.place
        )
    )
except Error as error:
    sys.exit(f"Error: {error}")
