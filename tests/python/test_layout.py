"""The structure that the architecture promises."""

import re

from tiny import ROOT

# Each folder of src/ may include only itself and those before it.
LAYERS = [
    *("core", "format", "backend", "comm", "autograd", "ops", "nn", "models"),
    *("engine", "remote", "train", "compress", "plan", "bench", "games", "text"),
]
CUDA_HEADER = re.compile(
    r"^(cuda|cublas|cub/|cute/|cutlass/|thrust/|nccl|mma\.h|cooperative)|\.cuh$"
)
SOURCE = ROOT / "src"
CUDA = SOURCE / "backend" / "cuda"


def sources(folder):
    files = [file for file in folder.rglob("*") if file.suffix in (".h", ".cpp", ".cuh", ".cu")]
    assert files
    return files


def includes(file):
    return re.findall(r'^\s*#\s*include\s*[<"]([^>"]+)', file.read_text(), re.MULTILINE)


def test_each_folder_includes_only_those_above_it():
    for file in sources(SOURCE):
        layer = LAYERS.index(file.relative_to(SOURCE).parts[0])
        for name in includes(file):
            assert name.split("/")[0] not in [*LAYERS[layer + 1 :], ".."], f"{file}: {name}"


def test_no_cuda_header_leaves_its_folder():
    pending = [f for f in sources(SOURCE) + sources(ROOT / "bindings") if CUDA not in f.parents]
    seen = set(pending)
    while pending:
        file = pending.pop()
        assert file.suffix not in (".cu", ".cuh"), file
        for name in includes(file):
            assert not CUDA_HEADER.search(name), f"{file}: {name}"
            if (SOURCE / name).is_file() and SOURCE / name not in seen:
                seen.add(SOURCE / name)
                pending.append(SOURCE / name)


def test_the_package_imports_no_tensor_library():
    pattern = r"^\s*(import|from)\s+(torch|transformers|peft|numpy)\b"
    files = list((ROOT / "python" / "nybble").rglob("*.py"))
    assert files
    assert [file for file in files if re.search(pattern, file.read_text(), re.MULTILINE)] == []
