"""Single instructions against NumPy, with the layouts and edge cases of NVIDIA's PTX ISA manual."""

import ml_dtypes
import numpy as np
import pytest

from tests.ptx.snippets import on_registers

LANES = np.arange(32)
GROUP, MEMBER = LANES // 4, LANES % 4  # the manual's groupID and threadID_in_group
assert_equal = np.testing.assert_array_equal


def words(count, threads=32):
    return np.random.default_rng(0).integers(0, 2**32, (count, threads), np.uint32)


def test_bit_fields():
    a, b, c = words(3)
    body = """
      lop3.b32 %r12, %r0, %r1, %r2, 0xEA;
      prmt.b32 %r13, %r0, %r1, 0x4B70;
      bfe.s32 %r14, %r0, 9, 5;
      shf.r.wrap.b32 %r15, %r0, %r1, 44;"""
    logic, permuted, field, shifted = on_registers(body, a, b, c, results=4)
    assert_equal(logic, a & b | c)
    assert_equal(permuted, a & 255 | b >> 24 << 8 | (a >> 31) * 255 << 16 | b << 24)
    assert_equal(field.view(np.int32), (a << 18).view(np.int32) >> 27)
    assert_equal(shifted, a >> 12 | b << 20)


def test_integer_products_and_long_shifts():
    a, b, c = words(3)
    body = """
      dp4a.u32.s32 %r12, %r0, %r1, %r2;
      mul.wide.s32 %a0, %r0, %r1; shr.s64 %a0, %a0, 7; mov.b64 {%r13, %r14}, %a0;
      shr.s32 %r15, %r0, 40;"""
    dot, low, high, sign = on_registers(body, a, b, c, results=4)
    products = a.view(np.uint8).astype(np.int64) * b.view(np.int8)
    assert_equal(dot, (products.reshape(32, 4).sum(1) + c).astype(np.uint32))
    assert_equal(
        np.stack([low, high], 1).view(np.int64).ravel(), a.view(np.int32).astype(np.int64) * b.view(np.int32) >> 7
    )
    assert_equal(sign.view(np.int32), a.view(np.int32) >> 31)


def test_packed_halves_round_once_and_keep_subnormals():
    a, b, c = np.random.default_rng(0).standard_normal((3, 64)).astype(np.float16)
    a[:2], b[:2], c[:2] = (3, 2**-20), (683, 0.5), (2**-24, 0)  # 2049 is a tie, but for c
    body = "fma.rn.f16x2 %r12, %r0, %r1, %r2; sub.f16x2 %r13, %r0, %r1; mul.rn.f16x2 %r14, %r0, %r1;"
    fused, difference, product = on_registers(body, a, b, c, results=3).view(np.float16)
    assert_equal(fused, (a.astype(np.float64) * b + c).astype(np.float16))
    assert_equal(fused[:2], [2050, 2**-21])
    assert_equal([difference, product], [a - b, a * b])


def test_conversions():
    x = np.float32([np.nan, 3e9, -3e9, 2.5, -2.5, 65520, 1e-7, 1 + 2**-8] * 4)
    body = """
      cvt.rni.s32.f32 %r12, %r0;
      cvt.rn.f16x2.f32 %r13, %r0, %r1;
      cvt.rn.bf16x2.f32 %r14, %r0, %r1;
      fma.rm.f32 %r15, %r0, 0f00000001, 0f3F800000;"""
    whole, halves, brains, floored = on_registers(body, x, x[::-1], results=4)
    assert_equal(whole.view(np.int32)[:5], [0, 2**31 - 1, -(2**31), 2, -2])
    pairs = np.stack([x[::-1], x], 1).ravel()
    with np.errstate(over="ignore"):
        assert_equal(halves.view(np.float16), pairs.astype(np.float16))
    assert_equal(
        brains.view(ml_dtypes.bfloat16).astype(np.float32), pairs.astype(ml_dtypes.bfloat16).astype(np.float32)
    )
    assert_equal(floored.view(np.float32)[3:5], [1, 1 - 2**-24])


