"""The loaded adapters: which a request means, and which folders a client may load."""

import asyncio
from pathlib import Path
from tempfile import TemporaryDirectory

from aiohttp import web

from nybble import _core
from nybble.files import ADAPTER_FILES, at_home, find_adapter
from nybble.serve.errors import ApiError
from nybble.serve.options import ServeOptions
from nybble.serve.uploads import receive_adapter

DEFAULT = "default"  # what a request gets if it names none


class Adapters:
    def __init__(
        self, service: _core.Service, options: ServeOptions, default: Path | None, base: str
    ) -> None:
        self._base = base
        self._service = service
        self._options = options
        self._root = at_home(options.adapter_root).resolve() if options.adapter_root else None
        self._changing = asyncio.Lock()
        self._unloaded: set[str] = set()
        self.folders: dict[str, str] = {}
        if default:
            self._load(DEFAULT, default)
        for name, folder in options.find_adapters().items():
            self._load(name, folder)

    def named(self, name: str | None, model: str = "") -> str | None:
        """`model` is `base:adapter` or an adapter's name. As in SGLang, any other is the base."""
        if model in (self._base, DEFAULT):
            model = ""
        if model in self.folders or model in self._unloaded:
            name = model
        elif ":" in model:
            name = model.removeprefix(self._base).partition(":")[2]
        if name is None:
            return DEFAULT if DEFAULT in self.folders else None
        if name not in self.folders:
            raise ApiError(f"no adapter named {name!r:.80} is loaded", 404, code="model_not_found")
        return name

    async def load(self, name: str, path: str) -> None:
        async with self._changing:
            folder = self._permitted(path)
            await asyncio.to_thread(self._load, name, folder)

    async def upload(self, request: web.Request) -> None:
        """The files are kept only until they are loaded."""
        if not self._options.on_loopback and not self._options.api_key:
            raise ApiError("off loopback, an upload needs a server that has an --api-key", 403)
        with TemporaryDirectory(prefix="nybble-upload-", dir=self._root) as folder:
            name = await receive_adapter(request, Path(folder))
            async with self._changing:
                await asyncio.to_thread(self._load, name, Path(folder))
                self.folders[name] = "upload"

    async def unload(self, name: str) -> None:
        async with self._changing:
            if self.folders.pop(name, None) is None:
                raise ApiError(f"no adapter named {name!r:.80} is loaded")
            self._unloaded.add(name)
            await asyncio.to_thread(self._service.unload_adapter, name)

    def _load(self, name: str, folder: Path) -> None:
        most = self._options.max_loaded_loras
        if not 0 < len(name) <= 256:
            raise _core.Error("an adapter's name must have from 1 to 256 characters")
        if name == self._base != DEFAULT:
            raise _core.Error(f"{name!r:.80} is the model's own name; give the adapter another")
        if name not in self.folders and len(self.folders) >= most:
            raise _core.Error(f"{most} adapters are loaded already (--max-loaded-loras)")
        self._service.load_adapter(name, folder)
        self.folders[name] = str(folder)

    def _permitted(self, path: str) -> Path:
        """A folder of this machine: a client never starts a download."""
        if not self._options.on_loopback and not (self._options.api_key and self._root):
            raise ApiError("off loopback, loading files needs --api-key and --adapter-root", 403)
        try:
            folder = self._confined((self._root or Path()) / path)
            if not folder.is_dir():
                raise ApiError(f"{path:.200}: no such folder")
            folder = find_adapter(folder)
            for name in ADAPTER_FILES:
                if not self._confined(folder / name).is_file():
                    raise ApiError(f"{path:.200} has no {name}")
        except (OSError, ValueError, RuntimeError) as error:
            raise ApiError(f"lora_path cannot be read: {error!s:.200}") from error
        return folder

    def _confined(self, path: Path) -> Path:
        path = path.resolve()
        if self._root and not path.is_relative_to(self._root):
            raise ApiError("lora_path leads outside --adapter-root", 403)
        return path
