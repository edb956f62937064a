"""How time and memory grow from a job's usual size to ten times that.

    python bench/growth.py MODEL TEXT_FILE [JOB...]

MODEL gives only its tokenizer and chat template. Prints a JSON line for each job and size: the
processor's seconds, and how far resident memory rose. Each runs in a process of its own, on Linux.
"""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import nybble
from nybble import _core
from nybble.data.sets import load_dataset
from nybble.files import find_checkpoint
from nybble.run.journal import Journal
from nybble.serve.text import Detokenizer, Vocabulary
from nybble.text.chat import Chat

Job = Callable[[], object]
Tensors = Iterator[tuple[str, str, list[int]]]

WIDTH = 16
EXPERTS = 256
BYTES = {"U8": 1, "F8_E4M3": 1, "F32": 4}


@dataclass(frozen=True)
class Materials:
    tokenizer: Path
    text: str
    scratch: Path


def write_tensors(file: Path, tensors: Tensors) -> list[str]:
    """Every byte is 0x38, which is a valid scale in each type."""
    header, end = {}, 0
    for name, dtype, shape in tensors:
        begin, end = end, end + BYTES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + b"\x38" * end)
    return list(header)


def layer_tensors(prefix: str) -> Tensors:
    for name in (
        "input_layernorm",
        "post_attention_layernorm",
        "self_attn.q_norm",
        "self_attn.k_norm",
    ):
        yield f"{prefix}.{name}.weight", "F32", [WIDTH]
    for letter in "qkvo":
        yield f"{prefix}.self_attn.{letter}_proj.weight", "F32", [WIDTH, WIDTH]
    yield f"{prefix}.mlp.gate.weight", "F32", [EXPERTS, WIDTH]
    for expert in range(EXPERTS):
        for projection in ("gate", "up", "down"):
            module = f"{prefix}.mlp.experts.{expert}.{projection}_proj"
            yield f"{module}.weight", "U8", [WIDTH, WIDTH // 2]
            yield f"{module}.weight_scale", "F8_E4M3", [WIDTH, 1]
            yield f"{module}.weight_scale_2", "F32", []
            yield f"{module}.input_scale", "F32", []


def write_model(folder: Path, layers: int) -> Path:
    """Narrow, with a shard and 3,081 tensors a layer."""
    config = {
        "model_type": "qwen3_moe",
        "num_hidden_layers": layers,
        "num_experts": EXPERTS,
        "tie_word_embeddings": True,
        **dict.fromkeys(("vocab_size", "hidden_size", "moe_intermediate_size"), WIDTH),
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 1),
        "quantization_config": {"quant_algo": "NVFP4", "ignore": ["*self_attn*", "lm_head"]},
    }
    (folder / "config.json").write_text(json.dumps(config))
    ends = [
        ("model.embed_tokens.weight", "F32", [WIDTH, WIDTH]),
        ("model.norm.weight", "F32", [WIDTH]),
    ]
    shards = {"ends": iter(ends)} | {
        str(n): layer_tensors(f"model.layers.{n}") for n in range(layers)
    }
    with (folder / "model.safetensors.index.json").open("w") as index:
        separator = '{"weight_map": {'
        for file, shard in shards.items():
            for name in write_tensors(folder / file, shard):
                index.write(f'{separator}"{name}": "{file}"')
                separator = ",\n"
        index.write("}}")
    return folder


def tensors(count: int, materials: Materials) -> Job:
    folder = write_model(materials.scratch, round(count / 3081))

    def inspect() -> None:
        if problems := nybble.inspect(folder)["problems"]:
            raise RuntimeError(problems[0])

    return inspect


def chats(materials: Materials, count: int, turns: int, length: int) -> Job:
    def message(number: int) -> dict[str, str]:
        start = number * length % (len(materials.text) - length)
        role = "assistant" if number % 2 else "user"
        return {"role": role, "content": materials.text[start : start + length]}

    file = materials.scratch / "rows.jsonl"
    with file.open("w") as stream:
        for first in range(0, 2 * turns * count, 2 * turns):
            print(
                json.dumps({"messages": [message(first + n) for n in range(2 * turns)]}),
                file=stream,
            )
    model = SimpleNamespace(chat=Chat(materials.tokenizer), vocabulary=2**24, max_positions=2**20)
    return lambda: load_dataset(model, file, model.max_positions)


