"""Each family against outside sources. tests/data/families/README.md says what they are."""

import json
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gguf import GGMLQuantizationType, dequantize
from safetensors.numpy import load_file, save_file

from jaxinfer import JaxinferError, JaxinferWarning, ModelError, UnsupportedError, load_model
from jaxinfer.cache import codec
from jaxinfer.loaders.open import describe, open_checkpoint
from jaxinfer.models.block import patterns
from jaxinfer.models.gguf_config import spec_from_gguf, spec_to_gguf
from jaxinfer.models.hf_config import spec_from_hf
from jaxinfer.models.registry import FAMILIES
from jaxinfer.tools.convert import convert
from tests.models.test_settings import ODD_VALUES
from tests.ops.backends import needs_kernels, slow
from tests.tiny_models import hf_config, read_raw_gguf, write_raw_gguf

DATA = Path(__file__).parents[1] / "data" / "families"
TENSORS = json.loads((DATA / "tensors.json").read_text(encoding="utf-8"))
TEXT_ONLY = ["smollm3", "granite", "qwen35", "gemma3", "gemma4", "lfm2", "mistral3"]
NAMES = [*TEXT_ONLY, *(f"{name}-multimodal" for name in TEXT_ONLY[2:])]
MIXTURES = ["granitemoe", "qwen3moe", "qwen35moe", "gemma4moe", "gpt-oss"]
NAMES += [*MIXTURES, "qwen35moe-multimodal", "gpt-oss-mxfp4"]
SOURCES = [("", "folder_logits"), (".gguf", "logits")]

pytestmark = pytest.mark.filterwarnings("ignore:.* is multimodal")


def error(model, name, key, cache=None):
    golden = np.load(DATA / f"{name}.npz")
    logits, _ = model(golden["tokens"][None], cache or model.init_cache(1, 150))
    return np.median(np.sqrt(np.mean((logits[0] - golden[key]) ** 2, -1)))


def peer_error(name):
    return np.load(DATA / f"{name}.npz")["peer_error"]


@pytest.mark.parametrize("model_type", [name for family in FAMILIES for name in family.model_types])
def test_a_family_declares_the_tensors_that_its_checkpoints_have(model_type):
    if model_type not in TENSORS:  # experts are stored in other shapes, so only a folder can show it
        assert model_type in {json.loads((DATA / name / "config.json").read_bytes())["model_type"] for name in MIXTURES}
        return
    spec = spec_from_hf(TENSORS[model_type]["config"], "config.json")
    theirs = {k: tuple(v) for k, v in TENSORS[model_type]["tensors"].items() if not spec.is_unused(k)}
    assert {
        tensor.hf_name: (tensor.file_shape[0], 1, tensor.file_shape[1]) if tensor.file_shape else tensor.shape
        for tensor in spec.tensors.values()
    } == theirs


@slow
@pytest.mark.parametrize(("suffix", "key"), SOURCES)
@pytest.mark.parametrize("name", NAMES)
def test_reference_in_float32(name, suffix, key, monkeypatch):
    monkeypatch.setattr(codec, "to_f16", lambda x: x)  # both sources keep a float32 cache
    model = load_model(DATA / f"{name}{suffix}", backend="xla")
    cache = model.init_cache(1, 150)
    cache = cache.with_state(jax.tree.map(lambda plane: plane.astype(jnp.float32), cache.state))
    # llama.cpp looks GELU up in a table of halves.
    assert error(model, name, key, cache) < (2e-3 if suffix and "gemma" in name else 1e-5)


@needs_kernels
@pytest.mark.parametrize("name", [name for name in NAMES if "mxfp4" not in name])  # those with float weights
def test_a_folder_matches_transformers_within_the_caches_rounding(name):
    assert error(load_model(DATA / name, backend="cpu"), name, "folder_logits") < 2e-3


@needs_kernels
@pytest.mark.parametrize("name", NAMES)
def test_cpu_kernels_are_within_twice_llama_cpps_error(name):
    assert error(load_model(DATA / f"{name}.gguf", backend="cpu"), name, "logits") < 2 * peer_error(name)


@slow
@pytest.mark.filterwarnings("ignore:.*reference")  # the fixtures' narrow heads and rows have no GPU kernels
@pytest.mark.parametrize(("suffix", "key"), SOURCES)
@pytest.mark.parametrize("name", NAMES)
def test_interpreted_gpu_kernels_are_within_twice_llama_cpps_error(name, suffix, key):
    assert error(load_model(DATA / f"{name}{suffix}", backend="interpret"), name, key) < 2 * peer_error(name)


