"""How often a model's replies fall into a loop."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import fmean

from nybble._core import Error, Rate
from nybble.data.layouts import Columns, Conversation, read_prompt
from nybble.data.rows import Data, read_rows
from nybble.data.sets import located
from nybble.evaluation.answers import answer_all, require_room
from nybble.evaluation.results import Evaluation, OnProgress, first, summarized
from nybble.model import Model
from nybble.sampling import Sampling

# Each request is made of each subject. The counts share no factor, so going round both lists at
# once meets every pair, and any first few prompts are varied.
_REQUESTS = (
    "Explain in depth how {} works, for a reader who knows nothing about it.",
    "Write a long story in which {} goes badly wrong.",
    "List twenty-five things that can go wrong with {}, and a remedy for each.",
    "Write a complete Python program that simulates {}, with tests.",
    "Estimate the yearly cost of running {}. Show every step, and check your work.",
    "Write a debate between two engineers who disagree about {}.",
    "Design {} from scratch. Weigh at least three options before you choose one.",
    "Write a poem of twelve verses about {}.",
    "Set ten hard exam problems about {}, and solve them.",
)
_SUBJECTS = (
    *("a lighthouse", "a public library", "a railway junction", "a beehive", "a hospital pharmacy"),
    *("a weather station", "a canal lock", "a bakery", "a search engine", "a wind farm"),
    *("a chess tournament", "an airport's baggage system", "a vineyard", "a telephone exchange"),
    *("a city's water supply", "a printing press", "a postal service", "a space telescope"),
    *("a fish market", "a lift in a tall building", "a national census", "a glass factory"),
)


def loops(
    model: Model,
    data: Data | None = None,
    *,
    limit: int | None = None,
    sampling: Sampling | None = None,
    thinking: bool = False,
    seed: int = 0,
    on_progress: OnProgress | None = None,
) -> Evaluation:
    """The share of replies that the loop guard stops, one for each prompt of `data` or our own."""
    asked, prompts = [], []
    for place, row in first(read_rows(_own_prompts() if data is None else data), limit):
        with located(place):
            if row.get("input_ids") is not None:
                tokens = model.checked_tokens(Columns(row).listed("input_ids"), '"input_ids"')
                asked.append(repr(tokens))
                prompts.append(tokens)
            else:
                conversation = read_prompt(Columns(row))
                asked.append(conversation.messages[-1]["content"])
                prompts.append(list(_tokens(model, conversation, thinking)))
            require_room(model, prompts[-1])
    answers = answer_all(
        model,
        prompts,
        sampling or Sampling(),
        thinking=thinking,
        seed=seed,
        loop_guard=True,
        on_progress=on_progress,
    )
    others = {
        "prompts": len(prompts),
        "looped_in_reasoning": sum(a.finish == "loop" and a.in_reasoning for a in answers),
        "truncated": sum(answer.finish == "length" for answer in answers),
        "mean_tokens": fmean(answer.tokens for answer in answers),
    }
    items = [{"prompt": text, **asdict(a)} for text, a in zip(asked, answers, strict=True)]
    rate = Rate([answer.finish == "loop" for answer in answers])
    return summarized({"loop_rate": rate}, others, items, asked)


def _own_prompts() -> Iterator[dict[str, str]]:
    for n in range(len(_REQUESTS) * len(_SUBJECTS)):
        yield {"prompt": _REQUESTS[n % len(_REQUESTS)].format(_SUBJECTS[n % len(_SUBJECTS)])}


def _tokens(model: Model, conversation: Conversation, thinking: bool) -> Sequence[int]:
    messages = conversation.messages
    if model.chat.has_template or not conversation.plain:
        return model.chat.prompt(messages, thinking=thinking, tools=conversation.tools)
    if thinking:
        raise Error("--thinking needs a chat template")
    return model.chat.encode("\n\n".join(message["content"] for message in messages), special=True)
