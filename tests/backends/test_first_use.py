"""The check before a kernel's first use on a card. The interpreter stands in for the card."""

import json
import warnings
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxinfer import errors, ops
from jaxinfer.backends import device_records, first_use, gpu
from jaxinfer.backends.dispatch import Backend, choose_backend
from jaxinfer.backends.first_use import Outcome
from jaxinfer.backends.gpu import tuner as gpu_tuner
from jaxinfer.backends.kernels import Kernels
from jaxinfer.errors import JaxinferWarning, UnsupportedError
from jaxinfer.formulas import ExpertWeights, Gate, Routing
from jaxinfer.pallas.tiles import Tile, Tuning, tuning_for
from jaxinfer.pallas.triton import matmul
from jaxinfer.quant.formats import FORMATS, Q4_0
from jaxinfer.tools.doctor import workloads
from tests.ops.test_attention import Sequences
from tests.ops.test_matmul import activations, assert_product, random_rows

CARD = Backend("interpret", tuning=Tuning(interpret=True, device="test card"))


@pytest.fixture(autouse=True)
def _new_process(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXINFER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(errors, "_warned", set())
    monkeypatch.setattr(first_use, "_lost_devices", set())
    first_use.is_trusted.cache_clear()
    gpu.unchecked.cache_clear()


def present(monkeypatch, kind, capability):
    client = SimpleNamespace(platform_version="cuda 13000")
    device = SimpleNamespace(device_kind=kind, compute_capability=capability, core_count=30, client=client)
    monkeypatch.setattr(gpu, "_card", lambda: device)


def test_a_wrong_kernel_is_caught_inside_a_trace_and_stays_caught(monkeypatch):
    def wrong(x, weights, layer, count, norm, residual, gated, tuning, feeds=None):
        return (1.01 * first_use.REFERENCE.linear(x, weights, layer, count, norm, residual, gated)[0],)

    monkeypatch.setattr(matmul, "linear", wrong)
    raw, values = random_rows(Q4_0, 20, 64)
    x, weight = activations(2, 64), ops.pack(raw, "Q4_0", backend=CARD)
    with pytest.warns(JaxinferWarning, match="Q4_0 matmul kernel disagrees with the reference"):
        got = jax.jit(partial(ops.matmul, backend=CARD))(x, weight)
    assert_product(np.asarray(got), x, values, "xla", Q4_0)
    errors._warned.clear()
    with pytest.warns(JaxinferWarning, match="disagrees"):
        assert not first_use.is_trusted("Q4_0 matmul kernel", pytest.fail, (), CARD.tuning)


@pytest.mark.parametrize("swapped", [False, True])
def test_a_fault_that_only_a_gated_launch_has_is_caught(swapped):
    def linear(x, weights, *rest, feeds=None):
        return first_use.REFERENCE.linear(x, weights[::-1] if swapped else weights, *rest)

    guarded = first_use.guarded(Kernels(linear=linear), CARD.tuning)["linear"]
    raws, (gate, up) = zip(*(random_rows(Q4_0, 20, 64, seed=seed) for seed in (1, 2)), strict=True)
    x, weights = activations(2, 64), tuple(ops.pack(raw, "Q4_0", backend="xla") for raw in raws)
    expected = pytest.warns(JaxinferWarning, match="gated Q4_0 matmul kernel disagrees")
    with expected if swapped else warnings.catch_warnings(action="error"):
        (got,) = guarded(x, weights, 0, 2, None, None, True)
    np.testing.assert_allclose(got, jax.nn.silu(x @ gate.T) * (x @ up.T), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("fault", [None, "swapped", "unclamped", "no bias"])
def test_wrong_experts_are_caught(fault):
    def experts(x, routing, weights, layer, count, gate):
        gate_weight, up, down = weights
        changed = {"swapped": (up, gate_weight, down), "no bias": (gate_weight, up, down.replace(bias=None))}
        weights = ExpertWeights(*changed.get(fault, weights))
        return first_use.REFERENCE.experts(
            x, routing, weights, layer, count, Gate.SILU if fault == "unclamped" else gate
        )

    guarded = first_use.guarded(Kernels(experts=experts), CARD.tuning)["experts"]
    weight = ops.pack(random_rows(Q4_0, 64, 32)[0], "Q4_0", backend="xla")
    routing = Routing(np.int32([[1]]), np.float32([[1]]))
    arguments = activations(1, 32), routing, ExpertWeights(weight, weight, weight)
    expected = pytest.warns(JaxinferWarning, match="clamped Q4_0 experts kernel disagrees")
    with expected if fault else warnings.catch_warnings(action="error"):
        jax.eval_shape(lambda *arrays: guarded(*arrays, 0, 1, Gate.CLAMPED), *arguments)


def test_a_router_that_breaks_ties_the_other_way_is_caught():
    def route(logits, used, count):
        chosen, shares = first_use.REFERENCE.route(logits[:, ::-1], used, count)
        return Routing(logits.shape[1] - 1 - chosen, shares)

    guarded = first_use.guarded(Kernels(route=route), CARD.tuning)["route"]
    with pytest.warns(JaxinferWarning, match="route kernel of size 32 by 4 disagrees"):
        chosen, _ = guarded(np.zeros((1, 32), np.float32), 4, 1)
    assert chosen.tolist() == [[0, 1, 2, 3]]


def test_a_card_without_a_kernel_for_experts_says_so():
    backend = Backend("interpret-mosaic", tuning=Tuning(interpret=True, device="test card", lowering="mosaic"))
    work = workloads.experts(backend, 1, 0)
    with pytest.warns(JaxinferWarning, match="test card, this back end has no experts kernel.*slower") as caught:
        jax.eval_shape(work.function, *work.arguments)
    assert len(caught) == 1


def test_a_pass_is_kept_and_a_crash_or_a_damaged_record_is_not():
    def crash():
        raise RuntimeError("ptxas is missing")

    with pytest.warns(JaxinferWarning, match="does not run .*ptxas is missing.*many times slower"):
        assert not first_use.is_trusted("kernel", crash, (), CARD.tuning)
    with warnings.catch_warnings(action="error"):
        assert first_use.is_trusted("kernel", lambda: Outcome(0.5, True), (), CARD.tuning)
        assert first_use.is_trusted("kernel", pytest.fail, (), CARD.tuning)
    device_records.record_path("kernel", CARD.tuning).write_text("[1")
    with pytest.warns(JaxinferWarning, match="depend on the batch"):
        assert first_use.is_trusted("kernel", lambda: Outcome(0.5, False), (), CARD.tuning)
    with pytest.warns(JaxinferWarning, match="other card.*disagrees"):
        assert not first_use.is_trusted("kernel", lambda: Outcome(np.nan, True), (), Tuning(device="other card"))


def test_a_check_that_took_down_the_card_is_not_run_again():
    def crash():
        raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")

    with pytest.raises(UnsupportedError, match=r"ILLEGAL_ADDRESS.*Start it again"):
        first_use.is_trusted("kernel", crash, (), CARD.tuning)
    with pytest.raises(UnsupportedError, match="start it again"):
        first_use.is_trusted("sound kernel", crash, (), CARD.tuning)
    first_use._lost_devices.clear()  # a new process
    assert first_use.is_trusted("sound kernel", lambda: Outcome(0.5, True), (), CARD.tuning)
    with pytest.warns(JaxinferWarning, match="ILLEGAL_ADDRESS"):
        assert not first_use.is_trusted("kernel", pytest.fail, (), CARD.tuning)


@pytest.mark.parametrize("tokens", [1, 16, 512])
@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_no_tile_of_an_h100_gets_warp_group_instructions(format, tokens):
    tile = tuning_for(90, 132).tile(tokens, {format})
    assert tile.warps < 4 or tile.tokens < 16


def test_a_format_that_a_back_end_lacks_goes_to_the_reference_with_a_warning():
    raw, values = random_rows(Q4_0, 20, 64)
    kernels = Kernels(linear=pytest.fail, formats=(FORMATS["F16"],))
    (name, linear), x = *first_use.guarded(kernels, CARD.tuning).items(), activations(2, 64)
    with pytest.warns(JaxinferWarning, match="no Q4_0 matmul kernel"):
        (got,) = linear(x, (ops.pack(raw, "Q4_0", backend="xla"),), 0, 2, None, None, False)
    assert name == "linear"
    assert_product(np.asarray(got), x, values, "xla", Q4_0)


def test_attention_falls_back_for_a_failed_check_and_for_large_heads(monkeypatch):
    monkeypatch.setattr(first_use, "check_attention", lambda *_: Outcome(2.0, True))
    attention = first_use.guarded(gpu.unchecked(CARD.tuning), CARD.tuning)["attention"]
    monkeypatch.setattr(first_use, "REFERENCE", SimpleNamespace(attention=lambda *_, **__: "reference"))
    for dim, message in (32, "attention kernel .* disagrees"), (528, "heads of up to 512"):
        batch = Sequences("xla", "f16", [4], dim=dim)
        with pytest.warns(JaxinferWarning, match=message):
            assert attention(batch.q[0], None, batch.pool, None, 0, None, 1.0) == "reference"


@pytest.mark.parametrize(("kind", "capability"), [("GeForce GTX 1080", "6.1"), ("Radeon RX 7900", "gfx1100")])
def test_other_cards_are_named(monkeypatch, kind, capability):
    present(monkeypatch, kind, capability)
    with pytest.raises(UnsupportedError, match=kind):
        choose_backend("gpu")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.warns(JaxinferWarning, match=f"XLA reference.*{kind}"):
        assert choose_backend("auto").name == "xla"


def test_the_tuner_keeps_the_fastest_tile_that_gives_the_same_bits(monkeypatch):
    present(monkeypatch, "GeForce RTX 5060", "12.0")
    table = choose_backend("gpu").tuning

    def through_layers(weight, tokens, tuning):
        tile = tuning.decode if tokens == 1 else tuning.prefill
        if tile.stages == 5 and tokens == 1:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: shared memory")
        call = partial(np.float32, tile.warps)  # other warps give other bits, and would be the fastest
        call.seconds = tile.warps / tile.stages
        return call

    monkeypatch.setattr(gpu_tuner, "through_layers", through_layers)
    monkeypatch.setattr(gpu_tuner, "best_seconds", lambda call: call.seconds)
    tuned = gpu_tuner.tune(table, 1, 8, 256, 512)
    assert tuned == replace(
        table, decode=Tile(128, 8, 4, 4), prefill=table.prefill._replace(stages=table.prefill.stages + 2)
    )
    assert choose_backend("gpu").tuning == tuned
    device_records.record_path("tiles", table.device).write_text(json.dumps({"decode": [1]}))
    assert choose_backend("gpu").tuning == table
