import threading
from contextlib import closing

from prometheus_client.parser import text_string_to_metric_families

from tests.server.serving import serving, wait_for

LONG = {"prompt": "metrics " * 10, "max_tokens": 5, "ignore_eos": True}


def scrape(server):
    """Each sample by its name and its labels' values."""
    families = text_string_to_metric_families(server.send("/metrics", method="GET")[1])
    samples = [sample for family in families for sample in family.samples]
    return {(s.name.removeprefix("jaxinfer_"), *map(s.labels.get, sorted(s.labels))): s.value for s in samples}


def test_requests_and_their_tokens_are_counted(tiny_llm):
    with serving(tiny_llm) as server:
        for body in LONG, LONG | {"n": 2, "stream": True}, {}:
            server.send("/v1/completions", body)
        server.send("/made/up", {})
        wait_for(lambda: scrape(server).get(("requests_total", "/v1/completions", "200")) == 2)
        wait_for(lambda: scrape(server).get(("answer_seconds_count", "tiny")) == 2)
        found = scrape(server)
    expected = {
        ("requests_total", "/v1/completions", "400"): 1,
        ("requests_total", "other", "404"): 1,
        ("answers_total", "length", "tiny"): 3,
        ("prompt_tokens_total", "tiny"): 160,
        ("cached_tokens_total", "tiny"): 64,
        ("generated_tokens_total", "tiny"): 15,
        ("queue_seconds_count", "tiny"): 2,
        ("sequences_running",): 0,
        ("cache_usage_ratio",): 0,
    }
    assert {key: found[key] for key in expected} == expected
    assert 0 < found["first_token_seconds_sum", "tiny"] < found["answer_seconds_sum", "tiny"]


def test_work_under_way_and_a_hang_up_show(reasoner, monkeypatch):
    engine, going, stepped = reasoner.engine, threading.Event(), threading.Event()
    step = engine.step

    def stall_after_one():
        if stepped.is_set():
            going.wait(120)
        advanced = step()
        stepped.set()
        return advanced

    monkeypatch.setattr(engine, "step", stall_after_one)
    with serving(reasoner) as server:
        try:
            with closing(server.begin("/v1/completions", LONG | {"prompt": "Hi", "n": 3})):
                stepped.wait(120)
                found = scrape(server)
            wait_for(lambda: scrape(server).get(("requests_total", "/v1/completions", "499")) == 1)
        finally:
            going.set()
        server.assert_idle()
        wait_for(lambda: scrape(server).get(("answers_total", "error", "tiny")) == 3)
    assert (found["sequences_running",], found["sequences_waiting",]) == (2, 1)
    assert 0 < found["cache_usage_ratio",] <= 1
