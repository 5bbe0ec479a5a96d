"""A model over four JAX CPU devices: split, copied, and both."""

import contextlib
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxinfer import LLM, InputError, LoRA, SamplingParams, UnsupportedError, load_model, run_batch, sharding
from jaxinfer.backends.dispatch import Backend, choose_backend
from jaxinfer.config import CACHE_FORMATS
from jaxinfer.loaders.assemble import abstract_model, assemble
from jaxinfer.loaders.open import describe, open_checkpoint
from jaxinfer.loaders.shares import Split
from jaxinfer.planner.budget import GIB
from jaxinfer.planner.memory_plan import Sizes
from jaxinfer.planner.planning import Machine, Options, make_plan
from jaxinfer.runtime.mesh import MeshPrograms, load_shares
from jaxinfer.runtime.programs import DECODE, FORWARD, Programs
from jaxinfer.runtime.runner import Runner
from jaxinfer.scheduling.sequences import Sequence, Span
from tests.drafts.pairs import LOOPED
from tests.engine.checks import scheduling
from tests.loaders.test_shares import AWKWARD
from tests.loaders.test_weight_types import float_tensors, write_models
from tests.lora.fixtures import trained
from tests.models.mixed_model import mixed_checkpoint, plain_logits
from tests.ops.backends import slow
from tests.tiny_models import write_folder

with contextlib.suppress(RuntimeError):  # JAX is running already
    jax.config.update("jax_num_cpu_devices", max(4, jax.config.jax_num_cpu_devices))

IDS = np.random.default_rng(0).integers(0, 288, 150).tolist()
PROMPTS = [IDS, IDS[:70], "the", IDS[100:] * 2]
PARAMS = SamplingParams(max_tokens=12, seed=3, logprobs=2, ignore_eos=True)
ON_CPU = {"backend": "cpu", "progress": False}


@pytest.fixture(scope="module")
def four():
    devices = jax.local_devices(backend="cpu")[:4]
    if len(devices) < 4:
        pytest.skip("JAX was started with fewer than four devices before these tests were collected")
    return tuple(devices)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """It is looped, and has a bias on every projection."""
    settings = AWKWARD | {"num_hidden_layers": 2, "attention_bias": True, "mlp_bias": True}
    return write_folder(tmp_path_factory.mktemp("awkward"), "nanbeige", **settings)


@pytest.fixture(scope="module")
def split_llm(awkward, four):
    with LLM(awkward, quantize="q4_k_m", kv_cache="q4", devices=four[::-1], **ON_CPU) as llm:
        yield llm


def answers(llm, prompts=PROMPTS):
    return [(result.tokens, result.logprobs) for result in llm.generate(prompts, PARAMS)]


def error(got, want):
    return np.sqrt(np.mean((got - want) ** 2) / np.mean(want**2))


def logits_on(group, checkpoint, backend, tokens):
    """Through the runner alone, which compiles less than an `LLM`."""
    config, backend = checkpoint.config, choose_backend(backend)
    sizes = Sizes(CACHE_FORMATS["f16"], 1, len(tokens), len(tokens), table_pages=1, device_pages=1)
    if len(group) == 1:
        model = assemble(checkpoint, backend, progress=False, device=group[0])
        runner = Runner(Programs(model, sizes, group[0]), model)
    else:
        split = Split(config, checkpoint.tensors, len(group))
        programs = MeshPrograms(abstract_model(config, split.tensors, backend, len(group)), sizes, group)
        runner = Runner(programs, load_shares(checkpoint, split, backend, group, False))
    hidden = runner.forward([Span(Sequence(tokens, pages=[0], tail=0), 0, tokens)])
    return next(runner.logits(hidden, range(len(tokens))))


