"""The manual's links, paths and flags exist."""

import re

import typer
from tiny import ROOT

from nybble.cli.commands import app
from nybble.cli.sglang_flags import translate

PAGES = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md"), *(ROOT / "examples").rglob("*.md")]
CODE = ("src", "bindings", "python", "bench", "examples", "tests", "scripts", "cmake")
BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
COMMANDS = typer.main.get_command(app).commands


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def resolves(folder, link):
    path, _, anchor = link.partition("#")
    return (folder / path).exists() and (not anchor or anchor in anchors(folder / path))


def snippets(page):
    """Each line of the page's blocks, and each span of code in its text, with commands in full."""
    for block in BLOCK.findall(page.read_text()):
        yield from block.replace("\\\n", " ").splitlines()
    for span in re.findall(r"`([^`]+)`", prose(page)):
        yield f"nybble {span}" if span.partition(" ")[0] in COMMANDS else span


def takes(command, flag):
    flags = [flag]
    if command == "serve":
        flags = [word.partition("=")[0] for word in translate([flag, "1"])[0] if word != "1"]
    known = {name for p in COMMANDS[command].params for name in (*p.opts, *p.secondary_opts)}
    return set(flags) <= {*known, "--help"}


def test_links_resolve():
    links = [
        (page, page.name + link if link.startswith("#") else link)
        for page in PAGES
        for link in re.findall(r"\]\(([^)]+)\)", prose(page))
        if "://" not in link
    ]
    assert links
    assert [(page.name, link) for page, link in links if not resolves(page.parent, link)] == []


def test_pages_that_the_code_names_exist():
    links = [
        (file.name, link)
        for folder in CODE
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".h", ".cpp", ".cuh", ".cu", ".py", ".pyi", ".toml", ".sh", ".cmake")
        for link in re.findall(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text())
    ]
    assert links
    assert [(name, link) for name, link in links if not resolves(ROOT, link)] == []


def test_files_that_the_pages_name_exist():
    pattern = re.compile(rf"(?<![\w/.-])(?:{'|'.join(CODE)})/[\w/.-]+")
    paths = [
        (page.name, path)
        for page in PAGES
        for snippet in snippets(page)
        for path in pattern.findall(snippet)
    ]
    assert paths
    assert [(name, path) for name, path in paths if not (ROOT / path).exists()] == []


def test_commands_take_the_flags_that_they_are_shown_with():
    pattern = re.compile(r"(?:^|\s)nybble ([a-z]+)(?: ([^#]*))?$")
    shown = [
        (page.name, *found.groups(""))
        for page in PAGES
        for snippet in snippets(page)
        if (found := pattern.search(re.sub(r'"[^"]*"|\s+#.*', "", snippet)))
    ]
    assert {command for _, command, _ in shown} == set(COMMANDS)
    wrong = [
        (name, command, flag)
        for name, command, rest in shown
        for flag in FLAG.findall(rest)
        if not takes(command, flag)
    ]
    assert wrong == []


def test_flags_that_the_reference_describes_exist():
    flags = {
        flag
        for page in (ROOT / "docs" / "reference").glob("*.md")
        for snippet in snippets(page)
        if snippet.startswith("--")
        for flag in FLAG.findall(snippet)
    }
    assert flags
    assert {flag for flag in flags if not any(takes(name, flag) for name in COMMANDS)} == set()
