import pytest

pytest.importorskip("torch")

import reference
import small_models
import torch

import nybble
from nybble import _core

ROWS = small_models.token_rows([9, 41, 30])
TARGETS = [torch.tensor(reference.trained_marks(row)[1:]) for row in ROWS]


def distributions(model, parameters=None):
    """Log-probabilities, a row for each target."""

    def of(row):
        inputs = {"input_ids": torch.tensor([row]), "use_cache": False}
        output = torch.func.functional_call(model, parameters or {}, (), inputs, tie_weights=False)
        return output.logits[0, :-1].log_softmax(-1)

    return torch.cat([of(row)[marks] for row, marks in zip(ROWS, TARGETS, strict=True)])


def kl(teacher, student, top_k=None):
    if top_k is not None:
        top = teacher.topk(top_k).indices
        teacher, student = (
            torch.cat([x.gather(1, top), x.scatter(1, top, -torch.inf).logsumexp(1, True)], 1)
            for x in (teacher, student)
        )
    return torch.nn.functional.kl_div(student, teacher, reduction="none", log_target=True).sum(1)


@pytest.fixture(scope="module")
def teacher(built):
    case = built("qwen3-moe")
    with torch.no_grad():
        return case.folder, distributions(reference.load_theirs(case.unpacked))


def our_teacher(folder, top_k, tmp_path):
    model, examples = reference.load_ours(folder), reference.examples(ROWS)
    if top_k is None:
        return _core.LiveTeacher(model)
    _core.write_top_logits(model, examples, tmp_path / "logits", top_k=top_k)
    return _core.CachedTeacher(tmp_path / "logits", examples, model.vocabulary)


def assert_same_loss(trainer, ours, theirs, figure):
    figures = _core.distill_gradients(trainer, ours, reference.examples(ROWS))
    figure("KL", error := reference.relative_error(figures.kl, theirs.detach()))
    assert error < 1e-3
    theirs.mean().backward()


@pytest.mark.parametrize(
    ("name", "top_k"), [("glm-modelopt", None), ("glm-modelopt", 8), ("granite", None)]
)
def test_router_gradients_match_pytorch(built, teacher, figure, tmp_path, name, top_k):
    case = built(name)
    model = reference.load_theirs(case.unpacked)
    student = _core.Student(
        case.folder,
        None,
        trains_routers=True,
        precision="f32",
        threads=1,
        latent_norm_eps=reference.LATENT_NORM_EPS,
    )
    trainer = _core.Trainer(student.model, None, parameters=student.routers, batch_tokens=50)
    theirs = kl(teacher[1], distributions(model), top_k)
    assert_same_loss(trainer, our_teacher(teacher[0], top_k, tmp_path), theirs, figure)

    ours = trainer.gradients()
    routers = {
        key: value.grad
        for key, value in model.named_parameters()
        if key.endswith(("mlp.gate.weight", "router.weight"))
    }
    assert routers and ours.keys() == routers.keys()
    figure(
        "worst router", worst := max(reference.relative_error(ours[k], routers[k]) for k in ours)
    )
    assert worst < 1e-3


@pytest.mark.parametrize("top_k", [None, 8])
def test_lora_gradients_match_pytorch(built, teacher, figure, tmp_path, top_k):
    case = built("glm-modelopt")
    weights = reference.read_tensors(case.unpacked)
    folder = reference.write_random_adapter(weights, tmp_path / "adapter", 3, 2)
    factors = {key: value.requires_grad_() for key, value in reference.read_factors(folder).items()}
    base = reference.load_theirs(case.unpacked)
    theirs = kl(teacher[1], distributions(base, reference.merge_lora(base, factors, 2)), top_k)

    model = reference.load_ours(case.folder)
    trainer = _core.Trainer(model, _core.Adapter.load(model, folder, trainable=True))
    assert_same_loss(trainer, our_teacher(teacher[0], top_k, tmp_path), theirs, figure)
    ours = trainer.gradients()
    worst = max(reference.relative_error(ours[key], value.grad) for key, value in factors.items())
    figure("worst factor", worst)
    assert worst < 1e-3


@pytest.mark.parametrize(("name", "train"), [("granite", "router"), ("glm", "lora")])
def test_the_result_has_its_reported_kl_in_transformers(built, teacher, tmp_path, name, train):
    rows = [{"input_ids": row} for row in small_models.token_rows([20, 30])]
    report = nybble.distill(
        built(name).folder,
        teacher[0],
        rows,
        tmp_path,
        nybble.DistillOptions(train=train, steps=3, batch_size=2, learning_rate=1e-2),
        eval_data=rows[:1],
        precision="f32",
        threads=1,
        latent_norm_eps=reference.LATENT_NORM_EPS,
    )
    ids = torch.tensor([rows[0]["input_ids"]])
    with torch.no_grad():
        p, q = (
            reference.load_theirs(folder)(ids).logits[0, :-1].log_softmax(-1)
            for folder in (teacher[0], tmp_path)
        )
    assert report["after"]["kl"] == pytest.approx(kl(p, q).mean().item(), rel=1e-4)
    assert report["after"]["kl"] < 0.99 * report["before"]["kl"]
