"""Prompts and replies as text, in a template that was written only to show finished history.

Templates leave out, without a word, whatever they have no form for. What each one does is found
by rendering probes, so that no model is known by name.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from nybble._core import Error
from nybble.text.messages import Message, is_text_part

THINKING_START, THINKING_END = "<think>", "</think>"

Messages = Sequence[Message]

_MARK = "NYBBLE_MARK"
_QUESTION = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": _MARK}
_USUAL_ROLES = {"developer": "system", "ipython": "tool"}
_MOST_MENDS = 512  # to remember, and messages in one: a server's clients choose the roles
_MOST_KINDS = 16  # of parts to probe in a conversation, for the same reason


@dataclass(frozen=True)
class Turn:
    prompt: str
    reply: str
    closed: bool  # the reply ends with an end marker of its own, as Llama's built-in calls do


class Turns:
    def __init__(self, render: Callable[..., str]) -> None:
        self._render = render
        self._mends: dict[tuple[str, ...], Callable[[Messages], Messages]] = {}

    def fitted(self, messages: Messages, tools: object = None) -> Messages:
        """The conversation in a form that the template writes whole, or else an error."""
        roles = tuple(message["role"] for message in messages)
        if (mend := self._mends.get(roles)) is None:
            mend = self._find_mend(messages, tools)
            if len(self._mends) < _MOST_MENDS and len(roles) <= _MOST_MENDS:
                self._mends[roles] = mend
        messages = mend(messages)
        if tools or any("tool_calls" in message for message in messages):
            self._require_tool_support(messages, tools)
        self._require_part_support(messages, tools)
        return messages

    def prompt(
        self,
        messages: Messages,
        *,
        thinking: bool | None,
        tools: object = None,
        variables: Mapping[str, object] | None = None,
    ) -> str:
        choice = {} if thinking is None else {"enable_thinking": thinking}
        text = self._render(
            messages, add_generation_prompt=True, tools=tools, **choice, **(variables or {})
        )
        return text + self._no_thought if _opens_thinking(text) and thinking is False else text

    def last_turn(self, messages: Messages, *, thinking: bool, tools: object = None) -> Turn:
        """The last message as the model should write it, and the prompt that it follows."""
        *earlier, message = messages
        prompt = self.prompt(earlier, thinking=thinking, tools=tools)
        whole = self._render(messages, enable_thinking=thinking, tools=tools)
        thought, answer = _split_thought(message)
        if whole.startswith(prompt):
            reply = whole[len(prompt) :].removesuffix(self._closing)
            closed = bool(reply) and not whole.endswith(self._closing)
            reasoning = thought.rpartition(THINKING_END)[0].strip()
            if not thought or reply.count(reasoning) > str(answer).count(reasoning):
                return Turn(prompt, reply, closed)
        elif isinstance(answer, str) and "tool_calls" not in message:
            reply, closed = answer, False
        else:
            raise Error("the chat template does not write this reply after its own prompt")

        # The template leaves thinking out of history, or has no form for it.
        if _opens_thinking(prompt):
            return Turn(prompt, (thought or self._no_thought) + reply, closed)
        return Turn(prompt, f"{THINKING_START}\n{thought}{reply}" if thought else reply, closed)

    def after_reply(self, role: str) -> str:
        """What follows a reply's content when `role` speaks next."""
        messages = [_QUESTION, _ANSWER, {"role": role, "content": "Next"}]
        return self._render(messages).rpartition(_MARK)[2]

    def between_replies(self, messages: Messages, *, thinking: bool) -> str:
        """What follows a reply's content, through `messages`, up to the next reply."""
        whole = self.fitted([_QUESTION, _ANSWER, *messages])
        return self.prompt(whole, thinking=thinking).partition(_MARK)[2]

    @cached_property
    def _closing(self) -> str:
        """What follows the content of a reply that is the last message."""
        return self._render([_QUESTION, _ANSWER]).rpartition(_MARK)[2]

    @cached_property
    def _no_thought(self) -> str:
        """What closes, empty, the thinking that a prompt has opened."""
        prompt = self._render([_QUESTION], add_generation_prompt=True)
        whole = self._render([_QUESTION, _ANSWER])
        own = whole[len(prompt) :].partition(_MARK)[0] if whole.startswith(prompt) else ""
        return own if THINKING_END in own else f"\n{THINKING_END}\n\n"

    def _find_mend(self, messages: Messages, tools: object) -> Callable[[Messages], Messages]:
        errors = []
        for mend in (_unchanged, _with_usual_roles, _without_system):
            try:
                self._require_every_message(mend(messages), tools)
                return mend
            except Error as error:
                errors.append(error)
        raise errors[0]

    def _require_every_message(self, messages: Messages, tools: object) -> None:
        while messages and messages[-1]["role"] == "assistant":
            messages = messages[:-1]  # Some templates write the system message only in a prompt.
        marked = [
            message if message["role"] == "assistant" else {**message, "content": f"{_MARK}{n}."}
            for n, message in enumerate(messages)
        ]
        text = self._render(marked, add_generation_prompt=True, tools=tools)
        found = set(re.findall(rf"{_MARK}(\d+)\.", text))
        for n, message in enumerate(messages):
            if message["role"] != "assistant" and str(n) not in found:
                raise Error(f'the chat template leaves out message {n + 1}, of "{message["role"]}"')

    def _require_part_support(self, messages: Messages, tools: object) -> None:
        """A template drops the parts that it does not know, or writes them as Python would."""
        listed = [message for message in messages if isinstance(message["content"], list)]
        kinds = {_kind(m, p): p for m in listed for p in m["content"] if not is_text_part(p)}
        if not kinds:
            return
        whole = self._render(messages, tools=tools)
        garbled = str(listed[0]["content"]) in whole
        for kind, part in islice(kinds.items(), _MOST_KINDS):
            if garbled or not self._changes(whole, [_without(kind, m) for m in messages], tools):
                raise Error(
                    f'the chat template has no form for this part of "content": {part!r:.80}'
                )

    def _require_tool_support(self, messages: Messages, tools: object) -> None:
        whole = self._render(messages, tools=tools)
        bare = [{k: v for k, v in message.items() if k != "tool_calls"} for message in messages]
        if bare != list(messages) and not self._changes(whole, bare, tools):
            raise Error('the chat template leaves out "tool_calls": write them in "content"')
        if tools and not self._changes(whole, messages, None):
            raise Error('the chat template leaves out "tools": describe them in a message')

    def _changes(self, whole: str, messages: Messages, tools: object) -> bool:
        try:
            return self._render(messages, tools=tools) != whole
        except Error:
            return True


