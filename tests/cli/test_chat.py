import io
import os
import pty
import re
import select
import signal
import subprocess
import sys
from contextlib import nullcontext

import pytest

from jaxinfer import SamplingParams
from jaxinfer.cli import main
from jaxinfer.cli.terminal import Screen

GREEDY = ["--temperature", "0", "--regex", "[a-z]{70}"]


@pytest.fixture
def chat(tiny_llm, tiny_folder, monkeypatch, capsys):
    """Runs the command on the shared model, with text piped in."""
    monkeypatch.setattr("jaxinfer.llm.LLM", lambda *_, **__: nullcontext(tiny_llm))

    def run(typed, *flags, encoding="utf-8"):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(typed.encode(encoding)))))
        return main(["chat", str(tiny_folder), *flags]), *capsys.readouterr()

    return run


def test_turns_build_on_each_other_and_reuse_the_cache(chat, tiny_llm):
    status, out, err = chat(
        "\ufeffOne\r\n\r\nTwo\r\n/CLEAR\r\nOne\r\n/exit\r\nUnread\r\n", "--system", "Be brief.", *GREEDY
    )
    first, second, again = out.splitlines()
    turns = [("system", "Be brief."), ("user", "One"), ("assistant", first), ("user", "Two")]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert second == tiny_llm.chat(messages, SamplingParams(temperature=0, regex=GREEDY[-1]))[0].text
    assert (status, again) == (0, first)
    assert re.search(r"[\d.]+ tokens/s \| [\d.]+ tokens/step \| prompt \d+ tokens, 64 cached", err.splitlines()[1])


def test_piped_text_may_be_utf_16_and_other_encodings_are_named(chat):
    assert chat("Café\r\n", *GREEDY, encoding="utf-16")[:2] == chat("Café", *GREEDY)[:2]
    status, _, err = chat("Café\n", *GREEDY, encoding="cp1252")
    assert status == 1 and "not UTF-8" in err


def test_a_full_context_names_the_way_out_and_it_works(chat):
    status, out, err = chat("x" * 250 + "\n" + "y" * 250 + "\n/forget\n" + "y" * 250 + "\n", *GREEDY)
    assert (status, len(out.splitlines())) == (1, 2)
    assert "context of 512 tokens is full. /forget" in err


def test_ctrl_c_stops_one_answer(chat, tiny_llm, monkeypatch):
    write, calls = Screen.write, iter(range(10_000))

    def write_and_interrupt(*arguments):
        write(*arguments)
        if next(calls) == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Screen, "write", write_and_interrupt)
    status, out, err = chat("One\nTwo\n", *GREEDY)
    stopped, whole = out.splitlines()
    assert (status, len(whole)) == (0, 70) and 0 < len(stopped) < 70 and "| stopped]" in err
    assert tiny_llm.engine.scheduler.store.held == 0


def test_reasoning_is_dimmed_and_escapes_are_dropped_on_a_terminal(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    for stream in ("stdout", "stderr"):
        monkeypatch.setattr(sys, stream, terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    screen = Screen()
    screen.write("hm", "")
    screen.write("", "Yes\x1b[2J")
    assert terminal.getvalue() == "\x1b[2mhm\x1b[0m\n\nYes[2J"


def test_a_terminal_takes_pastes_whole_and_recalls_lines():
    ours, theirs = pty.openpty()
    program = "from jaxinfer.cli.terminal import read_turns\nfor turn in read_turns(): print('got', ascii(turn))"
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.Popen([sys.executable, "-c", program], stdin=theirs, stdout=theirs, env=environment)
    seen = b""

    def expect(text):
        nonlocal seen
        while text not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096)
        seen = seen.partition(text)[2]

    try:
        for keys, turn in [
            (b"\x1b[200~a\nb\x1b[201~\r", rb"a\nb"),  # a marked paste
            (b"c\rd\r", rb"c\nd"),  # an unmarked one
            (b"e\r", b"e"),
        ]:
            expect(b">")
            os.write(ours, keys)
            expect(b"got '" + turn + b"'")
        expect(b">")
        os.write(ours, b"\x1b[A")
        expect(b"e")
        os.write(ours, b"\r")
        expect(b"got 'e'")
        expect(b">")
        os.write(ours, b"\x04")
        assert child.wait(120) == 0
    finally:
        child.kill()
        os.close(ours)
        os.close(theirs)


def test_saved_prefixes_are_loaded_before_the_first_turn(chat, tiny_llm, tmp_path, monkeypatch):
    flags = []
    for letter in "pq":
        tiny_llm.save_prefix(letter * 64, tmp_path / letter)
        flags += ["--prefix", str(tmp_path / letter)]
    monkeypatch.setattr(tiny_llm.engine, "scheduler", tiny_llm.engine.new_scheduler())  # an empty cache
    status, _, err = chat("q" * 70 + "\n" + "p" * 70, "--raw", "--max-tokens", "1", *flags)
    assert (status, err.count("prompt 70 tokens, 64 cached")) == (0, 2)
