"""The two-tier runner against the single-tier one, with a JAX CPU device as each tier."""

import contextlib
import gc
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxinfer.backends.dispatch import choose_backend
from jaxinfer.backends.storage import default_device
from jaxinfer.cache.pool import Unit
from jaxinfer.config import CACHE_FORMATS
from jaxinfer.loaders.assemble import assemble
from jaxinfer.loaders.open import open_checkpoint
from jaxinfer.planner.memory_plan import Sizes
from jaxinfer.runtime.offload import pages as offload_pages
from jaxinfer.runtime.offload.runner import OffloadRunner
from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.runner import Runner
from jaxinfer.scheduling.scheduler import Scheduler
from jaxinfer.scheduling.sequences import PageStore, Sequence
from tests.models.mixed_model import mixed_checkpoint
from tests.tiny_models import GOLDEN, write_folder

with contextlib.suppress(RuntimeError):  # JAX is running already
    jax.config.update("jax_num_cpu_devices", max(2, jax.config.jax_num_cpu_devices))

TEXTS = np.random.default_rng(0).integers(0, 256, (2, 460)).tolist()
TEXTS.append(TEXTS[0][:200] + TEXTS[1][200:])  # shares three pages with the first
PROMPT = 440  # the rest is decoded, across the page edge at 448
ROUNDING = {"f16": 1e-4, "q8": 1e-3, "q4": 1e-2}  # a last bit can change a stored code
SPILL = {"device_pages": 4, "host_pages": 5}
ON_HOST = {"device_pages": 10, "host_pages": 27, "pages_stay_on_host": True}


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(offload_pages, "STREAM_PAGES", 3)


def sizes_for(kv_cache, **changes):
    format = CACHE_FORMATS[kv_cache]
    return replace(Sizes(format, 3, 100, 8, format.pages_for(512), device_pages=27, idle_pages=27), **changes)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Quantized weights make the CPU kernels round activations to 8 bits, which would hide small faults."""
    folder = write_folder(tmp_path_factory.mktemp("offload"), "nanbeige", dtype=np.float32)
    windowed = write_folder(tmp_path_factory.mktemp("windowed"), "nanbeige", dtype=np.float32, sliding_window=300)
    return SimpleNamespace(
        floats=open_checkpoint(folder),
        windowed=open_checkpoint(windowed),
        mixed=mixed_checkpoint(tmp_path_factory.mktemp("mixed"), "CB")[0],
        packed=open_checkpoint(GOLDEN / "nanbeige-q4_k_m.gguf"),
    )


def two_tiers(checkpoint, kv_cache, **changes):
    plan = SimpleNamespace(sizes=sizes_for(kv_cache, **changes))
    return OffloadRunner(checkpoint, choose_backend(threads=1), plan, progress=False)


def run(runner, texts, prompt=PROMPT, after_step=lambda spans: None):
    """The logits [texts, tokens, V] that each text gets from its prompt's last token on, with its own tokens forced."""
    sizes = runner.sizes
    store = PageStore(sizes.format, sizes.pages, sizes.batch_pages, sizes.idle_pages, sharing=True)
    scheduler, logits = Scheduler(store, sizes.rows, sizes.chunk), [[] for _ in texts]
    index_of = {Sequence(text[:prompt], limit=len(text)): index for index, text in enumerate(texts)}
    for sequence in index_of:
        scheduler.add(sequence)
    while len(scheduler):
        spans, row = scheduler.schedule(), 0
        hidden = runner.forward(spans)
        for span in spans:
            sequence, row = span.sequence, row + len(span.tokens)
            scheduler.advance(sequence, span.end)
            if span.samples:
                logits[index_of[sequence]].append(next(runner.logits(hidden, range(row - 1, row)))[0])
                sequence.tokens.append(texts[index_of[sequence]][span.end])
                if len(sequence.tokens) == sequence.limit:
                    scheduler.remove(sequence)
        after_step(spans)
    return np.array(logits)


@cache
def one_tier(checkpoint, kv_cache):
    backend = choose_backend(threads=1)
    model = assemble(checkpoint, backend, progress=False)
    return run(Runner(Programs(model, sizes_for(kv_cache), default_device(backend)), model), TEXTS)


def error(got, want):
    return np.sqrt(np.mean((got - want) ** 2) / np.mean(want**2))


def test_the_tiers_are_different_devices(models):
    if jax.local_device_count("cpu") < 2 and jax.default_backend() == "cpu":
        pytest.skip("JAX was started with one device before these tests were collected")
    runner = two_tiers(models.floats, "q4", host_layers=1, host_embedding=True, **SPILL)
    hosted = {
        device for leaf in jax.tree.leaves((runner.split.layers, runner.split.embedding)) for device in leaf.devices()
    }
    resident = {device for leaf in jax.tree.leaves((runner.model, runner.state)) for device in leaf.devices()}
    assert hosted == {runner.bus.host} != resident == {runner.bus.device}


