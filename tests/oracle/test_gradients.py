import pytest

pytest.importorskip("torch")

import reference
import small_models
import torch

from nybble import _core

ROWS = small_models.token_rows([9, 41, 77])
RANK, SCALE = 3, 2


def random_adapter(case, tmp_path):
    weights = reference.read_matrices(case.unpacked)
    return reference.write_random_adapter(weights, tmp_path / "adapter", RANK, SCALE)


@pytest.mark.parametrize("name", small_models.CASES)
def test_lora_gradients_match_pytorch(built, figure, tmp_path, name):
    case = built(name)
    folder = random_adapter(case, tmp_path)
    theirs = reference.lora_gradients(reference.load_theirs(case.unpacked), folder, SCALE, ROWS)

    model = reference.load_ours(case.folder)
    adapter = _core.Adapter.load(model, folder, trainable=True)
    trainer = _core.Trainer(model, adapter, batch_tokens=80)
    ours = trainer.sft_gradients(reference.examples(ROWS))

    assert ours.keys() == theirs.keys()
    errors = {key: reference.relative_error(ours[key], theirs[key]) for key in theirs}
    figure("worst factor", max(errors.values()))
    assert {key: error for key, error in errors.items() if not error < 1e-3} == {}


@pytest.mark.parametrize("target", [r"\.experts.*down_proj", "kv_b_proj"])
def test_an_adapter_on_one_matrix_alone_acts_as_merged_weights(built, tmp_path, target):
    """In the gradients, in prefill and in decoding, on NVFP4 weights."""
    case = built("glm-modelopt-all")
    folder = reference.write_random_adapter(
        reference.read_matrices(case.unpacked), tmp_path / "adapter", RANK, SCALE, only=target
    )
    base, model = reference.load_theirs(case.unpacked), reference.load_ours(case.folder)
    adapter = _core.Adapter.load(model, folder, trainable=True)

    theirs = reference.lora_gradients(base, folder, SCALE, ROWS)
    ours = _core.Trainer(model, adapter).sft_gradients(reference.examples(ROWS))
    assert ours.keys() == theirs.keys()
    assert max(reference.relative_error(ours[key], theirs[key]) for key in theirs) < 1e-3

    request = _core.Request(ROWS[0], max_tokens=20, prompt_logprobs_from=1)
    (reply,) = _core.Engine(model).generate([request], adapter=adapter)
    tokens, logprobs = [ROWS[0] + reply.tokens], [reply.prompt.logprobs + reply.logprobs]
    merged = reference.merge_lora(base, reference.read_factors(folder), SCALE)
    assert reference.gaps(logprobs, reference.score(base, tokens, merged)).max() < 1e-3
    unadapted = reference.gaps(logprobs, reference.score(base, tokens))
    assert unadapted[:-20].max() > 0.01 and unadapted[-20:].max() > 0.01


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", small_models.UNQUANTIZED)
def test_full_gradients_match_pytorch(built, figure, name, recompute):
    case = built(name)
    model = reference.load_theirs(case.unpacked)
    reference.loss(model, ROWS).backward()
    theirs = {key: value.grad for key, value in model.named_parameters()}
    largest = max(gradient.norm() for gradient in theirs.values() if gradient is not None)

    trainer = _core.Trainer(
        reference.load_ours(case.folder, trainable=True), None, recompute=recompute
    )
    ours = trainer.sft_gradients(reference.examples(ROWS))

    errors = {}
    for tensor in reference.read_matrices(case.unpacked):
        key, index = reference.locate(theirs, tensor)
        if theirs.get(key) is None:  # the indexer and the router's bias only select
            assert not any(ours.get(tensor, ())), tensor
        else:
            assert theirs[key].norm() > 1e-5 * largest, f"{tensor} does not matter to this loss"
            errors[tensor] = reference.relative_error(ours[tensor], theirs[key][index])
    figure("worst tensor", max(errors.values()))
    assert {key: error for key, error in errors.items() if not error < 1e-3} == {}


@pytest.mark.parametrize("name", ["glm-modelopt", "qwen2"])
def test_adamw_steps_match_pytorch(built, figure, tmp_path, name):
    case = built(name)
    folder = random_adapter(case, tmp_path)
    model = reference.load_ours(case.folder)
    adapter = _core.Adapter.load(model, folder, trainable=True)
    trainer = _core.Trainer(
        model, adapter, beta2=0.95, epsilon=1e-6, weight_decay=0.1, max_gradient_norm=0.5
    )

    base = reference.load_theirs(case.unpacked)
    factors = {key: value.requires_grad_() for key, value in reference.read_factors(folder).items()}
    optimizer = torch.optim.AdamW(factors.values(), betas=(0.9, 0.95), eps=1e-6, weight_decay=0.1)
    for step, learning_rate in enumerate([1e-3, 3e-3, 2e-3, 1e-3]):
        rows = ROWS[step % 2 :]
        optimizer.zero_grad()
        loss = reference.loss(base, rows, reference.merge_lora(base, factors, SCALE))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(factors.values(), 0.5)
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.step()

        metrics = trainer.sft_step(reference.examples(rows), learning_rate)
        assert norm > 0.5
        assert metrics.loss == pytest.approx(loss.item(), abs=1e-4)
        assert metrics.gradient_norm == pytest.approx(norm.item(), rel=1e-3)

    adapter.save(tmp_path / "trained", "base")
    start, ours = reference.read_factors(folder), reference.read_factors(tmp_path / "trained")
    worst = max(
        reference.relative_error(ours[key] - start[key], factors[key].detach() - start[key])
        for key in start
    )
    figure("worst factor's change", worst)
    assert worst < 1e-3
