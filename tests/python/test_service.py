"""The engine's bindings. tests/engine holds the engine's own tests."""

import asyncio
import select
import sys
import time

import pytest
from tiny import write_json

from nybble import Error, Sampling, _core


def test_asyncio_gets_the_answers_of_generate(load):
    model = load().core
    requests = [
        _core.Request(
            [1, 2, 3, 4, 5], max_tokens=6, seed=seed, top_logprobs=2, prompt_logprobs_from=1
        )
        for seed in range(3)
    ]
    expected = _core.Engine(model).generate(requests)
    assert expected[0].prompt.logprobs == model.score([[1, 2, 3, 4, 5]])[0]
    service = _core.Service(model)

    async def serve():
        events = asyncio.Queue()
        asyncio.get_running_loop().add_reader(service, lambda: events.put_nowait(service.events()))
        tops = {service.submit(request): [] for request in requests}
        finishes = []
        while len(finishes) < len(requests):
            for event in await asyncio.wait_for(events.get(), 30):
                tops[event.id] += event.top
                finishes += [event.finish] if event.finish else []
        return list(tops.values()), finishes

    assert asyncio.run(serve()) == ([each.top for each in expected], ["length"] * 3)
    assert (service.stats()["generated_tokens"], service.stats()["used_tokens"]) == (18, 0)
    service.close()
    with pytest.raises(Error, match="shutting down"):
        service.submit(requests[0])


def test_the_loop_runs_while_python_keeps_the_gil(load):
    service = _core.Service(load().core)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)
    try:
        service.submit(_core.Request([1], max_tokens=5))
        deadline = time.monotonic() + 30
        while service.stats()["generated_tokens"] < 5 and time.monotonic() < deadline:
            pass
    finally:
        sys.setswitchinterval(interval)
    assert time.monotonic() < deadline


def test_a_mask_is_bytes_of_bits(load):
    service = _core.Service(load().core)
    request = service.submit(_core.Request([1], max_tokens=1, constrained=True))
    with pytest.raises(Error, match="allows none"):
        service.allow(request, b"")
    service.allow(request, (1 << 37).to_bytes(5, "little"))
    assert select.select([service], [], [], 30)[0]
    assert [event.tokens for event in service.events()] == [[37]]


def test_a_checkpoints_penalties_and_least_length_apply(load, own_checkpoint):
    greedy = Sampling(temperature=0, max_tokens=20)
    first = load().generate("hi", greedy).tokens[0]
    config = {"presence_penalty": 1000, "min_new_tokens": 50, "eos_token_id": first}
    write_json(own_checkpoint / "generation_config.json", config)
    tokens = load(own_checkpoint).generate("hi", greedy).tokens
    assert len(set(tokens) - {first}) == 20


def test_the_random_slice_can_be_served():
    model = _core.Slice(layers=2, miniature=True, device="cpu", threads=1).model
    request = _core.Request([1, 2], max_tokens=3, routed_experts=True)
    [expected] = _core.Engine(model).generate([request])
    service = _core.Service(model, cache_tokens=64)
    service.submit(request)
    service.close()
    [event] = service.events()
    assert event.tokens == expected.tokens
    assert len(event.routed_experts) == 4 * 2 * 8 * 4
