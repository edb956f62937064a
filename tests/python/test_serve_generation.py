"""The generating routes, against the library's own results on a random model."""

import base64
import json
import math
import re
import time

import pytest
from serving import CHAT, COMPLETIONS, lengthen, load, read, running, write_glm
from tiny import QWEN, conversation, shared, write_tokenizer

import nybble
from nybble.serve.chat_api import ChatExchange
from nybble.serve.fields import Fields

PROMPT = [40, 41, 42, 43, 44, 45, 46, 47, 48]
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def served(checkpoint):
    with running(checkpoint) as client:
        yield client


def generated(served, prompt=PROMPT, **sampling):
    sampling = {"max_new_tokens": 24, "sampling_seed": 1, "ignore_eos": True, **sampling}
    return served.post("/generate", input_ids=prompt, sampling_params=sampling)


@pytest.mark.parametrize("option", [{}, {"top_k": 3}, {"top_p": 0.3}, {"min_p": 0.5}])
def test_chat_gives_what_the_library_gives(served, checkpoint, option):
    options = {"max_tokens": 20, "temperature": 0.7, **option}
    expected = load(checkpoint).generate("hi", nybble.Sampling(**options), seed=5)
    answer = served.post(CHAT, messages=conversation("hi"), seed=5, logprobs=True, **options)
    [choice] = answer["choices"]
    assert choice["message"]["content"] == expected.text
    assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == expected.logprobs


