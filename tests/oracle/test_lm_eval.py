"""lm-evaluation-harness on a real model: through the server, and on its transformers back end.

NYBBLE_GSM8K=FILE:N makes the tasks from the first N rows of GSM8K, in place of the two rows here.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("lm_eval")

import lm_eval
import transformers
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.models.sglang_generate_API import SGLANGGENERATEAPI
from lm_eval.tasks import TaskManager

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = [
    {"question": "What is 2 + 2?", "answer": "2 + 2 = 4.\n#### 4"},
    {"question": "How many legs has a café table?", "answer": "It has four.\n#### 4"},
]
QUESTION = "Question: {{question}}\nAnswer:"
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": QUESTION,
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "question",
        "metric_list": [{"metric": "word_perplexity"}],
    },
    "written": {
        "output_type": "generate_until",
        "doc_to_text": QUESTION,
        "doc_to_target": "number",
        "generation_kwargs": {"until": ["\n\n", "Question:"], "do_sample": False},
        "filter_list": [
            {
                "name": "last",
                "filter": [
                    {"function": "regex", "regex_pattern": r"(\d+)", "group_select": -1},
                    {"function": "take_first"},
                ],
            }
        ],
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def folder():
    try:
        for file in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]:
            found = transformers.utils.cached_file(NAME, file)
    except OSError as error:
        pytest.skip(f"{NAME} cannot be downloaded: {error}")
    return str(Path(found).parent)


@pytest.fixture(scope="module")
def url(folder):
    flags = ["--port", "0", "--json", "--device", "cpu", "--precision", "f32"]
    flags += ["--max-total-tokens", "8192", "--threads", os.environ.get("OMP_NUM_THREADS", "0")]
    command = [sys.executable, "-m", "nybble", "serve", folder, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield json.loads(process.stdout.readline())["url"]
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    rows, length = ROWS, 8
    if source := os.environ.get("NYBBLE_GSM8K"):
        file, _, count = source.rpartition(":")
        rows, length = map(json.loads, Path(file).read_text().splitlines()[: int(count)]), 32
    root = tmp_path_factory.mktemp("tasks")
    with (root / "rows.jsonl").open("w") as file:
        for index, row in enumerate(rows):
            number = int(row["answer"].rpartition("####")[2].replace(",", ""))
            choices = [str(number + 3 * (place - index % 3)) for place in range(3)]
            row = {**row, "number": str(number), "choices": choices, "right": index % 3}
            print(json.dumps(row), file=file)
    data = {"data_files": {"test": str(root / "rows.jsonl")}, "cache_dir": str(root / "cache")}
    for name, task in TASKS.items():
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": data}
        (root / f"{name}.yaml").write_text(json.dumps(common | {"test_split": "test"} | task))
    manager = TaskManager(include_path=str(root), include_defaults=False)
    return lambda model, tasks: lm_eval.simple_evaluate(
        model,
        tasks=list(tasks),
        task_manager=manager,
        gen_kwargs={"max_gen_toks": length},
        bootstrap_iters=0,
    )


@pytest.fixture(scope="module")
def theirs(folder, evaluate):
    return evaluate(HFLM(folder, device="cpu", dtype="float32"), TASKS)


def responses(results, task):
    return [response[0] for sample in results["samples"][task] for response in sample["resps"]]


def test_figures_equal_those_of_the_transformers_back_end(folder, url, evaluate, theirs, figure):
    model = LocalCompletionsAPI(
        f"{url}/v1/completions", "huggingface", model=folder, batch_size=8, max_retries=1
    )
    ours = evaluate(model, TASKS)
    pairs = list(zip(responses(ours, "choice"), responses(theirs, "choice"), strict=True))
    assert [a[1] for a, _ in pairs] == [b[1] for _, b in pairs]  # whether each is the greedy one
    gap = max(abs(a[0] - b[0]) for a, b in pairs)
    figure(f"largest gap of {len(pairs)} choices' log-likelihoods", gap)
    assert gap < 1e-3
    # Rounding grows with a sum: over 100 tokens, transformers' own f32 is 9e-4 from its f64.
    texts = zip(responses(ours, "rolling"), responses(theirs, "rolling"), strict=True)
    gap = max(abs(a / b - 1) for a, b in texts)
    figure("largest relative gap of a text's log-likelihood", gap)
    assert gap < 1e-5
    assert any(responses(ours, "written"))
    assert responses(ours, "written") == responses(theirs, "written")

    metrics = {"choice": "acc,none", "rolling": "word_perplexity,none"}
    for task, metric in (metrics | {"written": "exact_match,last"}).items():
        served, direct = (results["results"][task][metric] for results in (ours, theirs))
        figure(f"{metric} {served:.6g} against {direct:.6g}; gap", abs(served - direct))
        assert served == pytest.approx(direct, rel=1e-4)


def test_its_sglang_back_end_gets_the_same(folder, url, evaluate, theirs):
    model = SGLANGGENERATEAPI(f"{url}/generate", model=folder, batch_size=8, max_retries=1)
    ours = evaluate(model, ["choice", "written"])
    expected = [likelihood for likelihood, _ in responses(theirs, "choice")]
    assert [value for value, _ in responses(ours, "choice")] == pytest.approx(expected, abs=1e-3)
    assert responses(ours, "written") == responses(theirs, "written")
