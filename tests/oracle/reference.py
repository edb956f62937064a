"""Log-probabilities and gradients from transformers and PyTorch."""

import json
import re

import packers
import torch
import transformers
from safetensors.torch import load_file, save_file

from nybble import _core

torch.set_num_threads(1)
transformers.logging.disable_progress_bar()

# transformers fixes the epsilon of the two latent norms, whatever the config says.
LATENT_NORM_EPS = 1e-6

EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def load_ours(folder, **options):
    usual = {"device": "cpu", "precision": "f32", "threads": 1, "latent_norm_eps": LATENT_NORM_EPS}
    return _core.Model(folder, **(usual | options))


def read_tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def read_matrices(folder):
    """The tensors, with Granite's stacks taken apart and named after their modules."""
    stacks = {"input_linear": ["gate_proj", "up_proj"], "output_linear": ["down_proj"]}
    matrices = {}
    for name, tensor in read_tensors(folder).items():
        mixture, _, leaf = name.removesuffix(".weight").rpartition(".")
        if leaf not in stacks:
            matrices[name.replace(".router.layer.", ".router.")] = tensor
            continue
        for expert, fused in enumerate(tensor):
            for projection, part in zip(stacks[leaf], fused.chunk(len(stacks[leaf])), strict=True):
                matrices[f"{mixture}.experts.{expert}.{projection}.weight"] = part
    return matrices


def load_theirs(folder, dtype=torch.float32, **config_changes):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
        **config_changes,
    )
    assert not report["missing_keys"]
    return model.eval()


def write_unpacked(folder, out):
    """An f32 copy of a checkpoint, which transformers can load."""
    out.mkdir()
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    (out / "config.json").write_text(json.dumps(config))
    save_file(packers.unpack(read_tensors(folder)), out / "model.safetensors", {"format": "pt"})
    return out


def logprobs(model, tokens, parameters=None):
    ids = torch.tensor([tokens])
    output = torch.func.functional_call(
        model, parameters or {}, kwargs={"input_ids": ids, "use_cache": False}, tie_weights=False
    )
    return output.logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


@torch.no_grad()
def score(model, rows, parameters=None):
    return [logprobs(model, row, parameters).tolist() for row in rows]


def gaps(ours, theirs):
    pairs = zip(ours, theirs, strict=True)
    return torch.tensor([abs(a - b) for pair in pairs for a, b in zip(*pair, strict=True)])


def trained_marks(tokens):
    """A prompt, and then turns that are trained and turns that are not."""
    return [position > 2 and position % 7 < 4 for position in range(len(tokens))]


def examples(rows):
    return [_core.Example(row, trained_marks(row)) for row in rows]


def loss(model, rows, parameters=None):
    trained = [
        logprobs(model, row, parameters)[torch.tensor(trained_marks(row)[1:])] for row in rows
    ]
    return -torch.cat(trained).mean()


def locate(parameters, name):
    """Where a checkpoint's tensor lies among transformers' parameters: a key and an index."""
    match = EXPERT.fullmatch(name)
    if match is None:
        return name, ...
    experts, expert, projection = match.groups()
    if projection == "down":
        return f"{experts}.down_proj", int(expert)
    width = parameters[f"{experts}.gate_up_proj"].shape[1] // 2
    rows = slice(0, width) if projection == "gate" else slice(width, None)
    return f"{experts}.gate_up_proj", (int(expert), rows)


def merge_lora(model, factors, scale):
    """The model's parameters plus scale * B A, differentiable in the factors."""
    named = model.named_parameters(remove_duplicate=False)
    parameters = {name: value.detach().to(torch.float32, copy=True) for name, value in named}
    for name, a in factors.items():
        if ".lora_A." in name:
            key, index = locate(parameters, name.replace(".lora_A.", "."))
            parameters[key][index] += scale * factors[name.replace("lora_A", "lora_B")] @ a
    return {name: value.to(model.get_parameter(name).dtype) for name, value in parameters.items()}


def read_factors(folder):
    tensors = load_file(folder / "adapter_model.safetensors")
    return {name.removeprefix("base_model.model."): value for name, value in tensors.items()}


def write_random_adapter(weights, folder, rank, scale, only=""):
    """Nonzero factors on the head and the linear layers that the loss reaches and `only` finds."""
    shapes = {name: value.shape for name, value in weights.items() if "_proj" in name}
    shapes["lm_head.weight"] = weights["model.embed_tokens.weight"].shape
    random = torch.Generator().manual_seed(5)
    factors = {}
    for name, shape in shapes.items():
        if len(shape) == 2 and ".indexer." not in name and re.search(only, name):
            module = "base_model.model." + name.removesuffix(".weight")
            a = torch.randn(rank, shape[1], generator=random) / shape[1] ** 0.5
            factors[f"{module}.lora_A.weight"] = a
            factors[f"{module}.lora_B.weight"] = torch.randn(shape[0], rank, generator=random) / 30
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank * scale}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def lora_gradients(model, adapter, scale, rows):
    factors = {name: value.requires_grad_() for name, value in read_factors(adapter).items()}
    loss(model, rows, merge_lora(model, factors, scale)).backward()
    return {name: value.grad for name, value in factors.items()}


def relative_error(ours, theirs):
    """In norm. Where the reference is zero, only zero agrees with it."""
    error = (torch.as_tensor(ours).flatten() - theirs.flatten()).norm()
    return 0.0 if error == 0 else (error / theirs.norm()).item()


def as_fp8(tensors, block):
    """Linear layers in FP8 blocks with scales that are powers of two, as DeepSeek-V3.2's are."""
    stored = dict(tensors)
    for name, value in tensors.items():
        if value.ndim == 2 and not re.search(r"embed|head|gate\.|weights_proj|eh_proj", name):
            blocks = value.float().unflatten(1, (-1, block)).unflatten(0, (-1, block))
            scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
            stored[name] = (blocks / scales).reshape(value.shape).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    return stored
