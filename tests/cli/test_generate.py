import io
import json

import pytest

from jaxinfer import SamplingParams
from jaxinfer.cli import main

FLAGS = ["--max-tokens", "9", "--seed", "1"]
PARAMS = SamplingParams(max_tokens=9, seed=1)


@pytest.fixture
def run(tiny_llm, tiny_folder, monkeypatch, capsys):
    """Runs the command on the model that is loaded already."""
    monkeypatch.setattr("jaxinfer.llm.LLM", lambda *_, **__: tiny_llm)
    monkeypatch.setattr(tiny_llm, "close", lambda: None)
    return lambda *arguments: (main(["generate", str(tiny_folder), *map(str, arguments)]), *capsys.readouterr())


def test_one_prompt_is_a_user_turn_and_timings_go_to_stderr(run, tiny_llm):
    status, out, err = run("Hi", "--system", "Be brief", *FLAGS)
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    assert (status, out) == (0, tiny_llm.chat(messages, PARAMS)[0].text + "\n")
    assert all(word in err for word in ("load", "prefill", "decode", "tokens/s", "1 cut short"))


def test_stdin_is_one_prompt(run, tiny_llm, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"one\r\ntwo\r\n")))
    assert run("--raw", *FLAGS)[1] == tiny_llm.generate("one\ntwo", PARAMS)[0].text + "\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_has_a_prompt_on_each_line(run, tiny_llm, tmp_path, encoding):
    (tmp_path / "prompts").write_bytes("één \r\n\r\n two\r\n".encode(encoding))
    rows = [json.loads(line) for line in run("-f", tmp_path / "prompts", "--raw", "--json", *FLAGS)[1].splitlines()]
    assert [row["prompt"] for row in rows] == ["één", " two"]
    assert [row["text"] for row in rows] == [result.text for result in tiny_llm.generate(["één", " two"], PARAMS)]


def test_a_failed_prompt_sets_the_status_and_the_rest_finish(run):
    status, out, err = run("x" * 600, "ok", "--choices", "yes")
    assert status == 1 and "(error: the prompt is too long" in out and "[2] ok\nyes\n" in out
    assert err.startswith("warning: 1 of 2 prompts failed")


@pytest.mark.parametrize("prompts", [["a"], ["a", "b"]])
def test_an_answer_cannot_drive_the_terminal(run, monkeypatch, prompts):
    assert "x\x1b[2J\n" in run(*prompts, "--choices", "x\x1b[2J")[1]  # a pipe gets it as it is
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert "x[2J\n" in run(*prompts, "--choices", "x\x1b[2J")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hi", "--top-p", "2"], "error: top_p must be"),
        (["hi", "--logprobs", "2"], "add --json"),
        (["hi", "--raw", "--system", "x"], "error: --raw skips"),
        (["hi", "--json-schema", "{oops"], "error: --json-schema is not valid JSON"),
        (["hi", "--json-schema", "nowhere.json"], "error: --json-schema takes a JSON object or a file"),
        (["-f", "nowhere.txt"], "nowhere.txt"),
        (["x" * 600], "error: the prompt is too long"),
        (["hi", "--max-tokens", "many"], "--max-tokens"),
    ],
)
def test_a_mistake_gets_a_short_message(run, arguments, message):
    status, out, err = run(*arguments)
    assert status and not out and message in err and "Traceback" not in err
