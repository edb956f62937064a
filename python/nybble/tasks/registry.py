"""What `--env` names: a built-in task, a Gymnasium environment or a Python file."""

import dis
import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from nybble._core import Error
from nybble.data.rows import Data
from nybble.decoding import read_text
from nybble.evaluation.arithmetic import mark, read_problems
from nybble.evaluation.downloads import gsm8k_file
from nybble.files import StrPath, at_home
from nybble.games.nes import Nes
from nybble.games.platformer import Platformer
from nybble.options import flag
from nybble.play.episodes import Game, Task
from nybble.play.workers import described
from nybble.tasks.chat_task import ChatTask
from nybble.tasks.rewards import Keywords

Factory = Callable[..., Task[Game]]

_ASK = 'Work step by step, and end with "#### " and the number.'
_log = logging.getLogger(__name__)


def gsm8k(
    *,
    data: Data | None = None,
    eval_data: Data | None = None,
    system: str | None = None,
    reply_tokens: int = 512,
) -> ChatTask:
    """Pays 1 for the right number after "#### ", and half if it is only the reply's last."""

    def rows(source: Data) -> list[dict[str, str]]:
        problems = read_problems(source)
        return [{"prompt": f"{p.question}\n{_ASK}", "answer": p.answer} for p in problems]

    def strict(completion: str, answer: str) -> bool:
        return mark(completion, answer)["strict"]

    def correct(completion: str, answer: str) -> bool:
        return any(mark(completion, answer).values()) and not _marks_another(completion, answer)

    if data is None:
        data, eval_data = gsm8k_file("train"), eval_data or gsm8k_file("test")
    return ChatTask(
        data=rows(data),
        eval_data=None if eval_data is None else rows(eval_data),
        rewards=[correct, strict],
        reward_weights=[0.5, 0.5],
        system=system,
        reply_tokens=reply_tokens,
    )


def _marks_another(completion: str, answer: str) -> bool:
    """So that a reply cannot give two answers."""
    return "#### " in completion and not mark(completion, answer)["strict"]


# A factory's keywords are the flags that it takes.
BUILT_IN: dict[str, Factory] = {"platformer": Platformer, "nes": Nes, "gsm8k": gsm8k}


def load_task(env: StrPath, **flags: object) -> Task[Game]:
    """The task that `--env` names. A flag that is None is not given."""
    name = str(env)
    if name.lower().endswith(".py"):
        file = at_home(name)
        try:
            return _made(_from_file(file), name, flags)
        except Error:
            raise
        except (Exception, SystemExit) as error:  # The file is a program, and its names any values.
            raise Error(f"{file}: {described(error)}") from error
    if name.startswith("gym:"):
        factory = _from_gymnasium(name.removeprefix("gym:"))
    elif name in BUILT_IN:
        factory = BUILT_IN[name]
    else:
        raise Error(f"--env must be {', '.join(BUILT_IN)}, gym:ID or FILE.py, not {name!r}")
    return _made(factory, name, flags)


def _made(factory: Factory, name: str, flags: dict[str, object]) -> Task[Game]:
    given = {flag: value for flag, value in flags.items() if value is not None}
    keywords = Keywords(factory)
    for verb, wrong in (
        ("does not take", given.keys() - keywords.names.keys()),
        ("needs", keywords.required - given.keys()),
    ):
        if wrong:
            raise Error(f"--env {name} {verb} {flag(min(wrong))}")
    return factory(**given)


def _from_gymnasium(name: str) -> Factory:
    try:
        import gymnasium  # noqa: PLC0415 (an extra)
    except ImportError as error:
        raise Error("--env gym:ID needs `pip install 'nybble[gymnasium]'`") from error

    if ":" in name and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # for MODULE, as `python -m nybble` has it

    def make() -> object:
        return gymnasium.make(name)

    try:
        with gymnasium.make(name) as probe:
            actions = probe.action_space
    except Exception as error:
        raise Error(f"--env gym:{name}: {described(error)}") from error
    if not isinstance(actions, gymnasium.spaces.Text) and actions.is_np_flattenable:
        raise Error(f"{name} takes {actions}, not text: wrap it in a class that reads replies")
    make.__name__ = name
    return partial(ChatTask, environment=make)


