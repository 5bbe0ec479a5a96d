"""The families with recurrent state, windows and shared caches through `LLM`, against transformers' logits."""

import contextlib
import os
import shutil

import jax
import numpy as np
import pytest
from jax.nn import log_softmax

from jaxinfer import LLM, ModelError, SamplingParams, UnsupportedError, load_model
from jaxinfer.engine.reading.labels import Classifying
from jaxinfer.tools.doctor import portability
from jaxinfer.tools.quality.measure import measure_quality
from tests.engine.checks import scheduling
from tests.models.test_families import DATA, MIXTURES
from tests.ops.backends import needs_kernels, slow

with contextlib.suppress(RuntimeError):  # JAX is running already
    jax.config.update("jax_num_cpu_devices", max(2, jax.config.jax_num_cpu_devices))

pytestmark = needs_kernels
PLACEMENTS = {
    "resident": {},
    "host layers": {"device_layers": 1},
    "host pages": {"kv_placement": "host", "kv_cache": "f16"},
    "host experts": {"expert_placement": "host"},
    "two devices": {"devices": 2},
}
QUICK = [("qwen35", "host layers"), ("gemma4", "resident")]
RECURRENT = ("qwen35", "lfm2")
UNSPLIT = (*RECURRENT, "qwen35moe", "granitemoe", "gemma4moe")  # recurrent, or with one key head


def cases():
    for name in (*RECURRENT, "gemma3", "gemma4", "mistral3", *MIXTURES):
        for placement in PLACEMENTS:
            if {"two devices": name not in UNSPLIT, "host experts": name in MIXTURES}.get(placement, True):
                yield pytest.param(name, placement, marks=() if (name, placement) in QUICK else slow)


def logprobs(llm, tokens):
    return np.array(llm.score([(tokens[:1], tokens[1:])])[0].token_logprobs)


def chosen(logits, tokens):
    return np.asarray(log_softmax(logits))[np.arange(len(tokens) - 1), tokens[1:]]


@pytest.mark.parametrize(("name", "placement"), list(cases()))
def test_every_placement_matches_transformers_in_prefill_and_decode(name, placement):
    golden = np.load(DATA / f"{name}.npz")
    tokens = golden["tokens"].tolist()
    with LLM(DATA / name, context=256, max_batch=1, progress=False, **PLACEMENTS[placement]) as llm:
        whole = logprobs(llm, tokens)
        (result,) = llm.generate([tokens[:120]], SamplingParams(max_tokens=12, seed=0, logprobs=0, ignore_eos=True))
        rescored = logprobs(llm, tokens[:120] + result.tokens)[-12:]
    assert np.median(abs(whole - chosen(golden["folder_logits"], tokens))) < 2e-3
    np.testing.assert_allclose([entry.logprob for entry in result.choices[0].logprobs], rescored, atol=5e-3)


@slow
@pytest.mark.parametrize("options", [{}, {"device_layers": 2}])
def test_layers_that_share_a_quantized_cache_give_the_same_bits_in_any_chunks(options):
    tokens = np.load(DATA / "gemma4.npz")["tokens"].tolist()
    with LLM(DATA / "gemma4.gguf", kv_cache="q4", context=256, max_batch=1, progress=False, **options) as llm:
        found = []
        for chunk in (150, 37, 1):
            with scheduling(llm, chunk=chunk):
                found.append(logprobs(llm, tokens))
    np.testing.assert_array_equal(found[1], found[0])
    np.testing.assert_array_equal(found[2], found[0])


def classified(llm, prompts):
    tasks = [Classifying(prompt, {"a": [9], "b": [4, 5, 6], "c": [7, 8]}) for prompt in prompts]
    list(llm.engine.run(tasks))
    return [task.result for task in tasks]


