"""A model that eight ranks can divide, and commands that run it on them."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import sysconfig

import pytest
from tiny import CHATML, write_json, write_tokenizer

import nybble
from nybble import _core

# Ten experts do not divide by four or eight. The third layer shares the second's indexer.
CONFIG = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": 16,
    "index_topk_pattern": "FFS",
    "n_routed_experts": 10,
    "n_shared_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 1024,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    "rms_norm_eps": 1e-5,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}
_tokens = random.Random(1)
ROWS = [[_tokens.randrange(20, 300) for _ in range(length)] for length in (2, 7, 40, 3, 23)]
CPU = ("--device", "cpu", "--precision", "f32", "--threads", "1")
GPU = pytest.mark.skipif(bool(_core.gpu_obstacle()), reason=f"no GPU: {_core.gpu_obstacle()}")


def write_model(folder, **changes):
    """Random weights, with the routed experts in NVFP4."""
    source = folder / "bf16"
    source.mkdir()
    write_json(source / "config.json", CONFIG | changes)
    _core.write_random_checkpoint(source, seed=3, prediction_layer=True)
    write_tokenizer(source, CHATML)
    nybble.quantize(source, folder / "nvfp4", threads=1)
    return folder / "nvfp4"


def start(*arguments, **how):
    return start_python("-m", "nybble", *arguments, **how)


def start_python(*arguments, launcher=(), environment=()):
    command = [*launcher, sys.executable, *arguments]
    return subprocess.Popen(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | dict(environment),
    )


def finish(process):
    """Its status, JSON lines and messages, once every rank has closed the pipes."""
    try:
        output, messages = process.communicate(timeout=240)
    finally:
        process.kill()
    try:
        return process.returncode, [json.loads(line) for line in output.splitlines()], messages
    except json.JSONDecodeError:
        pytest.fail(f"the output is not JSON lines:\n{output}\n{messages}")


def lines_of(process):
    status, lines, messages = finish(process)
    assert status == 0, messages
    return lines


def mpiexec(ranks):
    """pip's, or else the system's."""
    found = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    assert found, "these tests need the mpi extra"
    return [found, "-n", ranks]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
