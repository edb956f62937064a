"""Runs clang-tidy on the files given, on every core.

C++ files take their flags from the build. nvcc's flags mean nothing to clang, so CUDA files keep
only their definitions and include paths.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHECKS = Path(__file__).resolve().parents[1] / ".clang-tidy"


def cuda_flags(nvcc_command: str) -> list[str]:
    words = shlex.split(
        nvcc_command.replace("-isystem ", "-isystem").replace("-isystem=", "-isystem")
    )
    toolkit = Path(shutil.which(words[0]) or words[0]).resolve().parents[1]
    return [
        "-xcuda",
        "-std=c++20",
        f"--cuda-path={toolkit}",
        "--cuda-gpu-arch=sm_90a",
        "--cuda-device-only",
        "-nocudalib",
        "-Xclang=-target-sdk-version=12.0",  # Unless told, clang expects CUDA 9's launch calls.
        "-Wno-unknown-cuda-version",
        f"-isystem{toolkit}/include/cccl",
        *(word for word in words if word.startswith(("-I", "-D", "-isystem"))),
    ]


def is_newer(file: Path, *others: Path) -> bool:
    return file.exists() and all(file.stat().st_mtime > other.stat().st_mtime for other in others)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a folder with compile_commands.json")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument(
        "--skip-unchanged",
        action="store_true",
        help="after a build, pass over files that were clean and have not been compiled since",
    )
    options = parser.parse_args()
    build = options.build.resolve()
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in entries}

    def check(file: Path) -> bool:
        if file not in commands:
            print(f"{file}: not part of the build in {build}")
            return False
        words = shlex.split(commands[file])
        compiled = build / words[words.index("-o") + 1]
        stamp = compiled.with_suffix(".tidy")
        if options.skip_unchanged and is_newer(stamp, compiled, CHECKS):
            return True
        flags = ["--", *cuda_flags(commands[file])] if file.suffix == ".cu" else ["-p", str(build)]
        command = ["clang-tidy", "--quiet", "--extra-arg=-Wno-error", str(file), *flags]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            print(result.stdout + result.stderr, flush=True)
        elif options.skip_unchanged:
            stamp.touch()
        return result.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(check, map(Path.resolve, options.files)))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
