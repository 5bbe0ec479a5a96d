"""The shares of a checkpoint hold every weight once, and nothing else."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxinfer import InputError
from jaxinfer.backends.widening import to_float32
from jaxinfer.layer_spec import ROWS
from jaxinfer.loaders import stored, streaming
from jaxinfer.loaders.open import describe, open_checkpoint
from jaxinfer.loaders.shares import Share, Split
from tests.tiny_models import read_rows, write_folder, write_gguf

# On four devices: heads that end inside a block, three blocks of feed-forward width, and an odd vocabulary.
AWKWARD = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "num_hidden_layers": 1,
    "vocab_size": 1101,
}


def values(checkpoint, name):
    info = checkpoint.tensors[name]
    return to_float32(read_rows(checkpoint, name), info.format).reshape(info.shape)


def quantized_on_loading(folder):
    return open_checkpoint(write_folder(folder, "qwen2", **AWKWARD), quantize="q4_k_m")


def interleaved_with_a_codebook(folder):
    return open_checkpoint(write_gguf(folder / "model.gguf", quantize="iq4_xs", **AWKWARD))


@pytest.mark.parametrize("make", [quantized_on_loading, interleaved_with_a_codebook])
def test_shares_are_exact_parts_of_the_whole(make, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 1)
    whole = make(tmp_path)
    split = Split(whole.config, whole.tensors, 4)
    for name in whole.tensors:
        expected, cut = values(whole, name), split.cuts.get(name)
        covered = np.zeros(expected.shape, bool)
        for device in range(4):
            place = tuple(cut.of(device) if cut and axis == cut.axis else slice(None) for axis in range(expected.ndim))
            part, share = expected[place], values(Share(whole, split, device), name)
            padding = [(0, size - held) for size, held in zip(share.shape, part.shape, strict=True)]
            np.testing.assert_array_equal(share, np.pad(part, padding), name)
            covered[place] = True
        assert covered.all(), name


def test_a_share_reads_only_its_own_rows(tmp_path, monkeypatch):
    whole, sizes, read_into = quantized_on_loading(tmp_path), [], stored.read_into
    monkeypatch.setattr(stored, "read_into", lambda file, at, out: sizes.append(len(out)) or read_into(file, at, out))
    split = Split(whole.config, whole.tensors, 4)
    assert split.cuts.get("blk.0.attn_q.weight").axis == ROWS
    read_rows(Share(whole, split, 2), "blk.0.attn_q.weight")
    assert sum(sizes) == whole.stored.tensors["blk.0.attn_q.weight"].tensor.nbytes // 4


def test_nanbeige_splits_in_whole_blocks(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "data/nanbeige/config.json", tmp_path)
    model = describe(tmp_path, quantize="q4_k_m")
    for devices, blocks in [(2, 21), (4, 11), (8, 6)]:
        shapes = Split(model.config, model.tensors, devices).tensors
        assert shapes["blk.0.ffn_down.weight"].shape == (3072, 256 * blocks)
        assert shapes["blk.0.attn_output.weight"].shape == (3072, 6144 // devices)
    with pytest.raises(InputError, match=r"devices=3 .* 1, 2, 4, 8\b"):
        Split(model.config, model.tensors, 3)
