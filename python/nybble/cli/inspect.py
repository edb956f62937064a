"""The inspect command."""

import nybble
from nybble import Error
from nybble.cli.flags import Json, Name
from nybble.cli.output import show


def inspect(name: Name, as_json: Json = False) -> None:
    """Show what a checkpoint holds."""
    report = nybble.inspect(name)
    show(report, as_json)
    if report["problems"]:
        raise Error(f"{name} cannot be loaded: {report['problems'][0]}")
