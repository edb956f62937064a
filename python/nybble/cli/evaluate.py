"""The eval command."""

import json
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from nybble import Error, Model, Sampling, evaluation
from nybble.cli.activations import Running, note_saturation, saturation_figures
from nybble.cli.flags import Json, Name, Seed, with_option_flags
from nybble.cli.output import progress, show
from nybble.cli.start import check_scoring
from nybble.data.rows import require_files
from nybble.evaluation import Evaluation
from nybble.files import find_adapter
from nybble.games.nes import Nes
from nybble.games.platformer import Platformer
from nybble.options import changed, flag, option

Task = Literal["platformer", "nes", "gsm8k", "perplexity", "loops", "kl"]

_REPLYING = {"data", "limit", "thinking", *(field.name for field in fields(Sampling))}
_PLAYING = {"episodes", "temperature", "thinking_tokens"}
_FLAGS_OF: dict[Task, set[str]] = {
    "perplexity": {"data", "limit", "max_length"},
    "kl": {"data", "limit", "max_length"},
    "gsm8k": {*_REPLYING, "shots", "shot_data", "plain", "loop_guard"},
    "loops": _REPLYING,
    "platformer": {*_PLAYING, *(field.name for field in fields(Platformer))},
    "nes": {*_PLAYING, *(field.name for field in fields(Nes))},
}


@dataclass(frozen=True, kw_only=True)
class _Options:
    data: Path | None = option(None, "Text, questions or prompts. gsm8k and loops have their own.")
    limit: int | None = option(None, "Use only the first N windows, questions or prompts.")
    max_length: int = 2048
    shots: int = option(5, "Worked examples before each question.")
    shot_data: Path | None = option(None, "Where the worked examples come from.")
    plain: bool = option(False, "Leave the chat template out.")
    thinking: bool = option(False, "Let the model think first.")
    loop_guard: bool = option(False, "Stop a reply that repeats itself.")
    episodes: int = option(200, "Games to play.")
    thinking_tokens: int = 0
    rom: Path | None = None
    core: Path | None = None


@with_option_flags()
def evaluate(
    name: Name,
    task: Annotated[Task, Option(help="What to measure.")],
    *,
    against: Annotated[
        str | None, Option(metavar="MODEL", help="The baseline to compare with, or kl's reference.")
    ] = None,
    against_adapter: Annotated[
        str | None, Option(metavar="DIR", help="The baseline's adapter.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="A new file for a JSON line on each item.")
    ] = None,
    options: _Options,
    sampling: Sampling,
    game: Platformer,
    loading: Running,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Measure a model, with 95% confidence intervals, alone or against another."""
    _require_fitting_flags(task, options, sampling, game)
    played = _nes(options, game) if task == "nes" else game
    if against is None and against_adapter is not None:
        against = name
    if task == "kl" and against is None:
        raise Error("--task kl needs a reference: give --against MODEL")
    if out is not None:
        _require_new_file(out)
    if against_adapter is not None:
        find_adapter(against_adapter)

    alike = against == name and loading.activations == "bf16"
    loading = loading.for_two() if task == "kl" and not alike else loading
    baseline = replace(loading, adapter=against_adapter, activations="bf16")
    if against is not None:  # A mistake here should not wait for the first model's results.
        check_scoring(against, baseline)
    model = loading.load(name)
    shared = model.with_adapter(against_adapter) if alike else None
    if task == "kl":
        with progress("Comparing") as advance:
            result = evaluation.kl(
                model,
                shared or baseline.load(str(against)),
                options.data or (),
                max_length=options.max_length,
                limit=options.limit,
                on_progress=advance,
            )
    else:
        result = _measure(task, model, options, sampling, played, seed)
    figures = dict(result.figures) | (saturation_figures(model) if as_json else {})
    note_saturation(model)
    try:
        _record(out, result, "candidate")
        if against is not None and task != "kl":
            del model  # Two checkpoints need not fit in memory together.
            other = _measure(
                task, shared or baseline.load(against), options, sampling, played, seed
            )
            figures["baseline"] = other.figures
            _record(out, other, "baseline")
            figures["paired"] = evaluation.compare(result, other)
    finally:  # What has been measured is shown, whatever becomes of the rest.
        show(figures if as_json else _readable(figures), as_json)


def _require_fitting_flags(task: Task, options: _Options, *groups: Sampling | Platformer) -> None:
    for group in (options, *groups):
        others = (field.name for field in fields(group) if field.name not in _FLAGS_OF[task])
        if foreign := changed(group, *others):
            raise Error(f"--task {task} does not take {flag(foreign[0])}")
    if task in ("perplexity", "kl") and options.data is None:
        raise Error(f"--task {task} needs --data")
    require_files(options.data, options.shot_data)


def _nes(options: _Options, game: Platformer) -> Nes:
    if options.rom is None:
        raise Error("--task nes needs --rom")
    return Nes(
        rom=options.rom, core=options.core, history=game.history, reply_tokens=game.reply_tokens
    )


def _measure(
    task: Task,
    model: Model,
    options: _Options,
    sampling: Sampling,
    game: Platformer | Nes,
    seed: int,
) -> Evaluation:
    with progress("Evaluating") as advance:
        if task in ("platformer", "nes"):
            return evaluation.platformer(
                model,
                game,
                episodes=options.episodes,
                temperature=1.0 if sampling.temperature is None else sampling.temperature,
                thinking_tokens=options.thinking_tokens,
                seed=seed,
            )
        chosen = {name: value for name, value in vars(options).items() if name in _FLAGS_OF[task]}
        if task == "perplexity":
            return evaluation.perplexity(model, **chosen, on_progress=advance)
        run = evaluation.gsm8k if task == "gsm8k" else evaluation.loops
        return run(model, **chosen, sampling=sampling, seed=seed, on_progress=advance)


def _require_new_file(out: Path) -> None:
    """Before the run, so that no items are lost to a place that cannot be written."""
    if out.exists():
        raise Error(f"{out} exists; choose another --out")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.touch(exist_ok=False)
        out.unlink()
    except OSError as error:
        raise Error(f"--out {out} cannot be written: {error}") from error


def _record(out: Path | None, result: Evaluation, side: str) -> None:
    if out is not None:
        with out.open("a") as lines:
            lines.writelines(json.dumps({"model": side, **item}) + "\n" for item in result.items)


def _readable(figures: dict[str, Any]) -> dict[str, object]:
    """With each interval beside its figure, and the comparison's figures on lines of their own."""
    lines: dict[str, object] = {}
    for name, value in figures.items():
        if name == "baseline":
            lines |= {f"baseline {key}": item for key, item in _readable(value).items()}
        elif name == "paired":
            for key, change in value.items():
                text = _with_interval(change["difference"], change["interval"])
                if "p_value" in change:
                    text += "; {gained} gained, {lost} lost, p = {p_value:.2g}".format(**change)
                lines[f"{key} less baseline's"] = text
        elif f"{name}_interval" in figures:
            lines[name] = _with_interval(value, figures[f"{name}_interval"])
        elif not name.endswith("_interval"):
            lines[name] = value
    return lines


def _with_interval(value: float, interval: list[float] | None) -> str:
    ends = "" if interval is None else f"  (95%: {interval[0]:.4g} to {interval[1]:.4g})"
    return f"{value:.5g}{ends}"
