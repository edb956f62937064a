"""A server on a free loopback port, a plain client for it, and models for it to serve."""

import asyncio
import http.client
import json
import threading
import time
from contextlib import contextmanager

from tiny import CHATML, write_json, write_tokenizer

import nybble
from nybble import _core
from nybble.serve import ServeOptions
from nybble.serve.lifecycle import listening
from nybble.serve.server import Server

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


class Client:
    def __init__(self, url, server=None):
        self.url = url
        self.server = server

    def open(self, path, body=None, headers=None):
        """Sends a request, and returns its connection."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=120)
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def call(self, path, body=None, headers=None):
        """The status, and the JSON, the list of streamed events or the text."""
        return read(self.open(path, body, headers))

    def get(self, path):
        status, answer = self.call(path)
        assert status == 200, answer
        return answer

    def post(self, path, **body):
        status, answer = self.call(path, body)
        assert status == 200, answer
        return answer

    def refusal(self, path, body, status=400, headers=None):
        found, answer = self.call(path, body, headers)
        assert found == status, answer
        assert answer["error"].keys() == {"message", "type", "param", "code"}
        return answer["error"]["message"]

    def stats(self):
        return self.get("/server_info")["internal_states"][0]

    def wait_for(self, **stats):
        deadline = time.monotonic() + 60
        while not stats.items() <= (found := self.stats()).items():
            assert time.monotonic() < deadline, found
            time.sleep(0.005)


def read(connection):
    response = connection.getresponse()
    text, kind = response.read().decode(), response.headers.get_content_type()
    connection.close()
    if kind == "text/event-stream":
        *events, done = (part.removeprefix("data: ") for part in text.strip().split("\n\n"))
        assert done == "[DONE]"
        return response.status, [json.loads(event) for event in events]
    return response.status, json.loads(text) if kind == "application/json" else text


def load(folder, **options):
    return nybble.Model(folder, **{"device": "auto", "threads": 1, **options})


@contextmanager
def running(model, **options):
    """Serves a model, or a folder, from a thread of this process."""
    model = model if isinstance(model, nybble.Model) else load(model)
    defaults = {"port": 0, "max_total_tokens": 8192, "served_model_name": "tiny"}
    server = Server(model, ServeOptions(**defaults | options))
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    context = listening(server)
    url = asyncio.run_coroutine_threadsafe(context.__aenter__(), loop).result()
    try:
        yield Client(url, server)
    finally:
        asyncio.run_coroutine_threadsafe(context.__aexit__(None, None, None), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def openai_client(client, key="none"):
    import openai

    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{client.url}/v1", api_key=key, max_retries=0, http_client=direct
    )


def lengthen(checkpoint):
    """With this context, a request can last until something ends it."""
    config = json.loads((checkpoint / "config.json").read_text())
    write_json(checkpoint / "config.json", config | {"max_position_embeddings": 2**16})


def write_glm(folder):
    """Random weights in GLM-5.2's architecture, with an MTP layer."""
    config = {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "vocab_size": 320,
        "hidden_size": 32,
        "intermediate_size": 32,
        "moe_intermediate_size": 16,
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "num_nextn_predict_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 16,
        "index_n_heads": 2,
        "index_head_dim": 32,
        "index_topk": 16,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.5,
        "max_position_embeddings": 2048,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
        "rms_norm_eps": 1e-5,
        "initializer_range": 0.2,
        "tie_word_embeddings": False,
    }
    write_json(folder / "config.json", config)
    _core.write_random_checkpoint(folder, seed=2, prediction_layer=True)
    write_tokenizer(folder, CHATML)
    return folder


def write_adapter(checkpoint, folder, seed):
    """One large step makes it differ plainly from the base and from other seeds'."""
    model = load(checkpoint)
    adapter = _core.Adapter.create(model.core, rank=4, seed=seed)
    tokens = list(range(20 + seed, 60))
    example = _core.Example(tokens, [False] + [True] * (len(tokens) - 1))
    _core.Trainer(model.core, adapter).sft_step([example], 0.05)
    adapter.save(folder, "tiny")
    return str(folder)
