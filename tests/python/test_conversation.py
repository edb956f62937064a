"""`generate` without a prompt."""

import io
import json
import os
import pty
import select
import signal
import subprocess
import sys
import termios

import pytest
from scripted import ScriptedEngine
from tiny import QWEN, conversation, write_json, write_tokenizer

from nybble import Error, Sampling
from nybble.cli.conversation import Conversation


def command(checkpoint, *flags):
    program = [sys.executable, "-m", "nybble", "generate", str(checkpoint)]
    return [*program, "--device", "cpu", "--threads", "1", *flags]


def chat(model, monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.StringIO(text))
    Conversation(model, [], Sampling(), thinking=True, loop_guard=True, seed=0, as_json=False).run()


def test_a_pipe_gives_a_message_a_line_and_the_cache_is_kept(checkpoint, load):
    long = "the sky " * 60
    lines = f"{long}\n\nand\\\nthen\r\n/clear\nhi"
    flags = ("--max-tokens", "4", "--json")
    result = subprocess.run(
        command(checkpoint, *flags), input=lines, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    first, second, third = map(json.loads, result.stdout.splitlines())
    model, sampling = load(), Sampling(max_tokens=4)
    history = conversation(long, first["text"], "and\nthen")
    assert second["text"] == model.generate(history, sampling).text
    assert second["prompt_tokens"] == len(model.chat.prompt(history))
    assert second["cached_tokens"] > first["prompt_tokens"] / 2
    assert third["text"] == model.generate("hi", sampling).text


def test_reasoning_is_shown_apart(load, own_checkpoint, monkeypatch, capsys):
    write_tokenizer(own_checkpoint, QWEN)
    model = load(own_checkpoint)
    engine = ScriptedEngine(model, ["<think>\nHm.\n</think>\n\nBlue.", "Yes. " * 400])
    chat(model, monkeypatch, "Sky?\nSure?\n/quit\nUnread")
    shown = capsys.readouterr()
    assert shown.out.startswith("Blue.\nYes. ")
    assert shown.err == "Hm.\n\nStopped, because the reply was repeating itself.\n"
    assert "assistant\nBlue.<|im_end|>" in engine.prompts[1]


def test_a_full_context_forgets_the_oldest_turns(load, monkeypatch, capsys):
    model = load()
    engine = ScriptedEngine(model, ["One.", "Two."])
    with pytest.raises(Error, match="the model takes 2048"):
        chat(model, monkeypatch, "\n".join(["x" * 900, "z" * 900, "q" * 3000]))
    assert "xx" not in engine.prompts[1]
    assert "forgotten" in capsys.readouterr().err


class Terminal:
    def __init__(self, arguments):
        self.pid, self._screen = pty.fork()
        if self.pid == 0:
            modes = termios.tcgetattr(0)
            modes[3] |= termios.NOFLSH  # or Ctrl-C could discard what the program writes next
            termios.tcsetattr(0, termios.TCSANOW, modes)
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background job ignores it.
            os.execv(arguments[0], arguments)

    def type(self, keys):
        os.write(self._screen, keys)

    def wait_for(self, text, *, length=0):
        seen = b""
        while text not in seen or len(seen) < length:
            assert select.select([self._screen], [], [], 60)[0], seen
            seen += os.read(self._screen, 4096)
        return seen


@pytest.mark.filterwarnings("ignore:.*fork")
def test_at_a_terminal_ctrl_c_stops_only_the_reply(own_checkpoint):
    config = json.loads((own_checkpoint / "config.json").read_text())
    write_json(own_checkpoint / "config.json", config | {"max_position_embeddings": 50_000})
    no_end_of_turn = "{% for m in messages %}{{ m.content }}{% endfor %}"
    write_tokenizer(own_checkpoint, no_end_of_turn, eos_token=None)
    terminal = Terminal(command(own_checkpoint, "--max-tokens", "40000", "--temperature", "1"))
    terminal.wait_for(b">>> ")
    for _ in range(2):
        terminal.type(b"hi\n")
        terminal.wait_for(b"hi", length=60)
        terminal.type(b"\x03")
        seen = terminal.wait_for(b">>> ")
        assert b"Stopped." in seen and b"Traceback" not in seen
    terminal.type(b"\x04")
    assert os.waitpid(terminal.pid, 0)[1] == 0
