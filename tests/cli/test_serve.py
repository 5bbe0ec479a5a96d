import os
import signal
import socket
import subprocess
import sys
from contextlib import nullcontext

import openai
import pytest

from jaxinfer.cli import main


def test_the_command_serves_on_loopback_until_sigterm(tiny_folder):
    flags = ["--port", "0", "--alias", "little", "--max-tokens", "4", "--ignore-eos", "--no-progress"]
    environment = os.environ | {"JAXINFER_API_KEY": "secret", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "jaxinfer", "serve", tiny_folder, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("serving little at")).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            direct = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=url, api_key="secret", http_client=direct) as client:
                reply = client.chat.completions.create(model="other", messages=[{"role": "user", "content": "Hi"}])
            assert (reply.model, reply.usage.completion_tokens) == ("little", 4)
            server.send_signal(signal.SIGTERM)
            log = server.stderr.read()
            assert server.wait() == 0 and "generated 4 tokens" in log and "Traceback" not in log
        finally:
            server.kill()


def test_a_taken_port_shows_before_the_model_is_read(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "missing.gguf", "--port", str(taken.getsockname()[1])]) == 1
    assert "another --host or --port" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--regex", "(a"], "unclosed group"),
        (["--logit-bias", '{"9999": 1}'], "names token 9999"),
        (["--template-args", '{"date": "today"}'], "2026-01-31"),
        (["--pooling", "cls"], "'mean' or 'last'"),
        (["--prefix", __file__], "not a saved prefix"),
        (["--prefix", __file__, "--no-prefix-cache"], "drop one"),
        (["--prompt-logprobs", "1"], "a request asks"),
    ],
)
def test_a_default_that_cannot_be_followed_stops_the_start(tiny_llm, monkeypatch, capsys, flags, cause):
    monkeypatch.setattr("jaxinfer.llm.LLM", lambda *_, **__: nullcontext(tiny_llm))
    monkeypatch.setattr("jaxinfer.cli.serve._log_to_stderr", lambda: pytest.fail("the server starts"))
    assert main(["serve", "tiny", "--port", "0", *flags]) == 1
    assert cause in capsys.readouterr().err
