import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxinfer.backends.dispatch import Backend
from jaxinfer.cpu import library
from jaxinfer.errors import InputError, UnsupportedError
from jaxinfer.grammar.choice import ChoiceSampler
from jaxinfer.grammar.constraints import Constraints
from jaxinfer.sampling.batch import SamplingPacker
from jaxinfer.sampling.filters import top_places_by_counting
from jaxinfer.sampling.reference import uniform_at
from jaxinfer.sampling.sampler import sample, sample_step, start_state, token_logprobs
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.tokenizer import Tokenizer
from tests.sampling.rules import distribution, softmax

VOCAB = 4203  # past the size at which candidates are found block by block, and no multiple of a vector
ROWS = 32
PACKER = SamplingPacker(VOCAB, context=64)
FREE = Constraints(Tokenizer(None, "none"), VOCAB)
OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.7}
RULES = {
    "defaults": {},
    "greedy": {"temperature": 0},
    "unfiltered": OFF,
    "hot": OFF | {"temperature": 2.5},
    "top-k": OFF | {"top_k": 5},
    "wide top-k": OFF | {"top_k": 300, "temperature": 2.0},
    "top-p": OFF | {"top_p": 0.7},
    "wide top-p": OFF | {"top_p": 0.8, "top_k": 1000, "temperature": 2.0},
    "min-p": OFF | {"min_p": 0.1},
    "wide min-p": OFF | {"min_p": 0.02, "temperature": 3.0},
    "typical": OFF | {"typical_p": 0.4},
    "tail-free": OFF | {"tail_free_z": 0.9},
    "all filters": {"top_k": 60, "tail_free_z": 0.99, "typical_p": 0.8, "top_p": 0.9, "temperature": 1.5},
    "temperature last": {"temperature": 3.0, "temperature_last": True},
    "wide temperature last": {"temperature": 3.0, "temperature_last": True, "top_k": 0, "min_p": 0.001},
    "mirostat 1": {"mirostat": 1, "mirostat_tau": 2.5},
    "wide mirostat 1": {"mirostat": 1, "temperature": 1.5},
    "mirostat 2": {"mirostat": 2, "mirostat_tau": 3},
    "penalties": PENALTIES,
    "penalty window": PENALTIES | {"penalty_window": 5},
    "reward": {"repetition_penalty": 0.8, "frequency_penalty": -0.3},
    "bias": {"logit_bias": {3: 12, VOCAB - 1: 11, 0: -np.inf}},
}


@pytest.fixture(params=["cpu", "xla"])
def backend(request):
    if request.param == "cpu" and not library.load():
        pytest.skip(library.missing_reason())
    return Backend(request.param, threads=2)


def random_logits(seed, rows=ROWS):
    return (np.random.default_rng(seed).standard_normal((rows, VOCAB)) * 2.5).astype(np.float32)


def sampler(settings, seed=0, prompt=(1, 2), generated=(), choice=0):
    made = ChoiceSampler(SamplingParams(seed=seed, **settings).resolved(), choice, list(prompt), FREE)
    for token in generated:
        made.accept(token, made.mu)
    return made


def with_history(settings, seed, logits):
    """The likeliest tokens have been seen, some of them twice, so that penalties matter."""
    best = np.argsort(-logits)[:6].tolist()
    return sampler(settings, seed, prompt=[best[0], best[2], best[4]], generated=[best[i] for i in (1, 2, 1, 5)])


def run(backend, logits, samplers, **options):
    batch = PACKER.pack(samplers, len(logits), **options)
    return jax.device_get(sample_step(logits, batch, start_state(batch), backend=backend)[0])


def assert_drawn_from(probabilities, token, drawing):
    """The token's stretch of the cumulative distribution holds the draw's random number."""
    position = len(drawing.prompt_ids) + len(drawing.generated)
    point = float(uniform_at(*drawing.key[:, None], np.array([position]))[0])
    assert probabilities[token] > 0
    assert probabilities[:token].sum() - 1e-5 <= point <= probabilities[: token + 1].sum() + 1e-5


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_matches_numpy(backend, rule):
    logits = random_logits(1)
    samplers = [with_history(RULES[rule], seed, row) for seed, row in enumerate(logits)]
    out = run(backend, logits, samplers)
    assert not out.failed.any()
    for row, drawing, token in zip(logits, samplers, out.tokens, strict=True):
        assert_drawn_from(distribution(row, drawing.params, drawing.prompt_ids, drawing.generated), token, drawing)


@pytest.mark.parametrize("varied", ["seed", "choice", "position"])
def test_frequencies_match_the_distribution(backend, varied):
    logits = np.repeat(random_logits(2, 1), ROWS, axis=0)
    settings = {"temperature": 2.0, "top_k": 12}
    samplers = [
        sampler(settings, prompt=[0] * i) if varied == "position" else sampler(settings, **{varied: i})
        for i in range(40 * ROWS)
    ]
    tokens = np.concatenate([run(backend, logits, samplers[i : i + ROWS]).tokens for i in range(0, 40 * ROWS, ROWS)])
    expected = distribution(logits[0], samplers[0].params) * len(tokens)
    counts = np.bincount(tokens, minlength=VOCAB)
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3
    repeats = (tokens[1:] == tokens[:-1]).sum()
    assert stats.binomtest(repeats, len(tokens) - 1, ((expected / len(tokens)) ** 2).sum()).pvalue > 1e-3


