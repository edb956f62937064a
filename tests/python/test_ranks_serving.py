"""A server on several ranks answers as the same ranks do for each request alone."""

import pytest
from serving import read, running, write_adapter
from several import GPU, ROWS

import nybble
from nybble import Error, Sampling
from nybble.ranks import parallel

SAMPLING = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module", autouse=True)
def _end_larger_jobs():
    """No later test needs them, and they would last as long as the program."""
    yield
    for job in parallel._jobs.values():
        if job.size > 2:
            job.close()


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=GPU)])
def load(request, divisible):
    return lambda **layout: nybble.Model(divisible, device=request.param, threads=1, **layout)


@pytest.fixture(scope="module")
def adapters(divisible, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {name: write_adapter(divisible, folder / name, seed) for seed, name in enumerate("ab")}


def alone(model, adapter, row):
    answer = model.with_adapter(adapter).generate(row, Sampling(max_tokens=6, temperature=0))
    return answer.tokens, answer.logprobs


def ask(client, row, **more):
    body = {"input_ids": row, "sampling_params": SAMPLING, "return_logprob": True}
    return client.open("/generate", body | more)


def answer(connection):
    status, body = read(connection)
    assert status == 200, body
    return body["output_ids"], [entry[0] for entry in body["meta_info"]["output_token_logprobs"]]


@pytest.mark.parametrize(
    ("layout", "sizes"),
    [
        ({"tp": 2}, [2, 2, 1, 1]),
        ({"ep": 2}, [1, 2, 1, 2]),
        ({"tp": 2, "ep": 4}, [2, 4, 1, 2]),
        ({"pp": 2, "tp": 2}, [2, 2, 2, 1]),
    ],
    ids=["tp2", "ep2", "tp2-ep4", "pp2-tp2"],
)
def test_mixed_adapters_come_and_go(load, adapters, layout, sizes):
    model = load(**layout)
    asked = list(zip(ROWS * 2, [None, "a", "b"] * 3, strict=False))
    expected = [alone(model, adapters.get(name), row) for row, name in asked]
    with running(model, lora_paths=(f"a={adapters['a']}",)) as client:
        info = client.get("/server_info")
        assert [info[f"{name}_size"] for name in ("tp", "ep", "pp", "dp")] == sizes
        client.post("/load_lora_adapter", lora_name="b", lora_path=adapters["b"])
        client.post("/pause_generation")
        waiting = [ask(client, row, lora_path=name) for row, name in asked]
        client.wait_for(waiting=len(asked))
        client.post("/continue_generation")
        assert list(map(answer, waiting)) == expected

        client.post("/unload_lora_adapter", lora_name="a")
        assert client.call("/load_lora_adapter", {"lora_name": "c", "lora_path": "/"})[0] == 400
        assert answer(ask(client, asked[2][0], lora_path="b")) == expected[2]
        with pytest.raises(Error, match="busy"):
            model.score(ROWS)
    assert alone(model, None, ROWS[0]) == expected[0]


@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}], ids=["tp2", "pp2"])
def test_drafts_change_nothing(load, layout):
    model = load(**layout)
    expected = alone(model, None, ROWS[2])
    with running(model, speculative_num_steps=2) as client:
        assert answer(ask(client, ROWS[2])) == expected
        assert client.stats()["drafted"] > 0
