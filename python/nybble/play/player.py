"""The model's side of an episode: from messages to a prompt's tokens, and on to a reply."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from nybble import _core
from nybble._core import Error
from nybble.model import Model
from nybble.play.episodes import Dialogue, Game, Rollout
from nybble.seeds import derive_seed
from nybble.text.messages import Message
from nybble.text.replies import ReplyFormat
from nybble.text.turns import THINKING_END

Tokens = Sequence[int]
# Generates in place of the model's own engine, given requests and their rollouts' places.
Sampler = Callable[[list[_core.Request], list[float]], list[_core.Completion]]


@dataclass
class Player:
    model: Model
    temperature: float
    top_p: float
    reply_tokens: int
    thinking_tokens: int
    max_length: int
    sampler: Sampler | None = None

    def prompt(self, rollout: Rollout[Game], messages: Sequence[Message]) -> Tokens:
        game, thinking = rollout.game, self.thinking_tokens > 0
        if not isinstance(game, Dialogue):
            return self.model.chat.prompt(messages, thinking=thinking)
        if game.input_ids and not rollout.turns:
            return self.model.checked_tokens(game.input_ids, '"input_ids"')
        chat, new = self.model.chat, messages[len(rollout.messages) :]
        if game.plain or not chat.has_template:
            text = "".join(message["content"] for message in new)
            if not rollout.turns and not text:
                raise Error("the prompt is empty")
            return (*rollout.context, *chat.encode(text, special=not rollout.turns))
        if not rollout.turns:
            return chat.prompt(messages, thinking=thinking, tools=list(game.tools))
        bridge = chat.after_reply(new, thinking=thinking)
        closed = bridge[:1] == [rollout.context[-1]]  # The model wrote the end of its own turn.
        return (*rollout.context, *bridge[closed:])

    def lack_of_room(self, prompt: Tokens) -> str:
        """Why no turn fits after this prompt, or nothing if one does."""
        if len(prompt) + self._reserve < self.max_length:
            return ""
        whole = self.max_length == self.model.core.max_positions
        cause = "the model's context" if whole else "--max-length"
        return (
            f"a prompt of {len(prompt)} tokens leaves no room for a turn: "
            f"{cause} is {self.max_length}"
        )

    def reply(self, live: Sequence[Rollout[Game]], prompts: Sequence[Tokens]) -> list[Message]:
        asked = prompts
        if self.thinking_tokens:
            prompts = self._think(live, prompts)
        completions = self._sample(live, prompts, self.reply_tokens, self.model.stop_tokens)
        replies = []
        for rollout, start, prompt, completion in zip(
            live, asked, prompts, completions, strict=True
        ):
            tokens = completion.tokens
            if isinstance(rollout.game, Dialogue):
                rollout.context = (*prompt, *tokens)
            rollout.longest_reply = max(rollout.longest_reply, len(tokens))
            rollout.episode.truncated = not completion.stopped
            rollout.turns += 1
            replies.append(self._message(rollout.game, prompt[len(start) : -1], completion))
        return replies

    @property
    def _reserve(self) -> int:
        """What thinking leaves of the length limit, for its closing tag and the reply."""
        return 1 + self.reply_tokens if self.thinking_tokens else 0

    @cached_property
    def _format(self) -> ReplyFormat:
        form = ReplyFormat(self.model.chat, reasoning="none")
        if form.tool_calls == "none":
            raise Error("tools need a chat template with GLM's or Qwen's form of tool calls")
        return form

    def _message(self, game: Game, thought: Tokens, completion: _core.Completion) -> Message:
        text = self.model.text_of(completion) if self.model.has_tokenizer else ""
        message: dict[str, object] = {"role": "assistant", "content": text}
        if thought:
            message["reasoning_content"] = self.model.chat.decode(thought)
        if isinstance(game, Dialogue) and game.tools:
            reply = self._format.parser((), game.tools).finish(text)
            if reply.calls:
                calls = (
                    {"name": c.name, "arguments": json.loads(c.arguments)} for c in reply.calls
                )
                message["content"] = reply.content
                message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        return message

    def _think(self, live: Sequence[Rollout[Game]], prompts: Sequence[Tokens]) -> list[Tokens]:
        """Each prompt with its thinking, closed for the model (and untrained) if it did not."""
        end = self.model.chat.token_id(THINKING_END)
        if end is None:
            raise Error(f"--thinking-tokens needs a model with a {THINKING_END} token")
        stops = [*self.model.stop_tokens, end]
        thoughts = self._sample(live, prompts, self.thinking_tokens, stops, self._reserve)
        return [
            (*prompt, *(thought.tokens[:-1] if thought.stopped else thought.tokens), end)
            for prompt, thought in zip(prompts, thoughts, strict=True)
        ]

    def _sample(
        self,
        live: Sequence[Rollout[Game]],
        prompts: Sequence[Tokens],
        max_tokens: int,
        stop_tokens: list[int],
        reserve: int = 0,
    ) -> list[_core.Completion]:
        requests = [
            _core.Request(
                prompt,
                max_tokens=min(max_tokens, self.max_length - reserve - len(prompt)),
                stop_tokens=stop_tokens,
                temperature=self.temperature,
                top_p=self.top_p,
                seed=derive_seed(rollout.seed, rollout.turns),
            )
            for rollout, prompt in zip(live, prompts, strict=True)
        ]
        if self.sampler:
            completions = self.sampler(requests, [rollout.place for rollout in live])
        else:
            completions = self.model.engine.generate(requests, adapter=self.model.adapter)
        for rollout, prompt, completion in zip(live, prompts, completions, strict=True):
            rollout.episode.add_turn(prompt, completion)
            rollout.sampled += completion.tokens
            rollout.cached_tokens += completion.cached_tokens
        return completions
