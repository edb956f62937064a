"""Finds checkpoints and adapters, on disk or on the Hugging Face hub, and reads their JSON."""

import json
import re
import shutil
from os import PathLike
from pathlib import Path
from typing import Any

from nybble import _core
from nybble._core import Error

StrPath = str | PathLike[str]

# What a checkpoint holds beside its weights.
COMPANIONS = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_INDEX = "model.safetensors.index.json"


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise Error(f"{file}: not UTF-8 text (byte {error.start})") from error


def read_object(file: Path) -> dict[str, Any]:
    """The JSON object in a file; an empty one if there is no such file."""
    if not file.exists():
        return {}
    try:
        value = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise Error(f"{file}: not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise Error(f"{file}: expected a JSON object")
    return value


def find_config(name: StrPath) -> Path:
    """A folder as it is, or a download of only the files that give the weights' sizes."""
    if Path(name).is_dir():
        return Path(name)
    return _download(name, ["config.json", "hf_quant_config.json"])


def find_checkpoint(name: StrPath, *, weights: bool = True) -> Path:
    """A folder as it is, or a download of the files that are needed and no others."""
    if Path(name).is_dir():
        return Path(name)
    folder = _download(name, [*COMPANIONS, _INDEX])
    if not weights:
        return folder
    places = read_object(folder / _INDEX).get("weight_map", {})
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise Error(f'{folder / _INDEX}: "weight_map" must give a file for each tensor')
    shards = sorted(set(places.values())) or ["model.safetensors"]
    if not all((folder / shard).exists() for shard in shards):
        _core.inspect(folder)  # A config that cannot run is refused before its weights are fetched.
        _require_disk(name, folder)
    return _download(name, shards)


def _require_disk(name: StrPath, snapshot: Path) -> None:
    """Whatever the hub's cache holds of the model already, of any revision, may be of use."""
    metadata = read_object(snapshot / _INDEX).get("metadata")
    total = metadata.get("total_size") if isinstance(metadata, dict) else None
    if not isinstance(total, int):
        return
    files = [*snapshot.iterdir(), *snapshot.parent.parent.glob("blobs/*")]
    needed = total - sum(file.lstat().st_size for file in files)
    if needed > (free := shutil.disk_usage(snapshot).free):
        raise Error(
            f"downloading {name} needs {needed / 1e9:,.1f} GB more of disk, and {snapshot} has "
            f"{free / 1e9:,.1f} GB free: make room, or set HF_HOME to a folder on a larger disk"
        )


def find_adapter(name: StrPath) -> Path:
    """An adapter's folder, a folder that holds one as `adapter`, or a download."""
    folder = Path(name)
    if not folder.is_dir():
        return _download(name, list(ADAPTER_FILES))
    own = (folder / "adapter_config.json").exists()
    return folder / "adapter" if not own and (folder / "adapter").is_dir() else folder


def _download(name: StrPath, files: list[str]) -> Path:
    path = Path(name)
    if path.exists():
        raise Error(f"{name} is a file; give the folder that holds it")
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise Error(f"{name}: no such folder, and not a Hugging Face name (owner/model)")

    from huggingface_hub import snapshot_download  # noqa: PLC0415 (slow, and seldom needed)

    try:
        return Path(snapshot_download(name, allow_patterns=files))
    except Exception as error:  # The hub's errors and its HTTP client's share no base.
        cause = " ".join(str(error).split())
        raise Error(f"{name}: no such folder, and downloading it failed: {cause}") from error


def stamps(folder: Path) -> list[tuple[str, int, int]]:
    """Tells a folder's files from others, and from themselves after a change, unread."""
    files = {str(file.resolve()): file.stat() for file in folder.iterdir() if file.is_file()}
    return sorted((name, status.st_size, status.st_mtime_ns) for name, status in files.items())
