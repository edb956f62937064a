"""A chat request's messages as tokens."""

from collections.abc import Mapping
from typing import Any

from nybble.serve.fields import Fields
from nybble.serve.grammar import Thinking
from nybble.serve.server import Server
from nybble.text.chat import Chat
from nybble.text.messages import Message, clean_messages
from nybble.text.turns import THINKING_END, THINKING_START

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def read_prompt(
    server: Server, fields: Fields, tools: list[Any] | None
) -> tuple[list[int], Thinking]:
    """The prompt, and how it leaves the thinking."""
    messages = clean_messages(fields.take("messages"))
    chat = server.model.chat
    if not all(_is_rendered(chat, message) for message in messages):
        fields.refuse("messages", "may hold only text: the model takes no images, audio or files")
    variables = dict(fields.optional("chat_template_kwargs", dict) or {})
    if "tools" in variables:
        fields.refuse("chat_template_kwargs", "cannot set tools")
    switches = [variables.pop(name, None) for name in ("enable_thinking", "thinking")]
    own = fields.inner("thinking")  # as Z.ai's API takes it
    if kind := own.one_of("type", ("enabled", "disabled", ""), ""):
        switches.append(kind == "enabled")
    if (clears := own.optional("clear_thinking", bool)) is not None:
        variables.setdefault("clear_thinking", clears)
    own.finish()
    if (effort := fields.one_of("reasoning_effort", (*_EFFORTS, ""), "")) != "":
        switches.append(effort != "none")
        variables.setdefault("reasoning_effort", effort)
    thinks = next((switch for switch in switches if switch is not None), None)
    if not isinstance(thinks, bool | None):
        fields.refuse("chat_template_kwargs", "needs true or false for enable_thinking")

    continues = fields.flag("continue_final_message")
    if continues and not (len(messages) > 1 and _is_text_reply(messages[-1])):
        fields.refuse("continue_final_message", "needs the assistant's text as last message")
    earlier = messages[:-1] if continues else messages
    prompt = server.encode(chat.prompt_text(earlier, thinks, tools, variables))
    thinking = server.thinking_after(prompt, is_chat=True)
    if continues:
        begun, thinking = _begun(chat, messages, tools, thinking)
        prompt += server.encode(begun)
    return prompt, thinking


def _is_rendered(chat: Chat, message: Message) -> bool:
    """GLM's template tells the model of an image that it cannot see, but skips unknown parts."""

    def is_known(part: object) -> bool:
        if not isinstance(part, Mapping):
            return isinstance(part, str)
        if message["role"] == "tool" and "output" in part:
            return True
        return any(chat.template_holds(f"{quote}{part.get('type')}{quote}") for quote in "'\"")

    content = message["content"]
    if isinstance(content, str):
        return True
    return chat.template_holds("image_url") and all(map(is_known, content))


def _is_text_reply(message: Message) -> bool:
    is_text = isinstance(message["content"], str) and "tool_calls" not in message
    return message["role"] == "assistant" and is_text


def _begun(
    chat: Chat, messages: list[Message], tools: list[Any] | None, thinking: Thinking
) -> tuple[str, Thinking]:
    """The last message as the start of a reply. Its content comes after the thinking's end."""
    content, reasoning = messages[-1]["content"], messages[-1].get("reasoning_content", "")
    if thinking == "closed" or not (content or reasoning):
        return content, thinking
    if content.startswith(THINKING_START) and THINKING_END not in content:
        return content.removeprefix(THINKING_START if thinking == "open" else ""), "open"
    if not content:
        return reasoning if thinking == "open" else f"{THINKING_START}\n{reasoning}", "open"
    reply = chat.last_reply(messages, tools=tools)
    return reply.rstrip() + content[len(content.rstrip()) :], "closed"