def test_approximations_and_nan():
    x = np.float32([-140, np.nan, *np.linspace(-20, 20, 30)])
    body = """
      ex2.approx.ftz.f32 %r12, %r0; rcp.approx.f32 %r13, %r0;
      max.f32 %r14, %r0, 0f3F800000; max.NaN.f32 %r15, %r0, 0f3F800000;"""
    power, reciprocal, most, most_or_nan = on_registers(body, x, results=4).view(np.float32)
    np.testing.assert_allclose([power, reciprocal], [np.where(x < -126, 0, np.exp2(x)), 1 / x], rtol=2e-7)
    assert_equal([most, most_or_nan], [np.fmax(x, 1), np.maximum(x, 1)])


def test_lanes_meet_again_after_a_loop_of_their_own_length():
    x = words(1, 64)[0] % 50
    body = """
      mov.u32 %r1, 0;
      again: setp.eq.u32 %p0, %r0, 0; @!%p0 bra more;
      redux.sync.add.u32 %r12, %r1, -1;
      shfl.sync.bfly.b32 %r13, %r1, 5, 31, -1;
      shfl.sync.up.b32 %r14|%p1, %r1, 3, 0x1800, -1;
      vote.sync.ballot.b32 %r15, %p1, -1;
      bra done;
      more: add.u32 %r1, %r1, %r0; sub.u32 %r0, %r0, 1; bra again;
      done:"""
    total, across, up, in_range = on_registers(body, x, results=4)
    sums, threads = x * (x + 1) // 2, np.arange(64)
    assert_equal(total, sums.reshape(2, 32).sum(1).repeat(32))
    assert_equal([across, up], [sums[threads ^ 5], sums[np.where(threads % 8 < 3, threads, threads - 3)]])
    assert_equal(in_range, 0xF8F8F8F8)


def test_matrices_through_shared_memory():
    x = words(2)
    body = """
      mad.lo.u32 %r2, %t, 16, %s;
      stmatrix.sync.aligned.m8n8.x2.shared.b16 [%r2], {%r0, %r1};
      ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%r12, %r13}, [%r2];
      movmatrix.sync.aligned.m8n8.trans.b16 %r14, %r0;
      mad.lo.u32 %r2, %t, 4, %s; ld.shared.b32 %r15, [%r2+128];"""
    first, second = x.view(np.uint16).reshape(2, 8, 8)
    got = on_registers(body, *x, results=4).view(np.uint16).reshape(4, 8, 8)
    assert_equal(got, [first.T, second.T, first.T, second])


@pytest.mark.parametrize(
    ("opcode", "types"),
    [
        ("m16n8k16.row.col.f32.f16.f16.f32", (np.float16, np.float16, np.float32)),
        ("m16n8k16.row.col.f16.f16.f16.f16", (np.float16, np.float16, np.float16)),
        ("m16n8k32.row.col.satfinite.s32.u8.s8.s32", (np.uint8, np.int8, np.int32)),
        ("m16n8k32.row.col.s32.s8.s8.s32", (np.int8, np.int8, np.int32)),
    ],
)
def test_matrix_products(opcode, types):
    rng, per_register = np.random.default_rng(0), 4 // np.dtype(types[0]).itemsize
    depth, most = 8 * per_register, 8 if per_register == 2 else 128  # so that every sum is exact
    shapes = (16, depth), (depth, 8), (16, 8)
    a, b, c = (rng.integers(-most, most, shape).astype(type) for shape, type in zip(shapes, types, strict=True))
    rows, along = GROUP[:, None], MEMBER[:, None] * per_register + np.arange(per_register)

    def sums(matrix):
        pairs = [matrix[rows + band, MEMBER[:, None] * 2 + np.arange(2)] for band in (0, 8)]
        return pairs if matrix.itemsize == 2 else [pair[:, i] for pair in pairs for i in range(2)]

    fragments = [a[rows + band, along + half] for half in (0, depth // 2) for band in (0, 8)]
    fragments += [b[along + half, rows] for half in (0, depth // 2)] + sums(c)
    count = len(sums(c))
    results, addends = (", ".join(f"%r{first + i}" for i in range(count)) for first in (12, 6))
    body = f"mma.sync.aligned.{opcode} {{{results}}}, {{%r0, %r1, %r2, %r3}}, {{%r4, %r5}}, {{{addends}}};"
    want = (a.astype(np.float64) @ b + c).astype(c.dtype)
    assert_equal(on_registers(body, *fragments, results=count).view(c.dtype), np.reshape(sums(want), (count, -1)))