def test_penalties_and_bias(served):
    biased = {"logit_bias": {"50": 30, "51": 28.5}, "temperature": 0}
    assert set(generated(served, logit_bias={"50": 100})["output_ids"]) == {50}
    plain = generated(served, **biased)["output_ids"]
    for penalty in ({"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 50}):
        assert generated(served, **biased, **penalty)["output_ids"] != plain
    # The prompt's tokens are not penalized, as in SGLang.
    first = generated(served, logit_bias={"40": 30}, repetition_penalty=50, temperature=0)
    assert first["output_ids"][0] == 40


def test_end_tokens(served):
    [end] = served.server.model.chat.encode("<|im_end|>")
    eager = {"logit_bias": {str(end): 100}, "ignore_eos": False}
    answer = generated(served, **eager)
    assert (answer["text"], answer["output_ids"]) == ("", [end])
    assert answer["meta_info"]["finish_reason"] == {"type": "stop", "matched": end}
    assert generated(served, **eager, min_new_tokens=5)["output_ids"].index(end) == 5
    kept = generated(served, **eager, no_stop_trim=True, skip_special_tokens=False)
    assert kept["text"] == "<|im_end|>"
    for stop in ({"stop": "<|user|>"}, {"stop_token_ids": [10]}):
        assert generated(served, logit_bias={"10": 100}, **stop)["output_ids"] == [10]


def test_samples_and_batches_are_each_what_they_are_alone(served):
    request = {"seed": 3, "n": 3, "max_tokens": 12, "ignore_eos": True}
    batch = served.post(COMPLETIONS, prompt=[PROMPT, "the sky"], **request)
    alone = [served.post(COMPLETIONS, prompt=p, **request) for p in (PROMPT, "the sky")]
    texts = [choice["text"] for choice in batch["choices"]]
    assert texts == [choice["text"] for answer in alone for choice in answer["choices"]]
    assert len(set(texts)) == 6
    assert [choice["index"] for choice in batch["choices"]] == list(range(6))
    assert batch["usage"]["prompt_tokens"] == sum(a["usage"]["prompt_tokens"] for a in alone)
    assert batch["usage"]["completion_tokens"] == 72
    unseeded = {served.post(COMPLETIONS, prompt=PROMPT)["choices"][0]["text"] for _ in range(2)}
    assert len(unseeded) == 2


def test_streams_join_to_the_whole_answer(served):
    request = {"prompt": "the sky", "seed": 3, "n": 2, "max_tokens": 60, "ignore_eos": True}
    full = served.post(COMPLETIONS, **request)["choices"][0]["text"]
    stop = full[20:23]
    request |= {"stop": [stop], "echo": True, "logprobs": 2}
    whole = served.post(COMPLETIONS, **request)["choices"]
    assert whole[0]["text"] == "the sky" + full.partition(stop)[0]
    assert (whole[0]["finish_reason"], whole[0]["matched_stop"]) == ("stop", stop)
    entries = [event["choices"][0] for event in served.post(COMPLETIONS, **request, stream=True)]
    for choice in whole:
        own = [entry for entry in entries if entry["index"] == choice["index"]]
        assert "".join(entry["text"] for entry in own) == choice["text"]
        assert own[-1]["finish_reason"] == choice["finish_reason"]
        for name, column in choice["logprobs"].items():
            assert [value for entry in own for value in entry["logprobs"][name]] == column


def test_echo_scores_the_prompt_as_score_does(served, checkpoint):
    text = "the sky and the user"
    [expected] = load(checkpoint).score([text])
    for count in (0, 1):
        answer = served.post(
            COMPLETIONS, prompt=text, echo=True, logprobs=3, max_tokens=count, **GREEDY
        )
        logprobs = answer["choices"][0]["logprobs"]
        assert logprobs["token_logprobs"][: len(expected) + 1] == [None, *expected]
        assert {len(column) for column in logprobs.values()} == {len(expected) + 1 + count}
    assert logprobs["token_logprobs"][-1] == max(logprobs["top_logprobs"][-1].values())
    starts = zip(logprobs["tokens"][:-1], logprobs["text_offset"], strict=False)
    assert all(text.startswith(token, offset) for token, offset in starts)


def test_generate_scores(served, checkpoint):
    answer = served.post(
        "/generate",
        input_ids=PROMPT,
        sampling_params={"max_new_tokens": 4, **GREEDY},
        return_logprob=True,
        logprob_start_len=2,
        top_logprobs_num=2,
        token_ids_logprob=[44],
    )
    info, tokens = answer["meta_info"], PROMPT + answer["output_ids"]
    [scores] = load(checkpoint).score([tokens])
    listed = [[score, token, None] for score, token in zip(scores, tokens[1:], strict=True)]
    assert info["input_token_logprobs"] == [[None, 42, None], *listed[2:8]]
    assert info["output_token_logprobs"] == listed[8:]
    assert [top[0] for top in info["output_top_logprobs"]] == listed[8:]
    assert [top and len(top) for top in info["input_top_logprobs"]] == [None, *[2] * 6]
    assert info["input_token_ids_logprobs"][2] == [listed[3]]
    assert info["finish_reason"] == {"type": "length", "length": 4}


def test_generate_takes_options_for_each_prompt_and_streams(served):
    sampling = [{"max_new_tokens": count, **GREEDY} for count in (3, 7)]
    request = {"text": ["a", "b"], "sampling_params": sampling, "rid": ["x", "y"]}
    whole = served.post("/generate", **request)
    assert [(a["meta_info"]["id"], len(a["output_ids"])) for a in whole] == [("x", 3), ("y", 7)]
    last = {event["index"]: event for event in served.post("/generate", **request, stream=True)}
    assert [last[index]["text"] for index in (0, 1)] == [answer["text"] for answer in whole]


def test_the_routes_and_hints_of_sglang_1(served):
    assert served.call("/ready")[0] == 200
    assert (
        served.get("/model_info")["served_model_name"] == served.get("/v1/models")["data"][0]["id"]
    )
    sampling = {"max_new_tokens": 1, "stream_interval": 4}
    assert served.post("/generate", text="a", sampling_params=sampling, routing_key="k")[
        "output_ids"
    ]
    for route in ("/begin_weight_update", "/init_weights_update_group"):
        assert served.call(route, {})[0] == 501


@pytest.mark.parametrize("field", ["extra_key", "cache_salt"])
def test_the_prefix_cache_has_namespaces_and_can_be_flushed(served, field):
    def cached(key):
        request = {"input_ids": PROMPT * 4, "sampling_params": {"max_new_tokens": 1}, field: key}
        return served.post("/generate", **request)["meta_info"]["cached_tokens"]

    assert [cached("a"), cached("a") > 0, cached("b")] == [0, True, 0]
    served.post("/flush_cache")
    assert cached("a") == 0


def test_launch_options_reach_the_engine(served, checkpoint):
    request = {"input_ids": PROMPT, "return_logprob": True}
    request["sampling_params"] = {"max_new_tokens": 40, **GREEDY}
    plain = served.post("/generate", **request)
    options = {"disable_radix_cache": True, "incremental_streaming_output": True}
    with running(checkpoint, **options, chunked_prefill_size=2) as other:
        other.post("/generate", **request)
        assert other.stats()["steps"] == 5 + 39
        events = other.post("/generate", **request, stream=True)
        assert [token for event in events for token in event["output_ids"]] == plain["output_ids"]
        assert "".join(event["text"] for event in events) == plain["text"]
        assert events[-1]["meta_info"]["cached_tokens"] == 0
    with running(checkpoint, kv_cache_dtype="fp8_e4m3") as other:
        rounded = other.post("/generate", **request)
    exact, near = (a["meta_info"]["output_token_logprobs"][0][0] for a in (plain, rounded))
    assert 0 < abs(exact - near) < 0.5


def test_routed_experts(tmp_path):
    with running(write_glm(tmp_path)) as served:
        sampling = {"max_new_tokens": 3, **GREEDY}
        answer = served.post(
            "/generate", input_ids=PROMPT, sampling_params=sampling, return_routed_experts=True
        )
    experts = memoryview(base64.b64decode(answer["meta_info"]["routed_experts"])).cast("i")
    assert len(experts) == (len(PROMPT) + 3 - 1) * 2
    assert set(experts) <= {0, 1, 2, 3}
    assert all(a != b for a, b in zip(experts[::2], experts[1::2], strict=True))


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_stopped_or_aborted_keeps_its_routed_experts(tmp_path, stream):
    def request(**sampling):
        sampling = {"max_new_tokens": 8000, **GREEDY, **sampling}
        return {"input_ids": PROMPT, "sampling_params": sampling, "return_routed_experts": True}

    lengthen(write_glm(tmp_path))
    with running(tmp_path, speculative_num_steps=2) as served:
        letter = re.findall("[a-z]", served.post("/generate", **request(max_new_tokens=30))["text"])
        stopped = served.post("/generate", **request(stop=letter[0]), stream=stream)
        steps = served.stats()["steps"]
        waiting = served.open("/generate", request() | {"stream": stream})
        while served.stats()["steps"] < steps + 3:
            time.sleep(0.001)
        served.post("/pause_generation")
        aborted = read(waiting)[1]
        served.post("/continue_generation")
        for answer, reason in ((stopped, "stop"), (aborted, "abort")):
            info = (answer[-1] if stream else answer)["meta_info"]
            assert info["finish_reason"]["type"] == reason
            same = served.post("/generate", **request(max_new_tokens=info["completion_tokens"]))
            assert info["routed_experts"] == same["meta_info"]["routed_experts"] != ""
        served.wait_for(running=0, used_tokens=0)


def test_the_indexers_choices_do_not_depend_on_chunks_or_drafts(tmp_path):
    """The two layers share one indexer, which chooses 16 keys."""
    config = json.loads((write_glm(tmp_path) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"index_topk_pattern": "FS"}))

    def chosen(prompt, new, **options):
        with running(tmp_path, enable_return_indexer_topk=True, **options) as served:
            sampling = {"max_new_tokens": new, **GREEDY}
            answer = served.post(
                "/generate", input_ids=prompt, sampling_params=sampling, return_indexer_topk=True
            )
        assert answer["meta_info"]["indexer_topk_num_layers"] == 2
        keys = memoryview(base64.b64decode(answer["meta_info"]["indexer_topk"]))
        return answer["output_ids"], keys.cast("i", (len(prompt) + new - 1, 2, 16)).tolist()

    reply, decoded = chosen(PROMPT, 30, chunked_prefill_size=4, speculative_num_steps=2)
    assert decoded == chosen([*PROMPT, *reply[:-1]], 1)[1]
    assert decoded[2][0] == [0, 1, 2] + [-1] * 13
    for position, (own, above) in enumerate(decoded[16:], 16):
        assert own == above == sorted(set(own) & set(range(position + 1)))
    assert decoded[-1][0] != list(range(16))


@pytest.mark.parametrize("seed", range(3))
def test_constraints_hold_on_a_random_model(served, seed):
    def text(**constraint):
        answer = generated(
            served, ignore_eos=False, max_new_tokens=200, sampling_seed=seed, **constraint
        )
        assert answer["meta_info"]["finish_reason"]["type"] == "stop"
        return answer["text"]

    assert re.fullmatch(r"\d{3}/(é|世)", text(regex=r"[0-9]{3}/(é|世)"))
    assert text(ebnf='root ::= ("yes" | "no") "!"') in ("yes!", "no!")
    schema = {
        "type": "object",
        "properties": {"n": {"$ref": "#/$defs/n"}, "ok": {"type": "boolean"}},
        "required": ["n", "ok"],
        "additionalProperties": False,
        "$defs": {"n": {"type": "integer", "minimum": 3, "maximum": 40}},
    }
    value = json.loads(text(json_schema=json.dumps(schema)))
    assert (list(value), 3 <= value["n"] <= 40, type(value["ok"])) == (["n", "ok"], True, bool)


@pytest.mark.parametrize("parser", ["glm47", "qwen", "qwen3_coder"])
def test_a_required_call_is_one_that_the_parser_reads(own_checkpoint, parser):
    write_tokenizer(own_checkpoint, "{{ tools | length if tools }}" + QWEN)
    properties = {"unit": {"enum": ["°C", "K"]}, "days": {"type": "integer", "enum": [1, 2]}}
    properties["hot"] = {"type": "boolean"}
    schema = {"properties": properties, "required": list(properties), "additionalProperties": False}
    request = {
        "messages": conversation("hi"),
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
        "chat_template_kwargs": {"enable_thinking": False},
        "parallel_tool_calls": False,
    }
    with running(own_checkpoint, tool_call_parser=parser) as served:
        answer = served.post(CHAT, **request, tool_choice="required", n=3)
    for choice in answer["choices"]:
        assert choice["finish_reason"] == "tool_calls"
        [call] = choice["message"]["tool_calls"]
        unit, days, hot = json.loads(call["function"]["arguments"]).values()
        assert (unit in ("°C", "K"), days in (1, 2), type(hot)) == (True, True, bool)


def test_glm_5_2s_template_gives_the_shared_prompts(own_checkpoint):
    write_tokenizer(own_checkpoint, shared("models/GLM-5.2/chat_template.jinja").read_text())
    cases = json.loads(shared("models/GLM-5.2/chat_template_cases.json").read_text())
    prompts = [case for case in cases if case["input"].pop("add_generation_prompt")]
    assert len(prompts) == 8
    with running(own_checkpoint) as served:
        info = served.get("/server_info")
        assert (info["reasoning_parser"], info["tool_call_parser"]) == ("glm45", "glm47")
        for case in prompts:
            variables = case["input"]
            names = ("messages", "tools", "reasoning_effort")
            request = {name: variables.pop(name, None) for name in names}
            common = {"max_tokens": 1, "temperature": 0}
            chat = served.post(
                CHAT, **request, chat_template_kwargs=variables, logprobs=True, **common
            )
            plain = served.post(COMPLETIONS, prompt=case["expected"], logprobs=0, **common)
            assert chat["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"], case["name"]
            logprobs = [entry["logprob"] for entry in chat["choices"][0]["logprobs"]["content"]]
            assert logprobs == plain["choices"][0]["logprobs"]["token_logprobs"], case["name"]


def test_a_reply_can_be_continued(served):
    common = {"max_tokens": 8, **GREEDY}
    chat = served.post(
        CHAT, messages=conversation("hi", "the"), continue_final_message=True, **common
    )
    prompt = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\nthe"
    plain = served.post(COMPLETIONS, prompt=prompt, **common)
    assert chat["choices"][0]["message"]["content"] == plain["choices"][0]["text"]


def test_a_checkpoint_with_no_tokenizer_takes_token_ids(served, own_checkpoint):
    (own_checkpoint / "tokenizer.json").unlink()
    with running(own_checkpoint) as bare:
        assert generated(bare)["output_ids"] == generated(served)["output_ids"]
        assert "no tokenizer.json" in bare.refusal(COMPLETIONS, {"prompt": "hi"})
        assert "no tokenizer.json" in bare.refusal(CHAT, {"messages": conversation("hi")})


def test_tokenize_and_detokenize(served):
    tokens = served.post("/tokenize", prompt="the 世界")["tokens"]
    assert served.post("/detokenize", tokens=tokens) == {"text": "the 世界"}


def test_metrics(checkpoint):
    from prometheus_client.parser import text_string_to_metric_families

    with running(checkpoint) as served:
        cached = sum(generated(served)["meta_info"]["cached_tokens"] for _ in range(2))
        served.wait_for(running=0)
        families = text_string_to_metric_families(served.get("/metrics"))
    found = {s.name.removeprefix("sglang:"): s.value for f in families for s in f.samples}
    expected = {
        "prompt_tokens_total": 18,
        "generation_tokens_total": 48,
        "cached_tokens_total": cached,
        "num_requests_total": 2,
        "time_to_first_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
        **dict.fromkeys(("num_aborted_requests_total", "num_running_reqs", "num_queue_reqs"), 0),
        **dict.fromkeys(("num_used_tokens", "token_usage", "spec_accept_length"), 0),
    }
    assert {name: found[name] for name in expected} == expected
    assert math.isclose(found["cache_hit_rate"], cached / 18)
    assert found["gen_throughput"] > 0
    assert found["inter_token_latency_seconds_count"] <= 46


def test_servers_draw_alike_only_from_a_given_seed(checkpoint):
    def first_reply(**options):
        with running(checkpoint, **options) as served:
            answer = served.post(
                "/generate", input_ids=PROMPT, sampling_params={"ignore_eos": True}
            )
            return answer["output_ids"], served.get("/server_info")["seed"]

    (first, seed), (second, _) = first_reply(), first_reply()
    assert first != second
    assert first_reply(seed=seed) == (first, seed)


def test_a_stream_s_choices_begin_in_order_whichever_is_ready_first(served):
    body = {"messages": [{"role": "user", "content": "hi"}], "n": 3, "stream": True}
    exchange = ChatExchange(served.server, Fields(body))
    events = [e for n in (2, 0, 1) for e in exchange.events(n, exchange.choices[n])]
    entries = [event["choices"][0] for event in events]
    assert [(e["index"], e["delta"]["role"]) for e in entries] == [
        (n, "assistant") for n in range(3)
    ]
