import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from jaxinfer import Tokenizer, load_model
from jaxinfer.cli import main
from jaxinfer.errors import CapacityError, InputError, JaxinferWarning, ModelError, UnsupportedError
from jaxinfer.loaders import streaming
from jaxinfer.loaders.open import open_checkpoint
from jaxinfer.sources.resolve import resolve
from jaxinfer.sources.sampling_defaults import sampling_defaults
from jaxinfer.tools.convert import convert
from tests import tiny_models
from tests.tiny_models import CHATML, GOLDEN, read_raw_gguf, read_rows, write_folder, write_raw_gguf

FIXTURE = Path(__file__).parents[1] / "data" / "converted" / "version-1.gguf"
FIXTURE_SETTINGS = {"num_hidden_layers": 1, "intermediate_size": 256, "tie_word_embeddings": True}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "attention_factor": 1.4}
SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
TEXT = "In the rain, a café costs 1234 ¥.\n"


def assert_same_model(first, second):
    assert (first.config, first.tensors) == (second.config, second.tensors)
    for name in first.tensors:
        np.testing.assert_array_equal(read_rows(first, name), read_rows(second, name))


@pytest.mark.parametrize(
    ("family", "quantize", "settings"),
    [
        ("llama", "q4_k_m", {"hidden_size": 256, "rope_scaling": LLAMA3_ROPE, "attention_bias": True}),
        ("llama", None, {"head_dim": 96, "num_attention_heads": 10}),
        ("nanbeige", "q5_k_m", {"intermediate_size": 256, "skip_loop_final_norm": True}),
        ("llama", "iq4_xs", {"intermediate_size": 256, "num_key_value_heads": 1}),
        ("qwen3", "q3_k_m", {"hidden_size": 256}),
        ("qwen2", "q4_0", {"tie_word_embeddings": True}),
        ("qwen3", "f16", {"rope_scaling": YARN_ROPE}),
    ],
)
def test_the_file_loads_to_the_same_bits_as_quantizing_on_load(tmp_path, monkeypatch, family, quantize, settings):
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 1)
    folder = write_folder(tmp_path / "model", family, **settings)
    path = convert(folder, tmp_path / "m.gguf", quantize=quantize)
    assert_same_model(open_checkpoint(path), open_checkpoint(folder, quantize=quantize))


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [("ouro", {}, "no ouro architecture"), ("mistral", {"sliding_window": 24}, "differ past 24 tokens")],
)
def test_what_llama_cpp_cannot_follow_is_kept_with_a_warning(tmp_path, family, settings, message):
    folder = write_folder(tmp_path / "model", family, **settings)
    with pytest.warns(JaxinferWarning, match=message):
        assert_same_model(open_checkpoint(convert(folder, tmp_path / "m.gguf")), open_checkpoint(folder))


def test_text_and_sampling_survive_a_detour_through_a_float_gguf(tmp_path):
    folder = write_folder(tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(SAMPLING))
    path = convert(convert(folder, tmp_path / "float.gguf"), tmp_path / "packed.gguf", quantize="q8_0")
    assert path.read_bytes() == convert(folder, tmp_path / "direct.gguf", quantize="q8_0").read_bytes()
    assert sampling_defaults(resolve(path)) == SAMPLING
    assert resolve(path).metadata["tokenizer.chat_template"] == CHATML
    assert Tokenizer.load(path).encode(TEXT) == Tokenizer.load(folder).encode(TEXT)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_scaling": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
        ("nanbeige", {}),
        ("qwen3", {"rope_scaling": YARN_ROPE}),
    ],
)
def test_llama_cpp_computes_from_the_file_what_jaxinfer_does_from_the_folder(tmp_path, family, settings):
    llama_cpp = pytest.importorskip("llama_cpp")
    folder = write_folder(tmp_path / "model", family, dtype=np.float32, **settings)
    path = convert(folder, tmp_path / "m.gguf")
    peer = llama_cpp.Llama(str(path), n_ctx=64, logits_all=True, n_threads=1, n_threads_batch=1, verbose=False)
    tokens = Tokenizer.load(folder).encode(TEXT)
    assert peer.tokenize(TEXT.encode()) == tokens
    peer.eval(tokens)
    model = load_model(folder)
    logits, _ = model(np.array([tokens]), model.init_cache(batch=1, context=64))
    np.testing.assert_allclose(logits[0], peer.scores[: len(tokens)], atol=0.02)  # both caches round to float16


