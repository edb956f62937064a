"""What a server is started with, and its fixed limits."""

import ipaddress
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from nybble._core import Error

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

T = TypeVar("T")


def _option(default: T, text: str) -> T:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    """The names are SGLang's, where it has the option."""

    host: str = _option("127.0.0.1", "The address to listen on.")
    port: int = _option(30000, "0 takes a free one.")
    api_key: str | None = _option(None, "Guards every route but health. Or set NYBBLE_API_KEY.")
    served_model_name: str | None = _option(None, "The model's name in the API; by default MODEL.")
    weight_version: str = _option("default", "A label that /generate reports.")
    seed: int | None = _option(None, "For requests that have none; by default a random one.")

    context_length: int = _option(0, "The most tokens of a prompt and its reply; 0 is the model's.")
    max_total_tokens: int = _option(0, "The cache's size in tokens; 0 sizes it by memory.")
    mem_fraction_static: float = _option(0.0, "The share of memory for the weights and the cache.")
    kv_cache_dtype: Literal["auto", "bf16", "bfloat16", "fp8_e4m3"] = field(
        default="auto", metadata={"help": "auto is the activations' type."}
    )
    max_running_requests: int = _option(256, "The most sequences in a step.")
    chunked_prefill_size: int = _option(2048, "The most tokens in a step.")
    schedule_policy: Literal["fcfs", "lpm"] = field(
        default="fcfs", metadata={"help": "First come, or longest cached prefix first."}
    )
    disable_radix_cache: bool = _option(False, "Turns the prefix cache off.")
    disable_overlap_schedule: bool = _option(False, "Plans each step after the last has ended.")
    speculative_num_steps: int = _option(0, "Tokens that the MTP layer drafts.")

    reasoning_parser: str = _option("auto", "auto (by the template), none, glm45 or qwen3.")
    tool_call_parser: str = _option("auto", "auto (by the template), none, glm47, qwen and more.")
    loop_guard: bool = _option(False, "Ends replies that repeat themselves.")
    incremental_streaming_output: bool = _option(False, "/generate streams only what is new.")
    enable_return_indexer_topk: bool = _option(False, "Lets /generate report the chosen keys.")

    lora_paths: tuple[str, ...] = _option((), "Adapters to load, each as NAME=DIR.")
    adapter_root: str | None = _option(None, "The only folder from which clients may load.")
    max_loaded_loras: int = _option(64, "The most adapters at once.")

    max_queued_requests: int = _option(4096, "Sequences that may wait; more get a 503.")
    max_body_bytes: int = _option(16 << 20, "A larger request gets a 413.")
    watchdog_timeout: float = _option(300.0, "Seconds after which a step ends the process.")
    drain_timeout: float = _option(300.0, "Seconds that requests get to finish after SIGTERM.")

    def __post_init__(self) -> None:
        positive = ("max_running_requests", "chunked_prefill_size", "max_body_bytes")
        for name in (*positive, "watchdog_timeout"):
            if not getattr(self, name) > 0:
                raise Error(f"--{name.replace('_', '-')} must be above 0")
        if not 0 <= self.mem_fraction_static <= 1:
            raise Error("--mem-fraction-static must be from 0 to 1")
        if not 0 <= self.port <= 65535:
            raise Error("--port must be from 0 to 65535")
        if self.api_key == "":
            raise Error("--api-key is empty; give a key, or leave the flag out")

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"
