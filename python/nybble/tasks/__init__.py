"""Tasks for `rl`: users' prompts, rewards, environments and tools, and the built-in ones."""

from nybble.tasks.chat_task import ChatTask
from nybble.tasks.environments import Environment
from nybble.tasks.registry import load_task

__all__ = ["ChatTask", "Environment", "load_task"]
