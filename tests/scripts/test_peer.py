import ctypes
from pathlib import Path

import numpy as np
import pytest

from jaxinfer.tools.bench.rows import parse_row

lc = pytest.importorskip("llama_cpp", reason="llama.cpp comes with the bench extra")

GOLDEN = Path(__file__).parents[1] / "data" / "golden" / "nanbeige-q4_k_m.gguf"


@pytest.fixture
def peer(script):
    return script("peer")


def saved_state(context):
    state = (ctypes.c_uint8 * lc.llama_state_seq_get_size(context.handle, 0))()
    lc.llama_state_seq_get_data(context.handle, state, len(state), 0)
    return bytes(state)


def test_chunked_logits_are_the_golden_ones(peer, monkeypatch):
    golden = np.load(GOLDEN.with_suffix(".npz"))
    monkeypatch.setattr(peer, "CHUNK", 32)
    context = peer.PeerContext(peer.PeerModel(GOLDEN), length=80, threads=1)
    logits = np.concatenate([chunk.copy() for chunk in context.logits(golden["tokens"])])
    assert np.sqrt(np.mean((logits - golden["logits"]) ** 2)) < 2 * golden["peer_rms_error"]
    context.clear()
    assert context.prefill(golden["tokens"].tolist()) == logits[-1].argmax()


@pytest.mark.parametrize(
    ("cache", "flash"), [("f16", False), ("f16", True), ("q8_0", False), ("q8_0", True), ("q4_0", True)]
)
def test_a_synthetic_cache_is_as_large_as_a_real_one_and_is_read(peer, script, cache, flash):
    context = peer.PeerContext(peer.PeerModel(GOLDEN), length=301, threads=1, cache=cache, flash=flash)
    alone = context.forward([(5, 0, 0)], 1).copy()
    context.prefill([5] * 299, start=1)
    real = saved_state(context)

    script("peer.state").fill_randomly(context, 300)
    assert len(saved_state(context)) == len(real)
    deep = context.forward([(5, 300, 0)], 1)
    assert np.isfinite(deep).all()
    assert np.abs(deep - alone).max() > 0.1


@pytest.mark.parametrize(("name", "length"), [("decode-4", 4 + 3), ("depth-200", 200 + 2 + 3), ("prefill-40-at-9", 49)])
def test_every_round_of_a_row_runs_at_the_same_depth(script, name, length):
    runner = script("peer.rows").PeerRunner(GOLDEN, threads=1, steps=3)
    row = parse_row(name)
    for _ in range(2):
        runner.measure(row, "f16")
        memory = lc.llama_get_memory(runner._context.handle)
        assert [lc.llama_memory_seq_pos_max(memory, i) + 1 for i in range(row.sequences)] == [length] * row.sequences


@pytest.mark.parametrize(("name", "best"), [("depth-100", "q4_0+flash+norepack"), ("start-warm", "f16+flash")])
def test_the_search_puts_the_best_setting_first(script, monkeypatch, name, best):
    runner = script("peer.rows").PeerRunner(GOLDEN, threads=1, steps=3)
    monkeypatch.setattr(runner, "measure", lambda row, setting, *_: len(setting) + ("q4" in setting))
    assert next(iter(runner.fastest_setting(parse_row(name), None))) == best


def test_every_benchmark_can_switch_repacking_off(script, monkeypatch):
    repacked, load = [], lc.llama_model_load_from_file

    def watched(path, params):
        repacked.append(params.use_extra_bufts)
        return load(path, params)

    for module in lc, lc.llama_cpp:
        monkeypatch.setattr(module, "llama_model_load_from_file", watched)
    rows, job = script("peer.rows"), script("peer.job").PeerJob(GOLDEN, threads=1, shared=2)
    assert len(rows.PeerRunner(GOLDEN, threads=1, steps=1).fastest_setting(parse_row("prefill-8"), None)) == 4
    assert repacked[:2] == [True, False]
    repacked.clear()
    for repack in True, False:
        job.loop([[3, 4, 5, 6]], 1, False, repack)
        job.batched([[3, 4, 5, 6]], 1, False, False, repack)
        script("peer").first_token(str(GOLDEN), "Hi", 1, True, repack)
    assert repacked == [True] * 3 + [False] * 3
