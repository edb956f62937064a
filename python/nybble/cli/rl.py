"""The rl command."""

import nybble
from nybble import RlOptions
from nybble.cli.flags import Env, Json, Loading, Name, RunFolder, with_option_flags
from nybble.cli.output import note, training
from nybble.platformer import Platformer


@with_option_flags()
def rl(
    name: Name,
    env: Env,
    out: RunFolder,
    *,
    task: Platformer,
    options: RlOptions,
    loading: Loading,
    as_json: Json = False,
) -> None:
    """Train a LoRA adapter on an environment with GRPO."""
    model = loading.load(name)
    with training("GRPO", as_json) as on_step:
        nybble.rl(model, task, out, options, on_step=on_step)
    note(f"The adapter is in {out / 'adapter'}")