def _from_file(file: Path) -> Factory:
    names = _run(file)
    if hasattr(task := names.get("task"), "game"):
        if inspect.isclass(task) or type(getattr(task, "reply_tokens", None)) is not int:
            raise Error(f"{file}: `task` must be an object with `game` and a whole `reply_tokens`")
        return lambda: task  # type: ignore[return-value]
    parts = {name: names[name] for name in Keywords(ChatTask).names if name in names}
    parts = {name: part for name, part in parts.items() if not inspect.ismodule(part)}
    defined = {
        name: value
        for name, value in names.items()
        if getattr(value, "__module__", None) == names["__name__"]
    }
    own = {name: value for name, value in defined.items() if not name.startswith("_")}
    if "rewards" not in parts:
        found = [name for name, value in own.items() if _is_reward(value)]
        if callable(names.get("reward")):
            found = ["reward"]
        else:
            _refuse_helpers(file, found, defined.values())
        parts["rewards"] = [names[name] for name in found]
        if len(found) > 1:
            _log.info("%s: the rewards are %s", file, ", ".join(found))
    if "environment" not in parts:
        found = [name for name, value in own.items() if _is_environment(value)]
        if len(found) > 1:
            raise Error(f"{file} has {' and '.join(found)}: choose with `environment = {found[0]}`")
        parts["environment"] = names[found[0]] if found else None
    if not parts["rewards"] and not parts["environment"]:
        raise Error(
            f"{file} defines neither a reward (a function of `completion` or `completions`) "
            "nor an environment (a class with `reset` and `step`)"
        )
    return partial(ChatTask, **parts)


def _is_reward(value: object) -> bool:
    return inspect.isfunction(value) and bool(
        Keywords(value).names.keys() & {"completion", "completions"}
    )


def _refuse_helpers(file: Path, found: list[str], definitions: Iterable[object]) -> None:
    """`extract_answer(completion)` looks like a reward, and its number would join the sum."""
    used = {name for value in definitions for name in _names_used_by(value)}
    if helpers := [name for name in found if name in used]:
        others = ", ".join(name for name in found if name not in used)
        raise Error(
            f"{file}: {helpers[0]} is used by other code there, so it may be no reward. "
            f"Name the rewards, as in `rewards = [{others}]`"
        )


def _names_used_by(value: object) -> set[str]:
    """Of a function, with those within it, or of a class's methods."""
    if inspect.isclass(value):
        methods = filter(inspect.isfunction, vars(value).values())
        return {name for method in methods for name in _names_used_by(method)}
    code = value.__code__ if inspect.isfunction(value) else value
    if not inspect.iscode(code):
        return set()
    own = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
    return own.union(*map(_names_used_by, code.co_consts))


def _is_environment(value: object) -> bool:
    return inspect.isclass(value) and hasattr(value, "reset") and hasattr(value, "step")


def _run(file: Path) -> dict[str, Any]:
    """As a module, which may import the files beside it."""
    if not file.is_file():
        raise Error(f"{file}: no such file")
    if (folder := str(file.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    stored = file.read_bytes()
    source = read_text(file) if b"\0" in stored else stored  # Python reads all but UTF-16 and 32.
    module = ModuleType(f"nybble_task_{file.stem}")
    module.__file__, sys.modules[module.__name__] = str(file.absolute()), module
    here = Path.cwd()
    try:
        exec(compile(source, file.absolute(), "exec"), vars(module))
    finally:
        if Path.cwd() != here:  # The run's folder and its data may be named from here.
            os.chdir(here)
            _log.warning("%s changed the working directory, which is set back to %s", file, here)
    return vars(module)