@pytest.mark.parametrize(
    ("backend", "quantize", "tolerance"),
    [
        ("cpu", None, 1e-3),  # a last bit can change a key's f16 rounding
        pytest.param("xla", "q4_k_m", 1e-3, marks=slow),
    ],
)
def test_a_split_model_equals_the_whole(awkward, four, backend, quantize, tolerance):
    checkpoint, tokens = open_checkpoint(awkward, quantize=quantize), [*IDS[:36], 0, 275, 276, 1100]
    whole = logits_on(four[:1], checkpoint, backend, tokens)
    assert whole.shape == (40, 1101)
    assert error(logits_on(four, checkpoint, backend, tokens), whole) < tolerance


@slow
@pytest.mark.parametrize("name", ["IQ4_XS", "IQ2_XS", "MXFP4", "TQ2_0", "NVFP4"])
def test_codebooks_grids_and_widened_types_are_split_too(tmp_path, four, name):
    packed, floats = map(open_checkpoint, write_models(tmp_path, float_tensors(tmp_path), name))
    split, whole = logits_on(four[:2], packed, "xla", IDS[:16]), logits_on(four[:1], floats, "xla", IDS[:16])
    assert error(split, whole) < (2**-5 if name == "NVFP4" else 1e-3)  # it alone is rounded


def test_layers_that_differ_are_split_too(tmp_path, four):
    checkpoint, weights = mixed_checkpoint(tmp_path, "ABAB")
    tokens = list(range(40))
    assert error(logits_on(four[:2], checkpoint, "auto", tokens), plain_logits("ABAB", weights, tokens)) < 1e-3


@slow
@pytest.mark.parametrize("backend", ["cpu", "interpret"])
def test_splitting_blocks_costs_no_accuracy(awkward, four, backend):
    """These kernels round their inputs, so the two differ by that rounding, and the reference judges both."""
    checkpoint = open_checkpoint(awkward, quantize="q4_k_m")
    exact = logits_on(four[:1], checkpoint, "xla", IDS[:16])
    whole, split = (error(logits_on(group, checkpoint, backend, IDS[:16]), exact) for group in (four[:1], four))
    assert split < 1.25 * whole < 0.1


def test_packed_shares_differ_from_the_whole_by_8_bit_rounding(split_llm, awkward, four):
    whole = logits_on(four[:1], open_checkpoint(awkward, quantize="q4_k_m"), "cpu", IDS[:16])
    assert error(split_llm.logits(IDS[:16]), whole) < 0.1


@slow
@pytest.mark.parametrize(("family", "settings"), [("ouro", {}), ("qwen3", {"tie_word_embeddings": True})])
def test_other_families_split_too(four, tmp_path, family, settings):
    checkpoint = open_checkpoint(write_folder(tmp_path, family, **settings))
    whole, split = (logits_on(group, checkpoint, "cpu", IDS[:40]) for group in (four[:1], four[:2]))
    assert error(split, whole) < 1e-3


@pytest.mark.parametrize("tokens", [8, 64])
def test_sums_over_devices_have_one_order(four, tokens):
    parts = np.random.default_rng(0).standard_normal((4, tokens, 16), np.float32)
    mesh = sharding.make_mesh(four)
    add_up = jax.shard_map(
        sharding.add_up, mesh=mesh, in_specs=sharding.SHARES, out_specs=sharding.SHARES, check_vma=False
    )
    totals = jax.jit(add_up)(parts.reshape(-1, 16))
    np.testing.assert_array_equal(totals, np.tile(parts[0] + parts[1] + parts[2] + parts[3], (4, 1)))


def test_a_split_models_answers_do_not_depend_on_the_batch(split_llm):
    together = answers(split_llm)
    with scheduling(split_llm, chunk=19):
        assert [answers(split_llm, [prompt])[0] for prompt in PROMPTS] == together


def test_each_device_holds_what_the_plan_says(split_llm, four):
    runner, plan = split_llm.engine.runner, split_llm.plan
    assert (plan.devices, plan.replicas) == (4, 1) and "each of 4 devices" in str(plan)
    for account, tree in (("weights", runner.model), ("cache", runner.state)):
        shards = [shard for leaf in jax.tree.leaves(tree) for shard in leaf.addressable_shards]
        held = [sum(shard.data.nbytes for shard in shards if shard.device == device) for device in four]
        assert held == [plan.device[account]] * 4
    places = [shard.data.unsafe_buffer_pointer() for shard in runner.state.pools[0].keys.addressable_shards]
    answers(split_llm)
    assert places == [shard.data.unsafe_buffer_pointer() for shard in runner.state.pools[0].keys.addressable_shards]


