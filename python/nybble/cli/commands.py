"""The list of commands. Each has a file that parses its flags and calls the library."""

from typing import Annotated

import typer
from typer import Option

import nybble
from nybble.cli.bench import bench
from nybble.cli.demo import demo
from nybble.cli.demonstrate import demonstrate
from nybble.cli.distill import distill
from nybble.cli.evaluate import evaluate
from nybble.cli.generate import generate
from nybble.cli.inspect import inspect
from nybble.cli.merge import merge
from nybble.cli.output import write
from nybble.cli.prune import prune
from nybble.cli.quantize import quantize
from nybble.cli.rl import rl
from nybble.cli.score import score
from nybble.cli.serve import ServeCommand, serve
from nybble.cli.sft import sft
from nybble.cli.verify import verify

app = typer.Typer(
    help="Compress, post-train and run 4-bit mixture-of-experts models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.command()(demo)
app.command()(inspect)
app.command()(verify)
app.command()(quantize)
app.command()(prune)
app.command()(distill)
app.command()(merge)
app.command()(generate)
app.command()(score)
app.command()(sft)
app.command()(rl)
app.command()(demonstrate)
app.command(cls=ServeCommand)(serve)
app.command("eval")(evaluate)
app.command()(bench)


def _show_version(asked: bool) -> None:
    if asked:
        write(f"nybble {nybble.__version__}\n")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass
