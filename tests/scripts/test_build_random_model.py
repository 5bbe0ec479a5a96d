import gguf
import numpy as np
import pytest

from jaxinfer import Tokenizer
from jaxinfer.loaders.open import describe


@pytest.fixture
def builder(script):
    return script("build_random_model")


@pytest.mark.parametrize(
    ("name", "tensors", "size"),
    [("nanbeige", 201, 2_570_840_064), ("llama3-8b", 291, 4_912_898_048), ("mistral-7b", 291, 4_367_704_064)],
)
def test_tensors_weigh_what_the_real_files_do(builder, name, tensors, size):
    table = builder.tensor_table(builder.SHAPES[name])
    assert (len(table), sum(builder.tensor_bytes(*entry) for entry in table.values())) == (tensors, size)


def test_the_mix_of_types_is_q4_k_m(builder):
    table = builder.tensor_table(builder.SHAPES["llama3-8b"])
    wide = [layer for layer in range(32) if table[f"blk.{layer}.ffn_down.weight"][1] == builder.Q6_K]
    assert wide == [0, 1, 2, 3, 6, 9, 12, 15, 18, 21, 24, 27, 28, 29, 30, 31]


def test_a_built_file_loads_and_has_weights_of_a_trained_size(builder, tmp_path):
    path = tmp_path / "tiny.gguf"
    builder.build(builder.Shape("Tiny", "nanbeige", 3, 256, 512, 2, 400, 256, 1e4, kv_heads=1, num_loops=2), path)

    described = describe(path)
    assert (described.config.kv_slots, described.config.vocab_size) == (6, 400)
    assert "random weights" in described.source.metadata["general.name"]
    tokenizer = Tokenizer.load(path)
    assert tokenizer.decode(tokenizer.encode("Hello, a world")) == "Hello, a world"
    for tensor in gguf.GGUFReader(path).tensors:
        if len(tensor.shape) == 2:
            values = gguf.dequantize(tensor.data, tensor.tensor_type)
            assert abs(values.mean()) < 1e-3
            assert np.std(values) == pytest.approx(0.02, rel=0.1)
