"""A real server on a free loopback port."""

import http.client
import json
import threading
import time
import warnings
from contextlib import closing, contextmanager
from functools import cached_property

import openai

from jaxinfer.server import listener
from jaxinfer.server.app import build_app
from jaxinfer.server.settings import Settings


def events_of(stream):
    """The JSON of each server-sent event."""
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {")]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


class Server:
    def __init__(self, engine, socket):
        self.engine, self.port = engine, socket.getsockname()[1]
        direct = openai.DefaultHttpxClient(trust_env=False)  # whatever proxy the environment names
        self.client = openai.OpenAI(base_url=listener.base_url(socket), api_key="k", max_retries=0, http_client=direct)

    @cached_property
    def anthropic(self):
        """It checks whole replies and events against its own types."""
        import anthropic  # slow to import

        return anthropic.Anthropic(
            base_url=f"http://127.0.0.1:{self.port}",
            api_key="k",
            max_retries=0,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
            open_telemetry=False,
            _strict_response_validation=True,
        )

    def chat(self, content="Hi", **options):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def complete(self, prompt, **options):
        create = self.client.completions.create
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # the client frowns on this route
            return create(model="any", prompt=prompt, **options)

    def begin(self, path, body=None, headers=None, method="POST"):
        """The connection, with the request sent and the reply unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        return connection

    def send(self, *request, **options):
        with closing(self.begin(*request, **options)) as connection:
            reply = connection.getresponse()
            return reply.status, reply.read().decode(), reply.headers

    def assert_idle(self):
        wait_for(lambda: not self.engine.busy)
        scheduler = self.engine.scheduler
        assert (scheduler.store.held, len(scheduler), len(scheduler.store.free_tails)) == (0, 0, scheduler.store.tails)


@contextmanager
def serving(llm, drain_seconds=0, **settings):
    with listener.bind("127.0.0.1", 0) as socket:
        server = Server(llm.engine, socket)
        runner = server.runner = listener.Server(build_app(llm.engine, Settings("tiny", **settings)), drain_seconds)
        thread = threading.Thread(target=runner.run, args=([socket],))
        thread.start()
        try:
            wait_for(lambda: runner.started)
            with server.client:
                yield server
        finally:
            if "anthropic" in vars(server):
                server.anthropic.close()
            runner.should_exit = True
            thread.join()
