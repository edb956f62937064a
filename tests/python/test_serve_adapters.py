"""Adapters that change while the server runs, and the load test."""

import asyncio
import json
import random
import shutil
import struct
from collections import Counter

import aiohttp
import pytest
from serving import COMPLETIONS, load, read, running, write_adapter, write_glm

from nybble import Sampling

PROMPT = list(range(40, 64))


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return write_glm(tmp_path_factory.mktemp("glm"))


@pytest.fixture(scope="module")
def adapters(glm, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return [write_adapter(glm, root / str(seed), seed) for seed in range(3)]


def alone(glm, adapter, prompt=PROMPT, seed=1, count=12):
    """The text and log-probabilities, from a fresh model with no server."""
    model = load(glm, adapter=adapter)
    result = model.generate(prompt, Sampling(max_tokens=count, temperature=0.8), seed=seed)
    return result.text, result.logprobs


def request(model, prompt=PROMPT, seed=1, count=12):
    sampling = {"seed": seed, "max_tokens": count, "temperature": 0.8}
    return {"model": model, "prompt": prompt, "logprobs": 0, **sampling}


def result(*answers):
    choices = [answer["choices"][0] for answer in answers]
    logprobs = [value for choice in choices for value in choice["logprobs"]["token_logprobs"]]
    return "".join(choice["text"] for choice in choices), logprobs


def test_a_reloaded_adapter_sees_nothing_that_the_old_one_cached(glm, adapters):
    first, second, _ = adapters
    assert alone(glm, first) != alone(glm, second)
    with running(glm, lora_paths=(f"a={first}",)) as served:
        warm = [served.post(COMPLETIONS, **request("tiny:a")) for _ in range(2)][-1]
        assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        assert result(warm) == alone(glm, first)
        loaded = served.post("/load_lora_adapter", lora_name="a", lora_path=second)
        assert loaded["loaded_adapters"] == {"a": second}
        assert result(served.post(COMPLETIONS, **request("a"))) == alone(glm, second)

        served.refusal("/load_lora_adapter", {"lora_name": "a", "lora_path": str(glm)})
        assert result(served.post(COMPLETIONS, **request("a"))) == alone(glm, second)
        served.post("/unload_lora_adapter", lora_name="a")
        assert "no adapter named 'a'" in served.refusal(COMPLETIONS, request("a"), 404)


@pytest.mark.parametrize("steps", [0, 3])
def test_two_adapters_and_the_base_share_a_batch_while_one_is_replaced(glm, adapters, steps):
    paths = (f"a={adapters[0]}", f"b={adapters[1]}")
    with running(glm, lora_paths=paths, speculative_num_steps=steps) as served:
        served.post("/pause_generation")
        pending = [served.open(COMPLETIONS, request(name)) for name in ("tiny", "a", "b")]
        served.wait_for(waiting=3)
        served.post("/load_lora_adapter", lora_name="a", lora_path=adapters[2])
        pending.append(served.open(COMPLETIONS, request("a")))
        served.wait_for(waiting=4)
        served.post("/continue_generation")
        found = [result(read(connection)[1]) for connection in pending]
        assert found == [alone(glm, adapter) for adapter in (None, *adapters)]
        assert (served.stats()["verifications"] > 0) == (steps > 0)


@pytest.mark.parametrize("steps", [0, 3])
def test_an_adapter_that_overflows_harms_no_other_request(glm, adapters, tmp_path, steps):
    """Its infinities are in the same batch as the others, and then in the pages that they reuse."""
    file = shutil.copytree(adapters[0], tmp_path / "huge") / "adapter_model.safetensors"
    data = file.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    file.write_bytes(data[:start] + struct.pack("<f", 3e37) * ((len(data) - start) // 4))
    paths = (f"a={adapters[0]}", f"huge={file.parent}")
    expected = [alone(glm, None), alone(glm, adapters[0])]
    with running(
        glm, lora_paths=paths, speculative_num_steps=steps, max_total_tokens=160
    ) as served:
        for length in (23, 22, 21):
            served.post("/pause_generation")
            served.post("/flush_cache")
            bad = served.open(COMPLETIONS, request("huge", PROMPT[:length] * 3))
            good = [served.open(COMPLETIONS, request(name)) for name in ("tiny", "a")]
            served.wait_for(waiting=3)
            served.post("/continue_generation")
            assert "not finite" in read(bad)[1]["error"]["message"]
            assert [result(read(connection)[1]) for connection in good] == expected


def test_256_clients_with_disconnects_bad_requests_and_swaps(glm, adapters):
    chance = random.Random(0)
    cases = [([*PROMPT[: chance.randint(1, 24)], 100 + n], n, 8 + n) for n in range(12)]
    choices = {"tiny": [None], "fixed": adapters[:1], "swapped": adapters[1:]}
    expected = {
        (name, index): [alone(glm, adapter, *case) for adapter in possible]
        for name, possible in choices.items()
        for index, case in enumerate(cases)
    }
    outcomes = Counter()

    async def client(session, number):
        own = random.Random(number)
        for _ in range(3):
            name, index = own.choice(list(expected))
            body = request(name, *cases[index])
            kind = own.choice(["whole", "whole", "stream", "stream", "drop", "bad"])
            if kind == "bad":
                body |= own.choice([{"prompt": [999]}, {"max_tokens": 9999}, {"top_p": -1}])
            elif kind == "drop":
                body |= {"max_tokens": 400, "ignore_eos": True}
            async with session.post(COMPLETIONS, json=body | {"stream": kind != "whole"}) as reply:
                assert reply.status == (400 if kind == "bad" else 200)
                if kind == "drop":
                    if own.random() < 0.5:
                        await reply.content.readline()
                    reply.close()
                elif kind == "whole":
                    assert result(await reply.json()) in expected[name, index]
                elif kind == "stream":
                    *events, done = (await reply.text()).strip().split("\n\n")
                    assert done == "data: [DONE]"
                    assert result(*(json.loads(e[6:]) for e in events)) in expected[name, index]
            outcomes[kind] += 1

    async def swap(session):
        while True:
            body = {"lora_name": "swapped", "lora_path": adapters[1 + outcomes["swap"] % 2]}
            async with session.post("/load_lora_adapter", json=body) as reply:
                assert reply.status == 200
            outcomes["swap"] += 1
            await asyncio.sleep(0.01)

    async def run(url):
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
            swapper = asyncio.create_task(swap(session))
            await asyncio.gather(*(client(session, number) for number in range(256)))
            assert not swapper.done()
            swapper.cancel()

    paths = (f"fixed={adapters[0]}", f"swapped={adapters[1]}")
    with running(glm, lora_paths=paths, max_total_tokens=1024, schedule_policy="lpm") as served:
        asyncio.run(asyncio.wait_for(run(served.url), 300))
        served.wait_for(running=0, waiting=0, used_tokens=0, failed=0)
        served.server.service.check_cache()
        stats = served.stats()
        assert len(served.server.dispatcher) == 0
    assert outcomes.pop("swap") >= 2
    assert sum(outcomes.values()) == 3 * 256
    assert stats["requests"] == 3 * 256 - outcomes["bad"]
    assert min(stats["preemptions"], stats["aborted"], stats["cached_tokens"]) > 0