def rows(count: int, materials: Materials) -> Job:
    return chats(materials, count, turns=1, length=200)


def turns(count: int, materials: Materials) -> Job:
    return chats(materials, 1, turns=count, length=800)


def reply(characters: int, materials: Materials) -> Job:
    """Reasoning, and then a call with one argument as long, four characters at a time."""
    half = (materials.text * (characters // len(materials.text) + 1))[: characters // 2]
    text = f"<think>{half}</think><tool_call>f<arg_key>a</arg_key><arg_value>{half}</arg_value>"
    parser = _core.ReplyParser(
        reasoning=True, call_format=_core.CallFormat.GLM, tools='[{"name": "f"}]'
    )

    def parse() -> object:
        for start in range(0, len(text), 4):
            parser.feed(text[start : start + 4])
        return parser.finish("</tool_call>").calls[0]

    return parse


def stop_length(length: int, _: Materials) -> Job:
    """4,096 tokens, each of which could begin each of 64 stop strings."""
    vocabulary = Vocabulary(None)
    vocabulary[0] = b"a"
    stops = ["a" * (length - 1) + "!", *(f"a{n}".ljust(length, "b") for n in range(63))]
    detokenizer = Detokenizer(vocabulary, stops)
    return lambda: [detokenizer.add(0) for _ in range(4096)]


def level_width(columns: int, _: Materials) -> Job:
    """Parsing, solving and playing a level with a pit and an enemy in every 20 columns."""
    parts = ("-" * 20, "---------------E----", "XXXXXX--XXXXXXXXXXXX")
    text = "\n".join(part * (columns // 20) for part in parts)

    def play() -> None:
        level = _core.Level.parse(text)
        game = _core.PlatformerGame(level)
        for move in level.solve() or ():
            game.step(move)
        if game.outcome != "flag":
            raise RuntimeError("the level was not cleared")

    return play


def queued_requests(count: int, materials: Materials) -> Job:
    """All wait at once, for one token each."""
    model = nybble.Model(write_model(materials.scratch, 1), device="cpu", threads=1)
    service = _core.Service(model.core, cache_tokens=2**15)

    def answer() -> None:
        service.pause()
        for number in range(count):
            service.submit(_core.Request([number % WIDTH], max_tokens=1))
        service.resume()
        service.close(drain=True)

    return answer


def metrics_lines(count: int, materials: Materials) -> Job:
    """Writing them step by step, and rewinding them as --resume does."""

    def write() -> object:
        journal = Journal(materials.scratch, 0, tensorboard=False)
        for step in range(1, count + 1):
            journal.add({"step": step, **dict.fromkeys("abcdefghij", 1 / step)}, [])
        return Journal(materials.scratch, count - 1, tensorboard=False)

    return write


USUAL_SIZES = {
    tensors: 234_000,
    rows: 2000,
    turns: 20,
    reply: 400_000,
    stop_length: 100,
    level_width: 1000,
    queued_requests: 4096,
    metrics_lines: 10_000,
}


def status_bytes(name: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])


def measure(prepare: Callable[[int, Materials], Job], size: int, materials: Materials) -> str:
    job = prepare(size, materials)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, began = status_bytes("VmRSS"), time.process_time()
    job()
    seconds, rise = round(time.process_time() - began, 3), status_bytes("VmHWM") - before
    return json.dumps({"job": prepare.__name__, "size": size, "seconds": seconds, "bytes": rise})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("jobs", nargs="*", default=[job.__name__ for job in USUAL_SIZES])
    args = parser.parse_args()

    tokenizer, text = find_checkpoint(args.model, weights=False), args.text.read_text()
    for prepare, usual in USUAL_SIZES.items():
        for size in (usual, 10 * usual) if prepare.__name__ in args.jobs else ():
            with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1) as process:
                materials = Materials(tokenizer, text, Path(scratch))
                print(process.submit(measure, prepare, size, materials).result(), flush=True)


if __name__ == "__main__":
    main()
