// Vector arithmetic on top of the primitives. Contraction is off, so each operation rounds exactly as written.
#pragma once

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls visit(Constant<n>) for an n from 1 to Most, so that a tile's size is known when compiling.
template <int Most, class Visit>
INLINE void with_constant(int n, Visit visit) {
  if (n == Most) return visit(Constant<Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(n, visit);
}

template <class T>
INLINE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
INLINE constexpr T greater(T a, T b) {
  return a > b ? a : b;
}

INLINE Floats all(float x) { return x - Floats{}; }
INLINE Ints all_words(const void* from) { return Ints{} + load<int32_t>(from); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats abs(Floats x) { return Floats(Ints(x) & 0x7fffffff); }
INLINE Floats clamp(Floats x, float low, float high) { return min(all(high), max(all(low), x)); }  // keeps NaN

INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

// Adding this to a small float leaves the nearest integer in the low bits.
constexpr float kRounder = 12582912.f;
INLINE Ints rounded_int(Floats x_plus_rounder) { return Ints(Words(x_plus_rounder) - 0x4b400000); }

// Lane i becomes lane i ^ Distance.
template <int Distance, class Vector>
INLINE Vector swap_lanes(Vector x) {
#ifdef __clang__
  Vector swapped;
  UNROLLED_FOR (int i = 0; i < kLanes; ++i) swapped[i] = x[i ^ Distance];
  return swapped;
#else
  return __builtin_shuffle(x, lane_numbers() ^ Distance);
#endif
}

// Leaves the combination of all lanes in every lane.
template <int Distance = kLanes / 2, class Vector, class Combine>
INLINE Vector across(Vector x, Combine combine) {
  x = combine(x, swap_lanes<Distance>(x));
  if constexpr (Distance > 1) return across<Distance / 2>(x, combine);
  return x;
}

INLINE Floats sum_across(Floats x) {
  return across(x, [](Floats a, Floats b) { return a + b; });
}
INLINE Floats max_across(Floats x) {
  return across(x, [](Floats a, Floats b) { return max(a, b); });
}

// Exactly 1 at 0, and exactly 0 from -127 down.
INLINE Floats exp2(Floats x) {
  x = clamp(x, -127, 128);
  const Floats shifted = x + (kRounder + 127), fraction = x - (shifted - (kRounder + 127));
  constexpr float kCoefficients[] = {1.3390863e-3f, 9.6180569e-3f, 5.5503571e-2f, 2.4022651e-1f, 6.9314719e-1f, 1.f};
  Floats series = all(1.5461445e-4f);
  UNROLLED_FOR (float coefficient : kCoefficients) series = multiply_add(series, fraction, all(coefficient));
  return series * Floats(Words(shifted) << 23);
}

constexpr float kLog2E = 1.44269504f;

INLINE Floats times_sigmoid(Floats x, Floats gate) { return x / (exp2(gate * -kLog2E) + 1.f); }
INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

// The tanh form, since 1 + tanh(u) = 2 sigmoid(2u).
INLINE Floats gelu(Floats x) {
  constexpr float kLinear = 1.59576912f, kCubic = 0.044715f * kLinear;  // the first is 2 sqrt(2 / pi)
  return times_sigmoid(x, x * multiply_add(x * x, all(kCubic), all(kLinear)));
}

INLINE Floats load_some(const float* from, int64_t count) {
  if (count >= kLanes) return load<Floats>(from);
  Floats x = {};
  for (int i = 0; i < count; ++i) x[i] = from[i];
  return x;
}

INLINE void store_some(float* to, int64_t count, Floats x) {
  if (count >= kLanes) return store(to, x);
  for (int i = 0; i < count; ++i) to[i] = x[i];
}

// Writes an aligned vector without first reading its line. Other threads see it after `finish_streaming`.
#if defined(JAXINFER_ISA_avx512vnni) && !defined(JAXINFER_EMULATED)
INLINE void stream(float* to, Floats x) { _mm512_stream_ps(to, x); }
INLINE void finish_streaming() { _mm_sfence(); }
#elif (defined(JAXINFER_ISA_avx2) || defined(JAXINFER_ISA_avxvnni)) && !defined(JAXINFER_EMULATED)
INLINE void stream(float* to, Floats x) { _mm256_stream_ps(to, x); }
INLINE void finish_streaming() { _mm_sfence(); }
#else
INLINE void stream(float* to, Floats x) { store(to, x); }
INLINE void finish_streaming() {}
#endif

// Adds the sums that `dot_bytes` kept, each times a factor, to int32 totals.
INLINE Ints as_factor(Ints factor) { return kNarrowSums ? (factor & 0xffff) | Ints(Words(factor) << 16) : factor; }

#ifndef JAXINFER_ISA_avx2
template <bool Signed>
INLINE Ints byte_as_factor(Words bytes, int index) {
  return as_factor(Signed ? Ints(bytes << (24 - 8 * index)) >> 24 : Ints(bytes >> 8 * index & 255));
}
#endif

INLINE Ints add_scaled(Ints totals, Ints sums, Ints factor) {
  return kNarrowSums ? dot_shorts(totals, sums, factor) : totals + sums * factor;
}

// `dot_bytes` with the same four bytes in every lane, where they meet only one vector of codes.
INLINE Ints dot_bytes_once(Ints sums, Ints codes, const int8_t* four) {
#if defined(JAXINFER_ISA_avx512vnni) && !defined(JAXINFER_EMULATED)
  // The instruction can repeat them as it loads them, but GCC spends another on that.
  asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(codes), "m"(*reinterpret_cast<const int32_t*>(four)));
  return sums;
#else
  return dot_bytes(sums, codes, all_words(four));
#endif
}

INLINE Ints widen(Ints sums) { return add_scaled(Ints{}, sums, as_factor(Ints{} + 1)); }

INLINE Words gather(const uint32_t* table, Words indices) {
  Words entries;
  UNROLLED_FOR (int i = 0; i < kLanes; ++i) entries[i] = table[indices[i]];
  return entries;
}

// Walks ahead of a loop through memory that will be needed next.
struct Prefetcher {
  uintptr_t address;
  int step;

  INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address));
    address += step;
  }
};

template <int Bytes>
INLINE void prefetch(const void* base, int distance) {
  Prefetcher ahead{reinterpret_cast<uintptr_t>(base) + distance, 64};
  UNROLLED_FOR (int i = 0; i < Bytes; i += 64) ahead.advance();
}
