"""GSM8K (Cobbe et al., arXiv:2110.14168), prompted and marked as lm-evaluation-harness does."""

import random
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean

from nybble._core import Error, Rate
from nybble.data.layouts import Columns
from nybble.data.rows import Data, read_rows
from nybble.data.sets import located
from nybble.evaluation.answers import answer_all, require_room
from nybble.evaluation.downloads import gsm8k_file
from nybble.evaluation.results import Evaluation, OnProgress, first, summarized
from nybble.model import Model
from nybble.options import require_number
from nybble.sampling import Sampling
from nybble.seeds import derive_seed

_QUESTION = "Question:"
_MARK = "#### "
_MARKED_NUMBER = re.compile(_MARK + r"(-?[0-9.,]+)")
_ANY_NUMBER = re.compile(r"-?(?:[0-9$.,]{2,}|[0-9])")
_WHOLE_FLOAT = re.compile(r"^(-?[0-9]+)\.0+$")  # as a column of floats holds a whole number


@dataclass(frozen=True)
class _Problem:
    question: str
    answer: str
    place: str = field(repr=False)  # The same problems in another file are the same subject.

    @property
    def asked(self) -> str:
        return f"{_QUESTION} {self.question}\nAnswer:"


def gsm8k(
    model: Model,
    data: Data | None = None,
    *,
    shots: int = 5,
    shot_data: Data | None = None,
    limit: int | None = None,
    sampling: Sampling | None = None,
    thinking: bool = False,
    plain: bool = False,
    loop_guard: bool = False,
    seed: int = 0,
    on_progress: OnProgress | None = None,
) -> Evaluation:
    """Accuracy on `data`, by default the published test set, which is downloaded.

    Worked examples come from `shot_data`; or with no `data` from the published training set; or
    else from the other rows of `data`. `plain` leaves the chat template out.
    """
    require_number("shots", shots, least=0)
    plain = plain or not model.chat.has_template
    if thinking and plain:
        raise Error("--thinking needs the chat template")
    if data is None:
        data = gsm8k_file("test")
        shot_data = shot_data or (gsm8k_file("train") if shots else None)
    pool = read_problems(data)
    problems = list(first(pool, limit))
    pool = pool if shot_data is None else read_problems(shot_data)

    # Nearly all prompts share their examples, and so their cache. One more stands in for a
    # question's own.
    drawn = random.Random(derive_seed("shots", seed)).sample(pool, min(shots + 1, len(pool)))
    examples = [[shot for shot in drawn if shot.question != p.question][:shots] for p in problems]
    prompts = []
    for own, problem in zip(examples, problems, strict=True):
        prompts.append(_prompt(model, own, problem, thinking, plain))
        with located(problem.place + f", after --shots {len(own)}" * bool(own)):
            require_room(model, prompts[-1])
    answers = answer_all(
        model,
        prompts,
        _greedy_unless_asked(sampling or Sampling()),
        thinking=thinking,
        seed=seed,
        loop_guard=loop_guard,
        stop=_QUESTION,
        on_progress=on_progress,
    )
    items = [
        {"question": problem.question, **asdict(answer), **mark(answer.content, problem.answer)}
        for problem, answer in zip(problems, answers, strict=True)
    ]
    rates = {name: Rate([item[name] for item in items]) for name in ("strict", "flexible")}
    others = {
        "questions": len(problems),
        "shots": min(map(len, examples)),
        "truncated": sum(answer.finish == "length" for answer in answers),
        "looped": sum(answer.finish == "loop" for answer in answers),
        "mean_tokens": fmean(answer.tokens for answer in answers),
    }
    return summarized(rates, others, items, problems)


def mark(reply: str, solution: str) -> dict[str, bool]:
    """Strict takes the first number after "#### ", and flexible the last number of all."""
    expected = _bare(solution.rpartition(_MARK)[2].strip())
    marked, numbers = _MARKED_NUMBER.search(reply), _ANY_NUMBER.findall(reply)
    return {
        "strict": marked is not None and _bare(marked[1]) == expected,
        "flexible": bool(numbers) and _bare(numbers[-1]) == expected,
    }


def _bare(number: str) -> str:
    return number.replace(",", "").replace("$", "").removesuffix(".")


def _greedy_unless_asked(sampling: Sampling) -> Sampling:
    shapes = (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
    return replace(sampling, temperature=0.0) if set(shapes) == {None} else sampling


def read_problems(data: Data) -> list[_Problem]:
    problems = []
    for place, row in read_rows(data):
        with located(place):
            question, answer = Columns(row).text("question"), row.get("answer")
            if not question or answer is None:
                raise Error(f'a row needs "question" and "answer"; {Columns(row).contents()}')
            answer = _WHOLE_FLOAT.sub(r"\1", str(answer).strip())
            if not _ANY_NUMBER.fullmatch(answer.rpartition(_MARK)[2].strip()):
                raise Error(f'"answer" must be a number, or end with "{_MARK}" and a number')
        problems.append(_Problem(question, answer if _MARK in answer else _MARK + answer, place))
    return problems


def _prompt(
    model: Model, examples: list[_Problem], problem: _Problem, thinking: bool, plain: bool
) -> Sequence[int]:
    if plain:
        worked = "".join(f"{shot.asked} {shot.answer}\n\n" for shot in examples)
        return model.chat.encode(worked + problem.asked, special=True)
    messages = []
    for shot in examples:
        messages.append({"role": "user", "content": shot.asked})
        messages.append({"role": "assistant", "content": shot.answer})
    messages.append({"role": "user", "content": problem.asked})
    return model.chat.prompt(messages, thinking=thinking)
