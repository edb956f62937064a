"""A loaded model: generation and scoring."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from nybble import _core
from nybble._core import Error
from nybble.files import COMPANIONS, StrPath, at_home, find_adapter, find_checkpoint
from nybble.memory import Size, memory_options
from nybble.ranks import Parallel, on_ranks
from nybble.sampling import Defaults, Sampling
from nybble.seeds import derive_seed
from nybble.text.chat import Chat, checked_tokens
from nybble.text.messages import Message

Prompt = str | Sequence[Message] | Sequence[int]

ROOM_TO_THINK = 32768  # the default limit of a reply with reasoning, in tokens


@dataclass(frozen=True)
class Generation:
    text: str  # without special tokens; empty if the checkpoint has no tokenizer
    tokens: list[int]  # with the stop token
    logprobs: list[float]
    stopped: bool  # by a stop token, and not by the limit
    looped: bool  # the loop guard ended it
    cached_tokens: int = field(compare=False)  # of the prompt, which the prefix cache held


class Model:
    """A checkpoint, from a folder or a Hugging Face name, with an optional adapter.

    `trainable` makes training update every weight of an unquantized model, with no adapter.
    `activations="nvfp4"` makes NVFP4 layers round their inputs too, as W4A4 hardware does.
    Those from `weight_memory` on say what stays on the device: see docs/reference/streaming.md.
    `parallel` is `tp`, `ep`, `etp` and the other settings of docs/reference/parallel.md.
    """

    def __init__(
        self,
        name: StrPath,
        *,
        adapter: StrPath | None = None,
        device: str = "auto",
        precision: str = "bf16",
        threads: int = 0,
        latent_norm_eps: float | None = None,
        trainable: bool = False,
        activations: str = "bf16",
        weight_memory: Size | None = None,
        host_memory: Size | None = None,
        offload: Sequence[str] = (),
        sweep_tokens: int = 0,
        cpu_experts: bool = False,
        **parallel: Any,  # noqa: ANN401
    ) -> None:
        cpu_threads = threads if cpu_experts else None
        memory = memory_options(weight_memory, host_memory, offload, sweep_tokens, cpu_threads)
        self.name = str(name)
        folder = find_checkpoint(name)
        self.folder = folder.absolute()  # Its tokenizer is read later, from any directory.
        self.trainable = trainable
        self.parallel = Parallel(**parallel)
        division = self.parallel.divide(folder, device, precision, threads)
        self.ranks = None if division is None else division.ranks
        self.core = on_ranks(_core.Model)(
            folder,
            device=device,
            precision=precision,
            threads=threads,
            latent_norm_eps=latent_norm_eps,
            trainable=trainable,
            activations=activations,
            memory=memory,
            division=division,
        )
        self.adapter: _core.Adapter | None = None
        self.adapter_folder: Path | None = None
        self.use_adapter(adapter)

    def use_adapter(self, adapter: StrPath | None) -> None:
        """Switches to another adapter, or with None to the base model."""
        folder = None if adapter is None else find_adapter(adapter)
        self.adapter = None if folder is None else on_ranks(_core.Adapter.load)(self.core, folder)
        self.adapter_folder = folder

    def saturation(self) -> list[dict[str, Any]]:
        """With NVFP4 activations, each layer's blocks of inputs so far, and how many it clipped."""
        return on_ranks(_core.saturation)(self.core)

    def with_adapter(self, adapter: StrPath | None) -> "Model":
        """A second model on the same weights, with another adapter or none."""
        other = copy.copy(self)
        other.use_adapter(adapter)
        return other

    @property
    def vocabulary(self) -> int:
        return self.core.vocabulary

    @property
    def max_positions(self) -> int:
        return self.core.max_positions

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.folder)

    @cached_property
    def engine(self) -> _core.Engine:
        return on_ranks(_core.Engine)(self.core)

    @cached_property
    def has_tokenizer(self) -> bool:
        return (self.folder / "tokenizer.json").exists()

    @cached_property
    def _defaults(self) -> Defaults:
        return Defaults(self.folder)

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The checkpoint's end tokens, and those that end a turn in its template."""
        stops = set(self._defaults.end_tokens)
        if self.has_tokenizer:
            stops |= set(self.chat.turn_ends.values())
        return sorted(s for s in stops if 0 <= s < self.core.vocabulary)

    def generate(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        seed: int = 0,
        thinking: bool = False,
        loop_guard: bool = False,
        on_text: Callable[[str], None] | None = None,
    ) -> Generation:
        """Continues token ids, or replies to messages.

        A string is a user's message if the model has a chat template, and else text to continue.
        """
        tokens = self.prompt_tokens(prompt, thinking)
        request = self.request(tokens, sampling, derive_seed("generate", seed), thinking=thinking)
        stream = self.chat.stream() if loop_guard or (on_text and self.has_tokenizer) else None
        guard = _core.LoopGuard()
        shown: list[str] = []

        def on_token(_request: int, token: int) -> bool:
            if stream is None or token in self.stop_tokens:
                return False
            shown.append(stream(token))
            if on_text:
                on_text(shown[-1])
            return loop_guard and guard.feed(shown[-1])

        [result] = self.engine.generate([request], adapter=self.adapter, on_token=on_token)
        text = self.text_of(result) if self.has_tokenizer else ""
        if on_text and (unfinished := text[sum(map(len, shown)) :]):
            on_text(unfinished)  # The last tokens ended within a character.
        return Generation(
            text,
            result.tokens,
            result.logprobs,
            result.stopped,
            looped=bool(guard.reason),
            cached_tokens=result.cached_tokens,
        )

    def request(
        self, prompt: Sequence[int], sampling: Sampling | None, seed: int, *, thinking: bool = False
    ) -> _core.Request:
        """For the engine, with the checkpoint's defaults and stop tokens."""
        room = max(self.max_positions - len(prompt), 1)
        sampling = sampling or Sampling()
        if thinking and sampling.max_tokens is None:
            sampling = replace(sampling, max_tokens=min(ROOM_TO_THINK, room))
        settings = self._defaults.settings(sampling, room)
        return _core.Request(prompt, stop_tokens=self.stop_tokens, seed=seed, **settings)

    def text_of(self, completion: _core.Completion) -> str:
        tokens = completion.tokens
        return self.chat.decode(tokens[:-1] if completion.stopped else tokens)

    def score(self, rows: Sequence[str | Sequence[int]]) -> list[list[float]]:
        """For each text or list of token ids, the log-probability of each token after the first."""
        if isinstance(rows, str):
            raise Error("score takes a list of rows, not one string")
        tokens = [
            self.chat.encode(row, special=True)
            if isinstance(row, str)
            else self.checked_tokens(row, f"row {number}")
            for number, row in enumerate(rows, 1)
        ]
        scores = iter(self.core.score(list(filter(None, tokens)), adapter=self.adapter))
        return [next(scores) if row else [] for row in tokens]

    def checked_tokens(self, tokens: object, what: str) -> list[int]:
        """Token ids of any integer type as a list, or an error that names `what`."""
        return checked_tokens(tokens, self.vocabulary, what)

    def save(self, folder: StrPath) -> None:
        """Writes the weights, without any adapter, beside the configuration and tokenizer."""
        folder = at_home(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self.core.save(folder)
        for name in COMPANIONS:
            if (self.folder / name).exists() and not Path(folder, name).exists():
                Path(folder, name).parent.mkdir(exist_ok=True)
                _core.copy_files(self.folder, [name], folder)

    def prompt_tokens(self, prompt: Prompt, thinking: bool = False) -> Sequence[int]:
        """What `generate` continues."""
        if isinstance(prompt, str):
            if not self.chat.has_template:
                return self.chat.encode(prompt, special=True)
            prompt = [{"role": "user", "content": prompt}]
        if not any(isinstance(item, Mapping) for item in prompt):
            return self.checked_tokens(prompt, "the prompt")
        return self.chat.prompt(cast("Sequence[Message]", prompt), thinking=thinking)
