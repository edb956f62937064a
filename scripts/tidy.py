"""Runs clang-tidy on the files given, on every core: tidy.py BUILD_FOLDER FILE...

C++ files take their flags from the build. nvcc's flags mean nothing to clang, so CUDA files keep
only their definitions and include paths.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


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


def main() -> int:
    build, *files = (Path(argument).resolve() for argument in sys.argv[1:])
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in entries}

    def check(file: Path) -> bool:
        if file not in commands:
            print(f"{file}: not part of the build in {build}")
            return False
        flags = ["--", *cuda_flags(commands[file])] if file.suffix == ".cu" else ["-p", str(build)]
        command = ["clang-tidy", "--quiet", "--extra-arg=-Wno-error", str(file), *flags]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            print(result.stdout + result.stderr, flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(check, files))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
