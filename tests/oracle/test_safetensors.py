"""nybble takes the files that the safetensors library takes, and refuses those that it refuses."""

import json

import pytest

pytest.importorskip("safetensors")

import safetensors

from nybble import _core


def entry(shape=(2,), offsets=(0, 8), dtype="F32", **more):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets, **more}


# A header, as an object or as text, and the number of bytes after it.
FILES = {
    "plain": ({"a": entry()}, 8),
    "padded": (json.dumps({"a": entry()}) + " \n\t", 8),
    "padded with zeros": (json.dumps({"a": entry()}) + "\0\0", 8),
    "indented": (" " + json.dumps({"a": entry()}), 8),
    "no tensors": ({}, 0),
    "no dimensions": ({"a": entry([], (0, 4))}, 4),
    "empty, first and last": (
        {"e": entry([0], (0, 0)), "a": entry(), "z": entry([3, 0], (8, 8))},
        8,
    ),
    "empty, within another": ({"a": entry(), "e": entry([0], (4, 4))}, 8),
    "out of order": ({"b": entry(offsets=(8, 16)), "a": entry()}, 16),
    "unaligned": ({"b": entry([1], (0, 1), "U8"), "a": entry(offsets=(1, 9))}, 9),
    "a hole": ({"a": entry(offsets=(8, 16))}, 16),
    "an overlap": ({"a": entry(), "b": entry(offsets=(4, 12))}, 12),
    "bytes to spare": ({"a": entry()}, 9),
    "bytes missing": ({"a": entry()}, 7),
    "metadata": ({"__metadata__": {"format": "pt"}, "a": entry()}, 8),
    "null metadata": ({"__metadata__": None, "a": entry()}, 8),
    "a number in metadata": ({"__metadata__": {"step": 1}, "a": entry()}, 8),
    "another field": ({"a": entry(note=[1])}, 8),
    "any name": ({"": entry(), "é/\n": entry(offsets=(8, 16))}, 16),
    "half bytes": ({"a": entry([2, 3], (0, 3), "F4")}, 3),
    "half a byte": ({"a": entry([3], (0, 2), "F4")}, 2),
    "a small letter": ({"a": entry(dtype="f32")}, 8),
    "a fraction": ({"a": entry([2.5])}, 8),
    "a negative size": ({"a": entry([-1, -2])}, 8),
    "three offsets": ({"a": entry(offsets=(0, 8, 8))}, 8),
}
BYTES = {"BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ": 1, "F16 BF16 I16 U16": 2}
BYTES |= {"I32 U32": 4, "I64 U64 F64 C64": 8}
for names, size in BYTES.items():
    FILES |= {name: ({"a": entry([1], (0, size), name)}, size) for name in names.split()}


def takes(read, error):
    try:
        read()
    except error:
        return False
    return True


@pytest.mark.parametrize("name", FILES)
def test_both_take_or_both_refuse(tmp_path, name):
    header, size = FILES[name]
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    file = tmp_path / "model.safetensors"
    file.write_bytes(len(text).to_bytes(8, "little") + text + bytes(size))
    (tmp_path / "config.json").write_text("{}")
    theirs = takes(lambda: safetensors.safe_open(file, "numpy"), safetensors.SafetensorError)
    assert takes(lambda: _core.checkpoint_digest(tmp_path), _core.Error) == theirs
