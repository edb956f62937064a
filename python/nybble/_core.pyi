"""The C++ library. Long calls release the GIL; use one model from one thread at a time."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from os import PathLike
from typing import Any

_Path = str | PathLike[str]

__version__: str

class Error(Exception):
    """A problem that the user can mend; the message names the cause."""

def explain_bus_errors() -> None: ...
def gpu_obstacle() -> str | None: ...
def bench(
    parts: Sequence[str],
    on_row: Callable[[dict[str, object]], None],
    *,
    device: str = "auto",
    precision: str = "bf16",
    threads: int = 0,
    seed: int = 0,
    miniature: bool = False,
    tokens: Sequence[int] = (),
    layers: int | None = None,
    dense_layers: int | None = None,
    context: int | None = None,
    rank: int | None = None,
    targets: Sequence[str] = (),
    also: Sequence[str] = (),
    memory: Memory | None = None,
) -> None:
    """Gives `on_row` the device's rates, and then each case's figures."""

class Offload:
    def __init__(
        self,
        *,
        activations: bool = False,
        gradients: bool = False,
        optimizer: bool = False,
        adapter: bool = False,
    ) -> None: ...

class Memory:
    """Sizes are in bytes. None and 0 leave a choice to the engine."""

    def __init__(
        self,
        *,
        weight_memory: int | None = None,
        host_memory: int | None = None,
        offload: Offload | None = None,
        sweep_tokens: int = 0,
        cpu_threads: int | None = None,
    ) -> None: ...

class Model:
    def __init__(
        self,
        folder: _Path,
        *,
        device: str = "auto",
        precision: str = "bf16",
        threads: int = 0,
        instruction_set: str = "",
        latent_norm_eps: float | None = None,
        trainable: bool = False,
        activations: str = "bf16",
        memory: Memory = ...,
        division: Division | None = None,
    ) -> None: ...
    @property
    def streamed(self) -> bool: ...
    @property
    def sweep_tokens(self) -> int: ...
    @property
    def device(self) -> str: ...
    @property
    def description(self) -> str: ...
    @property
    def vocabulary(self) -> int: ...
    @property
    def max_positions(self) -> int: ...
    @property
    def weight_bytes(self) -> int: ...
    @property
    def peak_bytes(self) -> int: ...
    def reset_peak(self) -> None: ...
    def score(
        self,
        rows: Sequence[Sequence[int]],
        *,
        adapter: Adapter | None = None,
        temperature: float = 1.0,
    ) -> list[list[float]]: ...
    def save(self, folder: _Path) -> None: ...

class Adapter:
    @staticmethod
    def create(
        model: Model,
        *,
        rank: int = 16,
        alpha: float = 32.0,
        targets: Sequence[str] = (),
        seed: int = 0,
        rslora: bool = False,
        shared_outer: bool = False,
    ) -> Adapter: ...
    @staticmethod
    def load(model: Model, folder: _Path, *, trainable: bool = False) -> Adapter: ...
    def save(self, folder: _Path, base_model: str) -> None: ...
    @property
    def parameter_count(self) -> int: ...

class Slice:
    """GLM-5.2's shapes with fewer layers and random weights, made on the device."""

    def __init__(
        self,
        *,
        layers: int = 8,
        dense_layers: int = 0,
        miniature: bool = False,
        device: str = "auto",
        threads: int = 0,
        seed: int = 0,
    ) -> None: ...
    @property
    def model(self) -> Model: ...

MAX_TOP_LOGPROBS: int

class Request:
    """docs/internals/engine.md explains the options."""

    def __init__(
        self,
        prompt: Sequence[int],
        *,
        max_tokens: int,
        stop_tokens: Sequence[int] = (),
        min_tokens: int = 0,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        penalize_prompt: bool = True,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        logit_bias: Mapping[int, float] = {},
        seed: int = 0,
        top_logprobs: int = 0,
        logprob_tokens: Sequence[int] = (),
        prompt_logprobs_from: int | None = None,
        cache_key: str = "",
        constrained: bool = False,
        routed_experts: bool = False,
        selected_keys: bool = False,
    ) -> None: ...

