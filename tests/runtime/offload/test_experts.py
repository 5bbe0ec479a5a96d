"""Experts in RAM against the same model on one device, with a JAX CPU device as each side."""

import gc
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxinfer import LLM, JaxinferWarning, SamplingParams
from jaxinfer.backends.dispatch import Backend, choose_backend
from jaxinfer.cpu import host_experts
from jaxinfer.formulas import Routing
from jaxinfer.loaders.open import open_checkpoint
from jaxinfer.models.parts.experts import EXPERT_ROLES
from jaxinfer.planner import footprint
from jaxinfer.runtime.offload import bus, forward
from jaxinfer.runtime.offload.experts import HostExperts
from jaxinfer.runtime.offload.runner import OffloadRunner
from tests.models.test_families import DATA, values
from tests.ops.backends import needs_kernels, slow
from tests.runtime.offload.test_runner import SPILL, TEXTS, error, one_tier, run, sizes_for, two_tiers

pytestmark = needs_kernels


@pytest.fixture(scope="module")
def qwen():
    return open_checkpoint(DATA / "qwen3moe")


@pytest.fixture(autouse=True)
def several_pieces(monkeypatch):
    monkeypatch.setattr(footprint, "STREAM_EXPERT_BYTES", 30_000)  # two of the fixture's six experts


@pytest.mark.parametrize(
    "changes",
    [
        {"host_experts": 1},
        pytest.param({"host_experts": 2, "host_embedding": True}, marks=slow),
        pytest.param({"host_experts": 2, "host_layers": 1, **SPILL}, marks=slow),
    ],
)
def test_streamed_prompts_and_decoding_in_ram_match_one_device(qwen, changes):
    assert error(run(two_tiers(qwen, "f16", **changes), TEXTS), one_tier(qwen, "f16")) < 1e-4


@slow
@pytest.mark.parametrize("name", ["xla", "interpret"])
def test_other_back_ends_stream_the_same_copy(qwen, name):
    """The interpreted GPU kernels read another layout, and the reference has no call from its step to the host."""
    plan = SimpleNamespace(sizes=sizes_for("f16", host_experts=2))
    got = run(OffloadRunner(qwen, choose_backend(name), plan, progress=False), [TEXTS[0][:104]], prompt=100)
    want = run(two_tiers(qwen, "f16"), [TEXTS[0][:104]], prompt=100)
    assert error(got, want) < (1e-4 if name == "xla" else 1e-2)  # that has bf16 activations for these weights


def test_experts_are_held_once_and_decoding_runs_no_python_between_layers(monkeypatch):
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
    options = {"context": 128, "max_batch": 2, "progress": False}
    with LLM(DATA / "gpt-oss.gguf", **options) as llm:
        want, weights = llm.generate([[5, 6, 7], [8]], params), llm.plan.device["weights"]
    monkeypatch.delattr(forward, "_TieredExecutor")
    with LLM(DATA / "gpt-oss.gguf", expert_placement="host", **options) as llm:
        runner = llm.engine.runner
        held = [
            sum(leaf.nbytes for leaf in jax.tree.leaves(side)) for side in (runner.model, runner.split.experts.layers)
        ]
        assert held == [llm.plan.device["weights"], llm.plan.host["weights"]] and sum(held) == weights
        assert [result.choices for result in llm.generate([[5, 6, 7], [8]], params)] == [r.choices for r in want]
        assert runner.bus.bytes_moved == 0


def test_a_closed_shelf_is_refused_and_its_number_is_used_again():
    gc.collect()
    shelf = host_experts.Shelf()
    assert host_experts.Shelf().number != shelf.number
    shelf.close()
    routing = Routing(np.zeros((1, 1), np.int32), np.ones((1, 1), np.float32))
    with pytest.raises(Exception, match="the host does not hold this layer's experts"):
        host_experts.mix(shelf.number, 0, np.ones((1, 32), np.float32), routing, 1).block_until_ready()
    assert host_experts.Shelf().number == shelf.number


def test_a_dense_model_says_that_it_has_no_experts_to_place():
    with pytest.warns(JaxinferWarning, match="has no experts"), LLM(DATA / "granite", expert_placement="host") as llm:
        assert not llm.plan.host_bytes


def test_a_card_whose_host_lacks_the_cpu_kernels_runs_a_long_prompt(qwen, monkeypatch):
    monkeypatch.setattr(bus, "_host_backend", lambda backend: Backend("xla"))
    experts = HostExperts(qwen.config.layer_specs[0].ffn, bus.Bus(jax.devices()[0], choose_backend("interpret")))
    experts.load(qwen, 1, progress=False)
    x = np.random.default_rng(0).normal(size=(64, qwen.config.width)).astype(np.float32)
    routing = Routing(np.arange(128, dtype=np.int32).reshape(64, 2) % 6, np.full((64, 2), 0.5, np.float32))
    got = experts.mix(0, *jax.device_put((x, routing)), np.int32(64))
    gate, up, down = (values(qwen, f"blk.0.{role}.weight") for role in EXPERT_ROLES)
    gate, up = (np.einsum("tk,enk->ten", x, matrix.reshape(6, -1, x.shape[1])) for matrix in (gate, up))
    outputs = np.einsum("ten,ekn->tek", gate / (1 + np.exp(-gate)) * up, down.reshape(6, x.shape[1], -1))
    np.testing.assert_allclose(got, outputs[np.arange(64)[:, None], routing.chosen].mean(1), atol=1e-4)
