"""The check that sft, rl and serve make before they fetch or load a weight."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nybble import RlOptions, SftOptions, _core
from nybble._core import Error
from nybble.cli.flags import Loading
from nybble.data.sets import Tokenization
from nybble.files import find_adapter, find_checkpoint, find_config
from nybble.memory import memory_options
from nybble.ranks.seats import Launch
from nybble.run import LearnerOptions
from nybble.serve import ServeOptions
from nybble.train.sft import longest_trained

_log = logging.getLogger(__name__)


def check_sft(name: str, data: list[Path], options: SftOptions, loading: Loading) -> None:
    """The data is read only if sequences of --max-length would not fit."""
    check = _training_check(name, "sft", options, loading, options.batch_size)
    warning = check(options.max_length, 2)
    if warning and not options.resume and all(file.is_file() for file in data):
        longest = longest_trained(Tokenization(find_checkpoint(name, weights=False)), data, options)
        warning = check(longest, longest)
    _warn(warning)


def check_rl(name: str, reply_tokens: int, options: RlOptions, loading: Loading) -> None:
    check = _training_check(name, "rl", options, loading, options.prompts * options.samples)
    length = reply_tokens + options.thinking_tokens + 1
    _warn(check(min(length, options.max_length or length), 2))


def check_serve(name: str, options: ServeOptions, loading: Loading) -> None:
    if (outline := _outline(name)) is None:
        return
    fp8 = options.kv_cache_dtype == "fp8_e4m3"
    planner = _core.Planner(outline, "serve", prompt_tokens=1, reply_tokens=1, fp8_cache=fp8)
    cache = 0 if options.mem_fraction_static else options.max_total_tokens
    _warn(_check(planner, loading, 2, cache_tokens=cache))


def _training_check(
    name: str, job: str, options: LearnerOptions, loading: Loading, sequences: int
) -> Callable[[int, int], str]:
    """Of the longest sequence that may come, and the longest that is sure to."""
    outline = _outline(name)

    def check(length: int, certain: int) -> str:
        if outline is None:
            return ""
        prompt = int(job == "rl")
        reply = max(min(length, outline.max_positions) - prompt, 1)
        planner = _core.Planner(
            outline, job, prompt_tokens=prompt, reply_tokens=reply, recompute=options.recompute
        )
        if loading.adapter is None:
            planner.use_new_adapter(options.rank, options.targets, options.shared_outer)
        else:
            try:
                planner.use_saved_adapter(find_adapter(loading.adapter))
            except Error:
                return ""  # Reading it may take the model's weights. If not, loading says why.
        batches = {"sequences": sequences, "batch_tokens": options.batch_tokens}
        return _check(planner, loading, certain, optimizer_state=options.optimizer_state, **batches)

    return check


def _outline(name: str) -> _core.Outline | None:
    """None if the sizes cannot be known yet. Loading the model then has the last word."""
    folder = find_config(name)
    try:
        return _core.Outline(folder)
    except Error:
        return None


def _check(planner: _core.Planner, loading: Loading, certain: int, **settled: Any) -> str:  # noqa: ANN401
    if loading.pp > 1:
        return ""  # The plan knows nothing of pipeline stages.
    memory = memory_options(loading.weight_memory, None, loading.offload, loading.sweep_tokens)
    planner.settle(tp=loading.tp, ep=loading.ep, etp=loading.etp, memory=memory, **settled)
    return planner.check(
        device=loading.device,
        precision=loading.precision,
        ranks=loading.ranks,
        local_ranks=1 if Launch.of_this_process() else loading.ranks // loading.nnodes,
        certain_tokens=certain,
    )


def _warn(warning: str) -> None:
    if warning:
        _log.warning("%s", warning)
