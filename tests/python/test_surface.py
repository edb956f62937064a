"""What surface.txt lists has been released, and so must keep working. Anything may be added.

For a release, `python tests/python/test_surface.py` rewrites the listing. Its diff may only add.
"""

import inspect
import re
import textwrap
from itertools import takewhile
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
from typer.main import get_command

import nybble
from nybble.cli.commands import app
from nybble.serve.app import make_app

LISTING = Path(__file__).with_name("surface.txt")
METHODS = {
    "Model": "generate prompt_tokens saturation score use_adapter with_adapter",
    "Learner": "forward_backward policy_step sample save step",
    "Environment": "reset step",
    "Game": "messages metrics step",
    "Task": "game",
}
NEVER_CALLED = {"Environment", "Error", "Game", "Task"}
INTERNAL = {"flags", "playing", "measures", "subject"}


def parameters(function):
    """Those by position, a star, and those by keyword. One that may be left out ends in =."""
    by_position, by_keyword = [], []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind == parameter.VAR_KEYWORD:
            by_keyword.append(f"**{name}=")
        elif parameter.kind != parameter.VAR_POSITIONAL and name not in INTERNAL:
            words = by_keyword if parameter.kind == parameter.KEYWORD_ONLY else by_position
            words.append(name if parameter.default is parameter.empty else f"{name}=")
    return [*by_position, "*", *by_keyword]


def python_surface(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if isinstance(value, ModuleType):
            yield from python_surface(value)
        else:
            takes_arguments = callable(value) and name not in NEVER_CALLED
            yield path, parameters(value) if takes_arguments else ["*"]
        for method in METHODS.get(name, "").split():
            yield f"{path}.{method}", parameters(getattr(value, method))


def command_surface():
    for name, command in get_command(app).commands.items():
        by_position, flags = [], []
        for parameter in command.params:
            first, *others = [*parameter.opts, *parameter.secondary_opts]
            words = flags if first.startswith("-") else by_position
            words += [first if parameter.required else f"{first}=", *(f"{o}=" for o in others)]
        yield f"nybble {name}", [*by_position, "*", *flags]


def route_surface():
    server = SimpleNamespace(options=nybble.serve.ServeOptions())
    for route in make_app(server).router.routes():
        if route.method != "HEAD" and route.resource.canonical != "/{name}":  # only refuses
            yield f"{route.method} {route.resource.canonical}", ["*"]


def surface():
    return dict([*python_surface(nybble), *command_surface(), *route_surface()])


def breaks(released, current):
    """The ways in which a use of the released words could fail with the current ones."""

    def by_position(words):
        return [word.rstrip("=") for word in takewhile(lambda word: word != "*", words)]

    faults = [f"{word} is gone" for word in released if not {word, f"{word}="} & set(current)]
    faults += [f"{w} is now required" for w in current if w[-1] != "=" and w not in released]
    if by_position(current)[: len(by_position(released))] != by_position(released):
        faults.append("the order has changed")
    return faults


def test_all_that_was_released_is_still_there():
    entries = (entry.partition(":") for entry in re.split(r"\n(?=\S)", LISTING.read_text()))
    released = {name: words.split() for name, _, words in entries}
    current = surface()
    assert released.keys() - current.keys() == set()
    faults = {name: breaks(words, current[name]) for name, words in released.items()}
    assert {name: found for name, found in faults.items() if found} == {}


@pytest.mark.parametrize(
    ("current", "fault"),
    [
        ("a= b= c= * d= e=", None),
        ("a b= *", "d= is gone"),
        ("a b= * d= e", "e is now required"),
        ("a b * d=", "b is now required"),
        ("a c= b= * d=", "the order has changed"),
        ("a * b= d=", "the order has changed"),
    ],
)
def test_a_break_is_told_from_an_addition(current, fault):
    faults = breaks(["a", "b=", "*", "d="], current.split())
    assert fault in faults if fault else faults == []


if __name__ == "__main__":
    lines = (f"{name}: {' '.join(words)}" for name, words in surface().items())
    wrapper = textwrap.TextWrapper(100, subsequent_indent="    ", break_on_hyphens=False)
    LISTING.write_text("".join(wrapper.fill(line) + "\n" for line in lines))
