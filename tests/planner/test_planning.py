import json
import re
from dataclasses import replace
from pathlib import Path

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxinfer.backends.dispatch import Backend
from jaxinfer.cache.pool import abstract_state
from jaxinfer.errors import CapacityError, InputError, JaxinferWarning
from jaxinfer.loaders.assemble import abstract_model
from jaxinfer.loaders.open import describe
from jaxinfer.planner.budget import GIB, MIB
from jaxinfer.planner.footprint import Footprint
from jaxinfer.planner.planning import Machine, Options, make_plan
from jaxinfer.planner.search import Planner

NANBEIGE = Path(__file__).parents[1] / "data" / "nanbeige"
LLAMA3_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
}
GPU = Backend("gpu")


@pytest.fixture(scope="module")
def nanbeige():
    return describe(NANBEIGE, quantize="q4_k_m")


def on_card(model, size, host=16 * GIB, **options):
    return make_plan(model.config, model.tensors, GPU, Options(**options), Machine(False, size, host))


def on_cpu(model, ram, memory=None, **options):
    machine = Machine(True, memory or ram, ram - (memory or ram))
    return make_plan(model.config, model.tensors, Backend("cpu"), Options(memory=memory, **options), machine)


@pytest.mark.parametrize(("kv_cache", "tokens"), [("q4", 96 * 1024), ("q3", 128 * 1024)])
def test_long_contexts_are_wholly_on_8_gib(nanbeige, kv_cache, tokens):
    assert on_card(nanbeige, 8 * GIB, kv_cache=kv_cache, kv_placement="device").max_context >= tokens
    plan = on_card(nanbeige, 8 * GIB, kv_cache=kv_cache, context=tokens)
    assert (plan.host_bytes, plan.device["reserve"]) == (0, GIB // 2)
    assert plan.device_bytes <= 8 * GIB


def test_the_whole_context_takes_3_gib_of_the_card_and_only_the_overflow_spills(nanbeige):
    plan = on_card(nanbeige, 3 * GIB, context=262_144)
    assert (plan.max_context, plan.kv_cache, plan.device_layers) == (262_144, "q4", 22)
    assert plan.device_bytes <= 3 * GIB
    assert plan.host["cache"] == (262_144 - plan.device_context) * plan.kv_bytes_per_token


def test_llama_3_8b_fits_what_a_desktop_leaves_of_6_gb(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA3_8B))
    plan = on_card(describe(tmp_path, quantize="q4_k_m"), 5330 * MIB, context=4096)
    assert (plan.device_context, plan.device_layers, plan.host["cache"]) == (4096, 32, 0)
    assert plan.device_bytes <= 5330 * MIB
    assert "the embedding" in str(plan)


def test_at_iq4_xs_it_fits_there_with_12k_of_context(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA3_8B | {"max_position_embeddings": 131_072}))  # as 3.1 has
    plan = on_card(describe(tmp_path, quantize="iq4_xs"), 5330 * MIB, context=12_288)
    assert (plan.device_context, plan.device_layers, plan.host["cache"]) == (12_288, 32, 0)
    assert plan.device_bytes <= 5330 * MIB