class Outline:
    """A checkpoint's tensors and their sizes, from its config files if it has no others."""

    def __init__(self, folder: _Path) -> None: ...
    @property
    def max_positions(self) -> int: ...

class Planner:
    """A job of that kind, with no adapter until it is given one."""

    def __init__(
        self,
        outline: Outline,
        job: str,
        *,
        prompt_tokens: int = 0,
        reply_tokens: int,
        samples: int = 1,
        recompute: bool = True,
        fp8_cache: bool = False,
    ) -> None: ...
    def use_new_adapter(self, rank: int, targets: Sequence[str], shared_outer: bool) -> None: ...
    def use_saved_adapter(self, folder: _Path) -> None: ...
    def settle(
        self,
        *,
        tp: int,
        ep: int,
        etp: int,
        memory: Memory,
        sequences: int | None = None,
        batch_tokens: int | None = None,
        cache_tokens: int | None = None,
        optimizer_state: str | None = None,
    ) -> None:
        """0 and None are left to `report`'s choice, and to the engine's defaults in `check`."""
    def report(self, gpus: str, host_bytes: int | None, disk_bytes: int | None) -> str:
        """A JSON object."""
    def check(
        self, *, device: str, precision: str, ranks: int, local_ranks: int, certain_tokens: int
    ) -> str:
        """Raises if the job cannot fit this machine. Returns a warning if it may not, or ""."""

class Scored:
    """Each list has an entry a token; `top` and `chosen` are empty unless they were asked for."""

    @property
    def tokens(self) -> list[int]: ...
    @property
    def logprobs(self) -> list[float]: ...
    @property
    def top(self) -> list[list[tuple[int, float]]]: ...
    @property
    def chosen(self) -> list[list[float]]: ...

class _Answer(Scored):
    @property
    def prompt(self) -> Scored: ...
    @property
    def cached_tokens(self) -> int: ...
    @property
    def verifications(self) -> int: ...
    @property
    def drafted(self) -> int: ...
    @property
    def accepted(self) -> int: ...
    @property
    def routed_experts(self) -> bytes:
        """int32 [prompt + output - 1, mixture layers, top_k]."""
    @property
    def selected_keys(self) -> bytes:
        """int32 [prompt + output - 1, layers, index_topk]."""

class Completion(_Answer):
    @property
    def stopped(self) -> bool: ...

class Event(_Answer):
    """What is new of one request. Its first has the prompt's scores, and its last a `finish`."""

    @property
    def id(self) -> int: ...
    @property
    def finish(self) -> str | None:
        """None, or one of stop, length, abort and error."""
    @property
    def error(self) -> str: ...

class Bundle:
    @property
    def server(self) -> int: ...

class Round:
    """Requests on their way to rollout servers and back. See src/remote/round.h."""

    def __init__(self, requests: Sequence[Request], vocabulary: int) -> None: ...
    def deal(self, places: Sequence[float], servers: int) -> list[Bundle]: ...
    def redeal(self, bundle: Bundle, servers: int) -> list[Bundle]: ...
    def body(self, bundle: Bundle, adapter: str, *, raw_seed: bool) -> str: ...
    def receive(self, bundle: Bundle, reply: str) -> None: ...
    def completions(self) -> list[Completion]: ...

class Probe:
    def __init__(self, tokens: Sequence[int], logprobs: Sequence[float]) -> None: ...
    def body(self) -> str: ...
    def difference(self, reply: str) -> str: ...

def checkpoint_digest(folder: _Path) -> str: ...
def write_sglang_adapter(folder: _Path, pickle: _Path) -> str: ...

class Engine:
    def __init__(
        self,
        model: Model,
        *,
        batch_tokens: int = 2048,
        max_running: int = 256,
        cache_tokens: int = 0,
        memory_fraction: float = 0.0,
        context_length: int = 0,
        fp8_cache: bool = False,
        prefix_cache: bool = True,
        longest_prefix_first: bool = False,
        draft_steps: int = 0,
        overlap: bool | None = None,
    ) -> None: ...
    def generate(
        self,
        requests: Sequence[Request],
        *,
        adapter: Adapter | None = None,
        on_token: Callable[[int, int], bool | None] | None = None,
    ) -> list[Completion]:
        """`on_token` gets a request's index and its token, and returns True to end it there."""

