"""What a server is started with, and its fixed limits."""

import ipaddress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nybble._core import Error
from nybble.files import at_home, find_adapter
from nybble.options import AT_ONCE, Options, option
from nybble.text.replies import require_parsers

MOST_SAMPLES = 128  # n
MOST_SEQUENCES = 1024  # of one request: its prompts times n
MOST_PROMPT_TOKENS = 2**24  # over those sequences
MOST_SCORES = 2**23  # top and chosen log-probabilities, over those sequences' prompts
MOST_STOPS = 64
MOST_STOP_LENGTH = 1024
MOST_CHOSEN_TOKENS = 1024
MOST_BODIES = 16  # of the largest size, in bytes that wait to be tokenized
CLIENT_SECONDS = 60  # for a client to send its body, or to take more of a reply
IDLE_SECONDS = 75  # for a connection to begin a request; proxies commonly keep theirs for 60


@dataclass(frozen=True, kw_only=True)
class ServeOptions(Options):
    """The names are SGLang's, where it has the option."""

    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(30000, "0 takes a free one.", least=0, below=65536)
    api_key: str | None = option(None, "Guards every route but health. Or set NYBBLE_API_KEY.")
    served_model_name: str | None = option(None, "The model's name in the API; by default MODEL.")
    weight_version: str = option("default", "A label that /generate reports.")
    seed: int | None = option(None, "For requests that have none; by default a random one.")

    context_length: int = option(0, "The most tokens of a prompt and its reply; 0 is the model's.")
    max_total_tokens: int = option(0, "The cache's size in tokens; 0 sizes it by memory.")
    mem_fraction_static: float = option(0.0, "The share of memory for the weights and the cache.")
    kv_cache_dtype: Literal["auto", "bf16", "bfloat16", "fp8_e4m3"] = option(
        "auto", "auto is the activations' type."
    )
    max_running_requests: int = option(256, "The most sequences in a step.", least=1, below=AT_ONCE)
    chunked_prefill_size: int = option(2048, "The most tokens in a step.", least=1)
    schedule_policy: Literal["fcfs", "lpm"] = option(
        "fcfs", "First come, or longest cached prefix first."
    )
    disable_radix_cache: bool = option(False, "Turns the prefix cache off.")
    disable_overlap_schedule: bool = option(False, "Plans each step after the last has ended.")
    speculative_num_steps: int = option(0, "Tokens that the MTP layer drafts.", least=0, below=9)

    reasoning_parser: str = option("auto", "auto (by the template), none, glm45 or qwen3.")
    tool_call_parser: str = option("auto", "auto (by the template), none, glm47, qwen and more.")
    loop_guard: bool = option(False, "Ends replies that repeat themselves.")
    incremental_streaming_output: bool = option(False, "/generate streams only what is new.")
    enable_return_indexer_topk: bool = option(False, "Lets /generate report the chosen keys.")

    lora_paths: tuple[str, ...] = option((), "Adapters to load, each as NAME=DIR.")
    adapter_root: str | None = option(None, "The only folder from which clients may load.")
    max_loaded_loras: int = option(64, "The most adapters at once.")

    max_queued_requests: int = option(4096, "Sequences that may wait; more get a 503.")
    max_body_bytes: int = option(16 << 20, "A larger request gets a 413.", least=1)
    watchdog_timeout: float = option(300.0, "Seconds after which a step ends the process.", above=0)
    drain_timeout: float = option(300.0, "Seconds that requests get to finish after SIGTERM.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.mem_fraction_static < 1:
            raise Error("--mem-fraction-static must be at least 0 and below 1")
        if self.api_key == "":
            raise Error("--api-key is empty; give a key, or leave the flag out")
        if self.adapter_root and not at_home(self.adapter_root).is_dir():
            raise Error(f"--adapter-root {self.adapter_root} is not a folder")
        require_parsers(self.reasoning_parser, self.tool_call_parser)

    def find_adapters(self) -> dict[str, Path]:
        entries = (entry.partition("=") for entry in self.lora_paths)
        return {name: find_adapter(folder or name) for name, _, folder in entries}

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"
