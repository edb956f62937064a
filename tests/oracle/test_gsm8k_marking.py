"""GSM8K's marks against lm-evaluation-harness's own task file, filters and metric."""

import random
from pathlib import Path

import pytest

from nybble.evaluation.arithmetic import mark

PIECES = [*"-$.,\n 0", "#### ", "####", "12", "1,200", "1200", "18", "7", "is ", "**", "\\boxed{"]
SOLUTIONS = ["6 * 2 = 12\n#### 12", "#### 1,200", "So.\n#### -7", "#### 0"]


def test_marks_equal_the_harnesss():
    lm_eval = pytest.importorskip("lm_eval")
    import yaml
    from lm_eval.api.metrics import exact_match_fn
    from lm_eval.filters.extraction import RegexFilter

    task = yaml.safe_load((Path(lm_eval.__file__).parent / "tasks/gsm8k/gsm8k.yaml").read_text())
    [metric] = task["metric_list"]
    rules = {name: metric[name] for name in ("regexes_to_ignore", "ignore_case")}
    draw = random.Random(0)
    replies = ["".join(draw.choices(PIECES, k=draw.randrange(7))) for _ in range(3000)]
    for name, pipeline in zip(("strict", "flexible"), task["filter_list"], strict=True):
        settings = {k: v for k, v in pipeline["filter"][0].items() if k != "function"}
        extracted = RegexFilter(**settings).apply([[reply] for reply in replies], [])
        right = 0
        for reply, found in zip(replies, extracted, strict=True):
            for solution in SOLUTIONS:
                theirs = exact_match_fn(predictions=found, references=[solution], **rules)
                assert mark(reply, solution)[name] == theirs["exact_match"], (reply, solution)
                right += theirs["exact_match"]
        assert right > 40
