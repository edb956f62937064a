"""What `verify` finds in a real checkpoint, its NVFP4 copy, and copies broken in known ways."""

import argparse
import json
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import nybble
from nybble.files import find_checkpoint

SWAPPED_NIBBLES = bytes((byte << 4 | byte >> 4) & 0xFF for byte in range(256))


def change_tensors(part: str, change: Callable[[bytes], bytes], folder: Path) -> None:
    """Changes the bytes of each tensor whose name ends with `part`."""
    for shard in folder.glob("*.safetensors"):
        with shard.open("r+b") as file:
            length = int.from_bytes(file.read(8), "little")
            for name, entry in json.loads(file.read(length)).items():
                if name.endswith(part):
                    begin, end = entry["data_offsets"]
                    file.seek(8 + length + begin)
                    changed = change(file.read(end - begin))
                    file.seek(8 + length + begin)
                    file.write(changed)


def change_rope(folder: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    config.get("rope_parameters", config)["rope_theta"] /= 100
    (folder / "config.json").write_text(json.dumps(config))


def shift_tokens(folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    words = sorted(vocabulary, key=vocabulary.get)[1000:]
    vocabulary |= {a: vocabulary[b] for a, b in zip(words, words[1:] + words[:1], strict=True)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


FAULTS: dict[str, Callable[[Path], None]] = {
    "no fault": lambda folder: None,
    "nibbles swapped": partial(
        change_tensors, "down_proj.weight", lambda stored: stored.translate(SWAPPED_NIBBLES)
    ),
    "block scales out of order": partial(change_tensors, ".weight_scale", lambda s: s[::-1]),
    "one matrix is zero": partial(
        change_tensors, "layers.0.self_attn.o_proj.weight", lambda stored: bytes(len(stored))
    ),
    "rope_theta 100 times too small": change_rope,
    "token ids shifted by one": shift_tokens,
}


def report(title: str, folder: Path, threads: int) -> None:
    checks = nybble.verify(nybble.Model(folder, threads=threads))
    figures = {name: round(value, 4) for check in checks for name, value in check.figures.items()}
    failed = [check.check for check in checks if check.verdict == "failed"]
    print(json.dumps({"checkpoint": title, "failed": failed, **figures}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an unquantized checkpoint")
    parser.add_argument("--threads", type=int, default=0)
    arguments = parser.parse_args()
    source = find_checkpoint(arguments.model)
    report("as published", source, arguments.threads)
    with tempfile.TemporaryDirectory() as scratch:
        nybble.quantize(source, Path(scratch, "nvfp4"))
        for title, fault in FAULTS.items():
            copy = Path(shutil.copytree(Path(scratch, "nvfp4"), Path(scratch, "copy")))
            fault(copy)
            report(f"NVFP4, {title}", copy, arguments.threads)
            shutil.rmtree(copy)


if __name__ == "__main__":
    main()
