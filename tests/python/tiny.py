"""A tiny checkpoint with random weights, a tokenizer, and templates in four families' formats."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from nybble import _core

ROOT = Path(__file__).resolve().parents[2]

MARKERS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    *("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    *("[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
]

CHATML = """\
{% for m in messages %}
<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""

# A start token, trimmed content, and nothing after the end of a turn.
LLAMA = """\
{% macro header(role) %}<|start_header_id|>{{ role }}<|end_header_id|>{{ '\\n\\n' }}{% endmacro %}
{{- bos_token -}}
{% for m in messages %}{{ header(m.role) }}{{ m.content | trim }}<|eot_id|>{% endfor %}
{% if add_generation_prompt %}{{ header('assistant') }}{% endif %}
"""

# Only the last turn keeps its thinking block; with thinking off, the prompt holds an empty one.
QWEN = """\
{% macro thought(text) %}{{ '<think>\\n' ~ text ~ '\\n</think>\\n\\n' }}{% endmacro %}
{% for m in messages %}
<|im_start|>{{ m.role }}
{% if m.role == 'assistant' and loop.last %}{{ thought(m.reasoning_content or '') }}{% endif %}
{{ m.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% if enable_thinking is false %}{{ thought('') }}{% endif %}
{% endif %}
"""


def shared(name):
    """A file of the reference material that may lie beside the checkout."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}")
    return path


def write_tokenizer(folder, template, **config):
    tokenizer = Tokenizer(models.BPE())
    line_ends = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([line_ends, words])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=310,
        special_tokens=MARKERS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["user assistant system right jump run the sky\n\n"], trainer)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<|begin_of_text|>", "eos_token": "<|endoftext|>"}
    write_json(folder / "tokenizer_config.json", {"chat_template": template, **special, **config})


def write_checkpoint(folder):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 320,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 2048,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "initializer_range": 0.2,
        "tie_word_embeddings": False,
    }
    write_json(folder / "config.json", config)
    _core.write_random_checkpoint(folder, seed=1)
    write_tokenizer(folder, CHATML)


def write_json(file, value):
    file.write_text(json.dumps(value))


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def read_rows(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def conversation(*contents):
    return [
        {"role": "assistant" if index % 2 else "user", "content": content}
        for index, content in enumerate(contents)
    ]


def run_cli(*arguments):
    command = [sys.executable, "-m", "nybble", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)
