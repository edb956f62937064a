"""What a checkpoint holds, and what would go wrong in loading it."""

import json
from typing import Any

from nybble import _core
from nybble.files import StrPath, find_checkpoint


def inspect(name: StrPath, *, all_scales: bool = False) -> dict[str, Any]:
    """Describes a checkpoint without loading it. `all_scales` reads its scales, however many."""
    return dict(json.loads(_core.inspect(find_checkpoint(name), all_scales=all_scales)))
