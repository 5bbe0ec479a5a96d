import re

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from jaxinfer import InputError, load_model, ops
from jaxinfer.cpu import library
from tests.models.plain_model import plain_forward
from tests.ops.backends import needs_kernels, slow
from tests.tiny_models import GOLDEN, hf_config, hf_weights, write_folder

FAST = "cpu" if library.load() else "xla"
TOKENS = np.random.default_rng(0).integers(0, 288, (3, 140))
call = jax.jit(lambda model, tokens, cache, lengths=None: model(tokens, cache, lengths), donate_argnums=2)


@pytest.fixture(scope="module")
def looped():
    return load_model(GOLDEN / "nanbeige-q4_k_m.gguf", backend=FAST)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("nanbeige", {"attention_bias": True, "mlp_bias": True}),
        ("nanbeige", {"skip_loop_final_norm": True, "num_loops": 3}),
        ("ouro", {}),
        ("mistral", {"sliding_window": 20, "tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 24}),
    ],
)
def test_each_family_equals_its_plain_statement(tmp_path, family, settings):
    config = hf_config(family, **settings)
    model = load_model(write_folder(tmp_path, family, **settings), backend=FAST)
    run = jax.jit(lambda model, cache: model(TOKENS[:1, :90], cache, return_hidden=True))
    logits, _, passes = run(model, model.init_cache(1, 90))
    want_logits, want_passes = plain_forward(config, hf_weights(config), TOKENS[0, :90])
    # Both round the cache to f16, and a rare tie that falls the other way is worth about 1e-3.
    assert np.sqrt(np.mean((logits[0] - want_logits) ** 2)) < 5e-4
    assert np.sqrt(np.mean((passes[:, 0] - want_passes) ** 2)) < 5e-4


def test_a_looped_model_equals_its_unrolled_twin(tmp_path):
    weights = hf_weights(hf_config("nanbeige"))
    again = {re.sub(r"\.(\d)\.", lambda m: f".{int(m[1]) + 2}.", name): value for name, value in weights.items()}
    once = write_folder(tmp_path / "looped", "nanbeige", num_loops=1, skip_loop_final_norm=True)
    twin = write_folder(tmp_path / "twin", "llama", weights=weights | again, num_hidden_layers=4, head_dim=32)
    models = load_model(once, num_loops=2, quantize="q4_0"), load_model(twin, quantize="q4_0")
    looped, unrolled = (call(model, TOKENS, model.init_cache(3, 140, "q4"))[0] for model in models)
    np.testing.assert_array_equal(looped, unrolled)


@pytest.mark.parametrize(
    ("backend", "kv_cache"),
    [
        *(pytest.param("cpu", name, marks=needs_kernels) for name in ("f16", "q8", "q4", "q3")),
        pytest.param("xla", "q4", marks=slow),
    ],
)
def test_a_token_depends_only_on_the_tokens_before_it(backend, kv_cache):
    model = load_model(GOLDEN / "nanbeige-q4_k_m.gguf", backend=backend)
    cache, lengths = model.init_cache(3, 200, kv_cache), np.array([140, 0, 77])
    together, cache = call(model, TOKENS, cache, lengths)
    np.testing.assert_array_equal(cache.lengths, lengths)
    assert not np.asarray(together)[np.arange(140) >= lengths[:, None]].any()
    for row in 0, 2:
        cache = model.init_cache(1, 140, kv_cache)
        for position in range(lengths[row]):
            alone, cache = call(model, TOKENS[row : row + 1, position : position + 1], cache)
            np.testing.assert_array_equal(np.asarray(alone)[0, 0], np.asarray(together)[row, position])


def test_overflow_is_flagged_and_harms_no_other_row(looped):
    roomy = np.asarray(call(looped, TOKENS, looped.init_cache(3, 200), np.array([140, 0, 77]))[0])
    logits, cache = call(looped, TOKENS, looped.init_cache(3, 100), np.array([140, 0, 77]))
    assert cache.overflowed.tolist() == [True, False, False] and cache.lengths.tolist() == [100, 0, 77]
    assert np.isnan(logits[0, 100:]).all()
    np.testing.assert_array_equal(logits[:, :100], roomy[:, :100])


