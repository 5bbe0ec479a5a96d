"""Layers that differ are still scanned, and the plan and the doctor follow what their parts declare."""

import jax
import numpy as np
import pytest

from jaxinfer.backends.dispatch import choose_backend
from jaxinfer.cpu import library
from jaxinfer.loaders.assemble import abstract_model, assemble
from jaxinfer.models.block import patterns
from jaxinfer.planner.advice import compare_settings
from jaxinfer.planner.footprint import Footprint
from jaxinfer.planner.options import Machine
from jaxinfer.planner.planning import Options, make_plan
from jaxinfer.runtime.programs import Programs
from jaxinfer.tools.bench.rows import parse_row
from jaxinfer.tools.bench.work import work_per_token
from jaxinfer.tools.doctor.recording import run_stages
from tests.models.mixed_model import mixed_checkpoint, plain_logits

LETTERS = "BASCASCB"  # a pattern of three that comes twice, between layers that do not repeat
TOKENS = np.random.default_rng(0).integers(0, 288, (2, 90))
BACKEND = choose_backend("cpu" if library.load() else "xla")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    checkpoint, weights = mixed_checkpoint(tmp_path_factory.mktemp("mixed"), LETTERS)
    return checkpoint, assemble(checkpoint, BACKEND), [plain_logits(LETTERS, weights, row) for row in TOKENS]


def rms(got, want):
    return np.sqrt(np.mean((got - want) ** 2))


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("A", [(0, 1, 1)]),
        ("AAAA", [(0, 1, 4)]),
        ("AABAAB", [(0, 3, 2)]),
        ("AABAABAA", [(0, 3, 2), (6, 1, 2)]),
        (LETTERS, [(0, 1, 1), (1, 3, 2), (7, 1, 1)]),
    ],
)
def test_patterns(layers, expected):
    assert list(patterns(tuple(layers))) == expected


def test_mixed_layers_equal_their_plain_statement_over_uneven_steps(mixed):
    _, model, want = mixed
    cache, done, got = model.init_cache(2, 90), [0, 0], [[], []]
    cache = cache.with_state(cache.state.replace(rows=jax.tree.map(lambda rows: rows + 7, cache.state.rows)))  # stale
    for lengths in (45, 1), (0, 44), (45, 45):
        step = np.stack([row[first : first + 45] for row, first in zip(TOKENS, done, strict=True)])
        logits, cache = model(step, cache, np.array(lengths))
        for row, length in enumerate(lengths):
            got[row].append(np.asarray(logits)[row, :length])
            done[row] += length
    # Both round the cache to f16, and a rare tie that falls the other way is worth about 1e-3.
    assert rms(np.stack([np.concatenate(parts) for parts in got]), np.stack(want)) < 1e-3


def test_more_repeats_make_no_larger_program(tmp_path):
    def lines(repeats):
        checkpoint, _ = mixed_checkpoint(tmp_path / str(repeats), "ASB" * repeats)
        model = abstract_model(checkpoint.config, checkpoint.tensors, BACKEND)
        traced = jax.jit(lambda model: model(TOKENS, model.init_cache(2, 90))).trace(model)
        return traced.lower().as_text().count("\n")

    assert lines(2) == lines(5)


def test_stacks_and_pools_follow_the_parts(mixed):
    _, model, _ = mixed
    state = model.init_cache(3, 64).state
    assert [pool.values.shape for pool in state.pools] == [(3, 4, 2, 64, 32), (3, 8, 2, 64, 16)]
    assert [rows.shape for rows in state.rows] == [(3, 4, 64)]
    assert sorted(stack["attn_q"].layers for stack in model.block.stacks if "attn_q" in stack) == [2, 4]
    assert model.block.shift.layers == 2
    with pytest.raises(AttributeError, match="2 of the stacks"):
        _ = model.block.ffn_up


def test_the_plan_counts_every_pool_and_row(mixed):
    checkpoint, model, _ = mixed
    plan = make_plan(checkpoint.config, checkpoint.tensors, BACKEND, Options(kv_cache="q4", max_batch=3))
    for account, tree in ("weights", model), ("cache", Programs(model, plan.sizes, jax.devices()[0]).new_state()):
        assert plan.device[account] == sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def test_the_doctor_runs_the_same_parts(mixed):
    _, model, want = mixed
    assert rms(run_stages(model, TOKENS[0, :40].astype(np.int32), decoded=0).logits, want[0][:40]) < 1e-3


def test_speed_estimates_follow_each_layers_heads_and_window(tmp_path):
    checkpoint, _ = mixed_checkpoint(tmp_path, "AB")
    config, tensors = checkpoint.config, checkpoint.tensors
    # In each of two passes, A sees 20 tokens with 2 KV heads and 4 heads of 16. B sees all with 2 and 2 of 32.
    cache_bytes, products = 2 * (20 * 128 + 400 * 256), 2 * (20 * 128 + 400 * 128)
    shallow, deep = (work_per_token(parse_row(f"depth-{depth}-f16"), config, tensors) for depth in (8, 398))
    assert deep[0] - shallow[0] == cache_bytes - 2 * 10 * (128 + 256)
    assert deep[1] - shallow[1] == products - 2 * 10 * (128 + 128)

    footprint, machine = Footprint(config, tensors, BACKEND, on_cpu=True), Machine(True, 1 << 30, 0)
    f16 = compare_settings(footprint, Options(context=400), machine, 1e12, 1e12)[0]
    extra_seconds = 1 / f16.estimated_decode_max_context - 1 / f16.estimated_decode_empty
    assert extra_seconds * 1e12 == pytest.approx(cache_bytes, rel=1e-4)