class Service:
    """The engine's loop on a thread of its own, which has the model until `close`."""

    def __init__(
        self,
        model: Model,
        *,
        batch_tokens: int = 2048,
        max_running: int = 256,
        cache_tokens: int = 0,
        memory_fraction: float = 0.0,
        context_length: int = 0,
        fp8_cache: bool = False,
        prefix_cache: bool = True,
        longest_prefix_first: bool = False,
        draft_steps: int = 0,
        overlap: bool | None = None,
    ) -> None: ...
    @property
    def context_length(self) -> int: ...
    @property
    def closed(self) -> bool: ...
    def check(self, request: Request, adapter: str | None = None) -> None: ...
    def submit(self, request: Request, adapter: str | None = None) -> int: ...
    def abort(self, id: int) -> None: ...
    def allow(self, id: int, mask: bytes) -> None: ...
    def fileno(self) -> int: ...
    def events(self) -> list[Event]: ...
    def stats(self) -> dict[str, float]: ...

    # These wait for the loop.
    def load_adapter(self, name: str, folder: _Path) -> None: ...
    def unload_adapter(self, name: str) -> None: ...
    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def flush_cache(self) -> None: ...
    def check_cache(self) -> None: ...
    def close(self, drain: bool = True) -> None: ...

class Example:
    def __init__(self, tokens: Sequence[int], trained: Sequence[bool]) -> None: ...

class Episode:
    def __init__(self) -> None: ...
    reward: float
    truncated: bool
    def add_turn(self, prompt: Sequence[int], completion: Scored) -> None: ...
    def add_tokens(
        self, prompt: Sequence[int], tokens: Sequence[int], logprobs: Sequence[float]
    ) -> None: ...

class SftMetrics:
    @property
    def loss(self) -> float: ...
    @property
    def tokens(self) -> int: ...
    @property
    def gradient_norm(self) -> float: ...

class GrpoMetrics:
    @property
    def loss(self) -> float: ...
    @property
    def tokens(self) -> int: ...
    @property
    def gradient_norm(self) -> float: ...
    @property
    def reward(self) -> float: ...
    @property
    def logprob_gap(self) -> float: ...
    @property
    def entropy(self) -> float: ...
    @property
    def kl(self) -> float: ...
    @property
    def flat_groups(self) -> int: ...
    @property
    def clipped(self) -> float: ...
    @property
    def corrected(self) -> float: ...
    @property
    def policy_share(self) -> float: ...
    @property
    def kl_share(self) -> float: ...
    @property
    def entropy_share(self) -> float: ...

class Averaging(Enum):
    episodes = 0
    tokens = 1
    constant = 2

class Correction(Enum):
    none = 0
    truncate = 1
    mask = 2

class PolicyLoss:
    def __init__(self, algorithm: str = "grpo") -> None: ...
    scale_advantages: bool
    averaging: Averaging
    max_tokens: int
    episode_ratio: bool
    clip_weight: bool
    clip_low: float
    clip_high: float
    mask_truncated: bool
    kl: float
    entropy: float
    correction: Correction
    correction_low: float
    correction_high: float
    def check(self) -> None: ...

class PolicyBatch:
    def __init__(
        self,
        trainer: Trainer,
        groups: Sequence[Sequence[Episode]],
        loss: PolicyLoss | None = None,
        *,
        temperature: float = 1.0,
        reference: Adapter | None = None,
    ) -> None: ...
    def remember_policy(self) -> None: ...
    def gradients(self) -> GrpoMetrics: ...
    def step(self, learning_rate: float) -> GrpoMetrics: ...

class Parameters: ...

