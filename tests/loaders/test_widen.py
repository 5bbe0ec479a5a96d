import gguf
import numpy as np
import pytest

from jaxinfer.errors import JaxinferWarning
from jaxinfer.loaders.open import open_checkpoint
from jaxinfer.loaders.widen import widen, widened_format
from jaxinfer.quant.formats import FORMATS
from jaxinfer.sources.ggml_types import GGML_TYPES_BY_NAME
from tests.tiny_models import GOLDEN, read_raw_gguf, read_rows, write_raw_gguf

EXACT = {"Q3_K": "Q6_K", "IQ4_NL": "Q8_0", "IQ3_S": "Q5_K", "MXFP4": "Q5_0", "TQ1_0": "Q4_0", "TQ2_0": "Q4_0"}
DECODABLE = [name for name in GGML_TYPES_BY_NAME if hasattr(gguf.quants, name) and name not in FORMATS]


def decode(rows, name):
    with np.errstate(all="ignore"):
        return gguf.dequantize(rows, gguf.GGMLQuantizationType[name])


def random_rows(name, rows):
    """Rows of 256 values from random blocks, without those whose scale is out of all proportion."""
    kind = GGML_TYPES_BY_NAME[name]
    needed = rows * 256 // kind.block_values
    blocks = np.random.default_rng(0).integers(0, 256, (needed * 30, kind.block_bytes), np.uint8)
    peaks = np.abs(decode(blocks, name)).max(axis=1)
    return blocks[(peaks > 1e-5) & (peaks < 1e3)][:needed].reshape(rows, -1)


@pytest.mark.parametrize("name", DECODABLE)
def test_every_decodable_type_keeps_its_values(name):
    kind, rows = GGML_TYPES_BY_NAME[name], random_rows(name, 32)
    target = widened_format(kind, "a tensor").name
    assert target == EXACT.get(name, "F16")
    expected = decode(rows, name)
    widened = decode(widen(rows, kind), target)
    np.testing.assert_array_equal(widened, expected if name in EXACT else expected.astype(np.float16))


def test_loading_says_what_widening_costs(tmp_path):
    keys, tensors = read_raw_gguf(GOLDEN / "llama3-q5_k_m.gguf")
    tensors |= {f"blk.0.ffn_{role}.weight": (k, random_rows(k, 256)) for role, k in [("up", "Q3_K"), ("gate", "Q2_K")]}
    before = sum(rows.nbytes for name, (_, rows) in tensors.items() if name != "rope_freqs.weight")
    after = before + 256 * (210 - 110 + 512 - 84)
    message = (
        rf"Q2_K as F16 \(rounded\), Q3_K as Q6_K \(exact\).* {after / 1024:.1f} KiB instead of {before / 1024:.1f}"
    )
    with pytest.warns(JaxinferWarning, match=message):
        checkpoint = open_checkpoint(write_raw_gguf(tmp_path / "m.gguf", keys, tensors))
    name = "blk.0.ffn_up.weight"
    np.testing.assert_array_equal(decode(read_rows(checkpoint, name), "Q6_K"), decode(tensors[name][1], "Q3_K"))
