"""The MTP layer, which transformers drops, against a statement built around its decoder layer."""

import copy
import json
import shutil

import pytest

pytest.importorskip("torch")

import reference
import small_models
import torch
from safetensors.torch import save_file

import nybble
from nybble import _core

ROWS = small_models.token_rows([3, 9, 41])
DEPTH = 3


class PredictionLayer(torch.nn.Module):
    def __init__(self, trunk):
        super().__init__()
        config = trunk.config
        self.layer = copy.deepcopy(trunk.model.layers[-1])
        if hasattr(config, "indexer_types"):
            self.layer.self_attn = copy.deepcopy(trunk.model.layers[0].self_attn)  # has an indexer
        self.enorm, self.hnorm, self.norm = (copy.deepcopy(trunk.model.norm) for _ in range(3))
        self.eh_proj = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.prefix = f"model.layers.{config.num_hidden_layers}."
        torch.manual_seed(2)
        for name, value in self.state_dict().items():
            value.copy_(small_models.random_tensor(name, value.shape, torch.bfloat16))

    def forward(self, trunk, states, tokens):
        count = len(tokens)
        embedded = trunk.model.embed_tokens(torch.tensor([tokens]))
        x = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(states[:, :count])], -1))
        positions = torch.arange(count)[None]
        output = self.layer(
            x,
            attention_mask=torch.full((1, 1, count, count), torch.finfo().min).triu(1),
            position_ids=positions,
            position_embeddings=trunk.model.rotary_emb(x, positions),
        )
        return self.norm(output[0] if isinstance(output, tuple) else output)

    def chain(self, trunk, row):
        """For each step, the log-probabilities of the row's trained tokens."""
        with torch.no_grad():
            states = trunk.model(torch.tensor([row]), use_cache=False).last_hidden_state
        for step in range(1, min(DEPTH, len(row) - 2) + 1):
            states = self(trunk, states, row[step:-1])
            logprobs = trunk.lm_head(states)[0].log_softmax(-1)
            picked = logprobs.gather(1, torch.tensor(row[step + 1 :])[:, None])[:, 0]
            yield picked[torch.tensor(reference.trained_marks(row)[step + 1 :])]

    def scores(self, trunk):
        chains = [list(self.chain(trunk, row)) for row in ROWS]
        return [torch.cat([c[step] for c in chains if step < len(c)]) for step in range(DEPTH)]

    def as_stored(self, tensors):
        """Under a checkpoint's names, with a matrix for each expert."""
        stored = {}
        for name, value in tensors.items():
            name = name.removeprefix("layer.") if name != "norm.weight" else "shared_head." + name
            module, _, leaf = (self.prefix + name).rpartition(".")
            if value.ndim < 3:
                stored[f"{module}.{leaf}"] = value
                continue
            names = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
            for expert, fused in enumerate(value):
                for projection, part in zip(names, fused.chunk(len(names)), strict=True):
                    stored[f"{module}.{expert}.{projection}.weight"] = part
        return stored


def with_layer(case, folder):
    """The trunk, and beside it a layer in a file that no index lists."""
    trunk = reference.load_theirs(case.unpacked).requires_grad_(False)
    layer = PredictionLayer(trunk).requires_grad_()
    folder.mkdir()
    shutil.copy(case.folder / "config.json", folder)
    tensors = reference.read_tensors(case.folder)
    own = {name: value for name, value in tensors.items() if not name.startswith(layer.prefix)}
    save_file(own, folder / "model.safetensors", {"format": "pt"})
    stored = {
        name: value.clone() if name.endswith("correction_bias") else value.bfloat16()
        for name, value in layer.as_stored(layer.state_dict()).items()
    }
    # As DeepSeek's and GLM-4.7-Flash's files do.
    stored[f"{layer.prefix}embed_tokens.weight"] = trunk.model.embed_tokens.weight.bfloat16()
    stored[f"{layer.prefix}shared_head.head.weight"] = trunk.lm_head.weight.bfloat16()
    save_file(stored, folder / "mtp.safetensors", {"format": "pt"})
    return trunk, layer


def our_scores(folder):
    model = reference.load_ours(folder)
    return _core.score_predictions(model, reference.examples(ROWS), depth=DEPTH)


@pytest.mark.parametrize("name", ["glm-modelopt", "glm-flash", "deepseek-v32"])
def test_scores_and_gradients_match_pytorch(built, figure, tmp_path, name):
    trunk, layer = with_layer(built(name), tmp_path / "model")
    scores = layer.scores(trunk)
    gap = reference.gaps(our_scores(tmp_path / "model"), [s.tolist() for s in scores]).max()
    figure("largest gap", gap)
    assert gap < 1e-3

    (-torch.cat(scores).mean()).backward()
    theirs = layer.as_stored({k: p.grad for k, p in layer.named_parameters() if p.grad is not None})
    model = reference.load_ours(tmp_path / "model")
    trainer = _core.PredictionTrainer(model, depth=DEPTH, batch_tokens=20)
    ours = trainer.gradients(reference.examples(ROWS))
    worst = max(reference.relative_error(ours[key], theirs[key]) for key in theirs)
    figure("worst tensor", worst)
    assert worst < 1e-3
    assert not any(any(ours[key]) for key in ours.keys() - theirs.keys())  # they only select


def test_an_fp8_layer_runs_beside_an_nvfp4_trunk(built, tmp_path):
    folder = tmp_path / "model"
    trunk, layer = with_layer(built("glm-modelopt"), folder)
    values = layer.as_stored(layer.state_dict())
    stored = reference.as_fp8({name: value.clone() for name, value in values.items()}, 16)
    save_file(stored, folder / "mtp.safetensors")
    scheme = {"quantization_config": {"weight_block_size": [16, 16]}}
    (folder / "config.json").write_text(json.dumps(small_models.GLM | scheme))
    for name, value in values.items():
        if (scales := stored.get(f"{name}_scale_inv")) is not None:
            value.copy_(stored[name].float() * scales.kron(torch.ones(16, 16)))
    theirs = [scores.tolist() for scores in layer.scores(trunk)]
    assert reference.gaps(our_scores(folder), theirs).max() < 1e-3

    del stored[f"{layer.prefix}hnorm.weight"]
    save_file(stored, folder / "mtp.safetensors")
    with pytest.raises(nybble.Error, match=r"layers\.4\.hnorm\.weight is missing"):
        our_scores(folder)


def test_transformers_reads_the_trunk_beside_a_trained_layer(built, tmp_path):
    case = built("glm")
    data = [{"input_ids": row} for row in ROWS]
    model = nybble.Model(case.unpacked, device="cpu", threads=1)
    nybble.train_prediction_layer(model, data, tmp_path, nybble.PredictionOptions(steps=1))
    assert json.loads((tmp_path / "config.json").read_text())["num_nextn_predict_layers"] == 1
    trunk = reference.load_theirs(tmp_path)
    assert reference.score(trunk, ROWS) == reference.score(
        reference.load_theirs(case.unpacked), ROWS
    )

    layer = PredictionLayer(trunk)
    written = reference.read_tensors(tmp_path)
    for name, value in layer.as_stored(layer.state_dict()).items():
        value.copy_(written[name])
    theirs = [scores.tolist() for scores in layer.scores(trunk)]
    assert reference.gaps(our_scores(tmp_path), theirs).max() < 1e-3