class Trainer:
    def __init__(
        self,
        model: Model,
        adapter: Adapter | None,
        *,
        parameters: Parameters | None = None,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
        max_gradient_norm: float = 1.0,
        batch_tokens: int = 4096,
        recompute: bool = True,
        optimizer_state: str = "f32",
        skip_non_finite: bool = False,
    ) -> None: ...
    @property
    def fault(self) -> str: ...
    @property
    def steps(self) -> int: ...
    def sft_step(self, examples: Sequence[Example], learning_rate: float) -> SftMetrics: ...
    def sft_loss(self, examples: Sequence[Example]) -> float: ...
    def sft_gradients(self, examples: Sequence[Example]) -> dict[str, list[float]]: ...
    def forward_backward(
        self,
        examples: Sequence[Example],
        loss: Callable[[int, list[float], list[float]], tuple[Sequence[float], Sequence[float]]],
        *,
        temperature: float = 1.0,
        entropy_gradients: bool = False,
    ) -> None: ...
    def gradients(self) -> dict[str, list[float]]: ...
    def update(self, learning_rate: float) -> float:
        """Takes an optimizer step, and returns the gradient's norm."""
    def save_state(self, file: _Path) -> None: ...
    def load_state(self, file: _Path) -> None: ...

class HealthWatch:
    window: int
    def add(self, line: Mapping[str, float]) -> list[str]: ...
    @property
    def warnings(self) -> list[str]: ...

class Divergences:
    """An entry for each target."""

    @property
    def kl(self) -> list[float]: ...
    @property
    def reference_logprobs(self) -> list[float]: ...
    @property
    def logprobs(self) -> list[float]: ...
    @property
    def agreements(self) -> list[int]: ...

def divergences(
    reference: Model,
    candidate: Model,
    examples: Sequence[Example | Sequence[int]],
    *,
    reference_adapter: Adapter | None = None,
    adapter: Adapter | None = None,
    batch_tokens: int = 4096,
) -> list[Divergences]:
    """KL(reference || candidate). A plain row's targets are its tokens after the first."""

def summarize_divergences(parts: Sequence[Divergences]) -> dict[str, float]:
    """`tokens`, and the means `kl`, `top1_agreement`, `reference_loss` and `loss`."""

class _Estimate:
    @property
    def value(self) -> float: ...
    @property
    def interval(self) -> list[float] | None: ...
    def minus(self, other: _Estimate) -> dict[str, Any]: ...

class Rate(_Estimate):
    def __init__(self, outcomes: Sequence[bool]) -> None: ...

class Mean(_Estimate):
    def __init__(
        self, totals: Sequence[float], counts: Sequence[int], least: float = ..., most: float = ...
    ) -> None: ...

def student_quantile(degrees: int) -> float: ...

class Student:
    """A model that shares with `teacher` the weights that are the same in both."""

    def __init__(
        self,
        folder: _Path,
        teacher: Model | None,
        *,
        trains_routers: bool = False,
        device: str = "auto",
        precision: str = "bf16",
        threads: int = 0,
        latent_norm_eps: float | None = None,
        memory: Memory = ...,
        division: Division | None = None,
    ) -> None: ...
    @property
    def model(self) -> Model: ...
    @property
    def routers(self) -> Parameters: ...
    @property
    def router_scale(self) -> float: ...
    def save_routers(self, file: _Path) -> None: ...
    def load_routers(self, file: _Path) -> None: ...

class Teacher: ...

class LiveTeacher(Teacher):
    def __init__(self, model: Model, adapter: Adapter | None = None) -> None: ...

class CachedTeacher(Teacher):
    def __init__(
        self,
        file: _Path,
        examples: Sequence[Example],
        vocabulary: int,
        teacher_id: int | None = None,
    ) -> None: ...
    @property
    def top_k(self) -> int: ...
    @property
    def teacher_id(self) -> int: ...

def merge(
    source: _Path,
    adapter: _Path,
    out: _Path,
    *,
    rounding: str = "auto",
    dequantize: bool = False,
    threads: int = 0,
    on_progress: Callable[[int, int], None] | None = None,
) -> str:
    """A JSON object."""

def replace_routers(
    source: _Path,
    routers: _Path,
    out: _Path,
    *,
    on_progress: Callable[[int, int], None] | None = None,
) -> str:
    """A JSON object."""

def check_student(folder: _Path, *, trains_routers: bool) -> None: ...
def weights_digest(folder: _Path) -> int: ...
def write_top_logits(
    teacher: Model,
    examples: Sequence[Example],
    file: _Path,
    *,
    top_k: int = 64,
    teacher_id: int = 0,
    batch_tokens: int = 4096,
    on_progress: Callable[[int, int], None] | None = None,
) -> None: ...
def distill_gradients(
    trainer: Trainer, teacher: Teacher, examples: Sequence[Example]
) -> Divergences: ...
def distill_loss(
    student: Model,
    teacher: Teacher,
    examples: Sequence[Example],
    *,
    adapter: Adapter | None = None,
    batch_tokens: int = 4096,
) -> Divergences: ...
def check_json(data: bytes, what: str) -> None: ...
def check_json_depth(data: bytes, what: str) -> None: ...
def inspect(folder: _Path, *, all_scales: bool = False) -> str:
    """A JSON object."""