@slow
@pytest.mark.parametrize("kv_cache", ["f16", "q4"])
def test_prompts_skip_the_layers_that_store_nothing_and_get_the_same_bits(kv_cache):
    tokens = np.load(DATA / "gemma4.npz")["tokens"].tolist()
    prompts = [tokens[:length] for length in (63, 64, 65, 128, 129)]  # the step is split at page edges
    params = SamplingParams(max_tokens=3, seed=0, logprobs=2, ignore_eos=True)
    with LLM(DATA / "gemma4.gguf", kv_cache=kv_cache, max_batch=8, prefix_cache=False, progress=False) as llm:
        programs = llm.engine.runner.programs
        assert programs.skips_layers
        skipping = [result.choices for result in llm.generate(prompts, params)]
        pairs = [(prompt, tokens[:length]) for prompt in prompts for length in (1, 4)]  # scored across page edges
        scores, labels = llm.score(pairs), classified(llm, prompts)
        stored, store = [], llm.engine.runner._store_then_finish
        llm.engine.runner._store_then_finish = lambda *step: (stored.extend(step[1]), store(*step))[1]
        llm.score([(tokens[:100], tokens[:4])])
        assert stored == [99]
        programs.skips_layers = False
        assert (scores, labels) == (llm.score(pairs), classified(llm, prompts))
        assert skipping == [result.choices for result in llm.generate(prompts, params)]


@slow
@pytest.mark.parametrize("name", RECURRENT)
def test_the_functional_layer_gives_a_padded_row_the_bits_that_it_has_alone(name):
    model, tokens = load_model(DATA / f"{name}.gguf"), np.load(DATA / f"{name}.npz")["tokens"][:40]
    alone, _ = model(tokens[None], model.init_cache(1, 80))
    _, cache = model(np.stack([tokens[:20], tokens[20:]]), model.init_cache(2, 80), [7, 20])
    rest, _ = model(np.stack([tokens[7:27], tokens[:20]]), cache, [20, 0])
    np.testing.assert_array_equal(rest[0], alone[0, 7:27])


@slow
def test_per_layer_embeddings_stay_in_the_file_and_are_quantized_like_the_rest(tmp_path):
    folder, tokens = shutil.copytree(DATA / "gemma4", tmp_path / "m"), np.load(DATA / "gemma4.npz")["tokens"]
    model, weights = load_model(folder, quantize="q8_0"), folder / "model.safetensors"
    want = chosen(model(tokens[None], model.init_cache(1, 150))[0][0], tokens)
    with LLM(folder, quantize="q8_0", max_batch=1, progress=False) as llm:
        assert llm.engine.runner.model.per_layer_token_embd is None and llm.plan.left_in_file == 320 * 6 * 34
        os.link(weights, tmp_path / "old")
        weights.unlink()
        np.testing.assert_allclose(logprobs(llm, tokens.tolist()), want, atol=1e-5)
        with open(tmp_path / "old", "ab") as old:
            old.write(b"\0")
        with pytest.raises(ModelError, match="was written to"):
            logprobs(llm, tokens[::-1].tolist())


@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers_are_not_split_over_devices(name):
    with pytest.raises(UnsupportedError, match=f"{name} has recurrent layers.*replicas"):
        LLM(DATA / name, devices=2)


def test_the_doctor_refuses_to_record_layers_that_depend_on_one_another(tmp_path):
    with pytest.raises(UnsupportedError, match="per-layer embeddings or shared caches"):
        portability.save(str(DATA / "gemma4"), tmp_path / "recording")


@slow
@pytest.mark.parametrize("name", [*RECURRENT, "gemma3", "mistral3"])
def test_the_doctor_records_the_others(name, tmp_path):
    assert portability.save(str(DATA / name), tmp_path / "recording", backend="xla")["ok"]
    assert portability.compare(None, tmp_path / "recording", backend="cpu")["ok"]


@slow
def test_the_quality_report_counts_only_the_cache_that_grows(tmp_path):
    (tmp_path / "text").write_text("A short text. " * 8)
    report = measure_quality(str(DATA / "gemma4"), tmp_path / "text", kv_caches=["f16"], tokens=16, progress=False)
    assert report["settings"][0]["bytes_per_token"] == 2 * 2 * 64 * 2  # one global layer's keys and values, in f16
