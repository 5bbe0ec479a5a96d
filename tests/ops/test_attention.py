from functools import cache, partial

import jax
import numpy as np
import pytest

from jaxinfer import ops
from jaxinfer.backends.dispatch import choose_backend
from jaxinfer.cache import codec as kv_codec
from jaxinfer.cache.pool import abstract_pool
from jaxinfer.config import CACHE_FORMATS
from jaxinfer.errors import InputError
from jaxinfer.layer_spec import PageGeometry
from jaxinfer.ops.linear import linear
from jaxinfer.ops.paged_attention import partial_attention, scheduled
from jaxinfer.quant.formats import Q8_0
from tests.ops.backends import attention_precision
from tests.ops.test_matmul import random_rows

SLOT, KV_HEADS = 1, 2
every_cache = pytest.mark.parametrize("cache_name", CACHE_FORMATS)
read_page = jax.jit(kv_codec.unpack_page, static_argnums=1)
rotate = jax.jit(kv_codec.hadamard)


@cache
def compiled(backend, window):
    return jax.jit(partial(partial_attention, slot=SLOT, window=window, backend=backend))


class Sequences:
    """Random sequences on shuffled pages of a pool whose unused memory is all NaN."""

    def __init__(self, backend, cache_name, lengths, *, group=3, dim=32, window=None, threads=None):
        self.backend = choose_backend(backend, threads if backend == "cpu" else None)
        self.format, self.lengths, self.window, self.dim = CACHE_FORMATS[cache_name], lengths, window, dim
        rng = np.random.default_rng(0)
        self.q, self.k, self.v = (
            [rng.standard_normal((n, heads, dim), np.float32) for n in lengths]
            for heads in (KV_HEADS * group, KV_HEADS, KV_HEADS)
        )
        width = self.format.pages_for(max(lengths))
        self.pages = rng.permutation(len(lengths) * width).astype(np.int32).reshape(-1, width)
        self.tails = rng.permutation(len(lengths)).astype(np.int32)
        shapes = abstract_pool(PageGeometry(KV_HEADS, dim), 2, self.format, self.pages.size, len(lengths))
        self.pool = jax.tree.map(lambda s: np.full(s.shape, np.nan if s.dtype == np.float16 else -1, s.dtype), shapes)
        self.past = np.zeros(len(lengths), np.int32)

    def step(self, counts, tokens, *, pages=None, store=True):
        """Feeds the next `counts` tokens, padded to `tokens`. Returns the results and log sums of each sequence."""

        def ragged(arrays):
            rows = np.concatenate([a[p : p + n] for a, p, n in zip(arrays, self.past, counts, strict=True)])
            return np.pad(rows, ((0, tokens - len(rows)), (0, 0), (0, 0)), constant_values=np.nan)

        starts = np.cumsum([0, *counts], dtype=np.int32)
        batch = ops.RaggedBatch(starts, self.past.copy(), self.pages if pages is None else pages, self.tails)
        new = (ragged(self.k), ragged(self.v)) if store else None
        out, log_total, self.pool = compiled(self.backend, self.window)(ragged(self.q), new, self.pool, batch)
        self.past = self.past + np.int32(counts) * store
        return [np.split(np.asarray(result), starts)[1:-1] for result in (out, log_total)]

    def finish(self, tokens, most):
        """Feeds the rest in steps of up to `tokens`, with at most `most` for a sequence."""
        results = []
        while (self.past < self.lengths).any():
            wanted = np.minimum(np.subtract(self.lengths, self.past), most)
            results.append(self.step(np.diff(np.minimum(np.cumsum([0, *wanted]), tokens)), tokens)[0])
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    def stored(self, s):
        """Sequence s as queries in later pages see it: keys and values [tokens, Hkv, D]."""
        keys, values = (x[s].astype(np.float16).astype(np.float64) for x in (self.k, self.v))
        for page in range(self.lengths[s] // 64 if self.format.quantized else 0):
            planes = [np.asarray(plane)[self.pages[s, page + 1], SLOT] for plane in jax.tree.leaves(self.pool)[:4]]
            k, v = read_page(kv_codec.PackedPage(*planes), self.format)
            skip = 0 if page else 4
            for rows, rotated in (keys, np.transpose(k, (2, 0, 1))), (values, np.swapaxes(v, 0, 1)):
                rows[page * 64 + skip : page * 64 + 64] = np.asarray(rotate(rotated))[skip:, :, : self.dim]
        return keys, values

    def expected(self, s):
        """Plain float64 attention on what the pool holds, with the query's own page exact.

        Also, per token, the size of the error if each weight were off by up to half of its page's largest.
        """
        n = self.lengths[s]
        query, key = np.arange(n)[:, None], np.arange(n)
        own = query // 64 == key // 64
        q = self.q[s].reshape(n, KV_HEADS, -1, self.dim).transpose(1, 2, 0, 3) / np.sqrt(self.dim)
        k, v = (x.swapaxes(0, 1)[:, None] for x in self.stored(s))
        exact_k, exact_v = (x[s].astype(np.float16).swapaxes(0, 1)[:, None] for x in (self.k, self.v))
        scores = np.where(own, q @ exact_k.swapaxes(2, 3), q @ k.swapaxes(2, 3))
        weights = np.exp(scores) * ((key <= query) & (query - key < (self.window or n)))
        weights /= weights.sum(-1, keepdims=True)
        out = ((weights * own) @ exact_v + (weights * ~own) @ v).transpose(2, 0, 1, 3).reshape(n, -1, self.dim)
        peaks = np.maximum.reduceat(weights * ~own, np.arange(0, n, 64), axis=-1)
        return out, np.sqrt((peaks**2).sum((0, 1, 3)) * 64 * self.dim / 12)

    def assert_right(self, results):
        bound = 3 * attention_precision(self.backend.name, self.format.name)
        for s, got in enumerate(results):
            if self.lengths[s]:
                want, from_weights = self.expected(s)
                from_scores = np.linalg.norm(want, axis=(1, 2))
                assert (np.linalg.norm(got - want, axis=(1, 2)) <= bound * np.hypot(from_scores, from_weights)).all()


@every_cache
def test_ragged_batch_is_right_and_independent_of_chunks(backend, cache_name):
    lengths = [200, 0, 64, 1, 129]
    whole = Sequences(backend, cache_name, lengths)
    results = whole.finish(160, most=160)
    whole.assert_right(results)
    for tokens, most, threads in (160, 37, 1), (5, 1 if backend == "cpu" else 3, 3):
        pieces = Sequences(backend, cache_name, lengths, threads=threads).finish(tokens, most)
        for got, want in zip(pieces, results, strict=True):
            np.testing.assert_array_equal(got, want)
    for plane in jax.tree.leaves(whole.pool):
        other_slot = np.asarray(plane)[:, 1 - SLOT]
        assert (np.isnan(other_slot) if plane.dtype == np.float16 else other_slot == -1).all()


@pytest.mark.parametrize(
    ("cache_name", "shape"),
    [
        ("f16", {"group": 1, "dim": 64, "window": 70}),
        ("q4", {"group": 7, "dim": 80, "window": 130}),
        ("q3", {"group": 6, "dim": 128}),
        ("q8", {"group": 4, "dim": 48, "window": 2}),
        ("f16", {"group": 5, "dim": 40}),
        ("q4", {"group": 4, "dim": 256}),
        ("f16", {"group": 2, "dim": 256, "window": 100}),
        ("q8", {"group": 9, "dim": 512}),
    ],
)
def test_head_shapes_and_windows(backend, cache_name, shape):
    if "mosaic" in backend and shape["dim"] > 256:
        pytest.skip("the reference takes these heads")
    sequences = Sequences(backend, cache_name, [270], **shape)
    results = sequences.finish(100, most=100)
    sequences.assert_right(results)
    np.testing.assert_array_equal(Sequences(backend, cache_name, [270], **shape).finish(100, most=23)[0], results[0])


@pytest.mark.parametrize(
    ("cache_name", "dim", "counts"), [("q4", 64, [70, 3]), ("f16", 128, [1, 1]), ("q8", 40, [2, 1])]
)
def test_rope_and_the_next_matmul_fuse_without_changing_a_bit(backend, cache_name, dim, counts):
    if backend != "cpu" and choose_backend(backend).kernels.schedule is None:
        pytest.skip("this back end fuses and schedules nothing")
    sequences, tokens = Sequences(backend, cache_name, [140, 70], group=2, dim=dim), sum(counts)
    sequences.step([63, 66], 129)
    chosen, rng = sequences.backend, np.random.default_rng(1)
    q, k, v = (rng.standard_normal((tokens, heads, dim), np.float32) for heads in (4, KV_HEADS, KV_HEADS))
    angles = tuple(rng.uniform(-1, 1, (2, tokens, dim // 2)).astype(np.float32))
    batch = ops.RaggedBatch(np.cumsum([0, *counts], dtype=np.int32), sequences.past, sequences.pages, sequences.tails)
    weight = ops.pack(random_rows(Q8_0, 24, 4 * dim)[0], "Q8_0", backend=chosen)

    def projected(q, k, pool, batch, **fused):
        out, _, pool = partial_attention(q, (k, v), pool, batch, SLOT, None, chosen, **fused)
        return linear(out.reshape(tokens, -1) if len(out.shape) == 3 else out, (weight,), 0, tokens, chosen), pool

    @jax.jit
    def both(pool, batch):
        apart = projected(*(chosen.kernels.rope(x, *angles, batch.count) for x in (q, k)), pool, batch)
        return apart, projected(
            q, k, pool, scheduled(batch, tokens, 2, pool, None, chosen), angles=angles, feeds=weight
        )

    apart, fused = both(sequences.pool, batch)
    assert np.isfinite(apart[0]).all()
    jax.tree.map(np.testing.assert_array_equal, fused, apart)


@pytest.mark.parametrize("cache_name", ["f16", "q4"])
def test_decode_over_many_splits_equals_prefill(backend, cache_name):
    sequences = Sequences(backend, cache_name, [2180], group=1, dim=16)
    (prefill,) = sequences.finish(545, most=545)
    sequences.assert_right([prefill])
    sequences.past[:] = 2177  # as when a draft is taken back within its page
    np.testing.assert_array_equal(sequences.finish(1, most=1)[0], prefill[2177:])


@pytest.mark.parametrize("cache_name", ["f16", "q4"])
def test_partial_results_over_two_tables_merge(backend, cache_name):
    sequences = Sequences(backend, cache_name, [230])
    sequences.step([200], 200)
    is_old = np.arange(sequences.pages.shape[1]) < sequences.format.pages_for(128)
    (none,), (nothing,) = sequences.step([30], 200, pages=np.full_like(sequences.pages, -1), store=False)
    assert (none == 0).all() and (nothing == -np.inf).all()
    (old,), (old_log,) = sequences.step([30], 200, pages=np.where(is_old, sequences.pages, -1), store=False)
    (new,), (new_log,) = sequences.step([30], 200, pages=np.where(is_old, -1, sequences.pages))
    share = (1 / (1 + np.exp(new_log - old_log)))[..., None]
    want = sequences.expected(0)[0][200:]
    error = np.linalg.norm(share * old + (1 - share) * new - want) / np.linalg.norm(want)
    assert error < 3 * attention_precision(backend, cache_name)


@pytest.mark.parametrize("cache_name", ["q8", "q3"])
def test_codec_is_unbiased_and_beats_plain_rounding_despite_a_key_bias_and_huge_sinks(backend, cache_name):
    sequences = Sequences(backend, cache_name, [200, 0, 64, 1, 129], dim=32)
    plain = sequences.k[0][:192].swapaxes(0, 2).reshape(-1, 64).copy(), sequences.v[0][:192]
    bias = np.isin(np.arange(32), [3, 20]) * 500
    sequences.k[0] += bias
    sequences.k[0][:4] *= -20
    sequences.finish(160, most=160)
    sides = zip(sequences.stored(0), (sequences.k[0], sequences.v[0]), (bias, 0), plain, strict=True)
    for (got, given, offset, rows), bits in zip(
        sides, (sequences.format.key_bits, sequences.format.value_bits), strict=True
    ):
        got, given = got[4:192] - offset, given[4:192].astype(np.float16).astype(np.float64) - offset
        rounding_error = np.sqrt(np.mean((np.ptp(rows, axis=-1) / (2**bits - 1)) ** 2) / 12)  # with no bias or sinks
        assert np.sqrt(np.mean((got - given) ** 2)) < rounding_error * {8: 1.05, 4: 0.97, 2: 0.9}[bits]
        assert (got * given).sum() / (given * given).sum() == pytest.approx(1, abs=0.02 if bits == 2 else 0.003)


def test_a_key_bias_leaves_q4_attention_about_as_close_to_f16(backend):
    def error(bias):
        results = []
        for cache_name in "q4", "f16":
            sequences = Sequences(backend, cache_name, [200, 0, 64, 1, 129])
            sequences.k[0] += np.isin(np.arange(32), [3, 20, 21]) * bias
            results.append(sequences.finish(160, most=160)[0][64:])
        return np.linalg.norm(results[0] - results[1]) / np.linalg.norm(results[1])

    assert error(500) < 1.2 * error(0) < 0.2


@pytest.mark.parametrize(("cache_name", "most"), [("f16", 180_224), ("q8", 95_744), ("q4", 50_688), ("q3", 38_500)])
def test_a_nanbeige_token_takes_the_stated_bytes_and_no_more_than_in_llama_cpp(cache_name, most):
    geometry, slots = PageGeometry(8, 128), 44  # Nanbeige's
    format = CACHE_FORMATS[cache_name]
    planes = jax.tree.leaves(abstract_pool(geometry, slots, format, pages=1, tails=0))
    assert (
        sum(plane.size * plane.dtype.itemsize for plane in planes) / 64
        == slots * format.slot_bytes(geometry) / 64
        <= most
    )


def test_values_beyond_f16_stay_finite(backend):
    sequences = Sequences(backend, "q4", [200, 0, 64, 1, 129])
    sequences.k[0][10] = sequences.v[0][70] = 1e9
    sequences.k[4][:] = sequences.v[4][:] = 0
    assert all(np.isfinite(result).all() for result in sequences.finish(160, most=160))


def test_wrong_shapes_are_named():
    sequences = Sequences("xla", "f16", [4])
    batch = ops.RaggedBatch(np.int32([0, 4]), sequences.past, sequences.pages, sequences.tails)
    q, k = sequences.q[0], sequences.k[0]
    with pytest.raises(InputError, match="multiple of 2 heads"):
        ops.attention(q[:, :3], k, k, sequences.pool, batch)
    with pytest.raises(InputError, match=r"not \(4, 2, 32\)"):
        ops.attention(q, k, k[:3], sequences.pool, batch)
