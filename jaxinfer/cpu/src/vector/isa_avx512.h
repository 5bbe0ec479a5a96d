// The primitives of `isa_portable.h` on AVX-512 with VNNI.
#pragma once

constexpr int kLanes = 16;
constexpr int kRegisters = 32;
constexpr bool kNarrowSums = false;
constexpr int kSignedOffset = 128, kLargeOffset = 128;

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Ints load_halfwords(const void* from) { return Ints(_mm512_cvtepu16_epi32(load<__m256i>(from))); }
INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void store_halves(uint16_t* to, Floats x) { store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE void store_bytes(int8_t* to, Ints x) { store(to, _mm512_cvtepi32_epi8(__m512i(x))); }

INLINE void store_crossed_shorts(int16_t* to, Ints x) {
  store(to, _mm512_cvtepi32_epi16(_mm512_shuffle_epi32(__m512i(x), _MM_PERM_DBCA)));
}

INLINE Words look_up_bytes(Words table, Words indices) {
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

INLINE Ints dot_shorts(Ints sums, Ints a, Ints b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}

INLINE Ints dot_bytes(Ints sums, Ints codes, Ints x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(x)));
}

INLINE Ints dot_signed_bytes(Ints sums, Ints weights, Ints x) {
  return dot_bytes(sums, weights ^ int32_t(0x80808080), x);
}