def test_a_row_has_the_same_bits_alone_and_in_any_batch(backend):
    logits = random_logits(3)
    logits[len(RULES) :] = np.nan  # idle rows hold anything
    samplers = [with_history(rule | {"logprobs": 3}, 5, logits[i]) for i, rule in enumerate(RULES.values())]
    together = run(backend, logits, samplers)
    assert not together.failed.any()
    order = np.random.default_rng(0).permutation(ROWS)
    shuffled = run(backend, logits[order], [samplers[i] if i < len(samplers) else None for i in order])
    for field, other in zip(together, shuffled, strict=True):
        assert field[order].tobytes() == other.tobytes()
    for row, drawing in enumerate(samplers):
        for field, alone in zip(together, run(backend, logits[row : row + 1], [drawing]), strict=True):
            assert field[row].tobytes() == alone[0].tobytes()


def test_carried_state_equals_state_rebuilt_on_the_host(backend):
    logits = random_logits(4)
    rules = [RULES[name] for name in ("penalties", "penalty window", "mirostat 1", "mirostat 2")]
    samplers = [with_history(rule, 1, logits[i]) for i, rule in enumerate(rules)]
    batch = PACKER.pack(samplers, ROWS)
    state = start_state(batch)
    for _ in range(8):
        carried, state = jax.device_get(sample_step(logits, batch, state, backend=backend))
        rebuilt = run(backend, logits, samplers)
        assert (carried.tokens.tobytes(), carried.mu.tobytes()) == (rebuilt.tokens.tobytes(), rebuilt.mu.tobytes())
        for row, drawing, token, mu in zip(logits, samplers, carried.tokens, carried.mu, strict=False):
            params = drawing.params
            expected = distribution(row, params, drawing.prompt_ids, drawing.generated, mu=drawing.mu)
            assert_drawn_from(expected, token, drawing)
            if params.mirostat:
                error = -np.log2(expected[token]) - params.mirostat_tau
                assert mu == pytest.approx(drawing.mu - params.mirostat_eta * error, abs=1e-4)
            drawing.accept(token, mu)


def test_a_draft_is_verified_with_the_draws_of_plain_decoding(backend):
    logits = np.repeat(random_logits(5, 1), ROWS, axis=0)
    plain, drafted = (with_history(PENALTIES, 2, logits[0]) for _ in range(2))
    for _ in range(6):
        plain.accept(run(backend, logits, [plain]).tokens[0])
    tokens = plain.generated[-6:]
    verified = run(backend, logits, [drafted] * 6, drafts=[tokens[:i] for i in range(6)])
    assert verified.tokens[:6].tolist() == tokens
    assert drafted.can_speculate and not sampler(RULES["mirostat 2"]).can_speculate


@pytest.mark.parametrize("share", [0.001, 0.5])
def test_masks_apply_before_the_filters(backend, share):
    logits, samplers = random_logits(6), [sampler(rule) for rule in RULES.values()]
    allowed = np.random.default_rng(1).random(VOCAB) < share
    for drawing in samplers:
        drawing.mask = lambda _: np.packbits(np.pad(allowed, (0, -VOCAB % 32)), bitorder="little").view(np.uint32)
    for row, drawing, token in zip(logits, samplers, run(backend, logits, samplers).tokens, strict=False):
        assert_drawn_from(distribution(row, drawing.params, drawing.prompt_ids, allowed=allowed), token, drawing)


@pytest.mark.parametrize("fault", ["nan", "last nan", "forbidden nan", "infinity", "nothing possible"])
def test_bad_logits_fail_their_own_row(backend, fault):
    logits = random_logits(7)
    extra = {"min_tokens": 9, "stop_token_ids": [70]} if fault == "forbidden nan" else {}
    samplers = [sampler(rule | extra) for rule in RULES.values()]
    clean = run(backend, logits, samplers)
    for parity in (0, 1):
        broken, bad = logits.copy(), (np.arange(ROWS) % 2 == parity) & (np.arange(ROWS) < len(RULES))
        place = {"last nan": -1, "nothing possible": slice(None)}.get(fault, 70)
        broken[bad, place] = {"infinity": np.inf, "nothing possible": -np.inf}.get(fault, np.nan)
        out = run(backend, broken, samplers)
        np.testing.assert_array_equal(out.failed, bad)
        np.testing.assert_array_equal(out.tokens, np.where(bad, 0, clean.tokens))


def test_greedy_takes_the_lowest_id_of_a_tie(backend):
    logits = np.zeros((ROWS, VOCAB), np.float32)
    logits[0, [4000, 77, 78]] = 1
    assert run(backend, logits, [sampler(RULES["greedy"])] * 2).tokens[:2].tolist() == [77, 0]


