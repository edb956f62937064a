"""The commands. Each parses its flags, calls the library and shows the result."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

import nybble
from nybble import Error, Model, RlOptions, Sampling, SftOptions, platformer
from nybble.cli.flags import Loading, split_names, with_option_flags
from nybble.cli.output import note, progress, show, training, write
from nybble.data import load_tokens
from nybble.demo import demo as run_demo
from nybble.platformer import Platformer

app = typer.Typer(
    help="Compress, post-train and run 4-bit mixture-of-experts models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Name = Annotated[str, Argument(metavar="MODEL", help="A folder or a Hugging Face name.")]
Json = Annotated[bool, Option("--json", help="Put JSON lines alone on standard output.")]
Seed = Annotated[int, Option(metavar="N", help="Fixes everything random.")]
Rows = Annotated[Path, Option(metavar="FILE", help="JSON lines, or a .txt file.")]
RunFolder = Annotated[Path, Option(metavar="DIR", help="The run's folder.")]
Env = Annotated[Literal["platformer"], Option(help="The environment.")]
Episodes = Annotated[int, Option(metavar="N", min=1, help="Games to play.")]

_SCORED_AT_ONCE = 16


def _show_version(asked: bool) -> None:
    if asked:
        write(f"nybble {nybble.__version__}\n")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
@with_option_flags(without=("adapter", "latent_norm_eps"))
def demo(
    *,
    out: Annotated[Path | None, Option(metavar="DIR", help="By default nybble-demo.")] = None,
    full: Annotated[bool, Option("--full", help="Train longer, on harder levels.")] = False,
    loading: Loading,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Pretrain a tiny model, quantize it, and teach it the platformer with SFT and GRPO."""
    summary = run_demo(
        out,
        full=full,
        seed=seed,
        device=loading.device,
        precision=loading.precision,
        threads=loading.threads,
        watch=lambda title: training(title, as_json=False),
    )
    headline = {key: summary[key] for key in ("flag_rate", "logprob_gap", "seconds", "report")}
    show(summary if as_json else headline, as_json)


@app.command()
def inspect(name: Name, as_json: Json = False) -> None:
    """Show what a checkpoint holds."""
    report = nybble.inspect(name)
    show(report, as_json)
    if report["problems"]:
        raise Error(f"{name} cannot be loaded: {report['problems'][0]}")


@app.command()
def quantize(
    name: Name,
    out: Annotated[Path, Option(metavar="DIR", help="Where to write the checkpoint.")],
    also: Annotated[
        list[str] | None, Option(metavar="NAMES", help="More layers, such as o_proj,q_b_proj.")
    ] = None,
    scales: Annotated[
        Literal["search", "modelopt"],
        Option(help="Search block scales for the least error, or write ModelOpt's own bytes."),
    ] = "search",
    as_json: Json = False,
) -> None:
    """Write a checkpoint in NVFP4, with no calibration data."""
    with progress("Quantizing") as advance:
        summary = nybble.quantize(
            name, out, also=split_names(also), scales=scales, on_progress=advance
        )
    show(summary, as_json)


