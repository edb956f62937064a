"""Public data sets, fetched once into the user's cache and checked against their digests."""

import logging
import os
from hashlib import sha256
from pathlib import Path

from nybble._core import Error

# OpenAI's, under the MIT licence.
_GSM8K = "https://raw.githubusercontent.com/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data"
_GSM8K_DIGESTS = {
    "test": "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
    "train": "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465",
}
_MOST_BYTES = 2**26
_log = logging.getLogger(__name__)


def gsm8k_file(split: str) -> Path:
    return fetch(f"{_GSM8K}/{split}.jsonl", _GSM8K_DIGESTS[split], f"gsm8k_{split}.jsonl")


def fetch(url: str, digest: str, name: str) -> Path:
    file = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nybble", name)
    if file.exists() and sha256(file.read_bytes()).hexdigest() == digest:
        return file

    from http.client import HTTPException  # noqa: PLC0415 (slow, and seldom needed)
    from urllib.request import urlopen  # noqa: PLC0415

    _log.info("Downloading %s", url)
    try:
        with urlopen(url, timeout=30) as response:
            content = response.read(_MOST_BYTES)
    except (OSError, HTTPException) as error:
        raise Error(f"downloading {url} failed: {error}; give a copy with --data") from error
    if sha256(content).hexdigest() != digest:
        raise Error(f"{url} is not the published file; give a copy with --data")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return file