def test_format_version_1_still_loads(tmp_path):
    checkpoint = open_checkpoint(FIXTURE)
    assert_same_model(checkpoint, open_checkpoint(write_folder(tmp_path, **FIXTURE_SETTINGS), quantize="q4_k_m"))
    assert Tokenizer.load(FIXTURE).encode(" the") == [258]
    keys, tensors = read_raw_gguf(FIXTURE)
    assert keys["jaxinfer.format_version"] == 1
    with pytest.raises(UnsupportedError, match="newer jaxinfer"):
        open_checkpoint(write_raw_gguf(tmp_path / "m.gguf", keys | {"jaxinfer.format_version": 2}, tensors))


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    weights = tiny_models.hf_weights(tiny_models.hf_config())
    weights["model.layers.1.mlp.up_proj.weight"][0, 0] = np.inf
    folder, path = write_folder(tmp_path / "model", weights=weights), tmp_path / "m.gguf"
    path.write_bytes(b"old")
    with pytest.raises(ModelError, match="ffn_up"):
        convert(folder, path, quantize="q8_0", overwrite=True)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10))
    with pytest.raises(CapacityError, match="only 10 bytes free"):
        convert(folder, path, overwrite=True)
    assert path.read_bytes() == b"old" and sorted(tmp_path.iterdir()) == [path, folder]


def test_mistakes_are_refused(tmp_path):
    model = shutil.copy(GOLDEN / "qwen2-q4_0.gguf", tmp_path / "m.gguf")
    for output, options, message in [
        ("m.gguf", {}, "exists"),
        ("m.gguf", {"overwrite": True}, "is the model being converted"),
        ("out.bin", {}, r"ends in \.gguf"),
        ("no/out.gguf", {}, "does not exist"),
        ("out.gguf", {"quantize": "q8_0"}, "quantized already"),
    ]:
        with pytest.raises(InputError, match=message):
            convert(model, tmp_path / output, **options)
    assert list(tmp_path.iterdir()) == [model]


def test_the_command(tmp_path, capsys):
    arguments = ["convert", str(write_folder(tmp_path)), str(tmp_path / "m.gguf"), "--quantize", "Q8_0", "--json"]
    assert main(arguments) == 0
    assert json.loads(capsys.readouterr().out)["bytes"] == (tmp_path / "m.gguf").stat().st_size
    assert resolve(tmp_path / "m.gguf").metadata["general.file_type"] == 7
    assert main(arguments) == 1
    assert "--overwrite" in capsys.readouterr().err


def test_llama_cpp_reads_a_fused_file_with_its_converters_yarn_key_alike(tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    rope = {key: value for key, value in YARN_ROPE.items() if key != "attention_factor"}
    folder = write_folder(tmp_path / "model", dtype=np.float32, rope_scaling=rope, attention_bias=True)
    keys, tensors = read_raw_gguf(convert(folder, tmp_path / "m.gguf"))
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{part}"))[1] for part in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = "F32", np.concatenate(parts)
    path = write_raw_gguf(tmp_path / "fused.gguf", keys | {"llama.rope.scaling.yarn_attn_factor": 0.5}, tensors)
    peer = llama_cpp.Llama(str(path), n_ctx=64, logits_all=True, n_threads=1, n_threads_batch=1, verbose=False)
    peer.eval(tokens := list(range(40)))
    with pytest.warns(JaxinferWarning, match="yarn_attn_factor"):
        model = load_model(path)
    logits, _ = model(np.array([tokens]), model.init_cache(batch=1, context=64))
    np.testing.assert_allclose(logits[0], peer.scores[: len(tokens)], atol=0.02)
