"""Finds checkpoints and adapters, on disk or on the Hugging Face hub, and reads their JSON."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from nybble import _core
from nybble._core import Error
from nybble.decoding import read_text

StrPath = str | os.PathLike[str]

# What a checkpoint holds beside its weights.
COMPANIONS = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_INDEX = "model.safetensors.index.json"


def at_home(name: StrPath) -> Path:
    """A shell expands ~ neither in a file of options, nor in quotation marks, nor after `=`."""
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own fails on ~nobody)


def read_object(file: Path) -> dict[str, Any]:
    """The JSON object in a file; an empty one if there is no such file."""
    if not file.exists():
        return {}
    if not file.is_file():
        raise Error(f"{file} is not a file")
    text = read_text(file)
    _core.check_json(text.encode(), str(file).encode(errors="replace").decode())
    try:
        value = json.loads(text)
    except ValueError as error:
        raise Error(f"{file}: not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise Error(f"{file}: expected a JSON object")
    return value


@contextmanager
def naming(file: Path) -> Iterator[None]:
    """Python names the file if opening it fails, but not if the disk fills afterwards."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(file)
        raise


def find_config(name: StrPath) -> Path:
    """A folder as it is, or a download of only the files that give the weights' sizes."""
    return _local_model(name) or _download(name, ["config.json", "hf_quant_config.json"])


def find_checkpoint(name: StrPath, *, weights: bool = True) -> Path:
    """A folder as it is, or a download of the files that are needed and no others."""
    if folder := _local_model(name):
        return folder
    folder = _download(name, [*COMPANIONS, _INDEX])
    if not weights:
        return folder
    places = read_object(folder / _INDEX).get("weight_map", {})
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise Error(f'{folder / _INDEX}: "weight_map" must give a file for each tensor')
    shards = sorted(set(places.values())) or ["model.safetensors"]
    if all((folder / shard).exists() for shard in shards):
        return folder
    _core.inspect(folder)  # A config that cannot run is refused before its weights are fetched.
    _require_disk(name, folder)
    return _download(name, shards, revision=folder.name)  # The branch may have moved since.


def _require_disk(name: StrPath, snapshot: Path) -> None:
    """Whatever the hub's cache holds of the model already, of any revision, may be of use."""
    metadata = read_object(snapshot / _INDEX).get("metadata")
    total = metadata.get("total_size") if isinstance(metadata, dict) else None
    if not isinstance(total, int):
        return
    links = [*snapshot.iterdir(), *snapshot.parent.parent.glob("blobs/*")]
    files = {link.resolve() for link in links if link.exists()}  # Blobs may be links too.
    needed = total - sum(file.stat().st_size for file in files)
    if needed > (free := shutil.disk_usage(snapshot).free):
        raise Error(
            f"downloading {name} needs {needed / 1e9:,.1f} GB more of disk, and {snapshot} has "
            f"{free / 1e9:,.1f} GB free: make room, or set HF_HOME to a folder on a larger disk"
        )


def find_adapter(name: StrPath) -> Path:
    """An adapter's folder, a folder that holds one as `adapter`, or a download."""
    folder = _local(name, ADAPTER_FILES) or _download(name, list(ADAPTER_FILES))
    if (folder / "adapter_config.json").exists():
        return folder
    if (folder / "adapter").is_dir():
        return folder / "adapter"
    if (folder / "config.json").exists():
        raise Error(f"{name} is a model, not an adapter: it has no adapter_config.json")
    raise Error(f"{name} has no adapter_config.json{_found_within(folder, 'adapter_config.json')}")


def _local_model(name: StrPath) -> Path | None:
    folder = _local(name, COMPANIONS)
    if folder is None or (folder / "config.json").exists():
        return folder
    if gguf := min(folder.glob("*.[gG][gG][uU][fF]"), default=None):
        _refuse_file(gguf)
    hint = _found_within(folder, "config.json")
    for adapter in [folder] if hint else [folder, folder / "adapter"]:
        if config := read_object(adapter / "adapter_config.json"):
            base = config.get("base_model_name_or_path") or "its base model"
            raise Error(f"{name} is an adapter, not a model: give {base} with --adapter {name}")
    raise Error(f"{name} has no config.json{hint}")


def _local(name: StrPath, needed: tuple[str, ...]) -> Path | None:
    """The folder, or the snapshot if it is a repository in the hub's cache. None if absent."""
    if name == "":  # as from a shell's variable that is not set
        raise Error("the name of a model or adapter is empty")
    folder = at_home(name)
    if not folder.is_dir():
        if folder.exists():
            _refuse_file(folder)
        return None
    if snapshots := sorted(folder.glob("snapshots/*/")) if "--" in folder.resolve().name else []:
        main = folder / "refs" / "main"
        if main.exists():
            snapshots = [s for s in snapshots if s.name == read_text(main).strip()] or snapshots
        if len(snapshots) > 1:
            raise Error(f"{name} holds several revisions: name one, such as {snapshots[0]}")
        folder = snapshots[0]
    for file in map(folder.joinpath, needed):
        if file.is_symlink() and not file.exists():
            raise Error(
                f"{file} is a link to a file that is gone: download it again, "
                "or copy it from the hub's cache with `cp -rL`"
            )
    return folder


def _refuse_file(file: Path) -> NoReturn:
    if file.suffix.lower() in (".gguf", ".bin", ".pt", ".pth"):
        raise Error(f"{file}: nybble reads only Hugging Face folders with safetensors weights")
    raise Error(f"{file} is a file; give the folder that holds it")


def _found_within(folder: Path, name: str) -> str:
    inner = sorted(file.parent for file in folder.glob(f"*/{name}"))
    return f"; did you mean {inner[-1]}?" if inner else ""


def _download(name: StrPath, files: list[str], revision: str | None = None) -> Path:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise Error(f"{name}: no such folder, and not a Hugging Face name (owner/model)")

    from huggingface_hub import snapshot_download  # noqa: PLC0415 (slow, and seldom needed)

    try:
        return Path(snapshot_download(name, allow_patterns=files, revision=revision))
    except Exception as error:  # The hub's errors and its HTTP client's share no base.
        cause = " ".join(str(error).split())
        raise Error(f"{name}: no such folder, and downloading it failed: {cause}") from error


def stamps(folder: Path) -> list[tuple[str, int, int]]:
    """Tells a folder's files from others, and from themselves after a change, unread."""
    files = {str(file.resolve()): file.stat() for file in folder.iterdir() if file.is_file()}
    return sorted((name, status.st_size, status.st_mtime_ns) for name, status in files.items())
