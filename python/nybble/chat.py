"""Text and conversations to tokens, and which of those tokens a model should learn."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from nybble._core import Error
from nybble.files import read_object, read_text
from nybble.template import Message, Template

THINKING_END = "</think>"
_PROBE = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "MARK"}]


@dataclass
class Sample:
    """Tokens, and for each one whether it is a target."""

    tokens: list[int] = field(default_factory=list)
    trained: list[bool] = field(default_factory=list)

    def extend(self, tokens: Sequence[int], *, trained: bool) -> None:
        self.tokens += tokens
        self.trained += [trained] * len(tokens)


class Chat:
    """A checkpoint's tokenizer and chat template."""

    def __init__(self, folder: Path) -> None:
        file = folder / "tokenizer.json"
        if not file.exists():
            raise Error(f'{folder} has no tokenizer.json, so it takes only "input_ids", not text')
        try:
            self._tokenizer = Tokenizer.from_str(read_text(file))
        except Exception as error:  # tokenizers raises nothing more specific.
            raise Error(f"{file}: not a tokenizer: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

        config = read_object(folder / "tokenizer_config.json")
        special = _special_tokens(read_object(folder / "special_tokens_map.json"))
        special |= _special_tokens(config)
        self.eos = self.token_id(special.get("eos_token", ""))
        self._folder = folder
        self._templates = {
            name: Template(source, special) for name, source in _sources(folder, config).items()
        }
        # The samples of a group, and games in the same state, ask for the same prompt.
        self._cached_prompt = lru_cache(maxsize=4096)(self._prompt)

    @property
    def has_template(self) -> bool:
        return "default" in self._templates

    def token_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """`special` adds what the tokenizer puts around plain text, such as a start token."""
        try:
            return list(
                self._tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids
            )
        except (TypeError, UnicodeError) as error:
            raise Error("the text is not valid Unicode") from error

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def stream(self) -> Callable[[int], str]:
        """A function from each token in turn to the text that it completes."""
        stream = DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self._tokenizer, token) or ""

    def render(self, messages: Sequence[Message], **variables: object) -> str:
        """What transformers' apply_chat_template gives."""
        if not self.has_template:
            raise Error(f"{self._folder} has no chat template, so it cannot take messages")
        for_tools = variables.get("tools") is not None and "tool_use" in self._templates
        return self._templates["tool_use" if for_tools else "default"].render(messages, **variables)

    def prompt(self, messages: Sequence[Message], *, thinking: bool = False) -> tuple[int, ...]:
        """The tokens after which the model writes its reply."""
        return self._cached_prompt(json.dumps(messages), thinking)

    def _prompt(self, messages: str, thinking: bool) -> tuple[int, ...]:
        text = self.render(
            json.loads(messages), add_generation_prompt=True, enable_thinking=thinking
        )
        return tuple(self.encode(text))

    @cached_property
    def turn_ends(self) -> dict[str, int]:
        """The token that ends an assistant's turn, by the role that speaks next.

        Most templates have one such token. GLM's has none: the next role's marker ends the turn.
        """
        ends = dict.fromkeys(("user", "tool"), self.eos) if self.eos is not None else {}
        markers = self._tokenizer.get_added_tokens_decoder()
        for role in ("user", "tool"):
            try:
                text = self.render([*_PROBE, {"role": role, "content": "Next"}])
            except Error:
                continue  # No template, or one without this role.
            after = self.encode(text.rpartition("MARK")[2].lstrip())
            if after and after[0] in markers:
                ends[role] = after[0]
        return ends

    @cached_property
    def _closing(self) -> str:
        """What the template writes after the content of a last assistant message."""
        return self.render(_PROBE).rpartition("MARK")[2]

    def samples(
        self, messages: Sequence[Message], *, tools: object = None, first: int = 0
    ) -> list[Sample]:
        """Trains the assistant's turns from message `first` on, each after its generation prompt.

        Turns share a sample while each prompt continues the tokens before it. A template that
        rewrites history (by dropping earlier reasoning, say) starts a new sample there.
        """
        variables = {"tools": tools, "enable_thinking": any(map(_reasons, messages))}
        samples: list[Sample] = []
        for index in range(max(first, 1), len(messages)):
            if messages[index]["role"] != "assistant":
                continue
            prompt, reply = self._turn(messages, index, variables)
            if not samples or prompt[: len(samples[-1].tokens)] != samples[-1].tokens:
                samples.append(Sample())
            samples[-1].extend(prompt[len(samples[-1].tokens) :], trained=False)
            samples[-1].extend(reply, trained=True)
        return samples

    def _turn(
        self, messages: Sequence[Message], index: int, variables: dict[str, object]
    ) -> tuple[list[int], list[int]]:
        """The prompt of the assistant's message at `index`, and the tokens it should sample."""
        message = messages[index]
        before = self.render(messages[:index], add_generation_prompt=True, **variables)
        after = self.render(messages[: index + 1], **variables)
        if after.startswith(before):
            text = after[len(before) :].removesuffix(self._closing)
        elif isinstance(message["content"], str) and message.keys() <= {"role", "content"}:
            # Such templates open a thinking block in the prompt and leave it out of history.
            opened = before.rstrip().endswith("<think>")
            text = message["content"].removeprefix("<think>" if opened else "").lstrip("\n")
        else:
            raise Error("the chat template does not write this reply after its own prompt")

        prompt, whole = self.encode(before), self.encode(before + text)
        reply = whole[len(prompt) :] if whole[: len(prompt)] == prompt else self.encode(text)
        if self._closing and text and after.endswith(text):
            return prompt, reply  # Closed in some other way, as Llama's built-in tool calls are.
        following = messages[index + 1]["role"] if index + 1 < len(messages) else None
        calls = following == "tool" or (following is None and message.get("tool_calls"))
        end = self.turn_ends.get("tool" if calls else "user", self.turn_ends.get("user"))
        if end is None:
            raise Error("neither the chat template nor an eos_token says what ends a turn")
        return prompt, [*reply, end]


def _reasons(message: Message) -> bool:
    content = message.get("content")
    inline = isinstance(content, str) and THINKING_END in content
    return message["role"] == "assistant" and (inline or bool(message.get("reasoning_content")))


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    named = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: value for name, value in named.items() if isinstance(value, str)}


def _sources(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """Templates by name. The file takes precedence over the tokenizer's configuration."""
    file = folder / "chat_template.jinja"
    source = read_text(file) if file.exists() else config.get("chat_template")
    if isinstance(source, list):
        return {entry["name"]: entry["template"] for entry in source}
    return {"default": source} if source else {}
