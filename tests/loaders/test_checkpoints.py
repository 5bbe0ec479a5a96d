import itertools
import json
import math
import os
import tracemalloc
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest

from jaxinfer.errors import InputError, JaxinferWarning, ModelError, UnsupportedError
from jaxinfer.loaders import streaming
from jaxinfer.loaders.checkpoint import CHUNK_ROW_MULTIPLE
from jaxinfer.loaders.open import describe, open_checkpoint
from jaxinfer.loaders.recipes import RECIPES
from jaxinfer.models.gguf_config import spec_to_gguf
from jaxinfer.models.hf_config import spec_from_hf
from tests.tiny_models import GOLDEN, hf_config, hf_weights, read_raw_gguf, read_rows, write_folder, write_raw_gguf

NARROW = GOLDEN / "llama-narrow-q4_k_m.gguf"


def values(checkpoint, name):
    info = checkpoint.tensors[name]
    kind = gguf.GGMLQuantizationType(info.format.ggml_type)
    return gguf.dequantize(read_rows(checkpoint, name), kind).reshape(info.shape)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 1)


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("*.gguf")), ids=lambda path: path.stem)
def test_gguf_rows_arrive_exactly_in_hugging_faces_order(path, small_chunks):
    checkpoint, (_, stored) = open_checkpoint(path), read_raw_gguf(path)
    assert list(checkpoint.tensors) == [name for name in stored if name != "rope_freqs.weight"]
    head_dim = checkpoint.config.head_dim
    for name, info in checkpoint.tensors.items():
        kind, rows = stored[name]
        if name.endswith(("attn_q.weight", "attn_k.weight")) and not path.name.startswith("qwen"):
            heads = np.split(rows, len(rows) // head_dim)
            rows = np.concatenate([half for head in heads for half in (head[0::2], head[1::2])])
        assert info.format.name == kind
        assert all(len(chunk) % CHUNK_ROW_MULTIPLE == 0 for chunk in list(checkpoint.read(name))[:-1])
        np.testing.assert_array_equal(read_rows(checkpoint, name), np.atleast_2d(rows))


def test_heads_that_straddle_chunks_and_their_biases(tmp_path, small_chunks):
    config = hf_config(head_dim=96, num_attention_heads=10, attention_bias=True)
    spec, weights = spec_from_hf(config, "config"), hf_weights(config, dtype=np.float16)
    order = np.arange(960).reshape(10, 2, 48).transpose(0, 2, 1).ravel()
    tensors = {name: weights[spec.tensors[name].hf_name] for name in spec.shapes()}
    tensors |= {name: x[order[: len(x)]] for name, x in tensors.items() if ".attn_q." in name or ".attn_k." in name}
    raw = {name: ("F16", x.view(np.uint8)) for name, x in tensors.items()}
    checkpoint = open_checkpoint(write_raw_gguf(tmp_path / "m.gguf", spec_to_gguf(spec), raw))
    for name in tensors:
        np.testing.assert_array_equal(values(checkpoint, name), weights[checkpoint.stored.spec.tensors[name].hf_name])


def test_a_split_gguf_equals_the_whole(tmp_path):
    path = GOLDEN / "llama3-q5_k_m.gguf"
    write_raw_gguf(tmp_path / "m.gguf", *read_raw_gguf(path), split_max_tensors=8, small_first_shard=True)
    whole, split = open_checkpoint(path), open_checkpoint(tmp_path)
    assert (whole.config, whole.tensors) == (split.config, split.tensors)
    for name in whole.tensors:
        np.testing.assert_array_equal(read_rows(whole, name), read_rows(split, name))


@pytest.mark.parametrize(("dtype", "shards"), [(ml_dtypes.bfloat16, 3), (np.float16, 1), (np.float32, 1)])
def test_safetensors_arrive_exactly(tmp_path, dtype, shards, small_chunks):
    weights = hf_weights(hf_config("qwen2"), dtype=dtype)
    checkpoint = open_checkpoint(write_folder(tmp_path, "qwen2", weights=weights, shards=shards))
    assert len(checkpoint.tensors) == len(weights) == 27
    for name, info in checkpoint.tensors.items():
        assert info.format.block_bytes == (4 if len(info.shape) == 1 else np.dtype(dtype).itemsize)
        np.testing.assert_array_equal(
            values(checkpoint, name), weights[checkpoint.stored.spec.tensors[name].hf_name].astype(np.float32)
        )


def test_tensors_known_not_to_matter_are_left_out(tmp_path):
    spare = ["model.early_exit_gate.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    weights = hf_weights(hf_config("ouro")) | {name: np.ones(4, np.float32) for name in spare}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    checkpoint = open_checkpoint(write_folder(tmp_path, "ouro", weights=weights, tie_word_embeddings=True))
    assert len(checkpoint.tensors) == len(weights) - 3 and "output.weight" not in checkpoint.tensors
    for name, original in [("post_attention_norm", "input_layernorm_2"), ("ffn_norm", "post_attention_layernorm")]:
        expected = weights[f"model.layers.1.{original}.weight"].astype(np.float32)
        np.testing.assert_array_equal(values(checkpoint, f"blk.1.{name}.weight"), expected)


@pytest.mark.parametrize(
    ("name", "tensor", "error", "message"),
    [
        ("blk.0.attn_qkv.weight", ("F32", (4, 16)), ModelError, "attn_qkv.weight has 4 rows, but .* imply 320"),
        ("blk.0.attn_qkv.weight", ("F32", (320, 768)), ModelError, "both blk.0.attn_qkv.weight and blk.0.attn_q"),
        ("blk.1.ffn_up.scale", ("F32", (4,)), UnsupportedError, "holds the tensor blk.1.ffn_up.scale"),
        ("blk.3.ffn_norm.weight", ("F32", (768,)), UnsupportedError, "holds the tensor blk.3"),
        ("blk.0.attn_q.bias", ("F32", (768,)), ModelError, "lacks the tensor blk.1.attn_q.bias"),
        ("blk.2.ffn_up.weight", None, ModelError, "lacks the tensor blk.2.ffn_up.weight"),
        ("token_embd.weight", None, ModelError, "no complete model"),
        ("blk.0.attn_v.weight", ("F32", (32, 768)), ModelError, r"shape \(32, 192\), but .* \(64, 192\)"),
        ("blk.0.attn_v.weight", ("I8", (64, 192)), UnsupportedError, "attn_v.weight has the type I8"),
        ("rope_freqs.weight", ("F32", (128,)), ModelError, "32 positive divisors"),
    ],
)
def test_wrong_gguf_tensors_are_refused_by_name(tmp_path, name, tensor, error, message):
    keys, tensors = read_raw_gguf(NARROW)
    tensors.pop(name, None)
    if tensor:
        tensors[name] = tensor[0], np.zeros(tensor[1], np.uint8)
    with pytest.raises(error, match=message):
        open_checkpoint(write_raw_gguf(tmp_path / "m.gguf", keys, tensors))


def test_safetensors_must_match_the_config(tmp_path):
    with pytest.raises(UnsupportedError, match=r"holds the tensor model\.layers\.0\.self_attn\.k_proj\.bias and 5"):
        open_checkpoint(write_folder(tmp_path, weights=hf_weights(hf_config("qwen2"))))
    with pytest.raises(ModelError, match=r"lacks the tensor lm_head\.weight"):
        open_checkpoint(write_folder(tmp_path, weights=hf_weights(hf_config(tie_word_embeddings=True))))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_a_tied_models_stored_head_is_used_if_any_row_differs(tmp_path, dtype):
    weights = hf_weights(hf_config(tie_word_embeddings=True))
    head = weights["lm_head.weight"] = weights["model.embed_tokens.weight"].astype(dtype)
    copy = write_folder(tmp_path / "copy", weights=weights, tie_word_embeddings=True)
    assert "output.weight" not in open_checkpoint(copy).tensors
    head[-1, -1] = 1
    tuned = write_folder(tmp_path / "tuned", weights=weights, tie_word_embeddings=True)
    with pytest.warns(JaxinferWarning, match="differs from its embeddings, so both are used"):
        checkpoint = open_checkpoint(tuned)
    np.testing.assert_array_equal(values(checkpoint, "output.weight"), head.astype(np.float32))
    assert describe(tuned).tensors == checkpoint.tensors


@pytest.mark.parametrize(
    ("model", "kinds"),
    [("qwen2-q4_0", ["weight", "bias"]), ("qwen2-q4_0", ["weight"]), ("llama-narrow-q4_k_m", ["weight"])],
)
def test_fused_queries_keys_and_values_load_as_separate_ones(tmp_path, model, kinds, small_chunks):
    keys, tensors = read_raw_gguf(GOLDEN / f"{model}.gguf")
    for layer, kind in itertools.product(range(keys[f"{keys['general.architecture']}.block_count"]), kinds):
        names = [f"blk.{layer}.attn_{part}.{kind}" for part in "qkv"]
        if len({tensors[name][0] for name in names}) == 1:
            types, rows = zip(*map(tensors.pop, names), strict=True)
            tensors[f"blk.{layer}.attn_qkv.{kind}"] = types[0], np.concatenate(rows)
    assert any("attn_qkv" in name for name in tensors)
    fused = open_checkpoint(write_raw_gguf(tmp_path / "m.gguf", keys, tensors))
    separate = open_checkpoint(GOLDEN / f"{model}.gguf")
    assert (fused.config, fused.tensors) == (separate.config, separate.tensors)
    for name in separate.tensors:
        np.testing.assert_array_equal(read_rows(fused, name), read_rows(separate, name))


def test_a_file_that_shrinks_while_open(tmp_path):
    checkpoint = open_checkpoint(write_folder(tmp_path))
    os.truncate(tmp_path / "model.safetensors", 5000)
    with pytest.raises(ModelError, match="became shorter"):
        read_rows(checkpoint, "output_norm.weight")


def test_config_json_alone_gives_the_size_of_llama_cpps_file(tmp_path):
    nanbeige = json.loads((Path(__file__).parents[1] / "data" / "nanbeige" / "config.json").read_text())
    llama3 = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    llama3 = hf_config(num_attention_heads=32, num_key_value_heads=8, **llama3)
    for config, size in [(nanbeige, 2_570_840_064), (llama3, 4_912_898_048)]:
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert sum(info.nbytes for info in describe(tmp_path, quantize="Q4_K_M").tensors.values()) == size
    assert describe(tmp_path).tensors["output.weight"].format.name == "BF16"
    with pytest.raises(ModelError, match="has no weights"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("*.gguf")), ids=lambda path: path.stem)
def test_mixes_are_llama_cpps(path):
    checkpoint, recipe = open_checkpoint(path), RECIPES[path.stem.rpartition("-")[2]]
    assert recipe.applied(checkpoint.config, checkpoint.tensors) == checkpoint.tensors


# What llama_model_quantize (llama-cpp-python 0.3.38) makes of these shapes, as runs of layers.
@pytest.mark.parametrize(
    ("recipe", "family", "width", "layers", "kv_heads", "usual", "others"),
    [
        ("iq4_xs", "llama", 256, 16, 1, "IQ4_XS", "output Q6_K, ffn_down 2*Q5_K 14*IQ4_XS, attn_v 16*Q5_K"),
        ("iq4_xs", "llama", 64, 16, 1, "IQ4_NL", "output Q8_0, ffn_down 2*Q5_1 14*IQ4_NL, attn_v 16*Q5_1"),
        ("iq4_xs", "nanbeige", 256, 8, 2, "IQ4_XS", "output Q6_K, ffn_down 2*Q5_K 6*IQ4_XS"),
        (
            "q3_k_m",
            "llama",
            256,
            16,
            1,
            "Q3_K",
            "output Q6_K, ffn_down Q5_K 15*Q4_K, attn_v 2*Q5_K 14*Q4_K, attn_output 16*Q4_K",
        ),
        (
            "q3_k_m",
            "llama",
            64,
            16,
            1,
            "Q4_0",
            "output Q8_0, ffn_down Q5_1 15*Q5_0, attn_v 2*Q5_1 14*Q5_0, attn_output 16*Q5_0",
        ),
    ],
)
def test_the_small_mixes_are_llama_cpps(tmp_path, recipe, family, width, layers, kv_heads, usual, others):
    sizes = {"hidden_size": width, "intermediate_size": width, "head_dim": width // 4}
    config = hf_config(family, num_hidden_layers=layers, num_key_value_heads=kv_heads, **sizes)
    (tmp_path / "config.json").write_text(json.dumps(config))
    by_role = {}
    for name, info in describe(tmp_path, quantize=recipe).tensors.items():
        if len(info.shape) == 2:
            by_role.setdefault(name.split(".")[-2], []).append(info.format.name)
    found = set()
    for role, names in by_role.items():
        if set(names) != {usual}:
            runs = (f"{len(list(run))}*{name}".removeprefix("1*") for name, run in itertools.groupby(names))
            found.add(" ".join([role, *runs]))
    assert found == set(others.split(", "))


def test_rows_that_fit_no_block(tmp_path):
    checkpoint = open_checkpoint(write_folder(tmp_path, intermediate_size=72), quantize=" q5_K_m")
    formats = [checkpoint.tensors[f"blk.0.{role}.weight"].format.name for role in ("ffn_up", "ffn_down", "ffn_norm")]
    assert formats == ["Q8_0", "F16", "F32"]
    original = open_checkpoint(tmp_path)
    for name in checkpoint.tensors:
        np.testing.assert_allclose(values(checkpoint, name), values(original, name), atol=0.003)


def test_quantize_is_checked_and_never_ignored_silently(tmp_path):
    with pytest.raises(InputError, match="choose one of q3_k_m, iq4_xs, q4_0, q4_k_m"):
        open_checkpoint(NARROW, quantize="q4")
    with pytest.warns(JaxinferWarning, match="quantized already"):
        assert open_checkpoint(NARROW, quantize="q4_0").tensors == open_checkpoint(NARROW).tensors
    weights = hf_weights(hf_config())
    weights["lm_head.weight"][5, 5] = math.nan
    with pytest.raises(ModelError, match=r"output\.weight holds a value that is not a number"):
        read_rows(open_checkpoint(write_folder(tmp_path, weights=weights), quantize="q8_0"), "output.weight")


def test_reading_holds_one_chunk_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 1 << 18)
    checkpoint = open_checkpoint(write_folder(tmp_path, vocab_size=1 << 15, tie_word_embeddings=True))
    tracemalloc.start()
    try:
        total = sum(chunk.nbytes for chunk in checkpoint.read("token_embd.weight"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total == 4 << 20 and peak < 1 << 19
