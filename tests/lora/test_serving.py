"""Adapters in `LLM`. `test_peers.py` holds the functional layer to PEFT, and these hold the engine to that."""

import pickle
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxinfer
from jaxinfer import LLM, InputError, JaxinferWarning, LoRA, ModelError, SamplingParams, UnsupportedError, load_model
from jaxinfer.engine.loaded import describe_loaded, fingerprint_loaded
from jaxinfer.planner.planning import Options
from jaxinfer.sources.fingerprint import fingerprint
from tests.engine.checks import scheduling
from tests.lora.fixtures import DATA, FAMILIES, trained
from tests.ops.backends import slow
from tests.tiny_models import GOLDEN

DOCUMENT = [(7 * i) % 251 for i in range(70)]
NAMES = [None, "all", "some"]
PARAMS = SamplingParams(temperature=0, max_tokens=6, logprobs=2, ignore_eos=True)
EACH = [replace(PARAMS, lora=name) for name in NAMES]
# The first page of DOCUMENT on the tiny model, with the adapter "some" and the CPU kernels.
PREFIX = Path(__file__).parents[1] / "data" / "prefix" / "version-4-lora.prefix"


def functional_logits(model, adapter, tokens=DOCUMENT):
    run = jax.jit(lambda model, adapter, cache: model.with_lora(adapter)(np.int32([tokens]), cache)[0][0])
    return np.asarray(run(model, adapter, model.init_cache(1, len(tokens))))


@pytest.fixture(scope="module")
def some_logits(loaded, adapters):
    return functional_logits(loaded, adapters["some"])


def test_rows_share_a_batch_and_no_pages(named, tiny_llm, some_logits):
    with scheduling(named, sharing=False):
        alone = [named.generate(DOCUMENT, params)[0].choices for params in EACH]
    with scheduling(named):
        together = named.generate([DOCUMENT] * 6, EACH * 2)
    assert [result.choices for result in together] == alone * 2
    assert [result.cached_tokens for result in together] == [0, 0, 0, 64, 64, 64]
    assert alone[0] == tiny_llm.generate(DOCUMENT, PARAMS)[0].choices != alone[1] != alone[2]
    np.testing.assert_array_equal(named.logits(DOCUMENT, lora="some"), some_logits)


def test_scores_labels_and_vectors_follow_the_adapter(named, tiny_llm, some_logits):
    logprobs = np.asarray(jax.nn.log_softmax(some_logits))
    (score,) = named.score([(DOCUMENT[:66], DOCUMENT[66:])], lora="some")
    np.testing.assert_allclose(score.token_logprobs, logprobs[range(65, 69), DOCUMENT[66:]], atol=1e-5)
    (label,) = named.classify(DOCUMENT, ["x", "y"], lora="some")
    assert label.probabilities["x"] == pytest.approx(1 / (1 + np.exp(logprobs[-1, 121] - logprobs[-1, 120])), abs=1e-5)
    base, adapted = (named.embed(DOCUMENT, pooling="mean", lora=name) for name in (None, "some"))
    np.testing.assert_array_equal(base, tiny_llm.embed(DOCUMENT, pooling="mean"))
    assert np.abs(adapted - base).max() > 1e-2


def test_a_saved_prefix_serves_only_its_adapter(named, tiny_llm, tmp_path):
    with scheduling(named):
        cold = named.generate(DOCUMENT, EACH[2])[0]
        assert named.save_prefix(DOCUMENT, tmp_path / "saved", lora="some") == 64
    for path in tmp_path / "saved", PREFIX:
        with scheduling(named):
            named.generate([9] * 70, PARAMS)  # overwrites that page
        with scheduling(named):
            named.load_prefix(path)
            results = named.generate([DOCUMENT] * 3, EACH)
        assert [result.cached_tokens for result in results] == [0, 0, 64] and results[2].tokens == cold.tokens
        with pytest.raises(InputError, match="an adapter that is not loaded"):
            tiny_llm.load_prefix(path)


