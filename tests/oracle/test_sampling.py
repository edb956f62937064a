import pytest

pytest.importorskip("torch")

import reference
import small_models
import torch

from nybble import _core

(PROMPT,) = small_models.token_rows([12])
END, LIKED = 5, 7


def test_the_penalty_and_the_least_length_match_transformers(built):
    case = built("glm-modelopt-all")
    theirs = reference.load_theirs(case.unpacked)
    engine = _core.Engine(reference.load_ours(case.folder), overlap=True)
    # transformers applies its bias before the repetition penalty, so they are compared apart.
    for penalty, bias in [(1.5, {END: 100.0}), (1.0, {END: 100.0, LIKED: 1.0})]:
        request = _core.Request(
            PROMPT,
            max_tokens=30,
            min_tokens=20,
            stop_tokens=[END],
            temperature=0,
            repetition_penalty=penalty,
            logit_bias=bias,
        )
        expected = theirs.generate(
            torch.tensor([PROMPT]),
            do_sample=False,
            max_new_tokens=30,
            min_new_tokens=20,
            eos_token_id=END,
            repetition_penalty=penalty,
            sequence_bias=[[[token], value] for token, value in bias.items()],
        )
        (ours,) = engine.generate([request])
        assert PROMPT + ours.tokens == expected[0].tolist()
        assert len(ours.tokens) == 21


def test_the_prompts_top_logprobs_match_transformers(built):
    case = built("glm-modelopt-all")
    request = _core.Request(PROMPT, max_tokens=0, top_logprobs=3, prompt_logprobs_from=1)
    (ours,) = _core.Engine(reference.load_ours(case.folder), batch_tokens=5).generate([request])
    with torch.no_grad():
        logits = reference.load_theirs(case.unpacked)(torch.tensor([PROMPT])).logits[0, :-1]
    values, tokens = logits.log_softmax(-1).topk(3)
    assert [[token for token, _ in top] for top in ours.prompt.top] == tokens.tolist()
    found = torch.tensor([[value for _, value in top] for top in ours.prompt.top])
    assert (found - values).abs().max() < 1e-3
