"""What the shared op suite leaves out: the TPU's own blocks and limits, its check on first use, and whole models."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer import LLM, SamplingParams, errors, load_model, ops
from jaxinfer.backends import first_use, tpu
from jaxinfer.backends.dispatch import Backend, choose_backend
from jaxinfer.backends.first_use import Outcome
from jaxinfer.cache import codec as kv_codec
from jaxinfer.config import CACHE_FORMATS
from jaxinfer.errors import JaxinferWarning, UnsupportedError
from jaxinfer.ops.linear import linear
from jaxinfer.pallas.tpu import matmul as tpu_matmul
from jaxinfer.pallas.tpu import schedule as tpu_schedule
from jaxinfer.quant import tpu_layout
from jaxinfer.quant.array import abstract_array
from jaxinfer.quant.formats import Q4_0, Q4_K, Q6_K
from tests.models.test_golden import NAMES, rms_error
from tests.ops.backends import slow, strict_tpu_interpreter
from tests.ops.test_attention import Sequences
from tests.ops.test_matmul import activations, assert_product, random_rows
from tests.tiny_models import GOLDEN

TWO_CORES = Backend("interpret-tpu", tuning=tpu.Tuning(cores=2, interpret=True))
CHIP = tpu.Tuning(interpret=True, device="test chip")


@pytest.fixture
def _new_process(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXINFER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(errors, "_warned", set())
    first_use.is_trusted.cache_clear()
    tpu.unchecked.cache_clear()
    yield
    tpu.unchecked.cache_clear()


def test_every_f16_is_widened_exactly():
    bits = np.arange(-(2**15), 2**15, dtype=np.int16)
    got = jax.jit(tpu_layout.widen_half)(bits.astype(np.int32))
    np.testing.assert_array_equal(got, bits.view(np.float16).astype(np.float32))


@pytest.mark.parametrize("dim", [16, 48, 128])
def test_the_rotation_as_a_matrix_is_the_same(dim):
    np.testing.assert_array_equal(kv_codec.hadamard_matrix(dim), jax.jit(kv_codec.hadamard)(np.eye(dim, dtype="f")))


@pytest.mark.parametrize("format", tpu_layout.TPU_FORMATS, ids=str)
def test_weights_fill_whole_registers_at_the_size_of_the_file(format):
    planes = abstract_array(format, "tpu", 1, 1024, 4096).planes
    size = sum(tpu_layout.tiled_bytes(plane.shape, plane.dtype.itemsize) for plane in planes)
    assert size == 1024 * (format.row_bytes(4096) + (32 if format == Q6_K else 0))


@slow
def test_partial_blocks_chunks_and_two_cores_change_no_bit():
    """The last block of tokens, of tiles and of steps is partial, and a few tokens get other chunks than many."""
    raw, values = random_rows(Q6_K, 600, 21 * 256)
    weight, x = ops.pack(raw, "Q6_K", backend=TWO_CORES), activations(300, values.shape[1])
    run = jax.jit(lambda x, weight, count: linear(x, (weight,), 0, count, TWO_CORES)[0])
    with strict_tpu_interpreter(detect_races=True, random_seed=1):
        whole, first, few = (np.asarray(run(rows, weight, n)) for rows, n in [(x, 300), (x, 9), (x[-3:], 3)])
    assert_product(few, x[-3:], values, "interpret-tpu", Q6_K)
    np.testing.assert_array_equal(whole[-3:], few)
    np.testing.assert_array_equal(first[:9], whole[:9])
    assert np.isnan(first[160:]).all()  # the block beyond the live tokens was never touched


@slow
@pytest.mark.parametrize("cache_name", ["f16", "q4"])
def test_long_deals_on_two_cores_and_tables_that_point_outside_the_pool(cache_name, monkeypatch):
    monkeypatch.setattr(tpu_schedule, "_MOST_OWNERS", 8)
    with strict_tpu_interpreter(random_seed=1):
        sequences = Sequences(TWO_CORES, cache_name, [330, 70], group=1, dim=16)
        sequences.assert_right(sequences.finish(200, most=200))
        before = jax.tree.map(np.array, sequences.pool)
        sequences.step([0, 0], 200)
        sequences.past[:], sequences.tails = (200, 0), np.int32([2, -7])
        sequences.step([130, 70], 200, pages=sequences.pages + sequences.pages.size)
    jax.tree.map(np.testing.assert_array_equal, sequences.pool, before)


@slow
@pytest.mark.parametrize("name", NAMES)
def test_golden_logits(name):
    """The looped model runs in the strict interpreter."""
    model, golden = load_model(GOLDEN / f"{name}.gguf", backend="interpret-tpu"), np.load(GOLDEN / f"{name}.npz")
    error = partial(rms_error, model, model.init_cache(1, 80), golden)
    assert (strict_tpu_interpreter()(error) if name == NAMES[0] else error)() < golden["peer_rms_error"]


@slow
def test_the_engine_gives_the_same_answer_in_a_batch(tiny_folder):
    prompts, params = [list(range(1, 63)), [5, 6, 7]], SamplingParams(max_tokens=5, temperature=0, logprobs=0)
    options = {"quantize": "q8_0", "kv_cache": "q4", "context": 128, "max_batch": 2, "prefix_cache": False}
    with LLM(tiny_folder, backend="interpret-tpu", progress=False, **options) as llm:
        together, alone = llm.generate(prompts, params), [llm.generate([prompt], params)[0] for prompt in prompts]
    assert [len(result.logprobs) for result in together] == [5, 5]
    assert [result.logprobs for result in together] == [result.logprobs for result in alone]


@slow
def test_the_kernels_pass_their_own_checks():
    kernels, q4 = tpu.unchecked(CHIP), CACHE_FORMATS["q4"]
    for outcome in first_use.check_matmul(kernels, Q4_K), first_use.check_attention(kernels, q4, 6, 128):
        assert outcome.passed and outcome.same_bits


@pytest.mark.usefixtures("_new_process")
def test_a_kernel_that_the_compiler_refuses_is_replaced_and_announced(monkeypatch):
    def refused(*_, **__):
        raise RuntimeError("Mosaic failed to compile TPU kernel")

    monkeypatch.setattr(tpu_matmul, "matmul", refused)
    backend, (raw, values), x = Backend("interpret-tpu", tuning=CHIP), random_rows(Q4_0, 20, 64), activations(2, 64)
    with pytest.warns(JaxinferWarning, match="test chip, the Q4_0 matmul kernel does not run .*Mosaic.*slower"):
        got = jax.jit(partial(ops.matmul, backend=backend))(x, ops.pack(raw, "Q4_0", backend=backend))
    assert_product(np.asarray(got), x, values, "xla", Q4_0)


@pytest.mark.usefixtures("_new_process")
@pytest.mark.parametrize(
    ("shape", "entries", "message"),
    [
        ({}, 1, "attention kernel .* disagrees"),
        ({"dim": 272}, 1, "heads of up to 256"),
        ({"group": 257}, 1, "up to 256 query heads"),
        ({}, 230_000, "230,000 entries .lower max_batch or context"),
    ],
)
def test_attention_falls_back_for_a_failed_check_and_beyond_its_limits(monkeypatch, shape, entries, message):
    monkeypatch.setattr(first_use, "check_attention", lambda *_: Outcome(2.0, True))
    attention = first_use.guarded(tpu.unchecked(CHIP), CHIP)["attention"]
    monkeypatch.setattr(first_use, "REFERENCE", SimpleNamespace(attention=lambda *_, **__: "reference"))
    sequences = Sequences("xla", "f16", [4], **shape)
    batch = ops.RaggedBatch(jnp.int32([0, 4]), sequences.past, np.zeros((1, entries), np.int32), sequences.tails)
    with pytest.warns(JaxinferWarning, match=message):
        assert attention(sequences.q[0], None, sequences.pool, batch, 0) == "reference"


@pytest.mark.usefixtures("_new_process")
def test_the_chip_that_is_present_decides(monkeypatch):
    def present(kind):
        chip = SimpleNamespace(device_kind=kind, num_cores=2, client=SimpleNamespace(platform_version="test"))
        monkeypatch.setattr(tpu, "_chip", lambda: kind and chip)

    present(None)
    with pytest.raises(UnsupportedError, match="sees no TPU"):
        choose_backend("tpu")
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    present("TPU v3")
    with pytest.warns(JaxinferWarning, match="XLA reference.*TPU v3"):
        assert choose_backend("auto").name == "xla"
    present("TPU v4")
    chosen = choose_backend("auto")
    assert (chosen.name, chosen.tuning.cores, chosen.tuning.interpret) == ("tpu", 2, False)
    assert chosen.tuning.device.startswith("TPU v4")
