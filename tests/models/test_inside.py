"""The stream of every layer, embeddings as input, hooks, targets, and the model under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer import InputError, LoRA, SamplingParams, decode, errors, load_model
from jaxinfer.models import logprobs
from jaxinfer.models.executor import Weights
from tests.lora.fixtures import FAMILIES, trained
from tests.models.plain_model import plain_forward
from tests.ops.backends import slow
from tests.tiny_models import hf_config, hf_weights, write_folder

TOKENS, LENGTHS = np.random.default_rng(0).integers(0, 288, (2, 70)), np.int32([70, 9])
STEER = np.random.default_rng(1).standard_normal(64, np.float32)
CONFIG = hf_config("nanbeige")


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load_model(tiny_folder)


def steered(steer):
    return lambda stream, layer, loop: stream + steer * ((layer == 0) & (loop == 1))


def plain(tokens, steer=0, weights=None, embeddings=None):
    """Log-probabilities [T, V], and the stream after each layer."""
    seen = []

    def hook(stream, layer, loop):
        seen.append(steered(steer)(stream, layer, loop))
        return seen[-1]

    logits, _ = plain_forward(CONFIG, weights or hf_weights(CONFIG), tokens, hook, embeddings)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True)), np.reshape(seen, (2, 2, len(tokens), 64))


def test_streams_hooks_embeddings_and_targets_match_the_plain_model(model, monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 64 * 288)
    targets = np.roll(TOKENS, 1, 1)
    targets[0, :2] = -100, 288

    @jax.jit
    def run(model, cache, steer):
        options = {"embeddings": model.embed(TOKENS[:, ::-1]), "hook": steered(steer), "targets": targets}
        scores, _, hidden = model(None, cache, LENGTHS, return_hidden="layers", **options)
        return scores, hidden, jax.nn.log_softmax(model.logits(model.final_norm(hidden[-1, -1])))

    scores, hidden, lens = map(np.asarray, run(model, model.init_cache(2, 70), STEER))
    assert hidden.shape == (2, 2, 2, 70, 64) and not hidden[:, :, 1, 9:].any() and not scores[1, 9:].any()
    assert scores[0, 0] == 0 and np.isnan(scores[0, 1])
    for row, length in enumerate(LENGTHS):
        want, streams = plain(TOKENS[row, ::-1][:length], STEER)
        np.testing.assert_allclose(hidden[:, :, row, :length], streams, atol=1e-2)
        np.testing.assert_allclose(lens[row, :length], want, atol=1e-2)
        np.testing.assert_allclose(scores[row, 2:length], want[range(2, length), targets[row, 2:length]], atol=1e-2)


@slow
@pytest.mark.parametrize(("backend", "kv_cache"), [("auto", "f16"), ("xla", "f16"), ("auto", "q8")])
def test_gradients_match_finite_differences_of_the_plain_model(tiny_folder, backend, kv_cache, monkeypatch):
    """Through both passes; and with an f16 cache, from a second call back into the first."""
    model, rng, tokens = load_model(tiny_folder, backend=backend), np.random.default_rng(2), TOKENS[:1]
    adapter = trained(LoRA.init(model, 2, key=jax.random.key(0)), 0)
    start = adapter, STEER, np.asarray(model.embed(tokens))
    cuts = [slice(0, 40), slice(40, 70)] if kv_cache == "f16" else [slice(0, 70)]

    def loss(point, cache):
        adapter, steer, x = point
        for cut in cuts:
            options = {"embeddings": x[:, cut], "hook": steered(steer), "targets": tokens[:, cut]}
            scores, cache = model.with_lora(adapter)(None, cache, **options)
        return scores.sum()

    def plain_loss(point):
        adapter, steer, x = point
        weights = hf_weights(CONFIG)
        for group in adapter.factors.values():
            for layer, a, b in zip(group.layers, group.a, group.b, strict=True):
                name = f"model.layers.{layer}.{group.module}.weight"
                weights[name] = np.float64(weights[name]) + b @ a
        return plain(tokens[0], steer, weights, x[0])[0][range(70), tokens[0]][cuts[-1]].sum()

    gradient = jax.jit(jax.grad(loss))(start, model.init_cache(1, 70, kv_cache))
    monkeypatch.setattr("tests.models.plain_model.CACHE_TYPE", np.float64)
    leaves, structure = jax.tree.flatten(jax.tree.map(lambda x: np.asarray(x, np.float64), start))
    for place, slope in enumerate(map(np.float64, jax.tree.leaves(gradient))):
        direction = rng.standard_normal(slope.shape)
        moved = ([*leaves[:place], leaves[place] + step * direction, *leaves[place + 1 :]] for step in (-1e-6, 1e-6))
        below, above = (plain_loss(jax.tree.unflatten(structure, each)) for each in moved)
        assert (slope * direction).sum() == pytest.approx((above - below) / 2e-6, abs=0.02 * np.linalg.norm(slope))


@slow
def test_a_gradient_reads_the_packed_pages_of_earlier_calls(model):
    def gradient(kv_cache):
        _, cache = model(TOKENS, model.init_cache(2, 80, kv_cache), LENGTHS)
        score = jax.grad(lambda x: model(None, cache, embeddings=x, targets=TOKENS[:, :5])[0].sum())
        return jax.jit(score)(model.embed(TOKENS[:, :5]))

    exact = gradient("f16")
    assert np.linalg.norm(gradient("q8") - exact) < 0.03 * np.linalg.norm(exact)


def two_calls(x, model, cache, between=lambda cache: cache):
    """The second call's score, from the first call's embeddings."""
    _, cache = model(None, cache, embeddings=x)
    return model(TOKENS[:1, :3], between(cache), targets=TOKENS[:1, :3])[0].sum()


@slow
def test_a_gradient_stops_at_all_of_a_quantized_cache(model, monkeypatch):
    """70 tokens leave a packed page and an f16 tail."""
    monkeypatch.setattr(errors, "_warned", set())
    with pytest.warns(errors.JaxinferWarning, match='kv_cache="f16".*stop_gradient'):
        slope = jax.jit(jax.grad(two_calls))(model.embed(TOKENS[:1]), model, model.init_cache(1, 80, "q8"))
    np.testing.assert_array_equal(slope, 0)


@slow
@pytest.mark.parametrize(("kv_cache", "between"), [("q8", jax.lax.stop_gradient), ("f16", lambda cache: cache)])
def test_a_gradient_that_loses_nothing_is_quiet(model, kv_cache, between, monkeypatch):
    """Within the first call the cache does carry tangents, from layer to layer."""
    monkeypatch.setattr(errors, "_warned", set())
    jax.clear_caches()  # the warning comes while tracing
    cache = model.init_cache(1, 80, kv_cache)
    jax.eval_shape(jax.grad(lambda x: two_calls(x, model, cache, between)), model.embed(TOKENS[:1]))
    assert not any("earlier call" in message for message in errors._warned)


@slow
def test_vmap_of_grad_gives_each_item_its_own_gradient(model):
    adapter, tokens = trained(LoRA.init(model, 2, key=jax.random.key(0)), 0), TOKENS[:, None, :5]

    @jax.grad
    def gradient(adapter, tokens):
        return model.with_lora(adapter)(tokens, model.init_cache(1, 64, "q8"), targets=tokens)[0].sum()

    mapped, alone = jax.jit(jax.vmap(gradient, (None, 0)))(adapter, tokens), jax.jit(gradient)
    for item, own in enumerate(tokens):
        for got, want in zip(jax.tree.leaves(mapped), jax.tree.leaves(alone(adapter, own)), strict=True):
            assert np.linalg.norm(got[item] - want) < 1e-4 * np.linalg.norm(want)


def test_decode_lets_kernels_prepare_the_next_ones_input(model, monkeypatch):
    found, fed = [], Weights.fed
    monkeypatch.setattr(Weights, "fed", lambda weights, role: found.append(fed(weights, role)) or found[-1])
    cache = model.init_cache(1, 67)  # a shape that nothing has traced yet
    jax.eval_shape(lambda: decode(model, TOKENS[:1, :3], cache, SamplingParams(temperature=0, max_tokens=2)))
    assert found and all(weight is not None for weight in found)


@slow
@pytest.mark.parametrize("name", ["qwen35moe", "gemma4moe"])
def test_the_gradient_through_a_shared_expert_matches_finite_differences(name):
    model, tokens = load_model(FAMILIES / name), TOKENS[:1, :5]
    score = jax.jit(lambda x: model(tokens, model.init_cache(1, 64), embeddings=x, targets=tokens)[0].sum())
    x = model.embed(tokens)
    slope = jax.jit(jax.grad(score))(x)
    step = 0.02 * slope / np.sum(slope**2)
    assert float(score(x + step) - score(x - step)) == pytest.approx(0.04, rel=0.1)


@slow
def test_a_gradient_keeps_only_a_stream_and_a_slot_for_each_layer(tmp_path):
    def scratch(layers):
        model = load_model(write_folder(tmp_path / str(layers), num_hidden_layers=layers, intermediate_size=1024))
        tokens = np.zeros((1, 256), np.int32)
        gradient = jax.grad(lambda x, model, cache: model(None, cache, embeddings=x, targets=tokens)[0].sum())
        compiled = jax.jit(gradient).lower(model.embed(tokens), model, model.init_cache(1, 256)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    stream, slot = 256 * 64 * 4, 256 * 2 * 32 * 2
    assert (scratch(18) - scratch(2)) / 16 < 2 * stream + 4 * slot  # the feed-forward part alone has 32 streams


@slow
def test_vmap_gives_each_item_the_bits_that_it_has_alone(model):
    def run(steer, tokens):
        return model(tokens[None], model.init_cache(1, 64), hook=steered(steer))[0]

    steers, tokens = np.stack([STEER, -STEER]), TOKENS[:, :3]
    mapped, looped = jax.jit(lambda *items: (jax.vmap(run)(*items), jax.lax.map(lambda item: run(*item), items)))(
        steers, tokens
    )
    np.testing.assert_array_equal(mapped, looped)


def test_jit_of_the_model_itself_says_what_to_write(model):
    with pytest.raises(TypeError, match=r"jax.jit\(lambda model, tokens, cache"):
        jax.jit(model)(TOKENS, model.init_cache(2, 70))


@slow
def test_export_round_trips_a_call_on_the_reference(tiny_folder):
    model = load_model(tiny_folder, backend="xla")
    arguments = model, jnp.int32(TOKENS[:1, :3]), model.init_cache(1, 64)
    exported = jax.export.export(jax.jit(lambda model, tokens, cache: model(tokens, cache)))(*arguments)
    logits, cache = jax.export.deserialize(exported.serialize()).call(*arguments)
    np.testing.assert_allclose(jax.nn.log_softmax(logits[0]), plain(TOKENS[0, :3])[0], atol=1e-2)
    assert cache.lengths.tolist() == [3] and cache.context == 64


def test_mistakes_are_named(model):
    cache = model.init_cache(2, 70)
    for options, message in [
        ({"return_hidden": "all"}, "True, False or 'layers'"),
        ({"embeddings": np.ones((2, 70, 63))}, r"\[B, T, 64\]"),
        ({"embeddings": np.ones((2, 69, 64))}, "equal B and T"),
        ({"targets": TOKENS[:, 1:]}, "an id for each"),
        ({"hook": STEER}, "must be a function"),
        ({"hook": lambda stream, layer, loop: None}, "must return the stream"),
    ]:
        with pytest.raises(InputError, match=message):
            model(TOKENS, cache, **options)
    with pytest.raises(InputError, match=r"\[\.\.\., 64\]"):
        model.logits(np.ones((3, 63)))
