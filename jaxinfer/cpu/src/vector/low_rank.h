// An adapter's two thin products. Each sum has one order, however many tokens share a tile.
#pragma once

constexpr int kLowRankTokens = 3, kLowRankVectors = 4;

// Up to a vector of a factor's values, from value `at` on. Lanes past `count` are zero.
template <class W, bool Whole>
INLINE Floats load_factor(const Factor& factor, int64_t at, int64_t count) {
  const uint8_t* from = factor.values + at * W::plain_bytes;
  if (Whole) return load_as_floats<W>(from);
  uint8_t padded[sizeof(Floats)] = {};
  if (count > 0) __builtin_memcpy(padded, from, lesser<int64_t>(count, kLanes) * W::plain_bytes);
  return load_as_floats<W>(padded);
}

template <class W, int Tokens>
NOINLINE void to_low_rank_tile(const Factor a, const float* x, float* out, int64_t rank) {
  Floats sums[Tokens][kRankBlock] = {};
  // The rows are too short for the processor to learn their course, so the next block is fetched meanwhile.
  constexpr int kStepBytes = kRankBlock * kLanes * W::plain_bytes;
  const uint8_t* next = a.values + kRankBlock * a.stride * W::plain_bytes;
  auto add = [&](auto whole, int64_t k) __attribute__((always_inline)) {
    prefetch<kStepBytes>(next, k / kLanes * kStepBytes);
    Floats inputs[Tokens];
    UNROLLED_FOR (int t = 0; t < Tokens; ++t)
      inputs[t] = load_some(x + t * a.columns + k, whole.value ? kLanes : a.columns - k);
    UNROLLED_FOR (int r = 0; r < kRankBlock; ++r) {
      const Floats weights = load_factor<W, whole.value>(a, r * a.stride + k, a.columns - k);
      UNROLLED_FOR (int t = 0; t < Tokens; ++t) sums[t][r] = multiply_add(inputs[t], weights, sums[t][r]);
    }
  };
  int64_t k = 0;
  for (; k + kLanes <= a.columns; k += kLanes) add(Constant<true>{}, k);
  if (k < a.columns) add(Constant<false>{}, k);
  UNROLLED_FOR (int t = 0; t < Tokens; ++t)
    UNROLLED_FOR (int r = 0; r < kRankBlock; ++r) out[t * rank + r] = sum_across(sums[t][r])[0];
}

template <class W, int Tokens, bool Whole>
INLINE void from_low_rank_tile(const Factor& b, int64_t column, const float* low, float* out) {
  constexpr int kStepBytes = kLowRankVectors * kLanes * W::plain_bytes;
  Floats sums[Tokens][kLowRankVectors] = {};
  for (int64_t r = 0; r < b.rows; ++r) {
    prefetch<kStepBytes>(b.values + (r * b.stride + column) * W::plain_bytes, 2 * kStepBytes);
    Floats factors[Tokens];
    UNROLLED_FOR (int t = 0; t < Tokens; ++t) factors[t] = all(low[t * b.rows + r]);
    UNROLLED_FOR (int v = 0; v < kLowRankVectors; ++v) {
      const int64_t at = column + v * kLanes;
      const Floats weights = load_factor<W, Whole>(b, r * b.stride + at, b.columns - at);
      UNROLLED_FOR (int t = 0; t < Tokens; ++t) sums[t][v] = multiply_add(factors[t], weights, sums[t][v]);
    }
  }
  UNROLLED_FOR (int t = 0; t < Tokens; ++t)
    UNROLLED_FOR (int v = 0; v < kLowRankVectors; ++v) {
      const int64_t at = column + v * kLanes;
      if (Whole || at < b.columns) store_some(out + t * b.columns + at, Whole ? kLanes : b.columns - at, sums[t][v]);
    }
}

// Calls visit(the factor's type, a tile's first token, Constant<its tokens>).
template <class Visit>
INLINE void for_token_tiles(const Factor& factor, int64_t tokens, Visit visit) {
  auto in_type = [&](auto type) {
    for (int64_t t = 0; t < tokens; t += kLowRankTokens)
      with_constant<kLowRankTokens>(lesser<int64_t>(kLowRankTokens, tokens - t), [&](auto n) { visit(type, t, n); });
  };
  factor.is_bfloat16 ? in_type(BF16{}) : in_type(F32{});
}

void to_low_rank(const Factor& a, const float* x, int64_t tokens, float* out, int64_t rank) {
  for_token_tiles(a, tokens, [&](auto type, int64_t t, auto n) {
    using W = decltype(type);
    Factor block = a;
    for (int64_t row = 0; row < a.rows; row += kRankBlock, block.values += kRankBlock * a.stride * W::plain_bytes)
      to_low_rank_tile<W, n.value>(block, x + t * a.columns, out + t * rank + row, rank);
  });
}

void from_low_rank(const Factor& b, const float* low, int64_t tokens, float* out) {
  for_token_tiles(b, tokens, [b, low, out](auto type, int64_t t, auto n) {
    using W = decltype(type);
    constexpr int kStep = kLowRankVectors * kLanes;
    int64_t column = 0;
    for (; column + kStep <= b.columns; column += kStep)
      from_low_rank_tile<W, n.value, true>(b, column, low + t * b.rows, out + t * b.columns);
    if (column < b.columns) from_low_rank_tile<W, n.value, false>(b, column, low + t * b.rows, out + t * b.columns);
  });
}
