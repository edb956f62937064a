"""Text and conversations to tokens, and which of those tokens a model should learn."""

import json
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, cast

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from nybble._core import Error
from nybble.decoding import read_text
from nybble.files import read_object
from nybble.text.messages import Message, clean_messages, clean_tools
from nybble.text.template import Template
from nybble.text.turns import Turn, Turns, has_thought

_LONGEST_CACHED = 4096  # characters of a conversation as JSON
_LONGEST_TEXT = 2**26  # characters; the tokenizer takes about 100 bytes for each
_OWN_VARIABLES = {"messages", "add_generation_prompt", "self"}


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
            older = any((folder / name).exists() for name in ("tokenizer.model", "vocab.json"))
            raise Error(
                f'{folder} has no tokenizer.json, so it takes only "input_ids", not text'
                + ". Loading its tokenizer in transformers and saving it writes one" * older
            )
        text = read_text(file)
        try:
            self.tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # tokenizers raises nothing more specific.
            raise Error(f"{file}: not a tokenizer: {error}") from error
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()

        config = read_object(folder / "tokenizer_config.json")
        special = _special_tokens(read_object(folder / "special_tokens_map.json"))
        special |= _special_tokens(config)
        self.eos = self.token_id(special.get("eos_token", ""))
        self._folder = folder
        self._templates = {
            name: Template(source, special, place)
            for name, (place, source) in _sources(folder, config).items()
        }
        self._turns = Turns(self.render)
        # The samples of a group, and games in the same state, ask for the same prompt.
        self._cached_prompt = lru_cache(maxsize=4096)(self._prompt)

    @property
    def has_template(self) -> bool:
        return "default" in self._templates

    def template_holds(self, text: str) -> bool:
        return any(text in template.source for template in self._templates.values())

    def token_id(self, token: str) -> int | None:
        found: int | None = self.tokenizer.token_to_id(token)
        return found

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """`special` adds what the tokenizer puts around plain text, such as a start token."""
        if len(text) > _LONGEST_TEXT:
            raise Error(f"a text may have {_LONGEST_TEXT:,} characters: divide it among rows")
        try:
            return list(self.tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids)
        except (TypeError, UnicodeError) as error:
            raise Error("the text is not valid Unicode") from error

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def stream(self) -> Callable[[int], str]:
        """A function from each token in turn to the text that it completes."""
        stream = DecodeStream(skip_special_tokens=True)
        tokens: list[int] = []
        given = 0

        def step(token: int) -> str:
            nonlocal stream, given
            tokens.append(token)
            try:
                text: str = stream.step(self.tokenizer, token) or ""
            except Exception:  # With byte fallback, a stray byte alters text that was given.
                text = self.decode(tokens)[given:]
                stream = DecodeStream(skip_special_tokens=True)
                stream.step(self.tokenizer, token)
            given += len(text)
            return text

        return step

    def render(self, messages: Sequence[Message], **variables: object) -> str:
        """What transformers' apply_chat_template gives."""
        if not self.has_template:
            raise Error(f"{self._folder} has no chat template, so it cannot take messages")
        for_tools = variables.get("tools") is not None and "tool_use" in self._templates
        return self._templates["tool_use" if for_tools else "default"].render(messages, **variables)

    def prompt(
        self,
        messages: Sequence[Message],
        /,
        *,
        thinking: bool | None = False,
        tools: object = None,
        **variables: object,
    ) -> tuple[int, ...]:
        """The tokens after which the model writes its reply.

        `thinking` None leaves the choice to the template, which also gets `variables`.
        """
        thinking = cast("bool | None", variables.pop("enable_thinking", thinking))
        try:
            key = json.dumps([messages, thinking, tools, variables])
        except (TypeError, ValueError, RecursionError) as error:
            raise Error(f"messages must be made of JSON's types: {error}") from error
        return self._cached_prompt(key) if len(key) <= _LONGEST_CACHED else self._prompt(key)

    def _prompt(self, key: str) -> tuple[int, ...]:
        messages, thinking, tools, variables = json.loads(key)
        return tuple(self.encode(self.prompt_text(messages, thinking, tools, variables)))

    def prompt_text(
        self, messages: object, thinking: bool | None, tools: object, variables: dict[str, object]
    ) -> str:
        if taken := _OWN_VARIABLES & variables.keys():
            raise Error(f"the template's variable {min(taken)} cannot be set")
        tools = clean_tools(tools)
        fitted = self._turns.fitted(clean_messages(messages), tools)
        return self._turns.prompt(fitted, thinking=thinking, tools=tools, variables=variables)

    def after_reply(self, messages: Sequence[Message], *, thinking: bool) -> list[int]:
        """The tokens from the end of a reply's text, through `messages`, to the next reply."""
        return self.encode(self._turns.between_replies(clean_messages(messages), thinking=thinking))

    def last_reply(self, messages: Sequence[Message], *, tools: object = None) -> str:
        """The last message as the model would write it with thinking on, without its end."""
        messages = self._turns.fitted(messages, tools)
        return self._turns.last_turn(messages, thinking=True, tools=tools).reply

    @cached_property
    def turn_ends(self) -> dict[str, int]:
        """The token that ends an assistant's turn, by the role that speaks next.

        Most templates have one such token. GLM's has none: the next role's marker ends the turn.
        """
        ends = dict.fromkeys(("user", "tool"), self.eos) if self.eos is not None else {}
        markers = self.tokenizer.get_added_tokens_decoder()
        for role in ("user", "tool"):
            try:
                text = self._turns.after_reply(role)
            except Error:
                continue  # No template, or one without this role.
            after = self.encode(text.lstrip())
            if after and after[0] in markers:
                ends[role] = after[0]
        return ends

    def samples(
        self, messages: Sequence[Message], *, tools: object = None, limit: int | None = None
    ) -> list[Sample]:
        """Trains each assistant's turn whose weight is not 0, after its generation prompt.

        Turns share a sample while each prompt continues the tokens before it. A template that
        rewrites history (by dropping earlier reasoning, say) starts a new sample there. Once the
        history alone is past `limit` tokens, only the last turn is added, to give the length.
        """
        messages = self._turns.fitted(messages, tools)
        thinking = any(map(has_thought, messages))
        samples: list[Sample] = []
        replies = [
            n for n, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight") != 0
        ]
        encode_part, is_full = cache(self.encode), False
        for index in replies:
            if is_full and index != replies[-1]:
                continue
            turn = self._turns.last_turn(messages[: index + 1], thinking=thinking, tools=tools)
            prompt, reply = self._encode_turn(turn, encode_part)
            # After a user's message, a template has dropped all the reasoning that it will.
            is_full = len(prompt) > (limit or len(prompt)) and messages[index - 1]["role"] == "user"
            if not turn.closed:
                reply.append(self._end_of_turn(messages, index))
            if not samples or prompt[: len(samples[-1].tokens)] != samples[-1].tokens:
                samples.append(Sample())
            samples[-1].extend(prompt[len(samples[-1].tokens) :], trained=False)
            samples[-1].extend(reply, trained=True)
        return samples

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        """The tokens at which the tokenizer cuts a text first, if none affects its neighbours."""
        added = [t for t in self.tokenizer.get_added_tokens_decoder().values() if not t.normalized]
        plain = not any(token.lstrip or token.rstrip or token.single_word for token in added)
        names = sorted((token.content for token in added if plain), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, names)) or "(?!)")

    def _encode_turn(
        self, turn: Turn, encode_part: Callable[[str], list[int]]
    ) -> tuple[list[int], list[int]]:
        """The prompt keeps its own tokens, even where the reply would merge with its last."""

        def encode(text: str) -> list[int]:  # By parts, since the next turn repeats most of them.
            cuts = [0, *(marker.start() for marker in self._markers.finditer(text)), len(text)]
            return list(chain.from_iterable(encode_part(text[a:b]) for a, b in pairwise(cuts)))

        prompt, whole = encode(turn.prompt), encode(turn.prompt + turn.reply)
        merged = whole[: len(prompt)] != prompt
        return prompt, self.encode(turn.reply) if merged else whole[len(prompt) :]

    def _end_of_turn(self, messages: Sequence[Message], index: int) -> int:
        if index + 1 < len(messages):
            calls = messages[index + 1]["role"] == "tool"
        else:
            calls = "tool_calls" in messages[index]
        end = self.turn_ends.get("tool" if calls else "user", self.turn_ends.get("user"))
        if end is None:
            raise Error("neither the chat template nor an eos_token says what ends a turn")
        return end


