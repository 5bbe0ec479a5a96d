"""Logits and gradients with an adapter, against PEFT's and llama.cpp's."""

import jax
import numpy as np
import pytest

from jaxinfer import LoRA, load_model
from tests.lora.fixtures import DATA, FAMILIES, KEPT
from tests.ops.backends import OPERAND_BITS, slow
from tests.tiny_models import GOLDEN

pytestmark = pytest.mark.filterwarnings("ignore:.* (is multimodal|audio encoder)")
OTHERS = [pytest.param(name, marks=slow) for name in ("lfm2", "gemma4", "gemma3-multimodal", "qwen3moe", "gpt-oss")]


def error(model, adapter, name, key):
    """The RMS difference of the logits, as a share of what the adapter changes. The median spares a router's ties."""
    golden = np.load(DATA / f"{name}.npz")
    silent = jax.tree.map(lambda x: 0 * np.asarray(x), adapter)  # so that one program serves both
    run = jax.jit(lambda model, adapter, cache: model.with_lora(adapter)(golden["tokens"][None], cache)[0][0, KEPT])
    own, base = (np.asarray(run(model, each, model.init_cache(1, 80))) - golden[key] for each in (adapter, silent))
    return np.median(np.linalg.norm(own, axis=-1) / np.linalg.norm(base, axis=-1))


def allowed(model, share):
    """The Pallas kernels round their operands: Triton's to bfloat16 where the weights are, as in these folders."""
    name, format = model.backend.name, model.token_embd.banks[0].format
    bits = 8 if name in ("gpu", "interpret") and format.name == "BF16" else OPERAND_BITS.get(name, 24)
    return max(share, 16 * 2.0**-bits)


@pytest.mark.parametrize("name", ["smollm3", pytest.param("qwen35", marks=slow), *OTHERS])
def test_logits_match_peft(name):
    model = load_model(FAMILIES / name)
    assert error(model, LoRA.load(DATA / name), name, "peft_logits") < allowed(model, 5e-3)  # the cache is f16


@pytest.mark.parametrize("backend", ["auto", pytest.param("xla", marks=slow)])
@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("nanbeige", GOLDEN / "nanbeige-q4_k_m.gguf"),  # looped, and its query and key rows are reordered
        pytest.param("version-1", FAMILIES / "smollm3.gguf", marks=slow),
        pytest.param("qwen35", FAMILIES / "qwen35.gguf", marks=slow),
        pytest.param("lfm2", FAMILIES / "lfm2.gguf", marks=slow),
    ],
)
def test_logits_match_llama_cpp(name, base, backend):
    model = load_model(base, backend=backend)
    limit = 0.1 if model.backend.name == "cpu" else allowed(model, 5e-3)  # those kernels round activations to 8 bits
    assert error(model, LoRA.load(DATA / f"{name}.gguf"), name, "llama_cpp_logits") < limit


def test_peft_gives_a_saved_adapter_the_logits_of_the_original():
    original, saved = (np.load(DATA / f"{name}.npz")["peft_logits"] for name in ("smollm3", "version-1"))
    np.testing.assert_allclose(saved, original, atol=1e-4)


@pytest.mark.parametrize("name", ["smollm3", pytest.param("qwen35", marks=slow), *OTHERS])
def test_gradients_match_peft(name):
    """The text is the second of two uneven rows, and the first has no targets."""
    model, adapter, golden = load_model(FAMILIES / name), LoRA.load(DATA / name), np.load(DATA / f"{name}.npz")
    tokens = np.stack([golden["tokens"][::-1], golden["tokens"]])
    targets = np.stack([np.full(80, -1), np.pad(golden["tokens"][1:], (0, 1), constant_values=-1)])

    def loss(adapter, model, cache):
        return -model.with_lora(adapter)(tokens, cache, np.int32([21, 80]), targets=targets)[0].sum() / 79

    gradient = jax.jit(jax.grad(loss))(adapter, model, model.init_cache(2, 80))
    for group in gradient.factors.values():
        for factor, got in ("A", group.a), ("B", group.b):
            paths = (f"base_model.model.{adapter.base.layers_path}.{layer}.{group.module}" for layer in group.layers)
            want = np.stack([golden[f"{path}.lora_{factor}.weight"] for path in paths])
            assert np.linalg.norm(got - want) < allowed(model, 1e-2) * np.linalg.norm(want), (group.module, factor)
