"""Times prefill and decode on the CPU beside llama.cpp, each on its own 4-bit copy of one model.

    python bench/peer_llama_cpp.py HuggingFaceTB/SmolLM2-135M-Instruct --threads 1,16

Needs `pip install gguf`, and llama-bench and llama-quantize on the PATH. The cases are
llama-bench's own, a prompt of 512 tokens and 128 tokens generated from none, and each figure is the
best of its rounds. nybble's times include choosing the tokens, which llama-bench leaves out.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

import nybble
from nybble.files import find_checkpoint

PROMPT = 512
GENERATED = 128


def read_bf16(path: Path) -> Iterator[tuple[str, NDArray[np.float32]]]:
    data = np.memmap(path, mode="r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:start].tobytes())
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] != "BF16":
            raise SystemExit(f"{name} in {path} is {entry['dtype']}: give a model in BF16")
        begin, end = entry["data_offsets"]
        bits = data[start + begin : start + end].view(np.uint16).astype(np.uint32) << 16
        yield name, bits.view(np.float32).reshape(entry["shape"])


def write_gguf(folder: Path, out: Path) -> None:
    """For timing only: it has no tokenizer, and the rotary columns are not put in GGUF's order."""
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] != "llama":
        raise SystemExit(f"{folder} holds a {config['model_type']} model: give a llama one")
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for path in sorted(folder.glob("*.safetensors")):
        for name, values in read_bf16(path):
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(f"{command[0]} failed:\n{result.stderr}")
    return result.stdout


def time_llama(model: Path, threads: int, rounds: int) -> dict[str, object]:
    cases = ("-p", PROMPT, "-n", GENERATED, "-r", rounds)
    prefill, decode = json.loads(
        run("llama-bench", "-m", model, "-t", threads, "-ngl", 0, "-o", "json", *cases)
    )
    return {
        "engine": f"llama.cpp Q4_0, {decode['backends']}",
        "weight_bytes": decode["model_size"],
        "prefill_tokens_per_s": round(max(prefill["samples_ts"])),
        "decode_tokens_per_s": round(max(decode["samples_ts"])),
    }


def time_nybble(folder: Path, threads: int, rounds: int) -> dict[str, object]:
    model = nybble.Model(folder, device="cpu", threads=threads)

    def best_seconds(prompt: int, generated: int) -> float:
        times = []
        for _ in range(rounds):
            # A new prompt each time, so that no prefix is cached.
            tokens = random.choices(range(model.core.vocabulary), k=prompt)
            request = nybble._core.Request(tokens, max_tokens=generated, temperature=0)
            start = time.perf_counter()
            model.engine.generate([request])
            times.append(time.perf_counter() - start)
        return min(times)

    best_seconds(PROMPT, 1)  # llama-bench warms up too
    return {
        "engine": f"nybble NVFP4, {model.core.description}",
        "weight_bytes": model.core.weight_bytes,
        "prefill_tokens_per_s": round(PROMPT / best_seconds(PROMPT, 1)),
        "decode_tokens_per_s": round(GENERATED / best_seconds(1, GENERATED)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Llama model in BF16: a folder or a Hugging Face name")
    parser.add_argument("--threads", default="1", help="counts, separated by commas")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    source = find_checkpoint(arguments.model)
    with tempfile.TemporaryDirectory() as temporary:
        wide, theirs, ours = (Path(temporary, name) for name in ("f32.gguf", "q4.gguf", "nvfp4"))
        write_gguf(source, wide)
        run("llama-quantize", wide, theirs, "Q4_0")
        nybble.quantize(source, ours)
        for threads in map(int, arguments.threads.split(",")):
            for measure, model in ((time_llama, theirs), (time_nybble, ours)):
                figures = measure(model, threads, arguments.rounds)
                print(json.dumps({"threads": threads} | figures), flush=True)


if __name__ == "__main__":
    main()
