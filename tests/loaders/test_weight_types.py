"""Every type that the `gguf` package decodes, on every back end: its values, its size, and what the user is told."""

import re
from pathlib import Path

import gguf
import jax
import numpy as np
import pytest

from jaxinfer import LLM, SamplingParams, errors, load_model, ops
from jaxinfer.backends.dispatch import Backend
from jaxinfer.backends.widening import find_widening, widen
from jaxinfer.config import CACHE_FORMATS
from jaxinfer.errors import JaxinferWarning
from jaxinfer.loaders.assemble import assemble
from jaxinfer.loaders.held import warn_of_widening
from jaxinfer.loaders.open import describe, open_checkpoint
from jaxinfer.planner.footprint import Footprint
from jaxinfer.planner.memory_plan import Sizes
from jaxinfer.quant.array import abstract_array
from jaxinfer.quant.formats import FORMATS
from jaxinfer.runtime.offload.bus import Bus
from jaxinfer.runtime.offload.weights import host_tensors, load_split
from jaxinfer.sources.ggml_types import GGML_TYPES, GGML_TYPES_BY_NAME
from jaxinfer.tools.convert import convert
from tests.ops.backends import needs_kernels, slow
from tests.tiny_models import read_raw_gguf, write_gguf, write_raw_gguf

PACKED = [name for name, kind in GGML_TYPES_BY_NAME.items() if kind.quantized and hasattr(gguf.quants, name)]
BACKENDS = {"CPU": Backend("cpu"), "Triton": Backend("gpu"), "Mosaic GPU": Backend("mosaic"), "TPU": Backend("tpu")}
TPU = BACKENDS["TPU"]
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
TOKENS = np.array([[5, 287, 0, 100, 17, 200, 31, 64]])


@pytest.fixture(autouse=True)
def _warn_again(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())


def decode(rows, name):
    with np.errstate(all="ignore"):
        return gguf.dequantize(rows, gguf.GGMLQuantizationType[name])