@pytest.mark.parametrize("suffix", ["", ".gguf"])
def test_a_multimodal_checkpoint_says_that_only_its_text_model_is_loaded(suffix, tmp_path):
    path = shutil.copytree(DATA / "qwen35-multimodal", tmp_path / "m")  # a name that has not been warned of
    if suffix:  # Ollama keeps the image encoder in the same file
        keys, tensors = read_raw_gguf(DATA / "qwen35.gguf")
        path = write_raw_gguf(tmp_path / "m.gguf", keys, tensors | {"v.post_ln.weight": tensors["output_norm.weight"]})
    with pytest.warns(JaxinferWarning, match="text model only"):
        assert describe(path).config.architecture == "qwen35"


@pytest.mark.parametrize("name", TEXT_ONLY + MIXTURES)
def test_a_conversion_has_the_keys_and_tensors_of_llama_cpps(name, tmp_path):
    ours = convert(DATA / name, tmp_path / "m.gguf", quantize="q8_0")
    theirs, our_model = (open_checkpoint(path) for path in (DATA / f"{name}.gguf", ours))
    (keys, _), (our_keys, _) = read_raw_gguf(DATA / f"{name}.gguf"), read_raw_gguf(ours)
    for key in (key for key in keys.keys() & our_keys.keys() if key.startswith(f"{keys['general.architecture']}.")):
        np.testing.assert_array_equal(our_keys[key], keys[key], key)
    assert our_model.tensors.keys() == theirs.tensors.keys()
    for tensor in theirs.tensors:  # the same order of rows and columns, within two steps
        got, want = (values(model, tensor) for model in (our_model, theirs))
        step = abs(want).max() / (6 if theirs.tensors[tensor].format.name == "MXFP4" else 128)
        np.testing.assert_allclose(got, want, atol=2 * step, err_msg=tensor)
    assert our_model.config == describe(DATA / name).config


def values(checkpoint, name):
    kind = GGMLQuantizationType[checkpoint.tensors[name].format.name]
    return np.concatenate([dequantize(chunk.copy(), kind) for chunk in checkpoint.read(name)])


def with_odd_values(settings):
    """Copies in which one setting, at any depth, is odd."""
    for key, value in settings.items():
        inner = with_odd_values(value) if isinstance(value, dict) else ()
        yield from (settings | {key: odd} for odd in (*ODD_VALUES, *inner))


@pytest.mark.filterwarnings("ignore::jaxinfer.JaxinferWarning")
@pytest.mark.parametrize("folder", [*(f"{name}-multimodal" for name in TEXT_ONLY[2:]), *MIXTURES])
def test_gguf_keys_carry_the_whole_spec_and_any_value_gives_a_model_or_our_error(folder):
    settings = json.loads((DATA / folder / "config.json").read_text(encoding="utf-8"))
    settings.pop("vision_config", None)
    spec = spec_from_hf(settings, "config.json")
    from_gguf = partial(spec_from_gguf, shapes=spec.shapes(), rope_divisors=spec.rope.divisors, where="m.gguf")
    assert from_gguf(spec_to_gguf(spec)).config == spec.config
    for parse, values in (partial(spec_from_hf, where="config.json"), settings), (from_gguf, spec_to_gguf(spec)):
        for odd in with_odd_values(values):
            with suppress(JaxinferError):
                assert all(size > 0 for shape in parse(odd).shapes().values() for size in shape)


@needs_kernels
def test_qwen35_loads_without_stacked_tensors_and_under_ollamas_names(tmp_path):
    (keys, stacked), tensors = read_raw_gguf(DATA / "qwen35.gguf"), {}
    gate_rows, heads = keys["qwen35.ssm.inner_size"], keys["qwen35.ssm.time_step_rank"]
    for name, (kind, rows) in stacked.items():
        if "attn_qkv_gate" in name:
            tensors[name.replace("_gate", "")] = kind, rows[:-gate_rows]
            tensors[name.replace("_qkv", "")] = kind, rows[-gate_rows:]
        elif "ssm_beta_alpha" in name:
            tensors[name.replace("_alpha", "")] = kind, rows[:heads]
            tensors[name.replace("_beta", "")] = kind, rows[heads:]
        else:
            tensors[name.replace("ssm_dt.bias", "ssm_dt")] = kind, rows
    assert len(tensors) > len(stacked)
    other = load_model(write_raw_gguf(tmp_path / "m.gguf", keys, tensors), backend="cpu")
    assert error(other, "qwen35", "logits") < 2 * peer_error("qwen35")


