"""The rl command."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

import nybble
from nybble import RlOptions
from nybble.cli.flags import Json, Loading, Name, RunFolder, with_option_flags
from nybble.cli.output import note, reserve_standard_output, training
from nybble.cli.placement import Cluster
from nybble.cli.start import check_rl, check_run
from nybble.files import StrPath
from nybble.options import option
from nybble.tasks.registry import BUILT_IN

_ENV_HELP = f"{', '.join(BUILT_IN)}, gym:ID, or a Python file with rewards or an environment."


@dataclass(frozen=True, kw_only=True)
class _TaskFlags:
    """Each task takes some of them, and has its own defaults."""

    data: Path | None = option(None, "Prompts, and columns for rewards.")
    eval_data: Path | None = option(None, "Held-out prompts.")
    system: str | None = option(None, "For prompts that have none.")
    plain: bool | None = option(None, "Leave the chat template out.")
    reply_tokens: int | None = None
    max_turns: int | None = option(None, "Most replies in an episode.")
    level: StrPath | None = None
    length: int | None = None
    difficulty: int | None = None
    history: int | None = None
    rom: Path | None = None
    core: Path | None = None


@with_option_flags(config=True)
def rl(
    name: Name,
    env: Annotated[str, Option(metavar="NAME|FILE.py", help=_ENV_HELP)],
    out: RunFolder,
    *,
    task_flags: _TaskFlags,
    options: RlOptions,
    loading: Loading,
    cluster: Cluster,
    as_json: Json = False,
) -> None:
    """Train a LoRA adapter on rewards or an environment, with GRPO or one of its relatives."""
    load_task = partial(nybble.load_task, env, **asdict(task_flags))
    if as_json:
        reserve_standard_output()
    cluster.submit(name, loading, load_task)
    loading = check_run(out, options.resume, loading)
    task = load_task()
    placed = cluster.join(task, options.env_timeout)
    options = replace(options, rollout_url=(*options.rollout_url, *placed))
    check_rl(name, task.reply_tokens, options, loading)
    model = loading.load(name)
    with training(options.algorithm.upper(), as_json) as on_step:
        nybble.rl(model, task, out, options, on_step=on_step)
    note(f"The adapter is in {out / 'adapter'}, and the report in {out / 'report.html'}")
