"""Writes a sample of each stored format, and what it must give, to a new folder beside this file.

Run it once for a release that changes a format, with tests/python on PYTHONPATH. Earlier folders
stay as they are: tests/python/test_stored.py opens them all.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

from several import CONFIG
from stored import READINGS, command
from tiny import CHATML, conversation, write_json, write_rows, write_tokenizer

import nybble
from nybble import _core

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "index_topk_pattern": "FS",
    "num_nextn_predict_layers": 0,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "index_n_heads": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "tie_word_embeddings": True,
}
WORDS = ("right", "jump", "run", "the sky")
REWARD = """\
reply_tokens = 4
data = [{"prompt": "run"}, {"prompt": "jump"}]


def length(completions, **columns):
    return [len(completion) for completion in completions]
"""
DRAW = "--data chats.jsonl --samples 8 --held-out 2"
RUN = "--steps 2 --rank 2 --learning-rate 0.02"
SFT = f"sft modelopt --data chats.jsonl --batch-size 2 {RUN}"
COMMANDS = [
    "quantize ../source --out modelopt",
    "quantize ../source --out compressed --format compressed-tensors",
    f"prune modelopt --out pruned --keep 3 --max-length 32 {DRAW}",
    f"{SFT} --out sft",
    f"{SFT} --out sft-shared --targets experts --shared-outer --optimizer-state bf16",
    f"rl modelopt --env reward.py --out rl --targets experts --prompts 2 --samples 4 {RUN}",
    "distill pruned --teacher modelopt --teacher-logits teacher.logits --top-k 4 --out distilled "
    f"--steps 2 --batch-size 2 --max-length 32 --learning-rate 0.02 {DRAW}",
]


def write_inputs(source):
    source.mkdir()
    write_json(source / "config.json", CONFIG | SIZES)
    _core.write_random_checkpoint(source, seed=5)
    write_tokenizer(source, CHATML)
    rows = [{"messages": conversation(first, second)} for first in WORDS for second in WORDS]
    write_rows(Path("chats.jsonl"), rows)
    Path("reward.py").write_text(REWARD)


def save_learner():
    model = nybble.Model("modelopt", device="cpu", precision="f32", threads=1)
    learner = nybble.Learner(model, nybble.LearnerOptions(rank=2, targets=("o_proj",)))
    learner.forward_backward([nybble.Reply([20, 21], [22, 23])], [1.0])
    learner.step(0.02)
    learner.save("learner")


def main():
    release = Path(__file__).resolve().parent / nybble.__version__
    with tempfile.TemporaryDirectory() as scratch:
        samples = Path(scratch, "samples")
        samples.mkdir()
        os.chdir(samples)
        write_inputs(Path("../source"))
        for line in COMMANDS:
            command(line)
        save_learner()
        expected = {}
        for name, read in READINGS.items():
            os.chdir(shutil.copytree(samples, Path(scratch, name)))
            expected[name] = read()
        (samples / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        shutil.copytree(samples, release, ignore=shutil.ignore_patterns("__pycache__"))


if __name__ == "__main__":
    main()
