"""Chat templates, in a sandbox with the settings and functions that transformers gives them."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nybble._core import Error
from nybble.text.messages import Message


class _GenerationTag(Extension):
    """Renders what {% generation %} encloses. Masks do not rely on it: few templates have it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


_FUNCTIONS: dict[str, Callable[[str], str]] = {
    "raise_exception": _refuse,
    "strftime_now": lambda pattern: datetime.now().strftime(pattern),
}


class Template:
    def __init__(self, source: str, special_tokens: Mapping[str, str], place: str) -> None:
        if not source.strip():
            raise Error(f"{place} is empty")
        self.source = source
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
        )
        sandbox.filters["tojson"] = _to_json
        defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
        sandbox.globals.update({**_FUNCTIONS, **special_tokens, **defaults})
        try:
            self._template = sandbox.from_string(source)
        except TemplateSyntaxError as error:
            raise Error(f"{place}:{error.lineno}: not valid Jinja: {error.message}") from error

    def render(self, messages: Sequence[Message], **variables: object) -> str:
        try:
            return self._template.render(messages=messages, **variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Error(f"the chat template refused the messages: {error}") from error