def test_a_loaded_model_shares_its_weights_and_outlives_the_llm(loaded, adapters, some_logits, tiny_llm, tmp_path):
    with LLM(loaded, lora=adapters["some"], max_batch=1, progress=False) as llm:
        np.testing.assert_array_equal(llm.logits(DOCUMENT), some_logits)
        own, served = (model.block.ffn_up.banks[0].planes[0] for model in (loaded, llm.engine.runner.model))
        assert own.unsafe_buffer_pointer() == served.unsafe_buffer_pointer()
        assert llm.render([{"role": "user", "content": "Hi"}]) == tiny_llm.render([{"role": "user", "content": "Hi"}])
        assert llm.load_prefix(PREFIX) == 64  # which an LLM saved that was given the path
        banks = sum(bank.nbytes for bank in jax.tree.leaves(llm.engine.runner.model.block.adapters))
        assert llm.plan.lora_bytes == banks == llm.plan.device["weights"] - tiny_llm.plan.device["weights"]
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(loaded))


def test_a_loaded_model_has_its_files_fingerprint_until_it_is_changed(loaded, tiny_folder, adapters):
    for same in loaded, loaded.with_lora(None), jax.tree.map(lambda leaf: leaf.copy(), loaded):
        assert fingerprint_loaded(same) == fingerprint(tiny_folder)

    def with_one_value_changed(place):
        leaves, structure = jax.tree.flatten(loaded)
        largest = np.argmax([leaf.size for leaf in leaves])
        values = np.array(leaves[largest])
        values.flat[place] += 1
        leaves[largest] = jax.device_put(values)
        return jax.tree.unflatten(structure, leaves)

    others = [with_one_value_changed(1), with_one_value_changed(2), load_model(tiny_folder, num_loops=3)]
    others += map(loaded.with_lora, adapters.values())
    assert len({fingerprint_loaded(model) for model in (loaded, *others)}) == 6
    assert fingerprint_loaded(with_one_value_changed(1)) == fingerprint_loaded(others[0])


def test_models_of_one_shape_have_one_structure_and_a_mistaken_origin_is_warned_of(loaded, tiny_folder, tmp_path):
    other = load_model(shutil.copytree(tiny_folder, tmp_path / "other"))
    mixed = jax.tree.map(lambda _, own: own + 1, other, loaded)  # the first one's origin, and other arrays
    with pytest.warns(JaxinferWarning, match="arrays are not those loaded from .*other"):
        describe_loaded(mixed, Options(), 1, None, backend="auto")
    with warnings.catch_warnings(action="error"):
        describe_loaded(jax.tree.map(lambda x: x.copy(), other), Options(), 1, None, backend="auto")


def test_jit_returns_each_adapters_own_base(adapters):
    same = jax.jit(lambda tree: tree)
    for name, path in ("a", "model.layers"), ("b", "model.layers"), ("b", "model.language_model.layers"):
        base = same(adapters["some"].replace(base=replace(adapters["some"].base, name=name, layers_path=path))).base
        assert (base.name, base.layers_path) == (name, path)


