"""Planted faults must stop the executor: in lines of PTX, in Pallas kernels, and in the real matmul's PTX."""

import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from jaxinfer import ops
from jaxinfer.quant.formats import Q4_K
from tests.ops.test_matmul import activations, random_rows
from tests.ptx.snippets import run
from tools.ptx import hook
from tools.ptx.parser import UnknownInstruction

Fault = jax.errors.JaxRuntimeError
X = np.arange(64, dtype=np.float32)
COPY = "mad.lo.u32 %r1, %t, 4, %s; cp.async.ca.shared.global [%r1], [%x], 4; cp.async.commit_group;"
OWN_WORD = "mad.lo.u32 %r1, %t, 4, %s; st.shared.b32 [%r1], %t;"
FAULTS = {
    "ld.global.b32 %r0, [%x+256];": "out of bounds",
    "ld.global.b32 %r0, [%x+-4];": "out of bounds",
    "st.global.b32 [%y+256], %block;": "out of bounds",
    "ld.global.b32 %r0, [%x+2];": "misaligned",
    "ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%x+8];": "misaligned",
    "st.shared.b32 [%s+512], %block;": "out of bounds: .* shared",
    "ld.shared.b32 %r0, [%s+-4];": "out of bounds: .* shared",
    "st.shared.b32 [%s+2], %block;": "misaligned: .* shared",
    "ld.global.b32 %r0, [%y];": "unwritten",
    "ld.shared.b32 %r0, [%s];": "unwritten",
    "setp.eq.u32 %p0, %block, 0; @%p0 st.shared.b32 [%s], %block; bar.sync 0; ld.shared.b32 %r0, [%s];": "unwritten",
    f"{COPY} cp.async.wait_group 1; bar.sync 0; ld.shared.b32 %r0, [%r1];": "nobody waited",
    "st.global.b32 [%x], %block;": "write to an input",
    "st.global.b32 [%y], %block;": "race between blocks: .* wrote",
    "setp.eq.u32 %p0, %block, 0; @%p0 st.global.b32 [%state], 1; @!%p0 ld.global.b32 %r0, [%state];": "between blocks",
    "setp.eq.u32 %p0, %block, 1; @%p0 st.global.b32 [%state], 1; @!%p0 ld.global.b32 %r0, [%state];": "between blocks",
    f"{OWN_WORD} ld.shared.b32 %r0, [%s];": "race between warps",
    f"{OWN_WORD} bar.sync 0; ld.shared.b32 %r0, [%s+252]; st.shared.b32 [%r1], %block;": "race between warps",
    "st.global.b32 [%state], 1; ld.global.nc.b32 %r0, [%state];": "race with a cache",
    "st.global.b32 [%y], %t;": "race between lanes",
    "setp.lt.u32 %p0, %t, 5; @%p0 bar.sync 0;": "divergence",
    "spin: bra spin;": "endless loop",
}


@pytest.mark.parametrize(("body", "message"), FAULTS.items(), ids=range(len(FAULTS)))
def test_faulty_lines(body, message):
    with pytest.raises(Fault, match=message):
        run(body, X, X, blocks=2, threads=64)


@pytest.mark.parametrize(
    "body",
    ["frobnicate.b32 %r0, %r1;", "add.cc.u32 %r0, %r1, %r2;", "mul.rs.f32 %r0, %r1, %r2;", "mov.u32 %r0, %smid;"],
)
def test_unknown_instructions(body):
    with pytest.raises(UnknownInstruction, match=r"unknown .* in line 17"):
        run(body, X, X, is_valid=False)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int32])
def test_what_one_kernel_leaves_unwritten_the_next_may_not_read(dtype):
    half_written = run("st.global.b32 [%y], %block;", X, X.astype(dtype))
    run("ld.global.b32 %r0, [%x];", half_written, X)
    with pytest.raises(Fault, match="unwritten"):
        run("ld.global.b32 %r0, [%x+8];", half_written, X)


# The second warp of each block writes a part. The block that arrives last adds the parts up, and resets the counter.
MERGE = """
  setp.eq.u32 %p0, %t, 0; setp.eq.u32 %p1, %t, 32;
  mad.wide.u32 %a0, %block, 4, %y; add.u32 %r0, %block, 10;
  @%p1 st.global.b32 [%a0+4], %r0;
  {barrier}
  {before} @%p0 atom.{ordering}.gpu.global.add.u32 %r1, [%state], 1; {after}
  @%p0 st.shared.b32 [%s], %r1;
  bar.sync 0;
  ld.shared.b32 %r1, [%s]; setp.ne.u32 %p2, %r1, {last}; @%p2 ret;
  ld.global.b32 %r2, [%y+4]; ld.global.b32 %r3, [%y+8]; add.u32 %r2, %r2, %r3;
  @%p1 st.global.b32 [%y], %r2; @%p1 st.global.b32 [%state], 0;"""


