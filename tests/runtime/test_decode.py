from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinfer
from jaxinfer import InputError, SamplingParams
from jaxinfer.runtime.programs import DECODE
from tests.engine.checks import scheduling

SEEDED = SamplingParams(seed=4, max_tokens=20, ignore_eos=True)
PROMPTS = np.random.default_rng(0).integers(0, 256, (2, 55))


@pytest.fixture(scope="module")
def model(tiny_folder):
    return jaxinfer.load_model(tiny_folder)


def test_a_users_own_scan_gives_generates_tokens(model, tiny_llm):
    @jax.jit
    def run(model, prompts, cache):
        def step(carry, _):
            logits, cache = carry
            tokens = jaxinfer.sample(logits, SEEDED, cache.lengths)
            logits, cache = model(tokens[:, None], cache)
            return (logits[:, 0], cache), tokens

        logits, cache = model(prompts, cache)
        return jax.lax.scan(step, (logits[:, -1], cache), length=20)[1].T

    tokens = run(model, PROMPTS, model.init_cache(2, 128))
    assert tokens.tolist() == [result.tokens for result in tiny_llm.generate(PROMPTS, SEEDED)]


def test_decode_gives_generates_tokens_and_stops_rows(model, tiny_llm):
    prompts, penalized = [PROMPTS[0], PROMPTS[1, :9]], replace(SEEDED, repetition_penalty=1.3, presence_penalty=0.5)
    free, _ = tiny_llm.generate(prompts, SEEDED)
    params = [replace(SEEDED, stop_token_ids=[free.tokens[11]]), penalized]
    expected = [result.tokens for result in tiny_llm.generate(prompts, params)]
    run = jax.jit(partial(jaxinfer.decode, params=params, steps=22))
    tokens, cache = run(model, PROMPTS, model.init_cache(2, 128), lengths=jnp.array([55, 9]))
    assert tokens.tolist() == [row + [-1] * (22 - len(row)) for row in expected]
    assert cache.lengths.tolist() == [55 + len(expected[0]) - 1, 9 + 19]

    tokens, cache = run(
        model, PROMPTS, model.init_cache(2, 128).replace(lengths=jnp.array([0, 70])), lengths=jnp.array([55, 55])
    )
    assert cache.overflowed.tolist() == [False, True] and (tokens[1] >= 0).sum() == 4


def test_decode_computes_no_logits_for_the_rest_of_the_prompt(model):
    run = partial(jaxinfer.decode, params=SEEDED)
    program = jax.jit(run).lower(model, PROMPTS, model.init_cache(2, 128)).as_text()
    vocab = model.config.vocab_size
    assert f"<2x{vocab}xf32>" in program and f"<{PROMPTS.size}x{vocab}xf32>" not in program


def test_decode_names_what_it_lacks(model):
    with pytest.raises(InputError, match="steps="):
        jaxinfer.decode(model, PROMPTS, model.init_cache(2, 64), SamplingParams(seed=0))


def test_an_accelerators_programs_give_the_same_tokens(tiny_llm, monkeypatch):
    """It has a small batch beside the large one."""
    programs, params = tiny_llm.engine.runner.programs, [SEEDED, replace(SEEDED, max_tokens=7, logprobs=1)]
    expected = [result.choices for result in tiny_llm.generate(PROMPTS, params)]
    with monkeypatch.context() as patch, scheduling(tiny_llm):
        for name, value in {"row_counts": [8, 32], "lengths": [8, 32, 512]}.items():
            patch.setattr(programs, name, value)
        patch.setattr(programs, "_compiled", {})
        patch.setattr("jaxinfer.engine.core.DISPATCH_SECONDS", 1e6)
        assert [result.choices for result in tiny_llm.generate(PROMPTS, params)] == expected
        assert (DECODE, 8) in programs._compiled
