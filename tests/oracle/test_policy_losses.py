"""Each policy loss and its gradient, against its published formula in PyTorch."""

import pytest

pytest.importorskip("torch")

import reference
import small_models
import torch

from nybble import _core

RANK, SCALE, TEMPERATURE, MAX_TOKENS = 3, 2, 0.7, 20
REWARDS = [[1.0, -0.5, 0.25], [0.0, 2.0], [3.0, 3.0]]
TRUNCATED = 2
A, B, C, D, OTHER = small_models.token_rows([14, 11, 9, 12, 30])
# An episode's sequences, each with its sampled spans. The second and the fourth are alike.
EPISODES = [
    [(A, [(3, 6), (9, 14)])],
    [(B, [(4, 11)])],
    [(C, [(2, 9)])],
    [(B, [(4, 11)])],
    [(C, [(5, 9)]), (D, [(8, 12)])],
    [(D, [(1, 12)])],
    [(A, [(10, 14)])],
]


class Theirs:
    def __init__(self, case):
        self.model = reference.load_theirs(case.unpacked)

    def figures(self, factors):
        """Each episode's log-probabilities and entropies."""
        parameters = reference.merge_lora(self.model, factors, SCALE)
        by_row = {}
        for row in (A, B, C, D):
            ids = torch.tensor([row])
            output = torch.func.functional_call(
                self.model, parameters, kwargs={"input_ids": ids}, tie_weights=False
            )
            full = (output.logits[0, :-1] / TEMPERATURE).log_softmax(-1)
            picked = full.gather(1, ids[0, 1:, None])[:, 0]
            by_row[tuple(row)] = torch.stack([picked, -(full.exp() * full).sum(-1)])
        return [
            torch.cat(
                [by_row[tuple(row)][:, a - 1 : b - 1] for row, spans in episode for a, b in spans],
                1,
            ).double()
            for episode in EPISODES
        ]


def published_loss(algorithm, settings, now, old, sampled, base):
    advantages = []
    for group in map(torch.tensor, REWARDS):
        scale = 1 if algorithm == "dr-grpo" else group.std() + 1e-4
        advantages += ((group - group.mean()) / scale).tolist()
    low, high = {"dapo": (0.2, 0.28), "gspo": (3e-4, 4e-4)}.get(algorithm, (0.2, 0.2))
    low, high = settings.get("clip_low", low), settings.get("clip_high", high)

    terms = []
    for (p, entropy), (o, _), s, (q, _), a in zip(now, old, sampled, base, advantages, strict=True):
        ratio = (p - o).exp()
        if algorithm == "gspo":
            ratio = (p - o).mean().exp().expand_as(p)
            if settings.get("correction") != _core.Correction.none:  # the paper's GSPO-token
                ratio = ratio.detach() * (p - p.detach()).exp()
        term = -torch.min(ratio * a, ratio.clamp(1 - low, 1 + high) * a)
        if algorithm == "cispo":
            term = -ratio.clamp(max=1 + settings.get("clip_high", 4)).detach() * a * p
        w = (o - s).exp()
        if settings.get("correction") == _core.Correction.mask:
            term = term * w * ((w >= 0.5) & (w <= 2))
        elif settings.get("correction") != _core.Correction.none:
            term = term * w.clamp(max=2)
        kl = (q - p).exp() - (q - p) - 1
        terms.append(term + settings.get("kl", 0) * kl - settings.get("entropy", 0) * entropy)

    if algorithm == "dapo":
        del terms[TRUNCATED]
    if algorithm == "dr-grpo":
        return torch.cat(terms).sum() / (len(terms) * MAX_TOKENS)
    if algorithm in ("dapo", "cispo"):
        return torch.cat(terms).mean()
    return torch.stack([term.mean() for term in terms]).mean()


def groups_of(sampled):
    episodes = []
    for sequences, logprobs in zip(EPISODES, sampled, strict=True):
        episode, rest = _core.Episode(), logprobs.tolist()
        episode.truncated = len(episodes) == TRUNCATED
        for row, spans in sequences:
            for a, b in spans:
                episode.add_tokens(row[:a], row[a:b], rest[: b - a])
                del rest[: b - a]
        episodes.append(episode)
    groups = [[episodes.pop(0) for _ in rewards] for rewards in REWARDS]
    for group, rewards in zip(groups, REWARDS, strict=True):
        for episode, reward in zip(group, rewards, strict=True):
            episode.reward = reward
    return groups


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("grpo", {}),
        ("grpo", {"kl": 0.3, "entropy": 0.2, "correction": _core.Correction.none}),
        ("dapo", {"correction": _core.Correction.mask, "correction_low": 0.5}),
        ("dr-grpo", {"max_tokens": MAX_TOKENS, "kl": 0.1}),
        ("gspo", {"correction": _core.Correction.none}),
        ("gspo", {"clip_low": 0.9, "clip_high": 9}),
        ("cispo", {}),
        ("cispo", {"clip_high": 0.1}),
    ],
)
def test_the_loss_and_its_gradient_match_pytorch(built, figure, tmp_path, algorithm, settings):
    case = built("glm-modelopt")
    theirs = Theirs(case)
    weights = reference.read_matrices(case.unpacked)
    folder = reference.write_random_adapter(weights, tmp_path / "adapter", RANK, SCALE)
    with torch.no_grad():
        base, old = theirs.figures({}), theirs.figures(reference.read_factors(folder))
    # As if from another engine, and well past the correction's bounds.
    sampled = [o + torch.arange(len(o)).sin() for o, _ in old]

    model = reference.load_ours(case.folder)
    adapter = _core.Adapter.load(model, folder, trainable=True)
    trainer = _core.Trainer(model, adapter, batch_tokens=25)
    loss = _core.PolicyLoss(algorithm)
    for name, value in settings.items():
        setattr(loss, name, value)
    batch = _core.PolicyBatch(trainer, groups_of(sampled), loss, temperature=TEMPERATURE)

    for update in range(2):
        metrics = batch.gradients()
        adapter.save(folder, "base")
        factors = {k: v.requires_grad_() for k, v in reference.read_factors(folder).items()}
        expected = published_loss(algorithm, settings, theirs.figures(factors), old, sampled, base)
        expected.backward()
        ours = trainer.gradients()
        error = reference.relative_error(
            [value for name in factors for value in ours[name]],
            torch.cat([value.grad.flatten() for value in factors.values()]),
        )
        figure(f"gradient of update {update + 1}", error)
        assert error < 1e-3
        assert any(map(any, ours.values()))
        assert metrics.loss == pytest.approx(expected.item(), abs=1e-4)
        wide = loss.clip_high > 1
        assert (metrics.clipped > 0) == (update == 1) or wide
        # A step on other text moves ratios both ways, so that some are clipped and some are not.
        trainer.sft_step(reference.examples([OTHER]), 2e-3)
