"""Receives an adapter's files from a client that shares no file system with the server."""

import asyncio
import shutil
from pathlib import Path

from aiohttp import BodyPartReader, web

from nybble.files import ADAPTER_FILES
from nybble.serve.errors import ApiError
from nybble.serve.options import CLIENT_SECONDS

_BLOCK = 1 << 20
_LONGEST_NAME = 1024
_PARTS = ("lora_name", *ADAPTER_FILES)


async def receive_adapter(request: web.Request, folder: Path) -> str:
    """Writes the form's files to the folder, and returns the adapter's name."""
    form = f"send multipart/form-data with the parts {', '.join(_PARTS)}"
    if request.content_type != "multipart/form-data":
        raise ApiError(form)
    if request.content_length is None or "Content-Encoding" in request.headers:
        raise ApiError("an upload needs a Content-Length, and cannot be compressed", 411)
    if request.content_length > (free := shutil.disk_usage(folder).free):
        raise ApiError(f"the server has room for {free} bytes (see --adapter-root)", 413)
    try:
        parts = await request.multipart()
        while part := await asyncio.wait_for(parts.next(), CLIENT_SECONDS):
            if not isinstance(part, BodyPartReader) or part.name not in _PARTS:
                raise ApiError(form)
            with (folder / part.name).open("wb") as file:
                while block := await asyncio.wait_for(part.read_chunk(_BLOCK), CLIENT_SECONDS):
                    await asyncio.to_thread(file.write, block)
    except asyncio.TimeoutError:
        raise ApiError(f"the upload stalled for {CLIENT_SECONDS} s", 408) from None
    except (ValueError, AssertionError, web.RequestPayloadError) as error:
        raise ApiError(f"the form cannot be read: {error!s:.200}") from None
    if not all((folder / name).exists() for name in _PARTS):
        raise ApiError(form)
    with (folder / "lora_name").open(encoding="utf-8") as name:
        return name.read(_LONGEST_NAME)
