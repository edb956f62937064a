"""A small job for tests of runs. As a program it trains, and signals itself at a chosen moment."""

import json
import os
import signal
import struct
import sys
from dataclasses import replace
from pathlib import Path

import nybble
from nybble import RlOptions, SftOptions

ROWS = [{"prompt": f"say {n}", "completion": "the sky"} for n in range(7)]
SFT = SftOptions(steps=6, batch_size=3, learning_rate=1e-2, rank=4, save_every=2, eval_every=2)
RL = RlOptions(steps=6, prompts=2, samples=4, learning_rate=1e-2, rank=4, save_every=2)


class Letters:
    """Pays for each ASCII letter of one reply. Its own task."""

    reply_tokens = 4
    question = "go"

    def game(self, seed):
        return type(self)()

    def messages(self):
        return [{"role": "user", "content": self.question}]

    def step(self, reply):
        return float(sum(c.isascii() and c.isalpha() for c in reply))

    def metrics(self):
        return {}


def train(model, out, options, task=None, **more):
    if isinstance(options, SftOptions):
        return nybble.sft(model, ROWS, out, options, eval_data=ROWS[:2], **more)
    return nybble.rl(model, task or Letters(), out, options, **more)


def outcome(out):
    """All of a run that does not depend on the clock."""
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    files = [*out.glob("adapter/*"), *out.glob("best/*"), *out.glob("episodes.jsonl")]
    files += filter(Path.is_file, out.glob("checkpoints/**/*"))
    return {
        "metrics": [{k: v for k, v in line.items() if "seconds" not in k} for line in lines],
        **{str(file.relative_to(out)): file.read_bytes() for file in files},
    }


def spans(data):
    """Where each tensor lies in a safetensors file."""
    start = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(data[8:start])
    entries.pop("__metadata__", None)
    return {
        name: slice(*(start + offset for offset in entry["data_offsets"]))
        for name, entry in entries.items()
    }


def factors(adapter):
    data = (adapter / "adapter_model.safetensors").read_bytes()
    return {
        name: [value for (value,) in struct.iter_unpack("<f", data[span])]
        for name, span in spans(data).items()
    }


def _train_until(checkpoint, out, options, number, moment):
    """Sends itself the signal just before its `moment`-th operation on the run's folder."""
    seen = 0

    def count(event, arguments):
        nonlocal seen
        if event.startswith(("open", "os.")) and arguments and str(arguments[0]).startswith(out):
            seen += 1
            if seen == moment:
                os.kill(os.getpid(), number)

    sys.addaudithook(count)
    train(nybble.Model(checkpoint, device="cpu", threads=1), out, options)


def _status(*job):
    """A fork spares each victim the imports. No model has been loaded here, so no thread runs."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 1
    try:
        _train_until(*job)
        status = 0
    except KeyboardInterrupt:
        status = 130
    except SystemExit as ending:
        status = ending.code
    finally:
        os._exit(status)


def main(checkpoint, folder, command, name, stride):
    """Stops a run at every stride-th moment, until one finishes. Prints how each ended."""
    options = replace({"sft": SFT, "rl": replace(RL, kl=0.1)}[command], decay="cosine")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    for moment in range(2, 10_000, int(stride)):
        out = f"{folder}/{moment}"
        status = _status(checkpoint, out, options, signal.Signals[name], moment)
        print(json.dumps([out, status]), flush=True)
        if status in (0, 1):
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