def test_a_split_cache_is_saved_and_loaded(split_llm, tmp_path):
    expected = answers(split_llm, [IDS])
    assert split_llm.save_prefix(IDS, tmp_path / "saved") == 128
    with scheduling(split_llm):
        split_llm.engine.runner.state = split_llm.engine.runner.programs.new_state()
        split_llm.load_prefix(tmp_path / "saved")
        (result,) = split_llm.generate(IDS, PARAMS)
    assert result.cached_tokens == 128 and [(result.tokens, result.logprobs)] == expected


def test_a_job_keeps_its_count_of_devices(split_llm, awkward, four, tmp_path):
    rows, options = ["a", "b", "c"], {"quantize": "q4_k_m", "progress": False}
    run_batch(split_llm, rows, tmp_path / "whole", PARAMS)
    run_batch(split_llm, rows, tmp_path / "resumed", PARAMS, limit=1)
    for other in ({"devices": 2}, {"devices": four, "replicas": 2}):
        with pytest.raises(InputError, match="devices was 4 and is now 2"):
            run_batch(awkward, rows, tmp_path / "resumed", PARAMS, **options, **other)
    run_batch(split_llm, rows, tmp_path / "resumed", PARAMS)
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "whole").read_bytes()


def test_replicas_give_the_bits_of_one(tiny_folder, tiny_llm, four, tmp_path):
    if jax.default_backend() != "cpu":
        pytest.skip("the shared model is not on the CPU")
    rows = [f"row {index}" for index in range(9)]
    run_batch(tiny_llm, rows, tmp_path / "one", PARAMS)
    run_batch(tiny_llm, rows, tmp_path / "two", PARAMS, limit=2)
    with LLM(tiny_folder, replicas=2, **ON_CPU) as llm:
        assert answers(llm) == answers(tiny_llm)
        assert run_batch(llm, rows, tmp_path / "two", PARAMS).ran == 7
        assert [token for chunk in llm.stream(IDS, PARAMS) for token in chunk.tokens] == answers(llm)[0][0]
        for engine, device in zip(llm.engine.engines, four[:2], strict=True):
            assert engine.scheduler.store.idle_pages > 0
            assert all(
                leaf.devices() == {device} for leaf in jax.tree.leaves((engine.runner.model, engine.runner.state))
            )
    assert (tmp_path / "two").read_bytes() == (tmp_path / "one").read_bytes()


@slow
def test_each_replica_has_the_adapters(tiny_folder, four):
    fresh = LoRA.init(load_model(tiny_folder, backend="cpu"), 4, key=jax.random.key(0))
    options = {"lora": {"a": trained(fresh, 1), "b": trained(fresh, 2)}, "max_batch": 2, **ON_CPU}
    params = [SamplingParams.from_dict({"lora": name}, PARAMS) for name in (None, "a", "b")] * 2
    with LLM(tiny_folder, **options) as llm:
        want = [result.choices for result in llm.generate([IDS[:70]] * 6, params)]
    assert want[0] != want[1] != want[2]
    with LLM(tiny_folder, replicas=2, **options) as llm:
        assert [result.choices for result in llm.generate([IDS[:70]] * 6, params)] == want
        assert all(engine.scheduler.store.idle_pages > 0 for engine in llm.engine.engines)


@slow
@pytest.mark.filterwarnings("ignore:.*no tokenizer")
def test_each_replica_has_the_trained_draft(four):
    prompts = [IDS[:70], IDS[70:]]
    with LLM(LOOPED, speculate="off", **ON_CPU) as llm:
        expected = answers(llm, prompts)
    with LLM(LOOPED, replicas=2, speculate=LOOPED.with_name("dspark"), **ON_CPU) as llm:
        assert answers(llm, prompts) == expected
        assert all(engine.speculator.draft_cost != 0.15 for engine in llm.engine.engines)  # it ran, and was timed