def test_an_unknown_id_ends_its_row_and_harms_no_earlier_token(looped):
    lengths, padded = np.array([140, 0, 77]), TOKENS.copy()
    padded[0, 100], padded[2, 70:] = looped.config.vocab_size, -1
    clean = np.asarray(call(looped, TOKENS, looped.init_cache(3, 200), lengths)[0])
    logits, cache = call(looped, padded, looped.init_cache(3, 200), lengths)
    assert cache.lengths.tolist() == [100, 0, 70] and not cache.overflowed.any()
    want = clean.copy()
    want[0, 100:] = want[2, 70:77] = np.nan
    np.testing.assert_array_equal(logits, want)


def test_a_call_outside_jit_is_traced_once(looped, monkeypatch):
    first, _ = looped(TOKENS[:1, :1], looped.init_cache(1, 140))
    monkeypatch.setattr(type(looped), "run_passes", lambda *_: pytest.fail("traced again"))
    np.testing.assert_array_equal(looped(TOKENS[:1, :1], looped.init_cache(1, 140))[0], first)


def test_the_reference_has_gradients_and_maps(tiny_folder):
    model = load_model(tiny_folder, backend="xla")
    cache = model.init_cache(1, 70)
    batch, rng = cache.batch(jnp.array([70])), np.random.default_rng(0)
    x, direction, weights = rng.standard_normal((3, 70, 64), np.float32)

    def loss(x):
        return (model.run_passes(x, cache.state, batch)[0][-1] * weights).sum()

    slope = (jax.jit(jax.grad(loss))(x) * direction).sum()
    below, above = jax.jit(jax.vmap(loss))(np.stack([x - 0.02 * direction, x + 0.02 * direction]))
    assert float(slope) == pytest.approx(float(above - below) / 0.04, rel=0.05)


@pytest.mark.parametrize(("backend", "kv_cache"), [pytest.param("cpu", "q4", marks=needs_kernels), ("xla", "f16")])
def test_a_step_copies_neither_the_cache_nor_the_weights(tmp_path, backend, kv_cache):
    def scratch(layers):
        model = load_model(write_folder(tmp_path / str(layers), "nanbeige", num_hidden_layers=layers), backend=backend)
        return call.lower(model, TOKENS[:, :1], model.init_cache(3, 512, kv_cache)).compile().memory_analysis()

    few, many = scratch(2), scratch(12)
    assert many.alias_size_in_bytes > 5 * few.alias_size_in_bytes
    assert many.temp_size_in_bytes < few.temp_size_in_bytes + 1024


@needs_kernels
def test_the_cache_takes_memory_only_as_it_fills(looped):
    before = psutil.Process().memory_info().rss
    cache = looped.init_cache(2048, 512)
    size = sum(plane.nbytes for plane in jax.tree.leaves(cache.pool))
    _, cache = call(looped, np.ones((2048, 1), np.int32), cache, np.arange(2048) < 2)
    jax.block_until_ready(cache)
    assert size > 1 << 30 and psutil.Process().memory_info().rss - before < size / 4


def test_mistakes_are_named(looped):
    cache = looped.init_cache(2, 64)
    for mistake, message in [
        (lambda: looped(TOKENS, cache), r"integers \[2, T"),
        (lambda: looped(np.ones((2, 3)), cache), "float32"),
        (lambda: looped(TOKENS[:2], cache, np.ones(3)), "each of the 2 rows"),
        (lambda: looped(TOKENS[:2], cache, [141, 1]), "from 0 to 140"),
        (lambda: looped([[1, 2], [3]], cache), "pad uneven rows"),
        (lambda: looped(cache, TOKENS[:2]), "init_cache"),
        (lambda: ops.matmul([[1.0]], looped.token_embd), "rows of 256 values"),
        (lambda: ops.matmul(np.ones(4), np.ones((4, 4))), "ops.pack"),
        (lambda: ops.dequantize(looped.token_embd, np.int64(-1)), "layer=-1 is outside"),
        (lambda: ops.attention(*[None] * 3, cache.pool, None, jnp.int32(99)), "slot=99 is outside"),
        (lambda: looped.init_cache(0), "batch=0"),
        (lambda: looped.init_cache(1, 513), "limit of 512"),
        (lambda: looped.init_cache(1, 64, "q5"), "choose one of f16, q8, q4, q3"),
        (lambda: load_model(GOLDEN / "qwen2-q4_0.gguf", num_loops=0), "num_loops=0"),
    ]:
        with pytest.raises(InputError, match=message):
            mistake()