@pytest.mark.parametrize(
    ("model", "kv_cache", "placement"),
    [
        ("floats", "f16", SPILL),
        ("floats", "q4", SPILL),
        ("floats", "q4", ON_HOST),
        ("windowed", "q8", SPILL),
        ("mixed", "f16", SPILL),
    ],
)
def test_host_pages_match_within_rounding(models, model, kv_cache, placement):
    runner = two_tiers(getattr(models, model), kv_cache, **placement)
    got = run(runner, TEXTS)
    assert (runner.pages.host_frame >= 0).sum() >= 4
    assert error(got, one_tier(getattr(models, model), kv_cache)) < ROUNDING[kv_cache]


def test_those_bounds_would_notice_one_lost_page(models):
    runner = two_tiers(models.floats, "q4", **SPILL)

    def lose_a_page(spans):
        runner.pages.host.pools[0].value_ranges[2] = 0

    got = run(runner, TEXTS[:1], after_step=lose_a_page)
    assert error(got, one_tier(models.floats, "q4")[:1]) > 3 * ROUNDING["q4"]


@pytest.mark.parametrize("weights", [{"host_embedding": True}, {"host_layers": 2}, {"host_layers": 3}])
def test_with_the_same_kernels_host_weights_change_no_bit(models, weights):
    np.testing.assert_array_equal(run(two_tiers(models.packed, "q4", **weights), TEXTS), one_tier(models.packed, "q4"))


def test_weights_can_be_placed_by_role(models, monkeypatch):
    hosted = {name for name in models.packed.tensors if ".ffn_" in name}
    monkeypatch.setattr("jaxinfer.runtime.offload.runner.host_tensors", lambda *_: hosted)
    runner = two_tiers(models.packed, "q4", host_layers=1)
    assert runner.model.block.attn_q.layers == 3 and not hasattr(runner.model.block, "ffn_up")
    np.testing.assert_array_equal(run(runner, TEXTS), one_tier(models.packed, "q4"))


def test_sequences_that_fit_alone_wait_and_are_never_spilled(models):
    runner = two_tiers(models.floats, "q4", device_pages=17, host_pages=5)
    np.testing.assert_array_equal(run(runner, TEXTS), one_tier(models.floats, "q4"))
    assert (runner.pages.host_frame < 0).all()


@pytest.mark.parametrize("placement", [SPILL, ON_HOST | {"host_layers": 1, "host_embedding": True}])
def test_bytes_moved_per_decoded_token_do_not_grow_with_depth(models, placement):
    runner, moved = two_tiers(models.floats, "q4", **placement), {}
    run(runner, TEXTS[:1], 255, lambda spans: moved.setdefault(spans[0].end, runner.bus.bytes_moved))
    by_page = [moved[end + 64] - moved[end] for end in (256, 320, 384)]
    assert by_page[0] == by_page[1] == by_page[2]
    assert 0 < moved[459] - moved[458] < runner.sizes.format.page_bytes(runner.config)


@cache
def page_mover(checkpoint, on_host):
    return two_tiers(checkpoint, "q4", device_pages=3, host_pages=8 if on_host else 5, pages_stay_on_host=on_host)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(on_host=st.booleans(), steps=st.lists(st.integers(0, 7) | st.sets(st.integers(0, 7), max_size=3), max_size=30))
def test_a_page_keeps_its_bytes_wherever_it_goes(models, on_host, steps):
    runner, stamps = page_mover(models.floats, on_host), {}
    runner.pages = offload_pages.TieredPages(runner.programs, runner.bus)
    for stamp, step in enumerate(steps, 1):
        if isinstance(step, set):
            runner.state = runner.pages.fetch(runner.state, np.array(sorted(step), int), blank=np.zeros(0))
            resident = set(np.flatnonzero(runner.pages.device_frame >= 0))
            assert resident == step if on_host else resident >= step
        else:
            runner.write(Unit.PAGE, step, [np.full(s.shape, stamp, s.dtype) for s in runner.programs.shapes()])
            stamps[step] = stamp
    for page, stamp in stamps.items():
        assert all((part == stamp).all() for part in runner.read(Unit.PAGE, page))


def test_an_interrupted_move_loses_no_frame(models, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    runner = two_tiers(models.floats, "q4", **SPILL)
    want = run(runner, TEXTS[:1])
    monkeypatch.setattr(runner.pages, "write", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(runner, TEXTS[1:2])
    assert not runner.recover()
    np.testing.assert_array_equal(run(runner, TEXTS[:1]), want)


def test_close_frees_both_tiers(models):
    gc.collect()
    before = sum(array.nbytes for array in jax.live_arrays())
    runner = two_tiers(models.floats, "q4", host_layers=1, host_embedding=True, **SPILL)
    run(runner, TEXTS[:1])
    runner.close()
    assert sum(array.nbytes for array in jax.live_arrays()) - before < 4096