@slow
def test_split_replicas_with_a_draft_resume_a_job(tiny_folder, four, tmp_path):
    rows = [f"row {index}" for index in range(9)]
    with LLM(tiny_folder, devices=2, speculate="off", **ON_CPU) as llm:
        expected = answers(llm)
        run_batch(llm, rows, tmp_path / "one", PARAMS)
        run_batch(llm, rows, tmp_path / "two", PARAMS, limit=2)
    with LLM(tiny_folder, devices=2, replicas=2, speculate=tiny_folder, **ON_CPU) as llm:
        assert answers(llm, PROMPTS[:2]) == expected[:2]  # a row each, since a draft this large pays only then
        assert all(engine.speculator.drafted for engine in llm.engine.engines)
    run_batch(tiny_folder, rows, tmp_path / "two", PARAMS, replicas=2, progress=False)  # the job has its `devices`
    assert (tmp_path / "two").read_bytes() == (tmp_path / "one").read_bytes()


@slow
def test_replicas_may_use_the_host(tiny_folder, four):
    results = []
    for replicas in (1, 2):
        with LLM(tiny_folder, replicas=replicas, device_layers=1, max_batch=1, prefix_cache=False, **ON_CPU) as llm:
            results.append(answers(llm))
    assert results[0] == results[1]


@slow
@pytest.mark.parametrize(("backend", "platform"), [("gpu", "cuda"), ("tpu", "tpu")])
def test_nanbeige_lowers_for_four_accelerators(four, tmp_path, monkeypatch, backend, platform):
    with contextlib.suppress(ImportError):  # a newer JAX asks which card it lowers for, and these devices are CPUs
        monkeypatch.setattr("jax._src.gpu_info.get_device_kind", lambda: "NVIDIA H100")
    shutil.copy(Path(__file__).parents[1] / "data/nanbeige/config.json", tmp_path)
    model, backend = describe(tmp_path, quantize="q4_k_m"), Backend(backend)
    plan = make_plan(model.config, model.tensors, backend, Options(), Machine(False, 8 * GIB, 0, devices=4))
    share = abstract_model(model.config, Split(model.config, model.tensors, 4).tensors, backend, 4)
    programs = MeshPrograms(share, plan.sizes, four, platform)
    for key in ((FORWARD, plan.sizes.chunk), (DECODE, programs.row_counts[0])):
        text = programs.trace(*key).lower(lowering_platforms=(platform,)).as_text()
        assert "all_gather" in text and "all_reduce" not in text
        assert ("tpu_custom_call" if platform == "tpu" else "triton") in text


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"devices": 3}, InputError, "the counts that do are 1, 2"),
        ({"devices": 2, "replicas": 512}, InputError, "JAX_NUM_CPU_DEVICES=1024"),
        ({"devices": 2, "kv_placement": "host"}, UnsupportedError, "devices=1"),
        ({"devices": 2, "device_layers": 0}, UnsupportedError, "devices=1"),
        *(({"devices": bad}, InputError, "whole number") for bad in (0, -1, True, 2.0, "2", [], [0, 1])),
        *(({"replicas": bad}, InputError, "whole number") for bad in (0, True, 1.5, "2", [])),
    ],
)
def test_what_cannot_work_is_refused(tiny_folder, four, options, kind, message):
    with pytest.raises(kind, match=message):
        LLM(tiny_folder, **ON_CPU, **options)


def test_a_list_of_devices_is_checked(tiny_folder, four):
    with pytest.raises(InputError, match="twice"):
        LLM(tiny_folder, devices=[four[0], four[0]])
    with pytest.raises(InputError, match="replicas=2 does not divide 3"):
        LLM(tiny_folder, devices=four[:3], replicas=2)
