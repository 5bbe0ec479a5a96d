"""Lowering for a card, and the readers of the compiler's output. scripts/gpu_compile_report.py really compiles."""

from collections import Counter
from functools import partial

import jax
import numpy as np
import pytest

from jaxinfer.cache.pool import abstract_pool
from jaxinfer.config import CACHE_FORMATS
from jaxinfer.errors import InputError, UnsupportedError
from jaxinfer.layer_spec import PageGeometry
from jaxinfer.ops import RaggedBatch
from jaxinfer.pallas.tiles import Tuning
from jaxinfer.pallas.triton.attention import attention as triton_attention
from jaxinfer.tools.targets import compiler
from jaxinfer.tools.targets.cards import CARDS, find_card
from tools.compile_report import hlo, machine_code

needs_compiler = pytest.mark.skipif(
    bool(compiler.missing_reason()) or jax.config.jax_platforms != "cpu",
    reason="needs the CUDA compiler, and JAX_PLATFORMS=cpu",
)


def compile_for(card, function, *arguments, donate=()):
    sharding = jax.sharding.make_single_device_sharding(compiler.described_device(card))
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arguments)
    return compiler.compile_traced(card, jax.jit(function, donate_argnums=tuple(donate)).trace(*shapes))


LISTING = """
    /*0000*/  LDG.E R1, desc[UR4][R2.64] ;
    /*0010*/  LDGSTS.E.BYPASS.128 [R3], desc[UR4][R2.64] ;
    /*0020*/  @!P0 LDG.E.U16 R1, desc[UR4][R2.64] ;
    /*0030*/  HMMA.16816.F32 R20, R28, R38, R20 ;
    /*0040*/  @P1 BRA 0x10 ;
    /*0050*/  BRA.U UP0, 0x0 ;
    /*0060*/  BRA 0x60 ;
"""
HLO = """
  %p = s32[512,1024]{1,0} parameter(0)
  %copy.1 = s32[1024,512]{0,1} copy(%p)
  %loop_dynamic_update_slice_fusion = s32[512,1024]{1,0} fusion(%p)
  %other = f32[512,1024]{1,0} fusion(%p)
  %fusion.3.remat2 = f32[8]{0} fusion(%p), metadata={op_name="a.remat = b"}
  %chance = s32[8,65536]{1,0} fusion(%p)
  %w.1 = (s32[]) while(%t), condition=%c, body=%b, backend_config={"known_trip_count":{"n":"22"}}
  %w.2 = (s32[]) while(%t), condition=%c, body=%b, metadata={op_name="open loop"}
"""
THUNKS = """
001: kWhile [source | sink]
condition:
    002: kCustomKernel kernel=compare,
  body:
    000: kCommandBuffer
        003: kCustomKernel kernel=matmul_q4_k,
        005: kConditional
          false_branch:
            004: kCopy
    007: kConditional
      false_branch:
        006: kCustomKernel kernel=append,
008: kCustomKernel kernel=rms_norm,
"""


def test_only_the_innermost_loop_is_counted():
    (loop,) = machine_code.inner_loops(LISTING)
    assert (loop.total(), machine_code.tensor_instructions(loop)) == (4, 1)
    assert machine_code.loads_by_bits(loop) == {128: 1, 16: 1}


def test_a_loop_that_does_not_prefetch_is_found_too():
    (loop,) = machine_code.streaming_loops(LISTING.replace("LDGSTS.E.BYPASS", "LDG.E"))
    assert machine_code.loads_by_bits(loop) == {128: 1, 16: 1}


def test_copies_and_trips_to_the_host_are_found():
    compiled = compiler.Compiled(CARDS["h100"], None, HLO, THUNKS, ())
    assert hlo.large_copies(compiled, jax.ShapeDtypeStruct((512, 1024), np.int32)) == ["copy.1 (copy, s32[1024,512])"]
    assert hlo.host_round_trips(compiled) == ["a branch outside a CUDA graph", "open loop"]
    assert list(hlo.branches(compiled)) == [True, False]
    assert hlo.launches_per_layer(compiled) == 3
    assert hlo.rematerialized(compiled) == ["fusion.3.remat2"]


@pytest.mark.parametrize(
    "thunk",
    [
        "kernel=attend_q4, profile_annotation=a.46, launch dimensions=blocks: {16, 8, 17}, threads/block: {128, 1, 1}, "
        "cluster_dim=nullopt, shmem_bytes=23688, use_pdl=true",
        "attend_q4 grid: [16, 8, 17] threads: [128, 1, 1]  shared_memory: 23688 bytes",
    ],
)
def test_a_launch_is_read_as_each_version_of_jax_words_it(thunk):
    launch = machine_code.read_launch(f"  048: kCustomKernel [prev=047 (1) | next=049 (1)] {thunk}")
    assert launch == ("attend_q4", 2176, 128, 23688)


@pytest.mark.parametrize(
    ("opcode", "values"),
    [("HMMA.16816.F16", 256), ("HMMA.1688.F32", 128), ("IMMA.16832.S8.S8", 512), ("HGMMA.64x16x16.F32", 512)],
)
def test_values_are_counted_by_the_tensor_instructions_that_take_them(opcode, values):
    assert machine_code.instructions_per_value(Counter({opcode: 2, "LOP3.LUT": 62})) == 64 * 32 / (2 * values)


@needs_compiler
def test_a_sort_that_would_make_the_host_wait_on_a_real_card_is_noticed():
    with pytest.raises(UnsupportedError, match="sorts with CUB"):
        compile_for(CARDS["rtx5060"], jax.lax.sort, np.zeros((8, 1 << 17), np.float32))


def test_cards_are_found_by_their_usual_names():
    assert find_card("NVIDIA GeForce RTX 5060") is find_card("5060") is CARDS["rtx5060"]
    assert find_card("RTX A2000") is CARDS["a2000"] and find_card("Tesla T4") is CARDS["t4"]
    with pytest.raises(InputError, match="choose one of"):
        find_card("GTX 1080")


@needs_compiler
def test_a_pool_beyond_32_bit_offsets_is_updated_in_place():
    """Pallas takes 64-bit offsets above 4 GiB. Below, it counts elements in 31 bits, so none may be a single byte.

    tests/ptx/ executes such offsets.
    """
    geometry = PageGeometry(8, 64)
    pool = abstract_pool(geometry, 64, CACHE_FORMATS["f16"], 2200, 1)
    assert pool.keys.size > 2**32  # below this, LLVM rightly narrows the offsets again
    assert (
        min(
            p.dtype.itemsize
            for f in CACHE_FORMATS.values()
            for p in jax.tree.leaves(abstract_pool(geometry, 64, f, 1, 1))
        )
        > 1
    )
    x, batch = np.zeros((1, 8, 64), np.float32), RaggedBatch(*(np.zeros(s, np.int32) for s in (2, 1, (1, 8), 1)))
    attention = partial(triton_attention, window=None, scale=1.0, tuning=Tuning())
    compiled = compile_for(CARDS["a100"], attention, x, (x, x), pool, batch, np.int32(0), donate=[2])
    assert not hlo.large_copies(compiled, pool) and compiled.memory.temp_size_in_bytes < 2**20