def merge(ordering="acq_rel", barrier="bar.sync 0;", before="", after=""):
    body = MERGE.format(ordering=ordering, barrier=barrier, before=before, after=after, last=1)
    return run(body, X, np.zeros(3, np.int32), blocks=2, threads=64).tolist()


def test_atomics_that_release_and_acquire_order_blocks():
    assert merge() == merge() == merge("relaxed", before="membar.gl;", after="fence.acq_rel.gpu;") == [21, 10, 11]


@pytest.mark.parametrize(
    "mistake",
    [
        {"ordering": "relaxed"},
        {"ordering": "acquire"},
        {"ordering": "release"},
        {"ordering": "relaxed", "before": "membar.cta;", "after": "membar.gl;"},
        {"barrier": ""},
    ],
    ids=str,
)
def test_weaker_ones_do_not(mistake):
    with pytest.raises(Fault, match="race between blocks"):
        merge(**mistake)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda i, x, out: out.__setitem__(i, x[i + 1]), "out of bounds"),
        (lambda i, x, out: out.__setitem__(0, x[i]), "race between blocks"),
        (lambda i, x, out: out.__setitem__(i, out[i] + 1), "unwritten"),
    ],
)
def test_faulty_pallas_kernels(triton, kernel, message):
    options = {"grid": (2,), "compiler_params": triton.CompilerParams()}
    with pytest.raises(Fault, match=message):
        np.asarray(pl.pallas_call(lambda *refs: kernel(pl.program_id(0), *refs), X[:2], **options)(X[:2]))


def test_a_pallas_kernel_whose_last_block_merges(triton):
    def kernel(counts, x, _, counter, parts, total):
        parts[pl.program_id(0)] = 2 * x[pl.program_id(0)]
        triton.debug_barrier()
        arrived = triton.atomic_add(counter, (0,), 1)

        @pl.when(arrived == 3 if counts else pl.program_id(0) == 3)
        def merge():
            total[...] = parts[...].sum(0)

    def total(counts):
        options = {"grid": (4,), "input_output_aliases": {1: 0}, "compiler_params": triton.CompilerParams(num_warps=4)}
        shapes = [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in (counter, x, x[0])]
        return np.asarray(pl.pallas_call(partial(kernel, counts), shapes, **options)(x, counter)[2])

    x, counter = np.arange(512, dtype=np.float32).reshape(4, 128), jnp.zeros(1, jnp.int32)
    np.testing.assert_array_equal(total(counts=True), 2 * x.sum(0))
    with pytest.raises(Fault, match="unwritten"):  # the block with the last number need not be the last to arrive
        total(counts=False), total(counts=False)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r"mma\.sync", "mma.sp.sync", "unknown instruction"),
        (r"(cvta\.to\.global\.u64\s+(%\w+),.*;)", r"\1 add.s64 \2, \2, 2;", "misaligned"),
        (r"(cvta\.to\.global\.u64\s+(%\w+),.*;)", r"\1 add.s64 \2, \2, 16;", "out of bounds"),
        (r"%ctaid\.[xyz]", "0", "race between blocks"),
        (r"(@\S+\s+)?st\.global[^;]*;", "", "unwritten"),
        (r"cp\.async\.wait_group\s+\d+", "cp.async.wait_group 99", "nobody waited"),
        (r"bar\.sync\s+0;", "", "unwritten|race between warps"),
    ],
    ids=["opcode", "alignment", "bounds", "block", "store", "wait", "barrier"],
)
def test_faults_planted_in_the_real_matmul(backend, monkeypatch, old, new, message):
    if "mosaic" in backend and old.startswith(("cp", "bar")):
        pytest.skip("the Mosaic GPU matmul has no shared memory")

    def planted(*arguments, sound=hook.launch_for):
        launch = sound(*arguments)
        return replace(launch, ptx=re.sub(old, new, launch.ptx))

    weight = ops.pack(random_rows(Q4_K, 256, 256)[0], "Q4_K", backend=backend)
    product = partial(ops.matmul, weight=weight, backend=backend)
    monkeypatch.setattr(hook, "launch_for", planted)
    with pytest.raises((Fault, UnknownInstruction), match=message):
        np.asarray(jax.jit(lambda x: product(product(x)))(activations(3, 256)))
