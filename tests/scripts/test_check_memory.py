import json
import subprocess
import sys
from pathlib import Path

import pytest

from jaxinfer import LLM
from jaxinfer.tools.targets.compiler import missing_reason

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(missing_reason() is not None, reason="cannot compile for a card without JAX's CUDA plugin")
def test_the_two_tier_programs_compile_for_a_card_and_the_plan_covers_them():
    flags = "compiled tests/data/nanbeige --quantize q4_k_m --memory 3GiB --context 262144 --device-layers 20"
    command = [sys.executable, "scripts/check/memory.py", *flags.split()]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.stdout, run.stderr
    report = json.loads(run.stdout)
    programs = {"project", "attend", "attend_to_older", "output", "feed_forward"}
    assert programs <= set(report["bytes_beside_weights_and_cache"])
    assert 1 <= report["ratio"] <= 1.05


def test_decode_works_from_a_cache_that_is_mostly_on_the_host(script, tiny_folder):
    with LLM(tiny_folder, context=512, kv_cache="q4", kv_placement="host", max_batch=1, progress=False) as llm:
        assert script("spill").deep(llm, 446)["ok"]
        assert (llm.engine.runner.pages.host_frame >= 0).sum() == 8