class Calibrator:
    """What data tells `quantize`."""

def calibrator(
    sequences: Sequence[Sequence[int]],
    *,
    span: int = 4096,
    device: str = "auto",
    precision: str = "bf16",
    threads: int = 0,
    latent_norm_eps: float | None = None,
    weight_memory: int | None = None,
    on_progress: Callable[[int, int], None] | None = None,
    ranks: Communicator | None = None,
    summon: Callable[[], None] | None = None,
) -> Calibrator: ...
def assist_pass(ranks: Communicator) -> None: ...
def compare_checkpoints(
    reference: _Path,
    candidate: _Path,
    sequences: Sequence[Sequence[int]],
    *,
    device: str = "auto",
    precision: str = "bf16",
    threads: int = 0,
    latent_norm_eps: float | None = None,
    weight_memory: int | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> dict[str, float]: ...
def saturation(model: Model) -> list[dict[str, Any]]: ...
def prune(
    source: _Path,
    out: _Path,
    *,
    keep: int,
    method: str,
    seed: int,
    sequences: Sequence[Sequence[int]],
    statistics: _Path | None,
    held_out: Sequence[Sequence[int]],
    device: str,
    precision: str,
    threads: int,
    latent_norm_eps: float | None,
    weight_memory: int | None,
    batch_tokens: int,
    shard_bytes: int,
    on_progress: Callable[[str, int, int], None] | None,
    ranks: Communicator | None = None,
    summon: Callable[[], None] | None = None,
) -> str:
    """A JSON object."""

def quantize(
    source: _Path,
    out: _Path,
    *,
    recipe: str = "auto",
    also: Sequence[str] = (),
    scales: str = "search",
    format: str | None = None,
    unit_expert_scales: bool = False,
    weight_only: bool = False,
    calibrator: Calibrator | None = None,
    threads: int = 0,
    shard_bytes: int = 5_000_000_000,
    on_progress: Callable[[int, int], None] | None = None,
) -> str:
    """A JSON object."""

class PredictionTrainer:
    def __init__(
        self,
        model: Model,
        *,
        adapter: Adapter | None = None,
        depth: int = 1,
        batch_tokens: int = 4096,
        seed: int = 0,
    ) -> None: ...
    def step(self, examples: Sequence[Example], learning_rate: float) -> SftMetrics: ...
    def gradients(self, examples: Sequence[Example]) -> dict[str, list[float]]: ...
    def write_after(self, train: Callable[[], None], out: _Path) -> None:
        """Claims the folder, calls `train`, and writes the checkpoint with the layer."""

def score_predictions(
    model: Model, examples: Sequence[Example], *, adapter: Adapter | None = None, depth: int = 1
) -> list[list[float]]:
    """For each step of a chain of the MTP layer, all targets' log-probabilities."""

def copy_files(source: _Path, names: Sequence[str], destination: _Path) -> None:
    """Settings and templates become plain UTF-8."""

def write_random_checkpoint(
    folder: _Path, *, seed: int = 0, prediction_layer: bool = False
) -> None:
    """Adds bf16 random weights to a folder that holds a config.json."""

class Level:
    """A level of the platformer."""

    @staticmethod
    def parse(text: str, name: str = "level") -> Level: ...
    @staticmethod
    def read(file: _Path) -> Level: ...
    @staticmethod
    def generate(
        seed: int, *, length: int = 80, difficulty: int = 2, held_out: bool = False
    ) -> Level: ...
    @property
    def text(self) -> str: ...
    def solve(self, seed: int = 0) -> list[str] | None:
        """Replies that reach the flag, if the search finds any."""

class PlatformerGame:
    def __init__(self, level: Level, history: int = 0) -> None: ...
    @staticmethod
    def rules() -> str: ...
    @staticmethod
    def all_moves() -> list[str]: ...
    def messages(self) -> list[dict[str, str]]: ...
    def step(self, reply: str) -> float | None: ...
    def metrics(self) -> dict[str, float]: ...
    def replay(self) -> list[list[int]]:
        """For each frame: the turn, then x and y in pixels of the player and of each enemy."""
    @property
    def level(self) -> Level: ...
    @property
    def observations(self) -> list[str]: ...
    @property
    def moves(self) -> list[str]: ...
    @property
    def outcome(self) -> str:
        """playing, flag, pit, enemy or clock."""

class MarioGame(PlatformerGame):
    """Super Mario Bros. in an emulator's process. `level` is what has been seen of world 1-1."""

    def __init__(
        self, host: _Path, core: _Path, rom: _Path, history: int = 0, timeout: int = 20
    ) -> None: ...
    def close(self) -> None: ...
    @property
    def process(self) -> int:
        """The emulator's process id; 0 once it has ended."""

class CallFormat(Enum):
    GLM = 0
    QWEN = 1
    QWEN_CODER = 2

class ToolCall:
    @property
    def index(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def arguments(self) -> str:
        """A JSON object."""

class Reply:
    @property
    def reasoning(self) -> str: ...
    @property
    def content(self) -> str: ...
    @property
    def calls(self) -> list[ToolCall]: ...

class ReplyParser:
    def __init__(
        self,
        *,
        reasoning: bool = False,
        starts_in_reasoning: bool = False,
        call_format: CallFormat | None = None,
        tools: str = "[]",
    ) -> None: ...
    def feed(self, text: str) -> Reply: ...
    def finish(self, text: str = "") -> Reply: ...
    @property
    def in_reasoning(self) -> bool: ...
    @property
    def call_count(self) -> int: ...

class LoopGuard:
    def feed(self, text: str) -> bool: ...
    @property
    def reason(self) -> str: ...
    @property
    def offset(self) -> int: ...

# Ranks: see comm/crew.h and comm/communicator.h.

class Seat:
    def __init__(
        self, host: str, port: int, *, nodes: int, node: int, place: int, token: str, build: str
    ) -> None: ...

class Crew:
    @staticmethod
    def lead(seat: Seat, size: int, timeout: float) -> Crew: ...
    @staticmethod
    def join(seat: Seat) -> Crew | None: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def port(self) -> int: ...
    @property
    def fault(self) -> str | None: ...
    def assembled(self, seconds: float) -> bool: ...
    def send(self, message: bytes) -> None: ...
    def receive(self) -> bytes | None: ...
    def collect(self) -> list[str]: ...
    def set_error(self, error: str) -> None: ...
    def fail_here(self, error: str) -> None: ...
    def fail_job(self, fault: str) -> None: ...
    def ask_to_stop(self) -> None: ...
    def await_stop(self) -> str | None: ...
    def close(self) -> None: ...

class Mpi:
    @staticmethod
    def launched(libraries: Sequence[str]) -> Mpi: ...
    def broadcast(self, text: str) -> str: ...
    def finalize(self) -> None: ...
    def exit(self) -> None: ...

class Communicator:
    @property
    def size(self) -> int: ...
    @property
    def description(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def sharers(self) -> int: ...
    @property
    def sent_bytes(self) -> int: ...
    @property
    def received_bytes(self) -> int: ...
    def self_test(self) -> float: ...

class Division:
    def __init__(self, ranks: Communicator, *, tp: int, ep: int, etp: int, stages: int) -> None: ...
    @property
    def ranks(self) -> Communicator: ...

def connect(
    crew: Crew,
    *,
    device: str,
    precision: str,
    threads: int,
    mpi_libraries: Sequence[str],
    nccl_libraries: Sequence[str],
    launched: Mpi | None,
) -> Communicator: ...
def fewest_ranks(tp: int, ep: int, etp: int) -> int: ...
def check_layout(
    folder: _Path, ranks: int, *, tp: int, ep: int, etp: int, stages: int
) -> tuple[int, int, int]: ...
def pack_record(record: Example | Request | Episode | PolicyLoss | Memory) -> bytes: ...
def unpack_record(kind: type, packed: bytes) -> object: ...