def checked_tokens(tokens: object, vocabulary: int, what: str) -> list[int]:
    """Token ids of any integer type as a list, or an error that names `what`."""
    if not isinstance(tokens, Iterable):
        raise Error(f"{what} must be a list of token ids")
    ids = []
    for token in tokens:
        whole = hasattr(token, "__index__") and not isinstance(token, bool)
        ids.append(operator.index(token) if whole else -1)
        if not 0 <= ids[-1] < vocabulary:
            raise Error(f"{what} holds {token!r:.40}; token ids run from 0 to {vocabulary - 1}")
    return ids


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    named = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: value for name, value in named.items() if isinstance(value, str)}


def _sources(folder: Path, config: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """Each template's place and text, by name: from Jinja files, or else from the tokenizer's
    configuration, or else from the file that transformers' older processors wrote."""
    files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: (str(file), read_text(file)) for name, file in files.items()}
    place = folder / "tokenizer_config.json"
    if not config.get("chat_template"):
        place = folder / "chat_template.json"
        config = read_object(place)
    source = config.get("chat_template") or {}
    if isinstance(source, list) and all(isinstance(entry, dict) for entry in source):
        source = {str(entry.get("name")): entry.get("template") for entry in source}
    named = source if isinstance(source, dict) else {"default": source}
    if not all(isinstance(text, str) for text in named.values()):
        raise Error(f"{place}: a chat_template must be a string")
    return {name: (f"{place}: chat_template", text) for name, text in named.items()}
