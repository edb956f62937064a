"""The check that a command makes before it fetches or loads a weight."""

import logging
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from nybble import DistillOptions, RlOptions, SftOptions, _core
from nybble._core import Error
from nybble.cli.flags import Loading
from nybble.data.sets import Tokenization, load_tokens
from nybble.files import at_home, find_adapter, find_checkpoint, find_config, read_object
from nybble.memory import memory_options
from nybble.ranks.seats import Launch
from nybble.run import LearnerOptions, continues_run
from nybble.serve import ServeOptions
from nybble.train.sft import longest_trained

_log = logging.getLogger(__name__)


def check_run(out: Path, resume: bool, loading: Loading) -> Loading:
    """A resumed run goes on from its own adapter, so the one that it started from may be gone."""
    if continues_run(out, resume) and loading.adapter and not at_home(loading.adapter).exists():
        return replace(loading, adapter=None)
    return loading


def check_sft(name: str, data: list[Path], options: SftOptions, loading: Loading) -> None:
    """The data is read only if sequences of --max-length would not fit."""
    check = _checker(name, "sft", loading, options, sequences=options.batch_size)
    warning = check(options.max_length, 2)
    if warning and not options.resume and all(file.is_file() for file in data):
        longest = longest_trained(Tokenization(find_checkpoint(name, weights=False)), data, options)
        warning = check(longest, longest)
    _warn(warning)


def check_rl(name: str, reply_tokens: int, options: RlOptions, loading: Loading) -> None:
    check = _checker(name, "rl", loading, options, sequences=options.prompts * options.samples)
    length = reply_tokens + options.thinking_tokens + 1
    _warn(check(min(length, options.max_length or length), 2))


def check_student(name: str, options: DistillOptions, loading: Loading) -> None:
    """Routers' gradients are too small to count."""
    trained = options if options.train == "lora" else None
    check = _checker(name, "sft" if trained else "score", loading, trained)
    _warn(check(options.max_length, 2))


def check_serve(name: str, options: ServeOptions, loading: Loading) -> None:
    """The engine refuses these too, but only once the model has loaded."""
    options.find_adapters()
    folder = find_config(name)
    if options.speculative_num_steps:
        if loading.ranks > loading.tp * loading.pp:
            raise Error(
                "drafting does not work with data-parallel replicas: use --tp in their place"
            )
        if not read_object(folder / "config.json").get("num_nextn_predict_layers"):
            raise Error(f"{name} has no prediction (MTP) layer to draft with")
    if options.context_length > (most := Tokenization(folder).max_positions):
        raise Error(f"--context-length cannot be more than the model's {most} tokens")
    cache = 0 if options.mem_fraction_static else options.max_total_tokens
    fp8 = options.kv_cache_dtype == "fp8_e4m3"
    _warn(_checker(name, "serve", loading, fp8=fp8, cache_tokens=cache)(2, 2))


def check_scoring(name: str, loading: Loading, length: int = 2, data: Path | None = None) -> None:
    """Of any command that only runs a model. `data` is read only if some row might not fit."""
    check = _checker(name, "score", loading)
    if data and data.is_file() and check(sys.maxsize, 2):
        rows = load_tokens(Tokenization(find_checkpoint(name, weights=False)), data)
        length = max(map(len, rows), default=length)
    _warn(check(length, length if data else 2))


def check_pass(name: str, loading: Loading) -> None:
    """Of `quantize` and `prune`, in which each rank holds one whole layer whatever the layout."""
    check_scoring(name, replace(loading, tp=1, ep=0, etp=0, dp=loading.ranks))


def _checker(
    name: str,
    job: str,
    loading: Loading,
    trained: LearnerOptions | None = None,
    *,
    fp8: bool = False,
    **settled: Any,  # noqa: ANN401
) -> Callable[[int, int], str]:
    """Of the longest sequence that may come, and the longest that is sure to."""
    folder = find_config(name)
    layout: dict[str, Any] = {"tp": loading.tp, "ep": loading.ep, "etp": loading.etp}
    if loading.ranks > 1:
        loading.layout(folder)
    try:
        outline = _core.Outline(folder) if loading.pp == 1 else None  # No plan has stages.
    except Error:
        outline = None  # The sizes cannot be known yet, so loading has the last word.
    memory = memory_options(loading.weight_memory, None, loading.offload, loading.sweep_tokens)
    if trained:
        settled |= {
            "batch_tokens": trained.batch_tokens,
            "optimizer_state": trained.optimizer_state,
        }

    def check(length: int, certain: int) -> str:
        if outline is None:
            return ""
        prompt = int(job in ("rl", "serve"))
        planner = _core.Planner(
            outline,
            job,
            prompt_tokens=prompt,
            reply_tokens=max(min(length, outline.max_positions) - prompt, 1),
            recompute=not trained or trained.recompute,
            fp8_cache=fp8,
        )
        if loading.adapter is not None:
            planner.use_saved_adapter(find_adapter(loading.adapter))
        elif trained:
            planner.use_new_adapter(trained.rank, trained.targets, trained.shared_outer)
        planner.settle(memory=memory, **layout, **settled)
        return planner.check(
            device=loading.device,
            precision=loading.precision,
            ranks=loading.ranks,
            local_ranks=1 if Launch.of_this_process() else loading.ranks // loading.nnodes,
            certain_tokens=certain,
        )

    return check


def _warn(warning: str) -> None:
    if warning:
        _log.warning("%s", warning)
