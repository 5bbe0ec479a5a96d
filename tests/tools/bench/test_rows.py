import pytest

from jaxinfer.errors import InputError
from jaxinfer.loaders.checkpoint import TensorInfo
from jaxinfer.models.hf_config import spec_from_hf
from jaxinfer.quant.formats import F16, F32, Q8_0
from jaxinfer.tools.bench.rows import USUAL_ROWS, in_running_order, parse_row
from jaxinfer.tools.bench.work import work_per_token
from tests.tiny_models import hf_config


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("prefill-512", {"kind": "prefill", "prompt": 512, "depth": 0}),
        ("prefill-512-at-1792", {"prompt": 512, "depth": 1792}),
        (" Decode-16 ", {"name": "decode-16", "sequences": 16}),
        ("depth-8192", {"depth": 8192, "kv_cache": "q4"}),
        ("depth-8192-Q8_0", {"kv_cache": "q8"}),
        ("rewrite", {"speculate": True}),
        ("write-plain", {"kind": "write", "speculate": False}),
        ("start-cold", {"cold": True, "unit": "s"}),
    ],
)
def test_names(name, expected):
    row = parse_row(name)
    assert {field: getattr(row, field) for field in expected} == expected


@pytest.mark.parametrize("name", ["", "prefill", "prefill-0", "decode-1000", "depth-8-q5", "depth-" + "9" * 30])
def test_other_names_are_refused(name):
    with pytest.raises(InputError):
        parse_row(name)


def test_memory_runs_first_and_repeats_run_once():
    rows = in_running_order(map(parse_row, ["decode-4", "memory", "decode-1", "DECODE-4"]))
    assert [row.name for row in rows] == ["memory", "decode-4", "decode-1"]
    assert [parse_row(name).name for name in USUAL_ROWS] == list(USUAL_ROWS)


def test_work_counts_every_pass_and_the_head_once():
    config = spec_from_hf(hf_config("nanbeige", num_hidden_layers=1, head_dim=16), "config.json").config
    tensors = {
        "token_embd.weight": TensorInfo(F16, (100, 64)),
        "blk.0.attn_q.weight": TensorInfo(Q8_0, (64, 64)),
        "blk.0.attn_norm.weight": TensorInfo(F32, (64,)),
    }
    step_bytes, layer_macs, head_macs = 2 * 64 * 68 + 12_800, 2 * 4096, 6400
    cache_bytes = macs_per_position = 256  # 2 slots of 2 x 2 x 16 f16 values; 2 slots of 2 x 4 x 16 products

    def work(name):
        return work_per_token(parse_row(name), config, tensors)

    assert work("decode-4") == (step_bytes / 4 + 4 * cache_bytes, layer_macs + head_macs + 4 * macs_per_position)
    assert work("depth-998-f16") == (step_bytes + 1000 * cache_bytes, layer_macs + head_macs + 1000 * macs_per_position)
    assert work("prefill-100")[1] == layer_macs + head_macs / 100 + 50 * macs_per_position
    assert work("memory") is None
