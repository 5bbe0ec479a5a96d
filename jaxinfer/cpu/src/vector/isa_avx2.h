// The primitives of `isa_portable.h` on AVX2, with or without AVX-VNNI.
#pragma once

constexpr int kLanes = 8;
constexpr int kRegisters = 16;
constexpr int kLargeOffset = 128;

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Ints load_halfwords(const void* from) { return Ints(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE void store_halves(uint16_t* to, Floats x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

INLINE __m128i to_shorts(Ints x) {
  return _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
}

INLINE void store_bytes(int8_t* to, Ints x) {
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(to_shorts(x), to_shorts(x))));
}

INLINE void store_crossed_shorts(int16_t* to, Ints x) {
  store(to, to_shorts(Ints(_mm256_shuffle_epi32(__m256i(x), 0xd8))));
}

INLINE Words look_up_bytes(Words table, Words indices) {
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

#ifdef JAXINFER_ISA_avxvnni
constexpr bool kNarrowSums = false;
constexpr int kSignedOffset = 128;

INLINE Ints dot_shorts(Ints sums, Ints a, Ints b) {
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
}

INLINE Ints dot_bytes(Ints sums, Ints codes, Ints x) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes), __m256i(x)));
}

INLINE Ints dot_signed_bytes(Ints sums, Ints weights, Ints x) {
  return dot_bytes(sums, weights ^ int32_t(0x80808080), x);
}
#else
constexpr bool kNarrowSums = true;
constexpr int kSignedOffset = 0;

INLINE Ints short_products(Ints a, Ints b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
INLINE Ints byte_products(Ints codes, Ints x) { return Ints(_mm256_maddubs_epi16(__m256i(codes), __m256i(x))); }
INLINE Ints add_shorts(Ints a, Ints b) { return Ints(_mm256_add_epi16(__m256i(a), __m256i(b))); }

// Byte `index` of each lane, in both of the lane's halves.
template <bool Signed>
INLINE Ints byte_as_factor(Words bytes, int index) {
  const Words from = Words{0, 4, 8, 12, 0, 4, 8, 12} + index;
  const Words picks = Signed ? from * 0x01000100 + 0x00800080 : from * 0x00010001 + 0x80008000;
  const __m256i pairs = _mm256_shuffle_epi8(__m256i(bytes), __m256i(picks));
  return Ints(Signed ? _mm256_srai_epi16(pairs, 8) : pairs);
}

INLINE bool is_known_zero(Ints x) {
  const int32_t any = x[0] | x[1] | x[2] | x[3] | x[4] | x[5] | x[6] | x[7];
  return __builtin_constant_p(any) && any == 0;
}

// The additions are written out, because the compiler would reorder their chains into trees, which spill. It then no
// longer drops an addition to zero by itself.
INLINE Ints dot_shorts(Ints sums, Ints a, Ints b) {
  if (is_known_zero(sums)) return short_products(a, b);
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(short_products(a, b)));
  return sums;
}

INLINE Ints dot_bytes(Ints sums, Ints codes, Ints x) {
  if (is_known_zero(sums)) return byte_products(codes, x);
  asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(byte_products(codes, x)));
  return sums;
}

INLINE Ints dot_signed_bytes(Ints sums, Ints weights, Ints x) {
  const __m256i pairs =
      _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(weights)), _mm256_sign_epi8(__m256i(x), __m256i(weights)));
  return dot_shorts(sums, Ints(pairs), Ints{} + 0x10001);
}
#endif