def test_a_peak_of_exactly_zero_passes_the_strictest_filter():
    assert sample(np.float32([[-1, 0, -2, -3]]), SamplingParams(seed=0, min_p=1, top_k=0), 0).tolist() == [1]


def test_logprobs_are_the_models_own(backend):
    logits = random_logits(8)
    out = run(backend, logits, [with_history(PENALTIES | {"logprobs": 2}, 0, row) for row in logits])
    expected = np.log([softmax(row.astype(np.float64)) for row in logits])
    np.testing.assert_array_equal(out.top_tokens, np.argsort(-logits)[:, :20])
    np.testing.assert_allclose(out.top_logprobs, np.take_along_axis(expected, out.top_tokens, 1), atol=2e-6)
    np.testing.assert_allclose(out.logprob, expected[np.arange(ROWS), out.tokens], atol=2e-6)
    scored = token_logprobs(logits, out.tokens, 5, backend=backend)
    for field, other in zip((out.logprob, out.top_tokens, out.top_logprobs), scored, strict=True):
        np.testing.assert_array_equal(field[:5], other[:5])


def test_a_vocabulary_smaller_than_the_candidates(backend):
    logits = random_logits(9)[:, :11]
    samplers = [sampler(rule) for name, rule in RULES.items() if name != "bias"]
    batch = SamplingPacker(11, 8).pack(samplers, ROWS)
    out, _ = sample_step(logits, batch, start_state(batch), backend=backend)
    for row, drawing, token in zip(logits, samplers, np.asarray(out.tokens), strict=False):
        assert_drawn_from(distribution(row, drawing.params, drawing.prompt_ids), token, drawing)


def test_the_accelerator_form_lowers_without_a_sort():
    batch = PACKER.abstract(16)
    traced = sample_step.trace(
        jax.ShapeDtypeStruct((16, VOCAB), jnp.float32),
        batch,
        jax.eval_shape(start_state, batch),
        backend=Backend("xla"),
    )
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.sort" not in text and "jaxinfer_draw" not in text
        assert ("chlo.top_k" in text) == (platform == "tpu")  # a GPU would sort for it


@pytest.mark.parametrize(("size", "count"), [(128, 128), (1029, 128), (1301, 20)])
def test_the_gpus_way_to_the_largest_orders_them_as_a_stable_sort_does(size, count):
    keys = np.random.default_rng(size).integers(-(2**31), 2**31, (4, size)).astype(np.int32)
    keys[1] %= 40  # ties
    keys[2] = -(2**31)  # equal to the padding
    keys[3].sort()  # all the largest lie in the last groups
    found = jax.jit(top_places_by_counting, static_argnums=1)(keys, count)
    np.testing.assert_array_equal(found, np.argsort(-keys.astype(np.int64), kind="stable")[:, :count])


@pytest.mark.parametrize("rule", ["greedy", "defaults"])
def test_the_short_ways_agree_with_the_long_one_on_ties_and_bad_logits(rule):
    logits = np.round(random_logits(11))
    logits[0, 70], logits[1, -1], logits[2], logits[3] = np.nan, np.inf, -np.inf, np.minimum(logits[3], 0)
    samplers = [sampler(RULES[rule], seed) for seed in range(ROWS - 1)]
    short, long = (run(Backend("xla", threads=2), logits, [*samplers, last]) for last in (None, sampler(PENALTIES)))
    assert short.failed.nonzero()[0].tolist() == [0, 1, 2]
    for field, other in zip(short, long, strict=True):
        assert field[:-1].tobytes() == other[:-1].tobytes()


def test_sample_in_a_scan_draws_what_the_engine_does():
    logits, params = random_logits(10, 2), [SamplingParams(seed=3, **PENALTIES), SamplingParams(temperature=0)]

    def step(tokens, position):
        drawn = sample(logits, params, position, tokens, prompt_lengths=2)
        return tokens.at[:, position].set(drawn), None

    start = jnp.zeros((2, 10), jnp.int32).at[:, :2].set(jnp.array([1, 2]))
    scanned = jax.lax.scan(step, start, jnp.arange(2, 10))[0]
    samplers = [sampler(PENALTIES, 3), sampler(RULES["greedy"])]
    for _ in range(8):
        for drawing, token in zip(samplers, run(None, logits, samplers).tokens, strict=True):
            drawing.accept(token)
    assert scanned[:, 2:].tolist() == [drawing.generated for drawing in samplers]
    assert sample(np.full((1, 5), np.nan), params[1], 0).tolist() == [-1]


@pytest.mark.parametrize(
    ("settings", "error", "remedy"),
    [
        ({}, InputError, "seed"),
        ({"seed": 0, "repetition_penalty": 2}, InputError, "tokens="),
        ({"seed": 0, "mirostat": 2}, UnsupportedError, "mirostat; use LLM"),
    ],
)
def test_sample_refuses_what_it_cannot_follow(settings, error, remedy):
    with pytest.raises(error, match=remedy):
        sample(np.zeros((1, 5)), SamplingParams(**settings), 0)
