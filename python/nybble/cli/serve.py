"""The serve command."""

import os
from dataclasses import replace
from typing import Annotated, Any

from typer import Argument, BadParameter, Option
from typer.core import TyperCommand

from nybble import Error
from nybble.cli.flags import Json, Serving, with_option_flags
from nybble.cli.output import note, show
from nybble.cli.sglang_flags import translate
from nybble.cli.start import check_serve
from nybble.serve import ServeOptions
from nybble.serve import serve as run_server
from nybble.serve.run import require_free_port

_DRAFT_STEPS = 3


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:  # noqa: ANN401 (typer's own)
        args, ignored = translate(args)
        if ignored:
            note(ignored)
        return super().parse_args(ctx, args)


@with_option_flags(stages=True)
def serve(
    name: Annotated[
        str | None, Argument(metavar="MODEL", help="A folder or a Hugging Face name.")
    ] = None,
    *,
    model_path: Annotated[str | None, Option(help="MODEL, as SGLang takes it.")] = None,
    speculative_algorithm: Annotated[
        str | None, Option(help="NEXTN or EAGLE: draft with the checkpoint's MTP layer.")
    ] = None,
    speculative_eagle_topk: Annotated[int, Option(metavar="N", help="Only 1: a chain.")] = 1,
    speculative_num_draft_tokens: Annotated[
        int | None, Option(metavar="N", min=2, help="The steps plus one.")
    ] = None,
    options: ServeOptions,
    loading: Serving,
    as_json: Json = False,
) -> None:
    """Serve a model on OpenAI's and SGLang's routes. SGLang's launch flags are accepted."""
    if (name is None) == (model_path is None):
        raise BadParameter("give the model once, as MODEL or as --model-path")
    if speculative_eagle_topk != 1:
        raise Error("--speculative-eagle-topk must be 1: drafts are chains, not trees")
    options = replace(
        options,
        api_key=os.environ.get("NYBBLE_API_KEY") if options.api_key is None else options.api_key,
        speculative_num_steps=_draft_steps(
            speculative_algorithm, options.speculative_num_steps, speculative_num_draft_tokens
        ),
    )
    if loading.adapter:
        options = replace(options, lora_paths=(f"default={loading.adapter}", *options.lora_paths))

    require_free_port(options)
    name = name or str(model_path)
    check_serve(name, options, loading)
    model = replace(loading, adapter=None).load(name)
    run_server(model, options, on_ready=(lambda url: show({"url": url}, True)) if as_json else None)


def _draft_steps(algorithm: str | None, steps: int, draft_tokens: int | None) -> int:
    if algorithm and algorithm.upper() not in ("NEXTN", "EAGLE"):
        raise Error(f"--speculative-algorithm {algorithm}: only NEXTN (or EAGLE) is supported")
    if steps and draft_tokens not in (None, steps + 1):
        raise Error("--speculative-num-draft-tokens must be --speculative-num-steps plus one")
    return steps or (draft_tokens - 1 if draft_tokens else _DRAFT_STEPS if algorithm else 0)
