import json
import re
from dataclasses import replace
from functools import partial
from statistics import fmean

import pytest
from tiny import read_rows, run_cli

import nybble
from nybble.cli.output import training
from nybble.demo import demo
from nybble.demo.recipe import FULL, QUICK
from nybble.games.platformer import Platformer

# Enough training to play legal moves, and far too little to play well.
BRIEF = replace(
    QUICK,
    random_episodes=200,
    pretraining=replace(QUICK.pretraining, steps=100, batch_size=16),
    sft=replace(QUICK.sft, steps=30),
    rl=replace(QUICK.rl, steps=6, prompts=2),
    evaluation_episodes=20,
)
BRIEF_FULL = replace(
    BRIEF,
    experts=FULL.experts,
    sft=replace(BRIEF.sft, steps=4),
    rl=replace(BRIEF.rl, steps=1),
    evaluation_episodes=4,
    prediction=replace(FULL.prediction, steps=40, batch_size=16),
    pruning=replace(
        FULL.pruning,
        distillation=replace(FULL.pruning.distillation, samples=256, held_out=64, steps=20),
    ),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("demo")
    demo(out, seed=5, device="cpu", threads=1, recipe=BRIEF)
    return out


@pytest.fixture(scope="module")
def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_every_stage_trains(folder, summary):
    assert list(summary["flag_rate"]) == ["base", "sft", "rl"]
    assert summary["logprob_gap"] == 0
    assert summary["blind_flag_rate"]["best_constant"] == 0
    for stage in ("pretraining", "sft"):
        losses = [line["loss"] for line in read_rows(folder / "runs" / stage / "metrics.jsonl")]
        assert losses[-1] < 0.7 * losses[0]
    adapters = (folder / "runs" / "sft" / "adapter", folder / "adapter")
    assert len({(path / "adapter_model.safetensors").read_bytes() for path in adapters}) == 2


def test_the_model_is_a_quantized_glm(folder):
    config = json.loads((folder / "model" / "config.json").read_text())
    assert config["model_type"] == "glm_moe_dsa"
    assert config["quantization_config"]["quant_algo"] == "NVFP4"


def test_eval_repeats_the_demos_result(folder, summary):
    result = run_cli(
        *("eval", folder / "model", "--adapter", folder / "adapter", "--task", "platformer"),
        *("--episodes", 20, "--device", "cpu", "--threads", 1, "--json"),
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout).items() >= summary["evaluation"]["rl"].items()


def test_a_turn_is_short_and_any_text_survives_the_tokenizer(folder):
    chat = nybble.Model(folder / "model", device="cpu", threads=1).chat
    assert len(chat.prompt(Platformer().game(1).messages())) < 20
    assert chat.decode(chat.encode("Zoë, 平台. ")) == "Zoë, 平台. "


def test_the_report_stands_alone(folder):
    page = (folder / "report.html").read_text()
    assert not re.search(r"https?:|\bsrc=|\bhref=", page)
    data = json.loads(re.search(r'id="data">([^<]*)</script>', page)[1])
    assert len(data["curves"]["rl.reward"]) == 6
    before, after = data["replays"]["sft"][0], data["replays"]["rl"][0]
    assert before["level"] == after["level"]
    assert after["frames"][-1][0] == len(after["moves"]) - 1


def test_the_full_demo_prunes_distills_and_drafts(tmp_path):
    shown = partial(training, as_json=False)
    summary = demo(tmp_path, seed=5, device="cpu", threads=1, recipe=BRIEF_FULL, watch=shown)
    config = json.loads((tmp_path / "model" / "config.json").read_text())
    assert (config["n_routed_experts"], config["num_nextn_predict_layers"]) == (8, 1)
    assert summary["logprob_gap"] == 0

    pruning = summary["pruning"]
    assert 0 < pruning["kl"]["reap"] < fmean(pruning["random_kl"])
    # Pruning so briefly trained a model loses too little to win back, so this shows only that
    # the result is the distilled checkpoint.
    assert 0 < pruning["kl"]["router_kd"] != pruning["kl"]["reap"]
    assert [(layer["layer"], len(layer["kept"])) for layer in pruning["layers"]] == [(1, 8), (2, 8)]
    stages = summary["drafting"]["stages"]
    assert list(stages) == ["quantized", "pruned", "sft", "rl"]
    for result in stages.values():
        assert result["same_output"]
        assert 0 < result["accepted"] <= result["drafted"]

    data = json.loads(re.search(r'id="data">([^<]*)<', (tmp_path / "report.html").read_text())[1])
    assert data["summary"]["pruning"] == pruning
    assert (len(data["curves"]["prediction.loss"]), len(data["curves"]["distillation.loss"])) == (
        40,
        20,
    )


def test_an_earlier_run_is_not_overwritten(folder):
    with pytest.raises(nybble.Error, match="not an empty folder"):
        demo(folder, recipe=BRIEF)


def test_a_refused_device_leaves_the_folder_usable(tmp_path):
    with pytest.raises(nybble.Error, match="abacus"):
        demo(tmp_path, device="abacus", recipe=BRIEF)
    assert not any(tmp_path.iterdir())
