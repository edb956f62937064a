"""Served throughput beside the bare engine's, on a slice of GLM-5.2 with random weights.

The same seeded chat requests run through `Engine.generate` and then, streamed, over loopback from
other processes. A round lasts from its first request to its last token. Prints JSON lines.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from nybble import Model, _core
from nybble.seeds import derive_seed
from nybble.serve import ServeOptions
from nybble.serve.lifecycle import listening
from nybble.serve.server import Server

CLIENT_PROCESSES = 4
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}<think>"

Body = dict[str, Any]


@dataclass
class Answer:
    sent: float
    first: float = 0.0
    last: float = 0.0
    events: int = 0
    text: str = ""


class SliceModel(Model):
    """The slice, with a made-up word for each token and a template that opens the reasoning."""

    def __init__(self, core: _core.Model, folder: Path) -> None:
        self.name, self.core, self.folder, self.adapter_folder = "slice", core, folder, None
        words = {f"Ġw{token}": token for token in range(core.vocabulary - 1)}
        tokenizer = Tokenizer(models.WordLevel(words, unk_token="Ġw0"))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(" ", "merged_with_next"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_tokens(["<think>"])
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(TEMPLATE)


def make_round(model: Model, streams: int, prompt: int, output: int, seed: int) -> list[Body]:
    chance = random.Random(f"{streams} {seed}")
    words = range(model.core.vocabulary - 1)
    texts = ["".join(f" w{w}" for w in chance.choices(words, k=prompt - 1)) for _ in range(streams)]
    return [
        {"messages": [{"role": "user", "content": text}], "max_tokens": output, "seed": index}
        for index, text in enumerate(texts)
    ]


def run_bare(model: Model, engine: _core.Engine, bodies: list[Body]) -> tuple[float, list[str]]:
    requests = [
        _core.Request(
            model.chat.prompt(body["messages"], thinking=None),
            max_tokens=body["max_tokens"],
            seed=derive_seed("generate", body["seed"]),
        )
        for body in bodies
    ]
    start = time.monotonic()
    completions = engine.generate(requests)
    seconds = time.monotonic() - start
    return seconds, [model.chat.decode(completion.tokens) for completion in completions]


async def ask(session: aiohttp.ClientSession, body: Body) -> Answer:
    answer = Answer(time.monotonic())
    async with session.post("/v1/chat/completions", json=body | {"stream": True}) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {"):
                answer.last = time.monotonic()
                answer.first = answer.first or answer.last
                answer.events += 1
                answer.text += json.loads(line[6:])["choices"][0]["delta"].get(
                    "reasoning_content", ""
                )
    return answer


def run_clients(url: str, bodies: list[Body], start: float) -> list[Answer]:
    """Runs in another process. The monotonic clock is the machine's."""

    async def run() -> list[Answer]:
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.sleep(start - time.monotonic())
            return await asyncio.gather(*(ask(session, body) for body in bodies))

    return asyncio.run(run())


async def run_served(model: Model, rounds: list[list[Body]], cache: int) -> list[list[Answer]]:
    loop, answers = asyncio.get_running_loop(), []
    server = Server(model, ServeOptions(port=0, max_total_tokens=cache))
    with ProcessPoolExecutor(CLIENT_PROCESSES, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(time.sleep, [1.5] * CLIENT_PROCESSES))  # starts them all
        async with listening(server) as url:
            for bodies in rounds:
                size, start = -(-len(bodies) // CLIENT_PROCESSES), time.monotonic() + 0.1
                shares = await asyncio.gather(
                    *(
                        loop.run_in_executor(pool, run_clients, url, bodies[at : at + size], start)
                        for at in range(0, len(bodies), size)
                    )
                )
                answers.append([answer for share in shares for answer in share])
    return answers


def report(bare: list[tuple[float, list[str]]], served: list[list[Answer]], output: int) -> Body:
    streams = len(served[0])
    bare_seconds = statistics.median(seconds for seconds, _ in bare)
    served_seconds = statistics.median(
        max(a.last for a in answers) - min(a.sent for a in answers) for answers in served
    )
    answers = [answer for answers in served for answer in answers]
    waits = [1000 * (answer.first - answer.sent) for answer in answers]
    texts = [text for _, texts in bare for text in texts]
    return {
        "streams": streams,
        "bare_tokens_per_s": round(streams * output / bare_seconds, 1),
        "served_tokens_per_s": round(streams * output / served_seconds, 1),
        "ratio": round(bare_seconds / served_seconds, 3),
        "first_token_ms": round(statistics.median(waits), 1),
        "slowest_first_token_ms": round(max(waits), 1),
        "tokens_per_event": round(output / statistics.mean(a.events for a in answers), 2),
        "same_text": [text.split() for text in texts] == [a.text.split() for a in answers],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", default="1,16,64")
    parser.add_argument("--prompt", type=int, default=128, help="tokens")
    parser.add_argument("--output", type=int, default=256, help="tokens")
    parser.add_argument("--rounds", type=int, default=3, help="after one that warms up")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--miniature", action="store_true", help="tiny widths, for a trial")
    flags = parser.parse_args()

    weights = _core.Slice(layers=flags.layers, miniature=flags.miniature)
    counts = [int(count) for count in flags.streams.split(",")]
    each = flags.rounds + 1
    cache = 2 * max(counts) * (flags.prompt + flags.output)
    with tempfile.TemporaryDirectory() as folder:
        model = SliceModel(weights.model, Path(folder))
        rounds = [
            make_round(model, streams, flags.prompt, flags.output, seed)
            for streams in counts
            for seed in range(each)
        ]
        engine = _core.Engine(model.core, cache_tokens=cache)
        bare = [run_bare(model, engine, bodies) for bodies in rounds]
        del engine
        served = asyncio.run(run_served(model, rounds, cache))
    for start in range(0, len(rounds), each):
        timed = slice(start + 1, start + each)
        row = report(bare[timed], served[timed], flags.output)
        print(json.dumps(row | {"device": model.core.description}))


if __name__ == "__main__":
    main()
