"""Super Mario Bros. as a task, from the user's own ROM."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from nybble import _core
from nybble._core import Error, MarioGame
from nybble.files import StrPath, at_home
from nybble.games.platformer import TurnOptions
from nybble.options import option

_HOST = Path(_core.__file__).with_name("nybble-nes-host")
_CORE = "nestopia_libretro.so"


@dataclass(frozen=True, kw_only=True)
class Nes(TurnOptions):
    rom: StrPath = field(metadata={"help": "Your own copy of Super Mario Bros., as a .nes file."})
    core: StrPath | None = option(None, "A libretro NES core; by default Nestopia's.")
    blocking: ClassVar[bool] = True  # Each game waits for a process.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.game(0).close()  # A bad ROM or core is reported now, before any model is loaded.

    def game(self, seed: int) -> MarioGame:
        """Every seed gives world 1-1."""
        return MarioGame(_HOST, at_home(self.core or find_core()), at_home(self.rom), self.history)

    @cached_property
    def rom_hash(self) -> str:
        return hashlib.sha256(at_home(self.rom).read_bytes()).hexdigest()


def find_core() -> Path:
    folders = [Path.home() / ".config/retroarch/cores", Path("/usr/lib64/libretro")]
    folders += [Path("/usr/lib/libretro"), *sorted(Path("/usr/lib").glob("*-linux-*/libretro"))]
    for folder in folders:
        if (folder / _CORE).is_file():
            return folder / _CORE
    raise Error(f"found no {_CORE}: install libretro-nestopia, or give an NES core with --core")
