// A register tile of a float matrix product, for float weights and for f16 pages.
#pragma once

template <class W>
INLINE Floats load_as_floats(const uint8_t* from) {
  if constexpr (W::type == F16::type) return load_halves(from);
  if constexpr (W::type == BF16::type) return Floats(Words(load_halfwords(from)) << 16);
  return load<Floats>(from);
}

// out[r][c] = sum over k of a[r][k] * b[k][c]. Each output is one chain in the order of k, whatever the tile's size.
template <class W, int Rows, int Vectors>
INLINE void float_tile(const float* a, int64_t a_stride, const uint8_t* b, int64_t b_stride, int64_t depth,
                       Prefetcher& prefetcher, Floats (&out)[Rows][Vectors]) {
  Floats sums[Rows][Vectors] = {};
  Prefetcher ahead = prefetcher;
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, b += b_stride) {
    ahead.advance();
    if constexpr (Vectors * kLanes * W::plain_bytes > 64) ahead.advance();
    Floats columns[Vectors];
    UNROLLED_FOR (int c = 0; c < Vectors; ++c) columns[c] = load_as_floats<W>(b + c * kLanes * W::plain_bytes);
    UNROLLED_FOR (int r = 0; r < Rows; ++r) {
      const Floats factor = all(a[r * a_stride + k]);
      UNROLLED_FOR (int c = 0; c < Vectors; ++c) sums[r][c] = multiply_add(factor, columns[c], sums[r][c]);
    }
  }
  prefetcher = ahead;
  UNROLLED_FOR (int r = 0; r < Rows; ++r)
    UNROLLED_FOR (int c = 0; c < Vectors; ++c) out[r][c] = sums[r][c];
}
