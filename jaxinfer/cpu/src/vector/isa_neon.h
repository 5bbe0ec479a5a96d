// The primitives of `isa_portable.h` on 64-bit Arm with the dot-product extension.
#pragma once

constexpr int kLanes = 4;
constexpr int kRegisters = 32;
constexpr bool kNarrowSums = false;
constexpr int kSignedOffset = 0, kLargeOffset = 0;  // both operands of its dot product are signed

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
INLINE Ints load_halfwords(const void* from) { return Ints(vmovl_u16(load<uint16x4_t>(from))); }
INLINE Floats load_halves(const void* from) { return Floats(vcvt_f32_f16(load<float16x4_t>(from))); }
INLINE void store_halves(uint16_t* to, Floats x) { store(to, vcvt_f16_f32(float32x4_t(x))); }

INLINE void store_bytes(int8_t* to, Ints x) {
  const int16x4_t shorts = vmovn_s32(int32x4_t(x));
  store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

INLINE void store_crossed_shorts(int16_t* to, Ints x) { store(to, vmovn_s32(int32x4_t(Ints{x[0], x[2], x[1], x[3]}))); }

INLINE Words look_up_bytes(Words table, Words indices) {
  return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
}

INLINE Ints dot_shorts(Ints sums, Ints a, Ints b) {
  const int16x8_t left = int16x8_t(a), right = int16x8_t(b);
  return sums + Ints(vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right)));
}

INLINE Ints dot_bytes(Ints sums, Ints codes, Ints x) {
  return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(codes), int8x16_t(x)));
}
INLINE Ints dot_signed_bytes(Ints sums, Ints weights, Ints x) { return dot_bytes(sums, weights, x); }
