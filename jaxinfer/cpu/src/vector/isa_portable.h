// The primitives in plain C++ on 128-bit vectors, for any processor. This version defines what the others must do.
#pragma once

constexpr int kLanes = 4;
constexpr int kRegisters = 16;
constexpr bool kNarrowSums = true;  // `dot_bytes` keeps two wrapping int16 sums in a lane, not one int32
constexpr int kSignedOffset = 0;    // what `dot_signed_bytes` adds to each weight
constexpr int kLargeOffset = 128;   // makes any level a byte that `dot_bytes` takes

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));
using Shorts = int16_t __attribute__((vector_size(16)));
using Halfwords = uint16_t __attribute__((vector_size(16)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
// Both give `b` when either is NaN.
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

INLINE Ints load_halfwords(const void* from) {
  using Four = uint16_t __attribute__((vector_size(8)));
  return __builtin_convertvector(load<Four>(from), Ints);
}

INLINE Floats load_halves(const void* from) {
  const Ints half = load_halfwords(from), magnitude = half & 0x7fff;
  const Ints normal = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7c00) & 112 << 23);
  const Ints small = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  return Floats((magnitude < 0x400 ? small : normal) | Ints(Words(half & 0x8000) << 16));
}

INLINE void store_halves(uint16_t* to, Floats x) {
  for (int i = 0; i < kLanes; ++i) to[i] = float_to_half(x[i]);
}

INLINE void store_bytes(int8_t* to, Ints x) {
  for (int i = 0; i < kLanes; ++i) to[i] = int8_t(x[i]);
}

// Stores every four in the order 0 2 1 3, which pairs them with the even and the odd bytes of a word.
INLINE void store_crossed_shorts(int16_t* to, Ints x) { to[0] = x[0], to[1] = x[2], to[2] = x[1], to[3] = x[3]; }

// Each byte of `indices`, which is below 16, picks a byte of `table`. A wider table repeats its 16 bytes.
NOINLINE Words look_up_bytes(Words table, Words indices) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  Bytes picked;
  for (int i = 0; i < 16; ++i) picked[i] = Bytes(table)[Bytes(indices)[i]];
  return Words(picked);
}

INLINE Ints low_short(Ints x) { return Ints(Words(x) << 16) >> 16; }
INLINE Halfwords low_byte(Ints x) { return Halfwords(Shorts(Halfwords(x) << 8) >> 8); }
INLINE Halfwords high_byte(Ints x) { return Halfwords(Shorts(x) >> 8); }

// Adds, per lane, the dot product of two int16 pairs.
INLINE Ints dot_shorts(Ints sums, Ints a, Ints b) { return sums + low_short(a) * low_short(b) + (a >> 16) * (b >> 16); }

// Adds, per lane, the dot product of four codes with four signed bytes. No two products may pass 16 bits.
INLINE Ints dot_bytes(Ints sums, Ints codes, Ints x) {
  return Ints(Halfwords(sums) + (Halfwords(codes) & 255) * low_byte(x) + (Halfwords(codes) >> 8) * high_byte(x));
}

// The same for signed weights, into int32 sums. No x may be -128.
INLINE Ints dot_signed_bytes(Ints sums, Ints weights, Ints x) {
  const Ints pairs = Ints(low_byte(weights) * low_byte(x) + high_byte(weights) * high_byte(x));
  return sums + low_short(pairs) + (pairs >> 16);
}