def random_rows(name, rows, columns=256, peaks=(1e-5, 1e3), seed=0):
    """Rows of random blocks whose largest values lie between the `peaks`."""
    kind, rng = GGML_TYPES_BY_NAME[name], np.random.default_rng(seed)
    blocks = rng.integers(0, 256, (4096, kind.block_bytes), np.uint8)
    if name == "NVFP4":  # so that all four scales are sometimes small
        blocks[:, :4] %= rng.integers(1, 128, (4096, 1), np.uint8)
    largest = np.abs(decode(blocks, name)).max(axis=1)
    fitting = blocks[(largest > peaks[0]) & (largest < peaks[1])]
    return rng.choice(fitting, rows * columns // kind.block_values).reshape(rows, -1)


def float_tensors(folder):
    return read_raw_gguf(write_gguf(folder / "source.gguf", dtype=np.float32, **SHAPE))


@pytest.fixture(scope="module")
def float_model(tmp_path_factory):
    return float_tensors(tmp_path_factory.mktemp("float"))


def write_models(folder, float_model, name):
    """A model whose matrices all have this type, and the same in float32 as `gguf` decodes them."""
    keys, tensors = float_model
    shapes = {key: rows.view(np.float32).shape for key, (_, rows) in tensors.items() if rows.ndim == 2}
    packed = {key: random_rows(name, *shape, (0.06, 0.125), seed) for seed, (key, shape) in enumerate(shapes.items())}
    floats = {key: ("F32", decode(rows, name).view(np.uint8)) for key, rows in packed.items()}
    return (
        write_raw_gguf(folder / "packed.gguf", keys, tensors | {key: (name, rows) for key, rows in packed.items()}),
        write_raw_gguf(folder / "floats.gguf", keys, tensors | floats),
    )


def test_the_geometry_is_the_gguf_packages():
    for kind, geometry in gguf.GGML_QUANT_SIZES.items():
        ours = GGML_TYPES[kind.value]
        assert (ours.name, ours.block_values, ours.block_bytes) == (kind.name, *geometry)
    assert all(GGML_TYPES_BY_NAME[name] is format for name, format in FORMATS.items())


def reach(rows, name):
    """For each value, what its scale would give with the largest level; or, where that is enough, just the value."""
    if name == "NVFP4":
        blocks = rows.reshape(-1, 36).copy()
        blocks[:, 4:] = 0x77
        return decode(blocks, name)
    if name.startswith("IQ2"):  # levels are 8, 25 and 43
        return np.abs(decode(rows, name)).reshape(-1, 16).min(1).repeat(16) * 43 / 8
    return decode(rows, name)


def widenings():
    """Each distinct (type, row length, formats at hand) that some back end widens."""
    found = {}
    for name in PACKED:
        kind = GGML_TYPES_BY_NAME[name]
        for columns in (512, 3 * kind.block_values):
            for available in (tuple(FORMATS.values()), TPU.kernels.formats):
                if way := find_widening(kind, columns, available):
                    found.setdefault(f"{name}-{way.target.name}", (kind, columns, available))
    return [pytest.param(*case, id=name) for name, case in found.items()]


@pytest.mark.parametrize(("kind", "columns", "available"), widenings())
def test_widening_keeps_the_values(kind, columns, available):
    way, rows = find_widening(kind, columns, available), random_rows(kind.name, 600, columns)
    rows[0] = 0  # as a device's share is padded
    expected, widened = decode(rows, kind.name), decode(widen(rows, kind, available), way.target.name)
    assert way.target.quantized and way.target in available and not widened[0].any()
    if way.exact:
        np.testing.assert_array_equal(widened, expected)
    else:
        block = max(kind.block_values, way.target.block_values)
        misses, peaks = (np.abs(x).reshape(-1, block).max(1) for x in (widened - expected, reach(rows, kind.name)))
        assert (misses <= peaks / 100 + 2.0**-15).all()


@pytest.mark.parametrize("name", ["Q4_1", "IQ4_XS", "IQ2_XS", "IQ1_S"])
def test_a_damaged_factor_is_not_hidden(name):
    kind, rows = GGML_TYPES_BY_NAME[name], random_rows(name, 2)
    rows[1, :2] = 255
    target = find_widening(kind, 256, TPU.kernels.formats).target
    assert np.isnan(decode(widen(rows, kind, TPU.kernels.formats), target.name)).any(1).tolist() == [False, True]


def test_pack_widens_too():
    rows = random_rows("TQ1_0", 5)
    with pytest.warns(JaxinferWarning, match=r"no TQ1_0 kernel.* Q2_K \(exact\): 84 bytes a row instead of 54"):
        weight = ops.pack(rows, "tq1_0", backend="xla")
    np.testing.assert_array_equal(weight.banks[0].dequantize_tiles(0, slice(None)), decode(rows, "TQ1_0"))


def test_float64_becomes_float32():
    values = np.random.default_rng(0).standard_normal((3, 10))
    widened = widen(values.view(np.uint8), GGML_TYPES_BY_NAME["F64"], TPU.kernels.formats)
    np.testing.assert_array_equal(widened.view(np.float32), values.astype(np.float32))


_forward = jax.jit(lambda model, cache: model(TOKENS, cache)[0])


def logits(path, backend):
    model = load_model(path, backend=backend)
    return np.asarray(_forward(model, model.init_cache(1, 64)))


def model_cases():
    """By default, one type of each kind runs on the CPU kernels."""
    quick = {"IQ4_XS", "Q2_K", "MXFP4", "IQ2_XS", "IQ1_S"}
    for name in PACKED:
        yield pytest.param(name, "cpu", marks=[needs_kernels] if name in quick else [needs_kernels, slow])
        yield from (
            pytest.param(name, other, marks=slow) for other in ("xla", "interpret", "interpret-mosaic", "interpret-tpu")
        )


@pytest.mark.filterwarnings("ignore:.*lacks kernels")
@pytest.mark.parametrize(("name", "backend"), list(model_cases()))
def test_a_model_of_each_type_gives_the_logits_of_its_decoded_weights(tmp_path, float_model, name, backend):
    packed, floats = write_models(tmp_path, float_model, name)
    got, expected = logits(packed, backend), logits(floats, "xla")
    # The CPU's 8-bit activations cost about 1% in each matmul. Query rows in the wrong order would cost 30%.
    limit = 2.0**-4 if backend == "cpu" else 2.0**-9 if backend == "xla" and name in FORMATS else 2.0**-5
    assert np.linalg.norm(got - expected) < limit * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "backend", ["xla", "interpret", "interpret-mosaic", "interpret-tpu", pytest.param("cpu", marks=needs_kernels)]
)
@pytest.mark.parametrize("name", ["IQ4_XS", "IQ2_S", "IQ1_M"])
def test_the_plan_counts_the_bytes_that_are_loaded(tmp_path, float_model, name, backend):
    checkpoint = open_checkpoint(write_models(tmp_path, float_model, name)[0])
    held = sum(leaf.nbytes for leaf in jax.tree.leaves(assemble(checkpoint, Backend(backend))))
    assert Footprint(checkpoint.config, checkpoint.tensors, Backend(backend), on_cpu=False).weights == held


