"""Each family against outside sources. tests/data/families/README.md says what they are."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gguf import GGMLQuantizationType, dequantize

from jaxinfer import ModelError, UnsupportedError, load_model
from jaxinfer.cache import codec
from jaxinfer.loaders.open import describe
from jaxinfer.models.block import patterns
from jaxinfer.models.gguf_config import spec_from_gguf, spec_to_gguf
from jaxinfer.models.hf_config import spec_from_hf
from jaxinfer.models.registry import FAMILIES
from jaxinfer.tools.convert import convert
from tests.ops.backends import needs_kernels, slow
from tests.tiny_models import hf_config, read_raw_gguf

DATA = Path(__file__).parents[1] / "data" / "families"
TENSORS = json.loads((DATA / "tensors.json").read_text(encoding="utf-8"))
NAMES = ["smollm3", "granite"]


def error(model, cache, golden, key):
    logits, _ = model(golden["tokens"][None], cache)
    return np.median(np.sqrt(np.mean((logits[0] - golden[key]) ** 2, -1)))


@pytest.mark.parametrize("model_type", [name for family in FAMILIES for name in family.model_types])
def test_a_family_declares_the_tensors_that_its_checkpoints_have(model_type):
    spec = spec_from_hf(TENSORS[model_type]["config"], "config.json")
    theirs = {k: tuple(v) for k, v in TENSORS[model_type]["tensors"].items() if k not in spec.family.unused_tensors}
    assert {tensor.hf_name: tensor.shape for tensor in spec.tensors.values()} == theirs


@slow
@pytest.mark.parametrize(("suffix", "key"), [("", "folder_logits"), (".gguf", "logits")])
@pytest.mark.parametrize("name", NAMES)
def test_reference_in_float32(name, suffix, key, monkeypatch):
    monkeypatch.setattr(codec, "to_f16", lambda x: x)  # both sources keep a float32 cache
    model = load_model(DATA / f"{name}{suffix}", backend="xla")
    cache = model.init_cache(1, 80)
    cache = cache.replace(pool=jax.tree.map(lambda plane: plane.astype(jnp.float32), cache.pool))
    assert error(model, cache, np.load(DATA / f"{name}.npz"), key) < 1e-5


@needs_kernels
@pytest.mark.parametrize("name", NAMES)
def test_a_folder_matches_transformers_within_the_caches_rounding(name):
    model = load_model(DATA / name, backend="cpu")
    assert error(model, model.init_cache(1, 80), np.load(DATA / f"{name}.npz"), "folder_logits") < 2e-3


@needs_kernels
@pytest.mark.parametrize("name", NAMES)
def test_cpu_kernels_are_within_twice_llama_cpps_error(name):
    model, golden = load_model(DATA / f"{name}.gguf", backend="cpu"), np.load(DATA / f"{name}.npz")
    assert error(model, model.init_cache(1, 80), golden, "logits") < 2 * golden["peer_error"]


@pytest.mark.parametrize("name", NAMES)
def test_a_conversion_has_the_keys_and_tensors_of_llama_cpps(name, tmp_path):
    (keys, tensors), (our_keys, our_tensors) = (
        read_raw_gguf(path)
        for path in (DATA / f"{name}.gguf", convert(DATA / name, tmp_path / "m.gguf", quantize="q8_0"))
    )
    assert {key: value for key, value in keys.items() if key.startswith(name)}.items() <= our_keys.items()
    assert our_tensors.keys() == tensors.keys()
    ours, theirs = (
        dequantize(found["blk.1.attn_k.weight"][1], GGMLQuantizationType.Q8_0) for found in (our_tensors, tensors)
    )
    np.testing.assert_allclose(ours, theirs, atol=abs(theirs).max() / 64)  # the same order of rows, within two steps
    assert describe(tmp_path / "m.gguf").config == describe(DATA / name).config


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
