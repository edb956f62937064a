"""The demo command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from nybble.cli.flags import Json, Loading, Seed, with_option_flags
from nybble.cli.output import show, training
from nybble.demo import demo as run_demo
from nybble.placement import SWEEP_FLAGS
from nybble.ranks import FLAGS as RANK_FLAGS


@with_option_flags(
    without=("adapter", "latent_norm_eps", "weight_memory", *SWEEP_FLAGS, *RANK_FLAGS)
)
def demo(
    *,
    out: Annotated[Path | None, Option(metavar="DIR", help="By default nybble-demo.")] = None,
    full: Annotated[
        bool, Option("--full", help="Also prune, distill and draft, on harder levels.")
    ] = False,
    loading: Loading,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Pretrain a tiny model, quantize it, and teach it the platformer with SFT and GRPO."""
    summary = run_demo(
        out,
        full=full,
        seed=seed,
        device=loading.device,
        precision=loading.precision,
        threads=loading.threads,
        watch=lambda title: training(title, as_json=False),
    )
    headline = {key: summary[key] for key in ("flag_rate", "logprob_gap", "seconds", "report")}
    if full:
        headline["pruned_kl"] = summary["pruning"]["kl"]
        headline["draft_acceptance"] = summary["drafting"]["stages"]["rl"]["acceptance"]
    show(summary if as_json else headline, as_json)