def test_qwen35_9b_fits_8_gib_with_128k_of_context(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "num_attention_heads": 16}
    config = {"model_type": "qwen3_5_text", "vocab_size": 248320, "max_position_embeddings": 262144, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = on_card(describe(tmp_path, quantize="q4_k_m"), 8 * GIB, context=131_072, kv_cache="q4")
    assert (plan.device_context, plan.host_bytes) == (131_072, 0) and plan.device_bytes <= 8 * GIB
    state = 24 * 4 * (32 * 128 * 128 + 3 * 8192)  # layers, bytes, and the heads' matrices with the filters' history
    assert state <= plan.state_bytes < 1.05 * state
    assert plan.device["cache"] > (plan.max_batch + plan.snapshots) * state + 131_072 * plan.kv_bytes_per_token


@pytest.mark.parametrize(
    ("gib", "context", "kv_cache"),
    [  # the whole context takes 44 GiB in f16 and 23 GiB in q8
        (48, None, "f16"),
        (32, None, "q8"),
        (24, None, "q4"),
        (3, None, "q4"),
        (8, 31_000, "f16"),
        (8, 50_000, "q8"),
        (8, 140_000, "q4"),
    ],
)
def test_auto_takes_the_most_accurate_cache_that_fits_but_never_q3(nanbeige, gib, context, kv_cache):
    assert on_card(nanbeige, gib * GIB, context=context).kv_cache == kv_cache


def test_a_context_that_cannot_fit_whole_costs_no_speed(nanbeige):
    plan = on_card(nanbeige, 8 * GIB)
    assert (plan.kv_cache, plan.max_batch, plan.host["weights"]) == ("q4", 16, 0)
    assert plan.device_context > 100_000
    assert on_cpu(nanbeige, 16 * GIB).kv_cache == "f16"  # RAM has no slower tier to avoid


def test_max_batch_gives_way_to_the_cache(nanbeige):
    with pytest.warns(JaxinferWarning, match="max_batch=999 is lowered"):
        plan = on_card(nanbeige, 8 * GIB, max_batch=999)
    assert plan.kv_cache == "q4"
    assert plan.device_context >= 32_768


def test_weights_and_cache_are_the_bytes_of_the_real_arrays(nanbeige):
    plan = on_card(nanbeige, 8 * GIB)
    sizes = plan.sizes
    arrays = {
        "weights": abstract_model(nanbeige.config, nanbeige.tensors, GPU),
        "cache": abstract_state(nanbeige.config, sizes.format, sizes.device_pages, sizes.rows),
    }
    for name, tree in arrays.items():
        assert plan.device[name] == sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def test_a_cpu_passes_its_budget_only_for_a_context_that_was_asked_for(nanbeige):
    assert on_cpu(nanbeige, 16 * GIB, 4 * GIB).host_bytes == 0
    assert on_cpu(nanbeige, 16 * GIB, 4 * GIB, context=100_000).host["cache"] > 2 * GIB
    with pytest.raises(CapacityError, match=r"4\.0 GiB of RAM"):
        on_cpu(nanbeige, 4 * GIB, context=100_000)


def test_idle_pages_leave_most_of_the_ram_free(nanbeige):
    sizes = on_cpu(nanbeige, 16 * GIB).sizes
    assert 0 < sizes.idle_pages <= sizes.pages // 4
    assert on_cpu(nanbeige, 16 * GIB, context=64_000).sizes.idle_pages == 1000


@pytest.mark.parametrize(
    ("quantize", "size", "options", "expected"),
    [
        (None, 6 * GIB, {}, {"quantize", "device_layers", "memory"}),
        (None, GIB, {"context": 4096}, {"quantize", "memory"}),
        ("q4_k_m", 2 * GIB, {}, {"device_layers", "memory"}),
        ("q4_k_m", 8 * GIB, {"context": 50_000, "kv_cache": "f16", "kv_placement": "device"}, {"context", "kv_cache"}),
    ],
)
def test_every_remedy_in_a_refusal_works(quantize, size, options, expected):
    with pytest.raises(CapacityError, match=r"the weights take \d\.\d GiB") as refusal:
        on_card(describe(NANBEIGE, quantize=quantize), size, **options)
    named = set()
    for line in str(refusal.value).splitlines()[1:]:
        changes = {name: json.loads(value.replace("'", '"')) for name, value in re.findall(r"(\w+)=('.*?'|\d+)", line)}
        named |= set(changes)
        model = describe(NANBEIGE, quantize=changes.pop("quantize", quantize))
        room = int(changes.pop("memory")[:-3]) * MIB if "memory" in changes else size
        assert on_card(model, room, **options | changes).device_bytes <= room
    assert named >= expected


@pytest.mark.parametrize(
    "options",
    [
        {"context": 0},
        {"context": 262_145},
        {"context": 4096.0},
        {"context": True},
        {"kv_cache": "q5"},
        {"kv_placement": "disk"},
        {"device_layers": -1},
        {"device_layers": "all"},
        {"max_batch": 0},
        {"max_batch": 10**6},
        {"memory": "lots"},
    ],
)
def test_a_bad_option_is_named(nanbeige, options):
    with pytest.raises(InputError, match=f"{next(iter(options))}="):
        on_card(nanbeige, 8 * GIB, **options)


def test_llama_cpps_spellings_work(nanbeige):
    plan = on_card(nanbeige, 8 * GIB, kv_cache="Q4_0", kv_placement=" Device", device_layers=999)
    assert (plan.kv_cache, plan.kv_placement, plan.device_layers) == ("q4", "device", 22)


@pytest.fixture(scope="module")
def footprints(nanbeige):
    return {cpu: Footprint(nanbeige.config, nanbeige.tensors, Backend("cpu") if cpu else GPU, cpu) for cpu in (0, 1)}


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    cpu=st.booleans(),
    device=st.integers(1000, 12_000),
    host=st.just(0) | st.integers(0, 16_000),
    options=st.builds(
        Options,
        context=st.none() | st.integers(1, 262_144),
        kv_cache=st.sampled_from(["auto", "f16", "q3"]),
        kv_placement=st.sampled_from(["auto", "device", "host"]),
        device_layers=st.none() | st.integers(0, 22),
        max_batch=st.none() | st.integers(1, 1024),
    ),
)
def test_every_plan_keeps_to_its_budgets_and_options(footprints, cpu, device, host, options):
    machine, footprint = Machine(cpu, device * MIB, host * MIB), footprints[cpu]
    plan = Planner(footprint, options, machine).plan()
    alone = Planner(footprint, replace(options, max_batch=1), machine).plan()
    assert (plan and plan.kv_cache) == (alone and alone.kv_cache)
    if plan is None:
        return
    sizes = plan.sizes
    assert plan.device_bytes <= machine.device_bytes
    assert plan.host_bytes <= machine.host_bytes + cpu * (machine.device_bytes - plan.device_bytes)
    assert plan.max_context == (options.context or plan.max_context)
    assert sizes.pages >= sizes.table_pages == sizes.format.pages_for(plan.max_context)
    assert sizes.device_pages >= sizes.format.pages_for(min(plan.max_context, sizes.chunk + 63))
    assert sizes.rows <= min(sizes.chunk, options.max_batch or sizes.rows)
    assert options.kv_placement != "device" or sizes.host_pages == 0


def test_a_tpus_plan_has_room_for_the_planes_whose_lanes_it_pads(nanbeige):
    """A q4 page's keys [16, 64] and value ranges [2, 64] fill half of a register's 128 lanes of 4 bytes."""
    machine, options = Machine(False, 8 * GIB, 0), Options(kv_cache="q4")
    plan = make_plan(nanbeige.config, nanbeige.tensors, Backend("tpu"), options, machine)
    page = 44 * 8 * (8960 + (16 + 1) * 128 * 4)
    assert plan.max_context // 64 * page <= plan.device["cache"] and plan.device_bytes <= 8 * GIB
