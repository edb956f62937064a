"""What `rl` on examples/arithmetic.py taught, by paired comparisons: rl_sums.py MODEL ADAPTER"""

import json
import re
import runpy
import sys
from pathlib import Path

import nybble
from nybble import ChatTask, evaluation

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "arithmetic.py"


def first_number(completion: str, answer: int) -> bool:
    return re.findall(r"\d+", completion)[:1] == [str(answer)]


def begun(model: nybble.Model) -> ChatTask:
    """Each reply starts with "a + b = " already, so that only the sum is left to the model."""
    example, rows = runpy.run_path(str(EXAMPLE)), []
    for row in example["eval_data"]:
        system = {"role": "system", "content": example["system"]}
        prompt = model.chat.prompt([system, {"role": "user", "content": row["prompt"]}])
        start = model.chat.encode(row["prompt"].removeprefix("What is ").replace("?", " = "))
        rows.append({"input_ids": [*prompt, *start], "answer": row["answer"]})
    return ChatTask(
        data=[{"prompt": "Unused"}], eval_data=rows, rewards=first_number, reply_tokens=3
    )


def main(name: str, adapter: str) -> None:
    base = nybble.Model(name, threads=1)
    models = (base, base.with_adapter(adapter))
    cases = {
        "sampled": (nybble.load_task(EXAMPLE), 1.0),
        "greedy": (nybble.load_task(EXAMPLE), 0.0),
        "greedy, 64 tokens": (nybble.load_task(EXAMPLE, reply_tokens=64), 0.0),
        "greedy, reply begun": (begun(base), 0.0),
    }
    for case, (task, temperature) in cases.items():
        before, after = (evaluation.reward(m, task, temperature=temperature) for m in models)
        line = {"case": case, "before": before.figures, "after": after.figures}
        replies = [
            [item["messages"][-1]["content"] for item in e.items[:3]] for e in (before, after)
        ]
        print(
            json.dumps(line | evaluation.compare(after, before) | {"replies": replies}), flush=True
        )


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