def has_thought(message: Message) -> bool:
    return message["role"] == "assistant" and bool(_split_thought(message)[0])


def _split_thought(message: Message) -> tuple[str, object]:
    """A reply's reasoning, with its closing tag but not its opening one, and the rest."""
    content = message["content"]
    if reasoning := message.get("reasoning_content"):
        return f"{reasoning.strip()}\n{THINKING_END}\n\n", content
    if isinstance(content, str) and THINKING_END in content:
        reasoning, end, answer = content.rpartition(THINKING_END)
        return reasoning.lstrip().removeprefix(THINKING_START).lstrip("\n") + end, answer
    return "", content


def _kind(message: Message, part: object) -> tuple[str, str]:
    return message["role"], str(part.get("type")) if isinstance(part, Mapping) else ""


def _without(kind: tuple[str, str], message: Message) -> Message:
    if not isinstance(message["content"], list):
        return message
    kept = [p for p in message["content"] if is_text_part(p) or _kind(message, p) != kind]
    return {**message, "content": kept or ""}


def _opens_thinking(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINKING_START)


def _unchanged(messages: Messages) -> Messages:
    return messages


def _with_usual_roles(messages: Messages) -> Messages:
    return [{**m, "role": _USUAL_ROLES.get(m["role"], m["role"])} for m in messages]


def _without_system(messages: Messages) -> Messages:
    """With an opening system message joined to the user's message that follows it."""
    messages = _with_usual_roles(messages)
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return messages
    system, user, *rest = messages
    if not isinstance(system["content"], str) or not isinstance(user["content"], str):
        raise Error("the chat template has no system role, so the first two messages must be text")
    return [{**user, "content": f"{system['content']}\n\n{user['content']}"}, *rest]