def test_mistakes_are_named(named, tiny_llm, tiny_folder, loaded, adapters, tmp_path):
    with pytest.warns(JaxinferWarning, match="no adapter named 'sql'; its adapters are 'all', 'some'"):
        good, bad = named.generate(["a", "b"], [EACH[1], replace(PARAMS, lora="sql")])
    assert good.tokens and bad.error
    diverged = jax.tree.map(lambda x: x * np.inf, adapters["some"])
    for mistake, error, message in [
        (lambda: tiny_llm.stream("a", EACH[1]), InputError, "--lora NAME=ADAPTER"),
        (lambda: named.score([("a", "b")], lora=str(DATA / "smollm3")), InputError, "no adapter named"),
        (lambda: SamplingParams(lora=adapters["some"]), InputError, "takes the name"),
        (lambda: jaxinfer.sample(np.zeros((1, 9)), EACH[1], 0), InputError, "with_lora"),
        (lambda: LLM(tiny_folder, lora=[adapters["some"]]), InputError, "a dict of several"),
        (lambda: LLM(tiny_folder, lora={"": adapters["some"]}), InputError, "an adapter's name"),
        (lambda: LLM(tiny_folder, lora={"x": diverged}), InputError, "'x' has NaN"),
        (lambda: LLM(tiny_folder, lora=DATA / "nanbeige.gguf"), ModelError, "another model"),
        (lambda: LLM(DATA / "smollm3"), UnsupportedError, "--lora"),
        (lambda: LLM(DATA / "nanbeige.gguf"), UnsupportedError, "--lora"),
        (lambda: jaxinfer.run_batch(loaded, ["a"], tmp_path / "out"), InputError, r"LLM\(model, lora="),
        (lambda: LLM(loaded, quantize="q8_0"), InputError, "quantize cannot be set"),
        (lambda: LLM(loaded, device_layers=1), UnsupportedError, "give LLM the model's path"),
        (lambda: LLM(pickle.loads(pickle.dumps(loaded))), InputError, "lost track of its files"),
    ]:
        with pytest.raises(error, match=message):
            mistake()


@slow
@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_a_quantized_model_gives_the_same_bits_every_way(backend):
    """Alone or among others, from the engine or the functional layer, attached by `LLM` or beforehand."""
    model = load_model(GOLDEN / "nanbeige-q4_k_m.gguf", backend=backend)
    adapter, options = LoRA.load(DATA / "nanbeige.gguf"), {"max_batch": 2, "context": 128, "progress": False}
    larger, want = trained(LoRA.init(model, 20, key=jax.random.key(0)), 0), functional_logits(model, adapter)
    with LLM(model, lora={"larger": larger, "own": DATA / "nanbeige.gguf"}, **options) as llm:
        np.testing.assert_array_equal(llm.logits(DOCUMENT, lora="own"), want)
        np.testing.assert_array_equal(llm.logits(DOCUMENT), functional_logits(model, None))
    with LLM(model.with_lora(adapter), **options) as llm:
        np.testing.assert_array_equal(llm.logits(DOCUMENT), want)


@slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen35", {}),
        ("qwen35", {"device_layers": 2, "kv_placement": "host", "context": 128}),
        ("qwen3moe", {"expert_placement": "host"}),
        ("gemma4", {}),
        ("gemma4", None),
    ],
)
def test_other_kinds_of_state_and_placement(name, options):
    model, adapter = load_model(FAMILIES / name), LoRA.load(DATA / name)
    given = FAMILIES / name if options is not None else model
    with LLM(given, lora={"own": adapter}, max_batch=4, progress=False, **options or {}) as llm:
        params = [replace(PARAMS, lora=lora) for lora in (None, "own", None, "own")]
        results = llm.generate([DOCUMENT] * 4, params)
    for result, own in zip(results, [None, adapter] * 2, strict=True):
        logprobs = jax.nn.log_softmax(functional_logits(model, own, DOCUMENT + result.tokens))[69:-1]
        np.testing.assert_allclose([each.logprob for each in result.logprobs], logprobs.max(-1), atol=2e-3)


@slow
@pytest.mark.parametrize("draft", ["dspark.gguf", "looped.gguf", "lookup"])
def test_a_draft_changes_no_answer(draft):
    folder = DATA.parent / "drafts"
    model = load_model(folder / "looped.gguf")
    options = {"lora": {"all": trained(LoRA.init(model, key=jax.random.key(0)), 0)}, "progress": False}
    prompts, params = [DOCUMENT[:9] * 8] * 2, [replace(each, max_tokens=24) for each in EACH[:2]]
    with LLM(model, speculate="off", **options) as llm:
        want = [result.choices for result in llm.generate(prompts, params)]
    with LLM(model, speculate=draft if draft == "lookup" else folder / draft, **options) as llm:
        llm.engine.speculator.worthwhile = lambda chances, *_, **__: [min(2, len(each)) for each in chances]
        assert [result.choices for result in llm.generate(prompts, params)] == want
