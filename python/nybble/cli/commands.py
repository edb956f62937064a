"""The list of commands. Each parses its flags and calls the library."""

from collections import Counter
from itertools import pairwise
from typing import Annotated, Any, cast

import typer
from typer import Option
from typer.core import TyperGroup

import nybble
from nybble.cli.bench import bench
from nybble.cli.compress import merge, prune, quantize
from nybble.cli.demo import demo
from nybble.cli.demonstrate import demonstrate
from nybble.cli.distill import distill
from nybble.cli.evaluate import evaluate
from nybble.cli.generate import generate
from nybble.cli.inspect import inspect
from nybble.cli.output import write
from nybble.cli.plan import plan
from nybble.cli.rl import rl
from nybble.cli.score import score
from nybble.cli.serve import ServeCommand, serve
from nybble.cli.sft import sft
from nybble.cli.verify import verify
from nybble.ranks.seats import Launch


class _Commands(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:  # noqa: ANN401 (typer's own)
        """Refuses what would pass unnoticed.

        The last of a repeated flag wins, which for data would drop a file. An empty path, as an
        unset variable gives, would be the working directory.
        """
        name, command, rest = super().resolve_command(ctx, args)
        given = Counter(argument.partition("=")[0] for argument in rest)
        for parameter in command.params if command else ():
            flag = parameter.opts[0]
            if flag.endswith("-data") and given[flag] > 1 and not parameter.multiple:
                raise nybble.Error(
                    f"{name} takes {flag} once; a pattern such as 'part-*' names several files"
                )
            empty = f"{flag}=" in rest or (flag, "") in pairwise(rest)
            if empty and (parameter.metavar in ("FILE", "DIR", "MODEL") or flag == "--adapter"):
                raise nybble.Error(f"{flag} is empty")
        return name, command, rest


app = typer.Typer(
    cls=_Commands,
    help="Compress, post-train and run 4-bit mixture-of-experts models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for _command in (demo, inspect, verify, plan, quantize, prune, distill, merge):
    app.command()(_command)
for _command in (generate, score, sft, rl, demonstrate):
    app.command()(_command)
app.command(cls=ServeCommand)(serve)
app.command("eval")(evaluate)
app.command()(bench)


def _show_version(asked: bool) -> None:
    if asked:
        write(f"nybble {nybble.__version__}\n")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    if (launch := Launch.of_this_process()) and launch.rank > 0:
        commands = cast("TyperGroup", context.command).commands
        if all(flag.name != "nnodes" for flag in commands[str(context.invoked_subcommand)].params):
            raise typer.Exit  # This command has work for only one rank.