@needs_kernels
@pytest.mark.parametrize("name", ["interpret-tpu", "xla"])
def test_the_plan_counts_the_hosts_weights_in_the_hosts_own_types(tmp_path, float_model, name):
    checkpoint, backend = open_checkpoint(write_models(tmp_path, float_model, "IQ4_XS")[0]), Backend(name)
    sizes = Sizes(CACHE_FORMATS["f16"], 1, 128, 8, 1, 1, host_layers=1, host_embedding=True)
    bus = Bus(jax.devices()[0], backend)
    bus.host_backend = Backend("cpu")  # as beside any accelerator
    split = load_split(checkpoint, host_tensors(checkpoint.tensors, sizes), bus, False)
    held = sum({id(leaf): leaf.nbytes for leaf in jax.tree.leaves((split.layers, split.embedding))}.values())
    assert Footprint(checkpoint.config, checkpoint.tensors, backend, on_cpu=False).host(sizes)["weights"] == held


MATRIX_BLOCKS = 2 * 288 + 256 + 2 * 128 + 256 + 3 * 512  # of 256 values, in a model of SHAPE
NORM_BYTES = 3 * 256 * 4


def weights_size(block_bytes):
    size = MATRIX_BLOCKS * block_bytes + NORM_BYTES
    return f"{size / 1024:.1f} KiB"


def test_the_warning_gives_the_cost_and_a_recipe_that_needs_no_widening(tmp_path, float_model):
    model = describe(write_models(tmp_path, float_model, "IQ4_XS")[0])
    warn_of_widening(model.config, model.tensors, BACKENDS["Triton"])  # a warning would be an error
    cost = rf"tpu back end .* IQ4_XS as Q8_0 \(rounded\).* take {weights_size(8 * 34)} instead of {weights_size(136)}"
    with pytest.warns(JaxinferWarning, match=cost + ".* quantize='q4_0' takes"):
        warn_of_widening(model.config, model.tensors, TPU)


@needs_kernels
def test_an_engine_runs_a_widened_model_and_no_larger_recipe_is_advised(tmp_path, float_model):
    packed, floats = write_models(tmp_path, float_model, "TQ1_0")
    with pytest.warns(JaxinferWarning, match=r"TQ1_0 as Q2_K \(exact\).* in proportion$"):
        llm = LLM(packed, context=64, max_batch=1, backend="cpu", progress=False)
    with llm:
        (result,) = llm.generate(TOKENS[0].tolist(), SamplingParams(max_tokens=1, temperature=0))
    assert result.tokens == [logits(floats, "xla")[0, -1].argmax()]


@pytest.mark.parametrize("name", ["IQ1_S", "IQ2_XXS"])
def test_converting_keeps_every_type_as_it_is(tmp_path, float_model, name):
    path = write_models(tmp_path, float_model, name)[0]
    np.testing.assert_equal(read_raw_gguf(convert(path, tmp_path / "copy.gguf"))[1], read_raw_gguf(path)[1])


def table_cell(kind, backend):
    """Bits per weight in memory, and what the type is widened to."""
    way = find_widening(kind, 4096, backend.kernels.formats)
    planes = abstract_array(way.target if way else kind, backend.kernels.layout, 1, 4096, 4096).planes
    bits = f"{8 * sum(plane.size * plane.dtype.itemsize for plane in planes) / 4096**2:.2f}"
    return f"{bits} as {way.target.name}{'' if way.exact else '*'}" if way else bits


def test_the_table_in_the_docs():
    page = (Path(__file__).parents[2] / "docs" / "reference" / "models.md").read_text("utf-8")
    head, _, *lines = (
        re.search(r"^\| Type \| In the file .*?\n\n", page, re.MULTILINE | re.DOTALL)[0].strip().splitlines()
    )
    assert head == f"| Type | In the file | {' | '.join(BACKENDS)} |"
    expected = []
    for kind in (GGML_TYPES_BY_NAME[name] for name in ("F64", "F32", "F16", "BF16", *PACKED)):
        cells = (table_cell(kind, backend) for backend in BACKENDS.values())
        expected.append(f"| {kind.name} | {8 * kind.block_bytes / kind.block_values:.2f} | {' | '.join(cells)} |")
    assert sorted(lines) == sorted(expected)
