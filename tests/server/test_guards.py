import json
import threading
from contextlib import closing

import openai
import pytest

from jaxinfer.errors import InputError
from jaxinfer.server.settings import Settings
from tests.server.serving import serving, wait_for

PATH, BODY = "/v1/completions", {"prompt": "Hi", "max_tokens": 1}
KEY = {"Authorization": "Bearer k"}
PAGE = "http://localhost:3000"


@pytest.fixture(scope="module")
def server(tiny_llm):
    with serving(tiny_llm, api_key="k", origins=(PAGE.upper() + "/",), max_body_bytes=1000, max_queue=1) as server:
        yield server


@pytest.fixture
def stalled(server, monkeypatch):
    """Holds the engine still until the returned event is set."""
    going, step = threading.Event(), server.engine.step
    monkeypatch.setattr(server.engine, "step", lambda: going.wait() and step())
    yield going
    going.set()


def test_the_key_guards_everything_but_health(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="kk").models.list()
    assert server.send(PATH, BODY)[0] == 401
    assert server.send(PATH, BODY, {"Authorization": "Bearer é"})[0] == 401
    assert server.send(PATH, BODY, {"Authorization": "bearer k"})[0] == 200
    assert server.send("/health", method="GET")[0] == 200
    assert server.send("/metrics", method="GET")[0] == 401


def test_only_allowed_pages_may_call(server):
    assert server.send(PATH, BODY, KEY | {"Origin": "http://localhost:4000"})[0] == 403
    status, _, headers = server.send(PATH, BODY, KEY | {"Origin": PAGE})
    assert (status, headers["Access-Control-Allow-Origin"]) == (200, PAGE)
    asking = {
        "Origin": PAGE,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    assert server.send(PATH, None, asking, method="OPTIONS")[0] == 200


@pytest.mark.parametrize("settings", [{"origins": ("localhost:3000",)}, {"api_key": ""}])
def test_settings_that_would_not_guard_are_refused(settings):
    with pytest.raises(InputError):
        Settings("tiny", **settings)


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (PATH, b" " * 1001, 413),
        (PATH, [b" " * 600, b" " * 600], 413),  # chunked, so its length is not announced
        (PATH, b"[" * 900, 400),
        (PATH, b"\xff", 400),
        (PATH, b"[]", 400),
        ("/v1/moderations", b"{}", 404),
        ("/v1/models", b"{}", 405),
    ],
)
def test_refusals_have_openais_shape(server, path, body, status):
    reply = server.send(path, body, KEY)
    assert reply[0] == status and json.loads(reply[1])["error"].keys() == {"message", "type", "param", "code"}


def test_a_body_saved_on_windows_is_read(server):
    assert server.send(PATH, json.dumps(BODY, indent=1).replace("\n", "\r\n").encode("utf-8-sig"), KEY)[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_a_client_hangs_up(server, stalled, monkeypatch, stream):
    added, add = [], server.engine.add
    monkeypatch.setattr(server.engine, "add", lambda request: (add(request), added.append(request)))
    with closing(server.begin(PATH, BODY | {"n": server.engine.runner.sizes.rows + 1, "stream": stream}, KEY)):
        wait_for(lambda: added)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            server.complete("Hi")
    wait_for(lambda: added[0].done)
    assert added[0].error == "the client hung up" and not added[0].result.tokens
    stalled.set()
    assert server.complete("Hi").usage.completion_tokens
    server.assert_idle()


def test_a_failed_step_fails_its_requests_and_no_later_ones(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(server.engine.runner, "forward", lambda spans: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            server.complete("Hi")
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(server.complete("Hi", stream=True))
    assert server.complete("Hi").usage.completion_tokens
    server.assert_idle()


CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
RUNNING = {
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/messages": CHAT,
    "/v1/embeddings": {"input": "Hi", "pooling": "last"},
}


@pytest.mark.parametrize("path", [*RUNNING, "/v1/rerank", "/v1/messages/count_tokens", "/tokenize", "/detokenize"])
def test_every_route_has_the_same_key_and_limit(server, path):
    assert server.send(path, {}, {"x-api-key": "kk"})[0] == 401
    assert server.send(path, {}, {"x-api-key": "k", "Authorization": "Bearer other"})[0] == 400
    status, text, _ = server.send(path, b" " * 1001, KEY)
    assert (status, json.loads(text).get("type")) == (413, "error" if "messages" in path else None)


@pytest.mark.parametrize("path", RUNNING)
def test_every_route_is_cancelled_by_a_hang_up(server, stalled, monkeypatch, path):
    added, add = [], server.engine.add
    monkeypatch.setattr(server.engine, "add", lambda task: (add(task), added.append(task)))
    with closing(server.begin(path, RUNNING[path], KEY)):
        wait_for(lambda: added)
        full = server.send(PATH, BODY | {"n": server.engine.rows + 1}, KEY)
    wait_for(lambda: added[0].done)
    assert full[0] == 429 and added[0].error
    stalled.set()
    server.assert_idle()
