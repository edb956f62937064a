"""Takes SGLang's command line: its other spellings, and the flags that mean nothing here."""

from itertools import pairwise

from typer import BadParameter

_SPELLINGS = {
    "--model": "--model-path",
    "--random-seed": "--seed",
    "--dtype": "--precision",
    "--dist-init-addr": "--nccl-init-addr",
    "--max-host-loras": "--max-loaded-loras",
    "--attention-data-parallel-size": "--attn-dp-size",
    "--speculative-algo": "--speculative-algorithm",
    **dict.fromkeys(("--tp-size", "--tensor-parallel-size"), "--tp"),
    **dict.fromkeys(("--ep-size", "--expert-parallel-size"), "--ep"),
    **dict.fromkeys(("--pp-size", "--pipeline-parallel-size"), "--pp"),
    **dict.fromkeys(("--dp-size", "--data-parallel-size"), "--dp"),
}
_PRECISIONS = {"auto": "bf16", "bfloat16": "bf16", "float32": "f32", "float": "f32"}
_KERNELS = "they choose another engine's kernels"
# The flags that are ignored, by the reason. A final = marks one that takes a value.
_IGNORED = {
    _KERNELS: """
        attention-backend= decode-attention-backend= prefill-attention-backend=
        dsa-decode-backend= dsa-prefill-backend= dsa-paged-mqa-logits-backend= dsa-topk-backend=
        nsa-decode-backend= nsa-prefill-backend= moe-runner-backend= moe-a2a-backend=
        speculative-moe-runner-backend= fp4-gemm-backend= fp8-gemm-backend= sampling-backend=
        grammar-backend= lora-backend= page-size= cuda-graph-max-bs= cuda-graph-max-bs-decode=
        disable-cuda-graph disable-piecewise-cuda-graph disable-flashinfer-autotune
        disable-shared-experts-fusion disable-custom-all-reduce enable-torch-compile
        enable-flashinfer-allreduce-fusion skip-server-warmup cuda-graph-bs=
        torch-compile-max-bs= cuda-graph-max-bs-prefill= cuda-graph-bs-decode=
        cuda-graph-bs-prefill= cuda-graph-backend-decode= cuda-graph-backend-prefill=
        disable-decode-cuda-graph disable-prefill-cuda-graph flashinfer-allreduce-fusion-backend=
        speculative-moe-a2a-backend= speculative-draft-attention-backend= enable-symm-mem""",
    "the format is read from the checkpoint's tensors": "quantization= model-loader-extra-config=",
    "only warnings and errors are logged": "log-level= log-level-http= decode-log-interval=",
    "--chunked-prefill-size bounds a step": "max-prefill-tokens=",
    "no checkpoint's or client's code is ever run": """
        trust-remote-code enable-custom-logit-processor""",
    "NCCL finds its own ports and paths": "nccl-port= enable-p2p-check",
    "adapters of any rank and targets share a batch": """
        max-lora-rank= max-loras-per-batch= max-device-loras= lora-target-modules=""",
    "that is always on": """
        enable-metrics enable-lora enable-cache-report enable-deterministic-inference
        enable-return-routed-experts enable-mixed-chunk sleep-on-idle enable-ep-moe""",
}
_REASONS = {f"--{name}": why for why, names in _IGNORED.items() for name in names.split()}
_SEVERAL_VALUES = ("--lora-paths", "--lora-target-modules", "--cuda-graph-bs")  # as prefixes


def translate(arguments: list[str]) -> tuple[list[str], str]:
    """The arguments in our spelling, and one line about those that were dropped, if any were."""
    kept: list[str] = []
    ignored: dict[str, list[str]] = {}
    rest = list(arguments)
    while rest:
        flag, equals, value = rest.pop(0).partition("=")
        flag = _SPELLINGS.get(flag, flag)
        if flag == "--attn-dp-size":  # SGLang 1.0 has it in place of these two.
            flag = "--dp"
            kept.append("--enable-dp-attention")
        if flag.startswith(_SEVERAL_VALUES):
            values = [value] if equals else []
            while rest and not rest[0].startswith("-"):
                values.append(rest.pop(0))
            equals, value = "=" if values else "", ",".join(values)
        if flag in ("--precision", "--chunked-prefill-size") and not equals and rest:
            equals, value = "=", rest.pop(0)
        if flag == "--precision":
            value = _PRECISIONS.get(value, value)
        if (flag, value) == ("--chunked-prefill-size", "-1"):
            ignored.setdefault("chunks change no result", []).append(f"{flag} -1")
            continue
        if f"{flag}=" in _REASONS and not equals:
            if not rest or rest[0].startswith("--"):
                raise BadParameter("it needs a value", param_hint=flag)
            rest.pop(0)
        if why := _REASONS.get(flag) or _REASONS.get(f"{flag}="):
            ignored.setdefault(why, []).append(flag)
        else:
            kept.append(flag + equals + value)
    if "--enable-dp-attention" in kept:
        kept = _with_attention_replicas(kept)
    parts = [f"{' '.join(flags)} ({why})" for why, flags in ignored.items()]
    return kept, f"Ignoring {'; '.join(parts)}" if parts else ""


def _with_attention_replicas(arguments: list[str]) -> list[str]:
    """With that flag SGLang's --tp counts all ranks, and they divide the experts."""
    words = [word for argument in arguments for word in argument.split("=", 1)]
    given = dict(pairwise(words))
    tp, dp = given.get("--tp", "1"), given.get("--dp", "1")
    if not (tp.isdecimal() and dp.isdecimal() and int(dp) > 0 and int(tp) % int(dp) == 0):
        raise BadParameter("--dp-size must divide --tp-size", param_hint="--enable-dp-attention")
    arguments = [argument for argument in arguments if argument != "--enable-dp-attention"]
    if int(dp) == 1:
        return arguments
    if given.keys().isdisjoint(("--ep", "--etp")):
        arguments += ["--ep", tp]
    return [*arguments, "--tp", str(int(tp) // int(dp))]
