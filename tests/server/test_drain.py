import json
import signal
import threading
from contextlib import closing

import pytest

from tests.server.serving import events_of, serving, wait_for

PATH, BODY = "/v1/completions", {"prompt": "Hi", "max_tokens": 20, "ignore_eos": True}


@pytest.fixture
def going(tiny_llm, monkeypatch):
    """The engine stands still, as in a long step, until this event is set."""
    event, step = threading.Event(), tiny_llm.engine.step
    monkeypatch.setattr(tiny_llm.engine, "step", lambda: event.wait(120) and step())
    return event


def test_sigterm_lets_requests_finish_and_takes_no_new_ones(tiny_llm, going):
    with serving(tiny_llm, drain_seconds=600) as server, closing(server.begin(PATH, BODY)) as waiting:
        wait_for(lambda: server.engine.busy)
        server.runner.handle_exit(signal.SIGTERM, None)
        wait_for(lambda: not server.runner.servers[0].is_serving())
        going.set()
        assert json.load(waiting.getresponse())["usage"]["completion_tokens"] == 20


@pytest.mark.parametrize(
    ("seconds", "signals"), [(0, [signal.SIGTERM]), (600, [signal.SIGINT]), (600, [signal.SIGTERM] * 2)]
)
def test_requests_that_get_no_time_end_with_openais_error(tiny_llm, going, seconds, signals):
    with (
        serving(tiny_llm, drain_seconds=seconds) as server,
        closing(server.begin(PATH, BODY)) as whole,
        closing(server.begin(PATH, b"{", {"Content-Length": "100"})) as unsent,
        closing(server.begin(PATH, BODY | {"stream": True})) as streamed,
    ):
        wait_for(lambda: len(server.engine._inbox) == 2)
        for number in signals:
            server.runner.handle_exit(number, None)
        replies = [connection.getresponse() for connection in (whole, unsent, streamed)]
        errors = [json.loads(reply.read().removeprefix(b"data: "))["error"] for reply in replies]
        going.set()
    assert [reply.status for reply in replies] == [503, 503, 200]
    assert all(error["type"] == "server_error" and "shutting down" in error["message"] for error in errors)
    server.assert_idle()


def test_each_api_is_told_of_the_shutdown_in_its_own_shape(tiny_llm, going):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    with (
        serving(tiny_llm, pooling="mean") as server,
        closing(server.begin("/v1/responses", {"input": "Hi", "stream": True})) as responses,
        closing(server.begin("/v1/messages", chat | {"stream": True})) as streamed,
        closing(server.begin("/v1/messages", chat)) as whole,
        closing(server.begin("/v1/embeddings", {"input": "Hi"})) as embeddings,
    ):
        wait_for(lambda: len(server.engine._inbox) == 4)
        server.runner.handle_exit(signal.SIGTERM, None)
        texts = [each.getresponse().read().decode() for each in (responses, streamed, whole, embeddings)]
        going.set()
    assert [(event["sequence_number"], event["type"]) for event in events_of(texts[0])[2:]] == [
        (2, "error"),
        (3, "response.failed"),
    ]
    assert texts[1] == f"event: error\ndata: {texts[2]}\n\n"
    assert [json.loads(text)["error"]["type"] for text in texts[2:]] == ["overloaded_error", "server_error"]
    server.assert_idle()
