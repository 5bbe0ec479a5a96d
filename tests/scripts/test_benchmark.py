import json
import sys
from contextlib import closing

import psutil
import pytest

from jaxinfer.cpu import library


@pytest.fixture
def benchmark(script):
    return script("speed")


def test_the_engines_take_turns_to_go_first(benchmark):
    clock = iter(range(6))
    assert benchmark.alternate(lambda: next(clock), lambda: next(clock), 3) == ([0, 3, 4], [1, 2, 5])


def test_rounds_are_compared_in_pairs(benchmark):
    speeds = benchmark.paired({"unit": "tokens/s", "jaxinfer": {"samples": [10, 30, 8]}}, "peer", [5, 10, 8])
    assert speeds["ratio"] == {"median": 2, "min": 1, "max": 3, "samples": [2, 3, 1]}
    assert benchmark.paired({"unit": "s", "jaxinfer": {"samples": [3]}}, "peer", [1])["difference"]["median"] == 2


def test_a_worker_keeps_its_state_and_survives_an_error(benchmark):
    with closing(benchmark.Worker("builtins:list", [1, 2])) as worker:
        with pytest.raises(ValueError, match="not in list"):
            worker("remove", 3)
        assert [worker("pop"), worker("pop")] == [2, 1]
    assert not psutil.pid_exists(worker._process.pid)


@pytest.mark.skipif(library.missing_reason() is not None, reason="the C++ kernels are not built")
def test_both_engines_run_a_random_model(benchmark, script, tmp_path, monkeypatch, capsys):
    pytest.importorskip("llama_cpp", reason="llama.cpp comes with the bench extra")
    builder, model, saved = script("build_random_model"), tmp_path / "tiny.gguf", tmp_path / "figures.json"
    builder.build(builder.Shape("Tiny", "llama", 2, 256, 256, 2, 400, 512, 1e4, kv_heads=1), model)
    flags = "--rows decode-4 depth-130-f16 --peer decode-4=f16+unified --rounds 2 --steps 3 --threads 1 --json"
    monkeypatch.setattr(sys, "argv", ["speed.py", str(model), *flags.split(), str(saved)])
    benchmark.main()

    batch, deep = json.loads(saved.read_text())["rows"]
    assert (batch["against"], batch["peer_settings_tried"]) == ("llama.cpp f16+unified", {})
    assert deep["against"] == "llama.cpp " + max(deep["peer_settings_tried"], key=deep["peer_settings_tried"].get)
    assert len(deep["ratio"]["samples"]) == 2
    assert 0 < deep["of_integer_peak"] < 1
    assert "tiny.gguf (random weights)" in capsys.readouterr().out


def test_prompt_lookup_is_never_set_against_a_peer_without_it(benchmark):
    entries = ["rewrite", "write", "rewrite-plain", "rewrite:write"]
    rows = [[row.name for row in benchmark.compared_rows(entry)] for entry in entries]
    assert rows == [["rewrite", "rewrite-plain"], ["write", "write-plain"], ["rewrite-plain"], ["rewrite", "write"]]
