"""Logits against llama.cpp's. tests/data/golden/README.md says how they were made."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer import load_model
from jaxinfer.cache import codec as kv_codec
from tests.ops.backends import needs_kernels, slow
from tests.tiny_models import GOLDEN

NAMES = ["nanbeige-q4_k_m", "llama3-q5_k_m", "llama-narrow-q4_k_m", "qwen2-q4_0", "qwen3-q8_0"]


def rms_error(model, cache, golden):
    logits, _ = jax.jit(lambda model, tokens, cache: model(tokens, cache))(model, golden["tokens"][None], cache)
    return np.sqrt(np.mean((logits[0] - golden["logits"]) ** 2))


@pytest.mark.parametrize("name", [NAMES[0], *(pytest.param(name, marks=slow) for name in NAMES[1:])])
def test_reference_in_float32(name, monkeypatch):
    monkeypatch.setattr(kv_codec, "to_f16", lambda x: x)  # llama.cpp's logits come from a float32 cache
    model = load_model(GOLDEN / f"{name}.gguf", backend="xla")
    cache = model.init_cache(1, 80)
    cache = cache.replace(pool=jax.tree.map(lambda plane: plane.astype(jnp.float32), cache.pool))
    assert rms_error(model, cache, np.load(GOLDEN / f"{name}.npz")) < 1e-4


@needs_kernels
@pytest.mark.parametrize("name", NAMES)
def test_cpu_kernels_are_as_close_as_llama_cpp(name):
    model, golden = load_model(GOLDEN / f"{name}.gguf", backend="cpu"), np.load(GOLDEN / f"{name}.npz")
    assert rms_error(model, model.init_cache(1, 80), golden) < 1.1 * golden["peer_rms_error"]