def test_dense_granite_4_loads_with_the_hybrids_keys_that_llama_cpp_writes_for_it(tmp_path):
    keys, tensors = read_raw_gguf(DATA / "granite.gguf")
    layers, kv_heads = keys["granite.block_count"], keys["granite.attention.head_count_kv"]
    more = {"ssm.conv_kernel": 4, "ssm.state_size": 256, "ssm.group_count": 1, "ssm.inner_size": 128}
    more |= {"ssm.time_step_rank": 2, "expert_count": 0, "expert_used_count": 0, "rope.scaling.finetuned": True}
    more |= {"expert_shared_feed_forward_length": 96, "attention.head_count_kv": [kv_heads] * layers}
    path = write_raw_gguf(tmp_path / "m.gguf", keys | {f"granite.{key}": more[key] for key in more}, tensors)
    assert describe(path).config == describe(DATA / "granite.gguf").config


def test_lfm2_ignores_the_training_settings_of_recent_checkpoints():
    config = json.loads((DATA / "lfm2" / "config.json").read_text(encoding="utf-8"))
    more = {"block__name_mlp": "parallel_mlp_merged", "block_ffn_te_autocast": True}
    more |= {"sequence_parallel_norm_across_tp": True, "output_softcap": 0.0}
    assert spec_from_hf(config | more, "config.json") == spec_from_hf(config, "config.json")
    with pytest.raises(UnsupportedError, match="output_softcap"):
        spec_from_hf(config | more | {"output_softcap": 30.0}, "config.json")


def test_a_text_model_loads_under_the_names_of_the_multimodal_one_that_it_came_from(tmp_path):
    folder = shutil.copytree(DATA / "qwen35", tmp_path / "m")
    weights = load_file(folder / "model.safetensors")
    renamed = {name.replace("model.", "model.language_model.", 1): weight for name, weight in weights.items()}
    save_file(renamed, folder / "model.safetensors")
    assert describe(folder).tensors == describe(DATA / "qwen35").tensors


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("qwen35", {"vision.block_count": 12, "vision_start_token_id": 248053, "image_token_id": 248056}),
        ("gemma4", {"vision.block_count": 16, "audio.block_count": 12}),
    ],
)
def test_the_keys_of_the_encoders_in_ollamas_files_are_skipped(name, more, tmp_path):
    keys, tensors = read_raw_gguf(DATA / f"{name}.gguf")
    path = write_raw_gguf(tmp_path / "m.gguf", keys | {f"{name}.{key}": more[key] for key in more}, tensors)
    assert describe(path).config == describe(DATA / f"{name}.gguf").config


def test_smollm3_without_a_list_skips_rope_in_every_fourth_layer_and_is_one_scan():
    spec = spec_from_hf(hf_config("smollm3", num_hidden_layers=36), "config.json")
    layers = spec.config.layer_specs
    assert [number for number, layer in enumerate(layers) if layer.mixer.rope is None] == list(range(3, 36, 4))
    assert list(patterns(layers)) == [(0, 4, 9)]
    older_keys = {key: value for key, value in spec_to_gguf(spec).items() if "rope_pattern" not in key}
    assert spec_from_gguf(older_keys, spec.shapes(), None, "m.gguf") == spec


def test_other_maths_is_refused_by_name():
    with pytest.raises(ModelError, match=r"no_rope_layers .* each of the 2 layers"):
        spec_from_hf(hf_config("smollm3", no_rope_layers=[1]), "config.json")
    with pytest.raises(UnsupportedError, match="use_sliding_window"):
        spec_from_hf(hf_config("smollm3", use_sliding_window=True, sliding_window=8), "config.json")
    spec = spec_from_hf(hf_config("granite"), "config.json")
    with pytest.raises(UnsupportedError, match="finetuned"):
        spec_from_gguf(spec_to_gguf(spec) | {"granite.rope.scaling.finetuned": False}, spec.shapes(), None, "m.gguf")
