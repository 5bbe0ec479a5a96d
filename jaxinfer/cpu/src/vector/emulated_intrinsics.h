// The VNNI and AVX-512 instructions that the kernels use, in plain C++, so that those kernels can be tested on any
// AVX2 processor. Compiling them for the real instructions checks the names and types; this checks everything else.
#pragma once

#include <immintrin.h>

namespace jaxinfer::emulated {

template <class Element, class Vector>
static inline Element at(const Vector& vector, int i) {
  return load<Element>(reinterpret_cast<const char*>(&vector) + i * sizeof(Element));
}

template <class Result, class Element, class Make>
static __attribute__((noinline)) Result vector_of(Make make) {
  Element elements[sizeof(Result) / sizeof(Element)];
  for (unsigned i = 0; i < sizeof(Result) / sizeof(Element); ++i) elements[i] = make(i);
  return load<Result>(elements);
}

template <class Left, class Right, class Vector>
static __attribute__((noinline)) Vector dot(const Vector& sums, const Vector& a, const Vector& b) {
  constexpr int count = 4 / sizeof(Left);
  return vector_of<Vector, uint32_t>([&](int lane) {
    uint32_t sum = at<uint32_t>(sums, lane);
    for (int i = lane * count; i < (lane + 1) * count; ++i) sum += at<Left>(a, i) * at<Right>(b, i);
    return sum;
  });
}

template <class Vector>
static __attribute__((noinline)) Vector shuffle_bytes(const Vector& table, const Vector& indices) {
  return vector_of<Vector, uint8_t>([&](int i) {
    const uint8_t index = at<uint8_t>(indices, i);
    return index & 128 ? 0 : at<uint8_t>(table, (i & ~15) | (index & 15));
  });
}

}  // namespace jaxinfer::emulated

#undef _mm512_cvtps_ph
#undef _mm512_shuffle_epi32
#define EACH(Result, Element, value) emulated::vector_of<Result, Element>([&](int i) { return value; })
#define _mm256_dpbusd_avx_epi32 emulated::dot<uint8_t, int8_t, __m256i>
#define _mm256_dpwssd_avx_epi32 emulated::dot<int16_t, int16_t, __m256i>
#define _mm512_dpbusd_epi32 emulated::dot<uint8_t, int8_t, __m512i>
#define _mm512_dpwssd_epi32 emulated::dot<int16_t, int16_t, __m512i>
#define _mm512_shuffle_epi8 emulated::shuffle_bytes<__m512i>
#define _mm512_fmadd_ps(a, b, c) EACH(__m512, float, __builtin_fmaf(a[i], b[i], c[i]))
#define _mm512_max_ps(a, b) EACH(__m512, float, a[i] > b[i] ? a[i] : b[i])
#define _mm512_min_ps(a, b) EACH(__m512, float, a[i] < b[i] ? a[i] : b[i])
#define _mm512_cvtepu16_epi32(x) EACH(__m512i, int32_t, emulated::at<uint16_t>(x, i))
#define _mm512_cvtph_ps(x) EACH(__m512, float, half_to_float(emulated::at<uint16_t>(x, i)))
#define _mm512_cvtps_ph(x, rounding) EACH(__m256i, uint16_t, float_to_half(x[i]))
#define _mm512_cvtepi32_epi8(x) EACH(__m128i, int8_t, emulated::at<int32_t>(x, i))
#define _mm512_cvtepi32_epi16(x) EACH(__m256i, int16_t, emulated::at<int32_t>(x, i))
#define _mm512_shuffle_epi32(x, order) \
  EACH(__m512i, int32_t, emulated::at<int32_t>(x, (i & ~3) | (order >> i % 4 * 2 & 3)))