@app.command()
@with_option_flags()
def generate(
    name: Name,
    prompt: Annotated[str, Option(help="A message, or text to continue if there is no template.")],
    *,
    thinking: Annotated[bool, Option("--thinking", help="Let the model think first.")] = False,
    sampling: Sampling,
    loading: Loading,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Reply to a prompt. Sampling follows the checkpoint's own defaults."""
    result = loading.load(name).generate(
        prompt, sampling, seed=seed, thinking=thinking, on_text=None if as_json else write
    )
    if as_json:
        show(asdict(result), as_json)
    else:
        write("\n")
    if not result.stopped:
        note(f"Stopped at the limit of {len(result.tokens)} tokens; --max-tokens sets it.")


@app.command()
@with_option_flags()
def score(
    name: Name, data: Rows, *, loading: Loading, seed: Seed = 0, as_json: Json = False
) -> None:
    """Give the log-probability of each token of each row, after the first."""
    model = loading.load(name)
    for number, logprobs in enumerate(_score(model, load_tokens(model, data)), 1):
        if as_json:
            show({"logprobs": logprobs, "weight_bytes": model.core.weight_bytes}, as_json)
        else:
            write(f"row {number}: {math.fsum(logprobs):.4f} over {len(logprobs)} tokens\n")


def _score(model: Model, rows: list[list[int]]) -> Iterator[list[float]]:
    with progress("Scoring") as advance:
        for start in range(0, len(rows), _SCORED_AT_ONCE):
            advance(start, len(rows))
            yield from model.score(rows[start : start + _SCORED_AT_ONCE])


@app.command()
@with_option_flags()
def sft(
    name: Name,
    data: Rows,
    out: RunFolder,
    *,
    eval_data: Annotated[Path | None, Option(metavar="FILE", help="Held-out rows.")] = None,
    options: SftOptions,
    loading: Loading,
    as_json: Json = False,
) -> None:
    """Fine-tune a LoRA adapter on conversations or text."""
    model = loading.load(name)
    with training("SFT", as_json) as on_step:
        nybble.sft(model, data, out, options, eval_data=eval_data, on_step=on_step)
    note(f"The adapter is in {out / 'adapter'}")


@app.command()
@with_option_flags()
def rl(
    name: Name,
    env: Env,
    out: RunFolder,
    *,
    task: Platformer,
    options: RlOptions,
    loading: Loading,
    as_json: Json = False,
) -> None:
    """Train a LoRA adapter on an environment with GRPO."""
    model = loading.load(name)
    with training("GRPO", as_json) as on_step:
        nybble.rl(model, task, out, options, on_step=on_step)
    note(f"The adapter is in {out / 'adapter'}")


@app.command()
@with_option_flags(without=("reply_tokens",))
def demonstrate(
    env: Env,
    out: Annotated[Path, Option(metavar="FILE", help="Where to write the JSON lines.")],
    *,
    episodes: Episodes = 100,
    task: Platformer,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Write the solver's play as conversations for sft."""
    with progress("Solving"):
        counts = platformer.demonstrate(task, out, episodes=episodes, seed=seed)
    show(counts, as_json)


@app.command("eval")
@with_option_flags()
def evaluate(
    name: Name,
    task: Annotated[Literal["platformer", "perplexity"], Option(help="What to measure.")],
    *,
    data: Annotated[Path | None, Option(metavar="FILE", help="Rows, for perplexity.")] = None,
    max_length: Annotated[int, Option(metavar="N", min=2, help="Perplexity's window.")] = 2048,
    episodes: Episodes = 200,
    temperature: Annotated[float, Option(help="Of the player; 0 is greedy.")] = 1.0,
    thinking_tokens: Annotated[int, Option(metavar="N", min=0, help="A budget a turn.")] = 0,
    game: Platformer,
    loading: Loading,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Measure the flag rate on held-out levels, or perplexity on --data."""
    if (task == "perplexity") != (data is not None) or (data and game.level):
        raise Error("--task perplexity takes --data, and --task platformer may take --level")
    model = loading.load(name)
    if data is not None:
        show(_perplexity(model, data, max_length), as_json)
        return
    with progress("Playing"):
        result = platformer.evaluate(
            model,
            game,
            episodes=episodes,
            seed=seed,
            temperature=temperature,
            thinking_tokens=thinking_tokens,
        )
    show(result, as_json)


def _perplexity(model: Model, data: Path, window: int) -> dict[str, float]:
    rows = load_tokens(model, data, window=window)
    count = sum(len(row) - 1 for row in rows)
    if not count:
        raise Error(f"{data}: no row has two tokens, so there is nothing to predict")
    loss = -math.fsum(value for row in _score(model, rows) for value in row) / count
    return {"perplexity": math.exp(loss), "loss": loss, "tokens": count}
