// Products of a few rows with one page's keys or values. A lane is an output: a token for keys, a channel for values.
#pragma once

constexpr int kTileQueries = 6;

// Fewer rows leave registers for more columns, which keeps enough sums in flight.
constexpr int tile_vectors(int rows) {
  const int fit = (kRegisters - 4) / rows;
  return lesser(kPageTokens / kLanes, fit >= 8 ? 8 : fit >= 4 ? 4 : 2);
}

// Calls visit(Constant<vectors>, column) on strips that cover `columns`, a multiple of 16.
template <int Vectors, class Visit>
INLINE void for_strips(int columns, Visit visit, int column = 0) {
  for (; column + Vectors * kLanes <= columns; column += Vectors * kLanes) visit(Constant<Vectors>{}, column);
  if constexpr (Vectors * kLanes > 16) for_strips<Vectors / 2>(columns, visit, column);
}

// Calls emit(row, column, products) for a [Rows, depth] times f16 b [depth, columns].
template <int Rows, class Emit>
INLINE void exact_product(const float* a, int a_stride, const uint8_t* b, int b_columns, int depth, int columns,
                          const void* next, Emit emit) {
  Prefetcher ahead{reinterpret_cast<uintptr_t>(next ? next : b), 0};
  for_strips<tile_vectors(Rows)>(
      columns, [&](auto vectors, int column) __attribute__((always_inline)) {
        Floats products[Rows][vectors.value];
        ahead.step = next ? lesser(64, 2 * vectors.value * kLanes) : 0;
        float_tile<F16>(a, a_stride, b + 2 * column, 2 * b_columns, depth, ahead, products);
        UNROLLED_FOR (int r = 0; r < Rows; ++r)
          UNROLLED_FOR (int c = 0; c < vectors.value; ++c) emit(r, column + c * kLanes, products[r][c]);
      });
}

// Rows of floats rounded for integer products with a page's codes: to 8 bits, or to 14 for 8-bit codes.
template <int Rows>
struct RoundedRows {
  alignas(64) int16_t codes[Rows][kMaxHeadDim];
  float steps[Rows];

  // Rounds x[i] * scales[i] as row r. Returns, still spread over the lanes, the part of the row's product with the page
  // that needs no codes: the centers' share, less what the codes' midpoint adds.
  template <int Bits>
  INLINE Floats set(int r, const float* x, const float* scales, const float* centers, int size) {
    constexpr float limit = Bits == 8 ? 8191 : 127, midpoint = ((1 << Bits) - 1) / 2.f;
    Floats peak = all(1e-30f), centered = {}, sum = {};
    for (int i = 0; i < size; i += kLanes) {
      peak = max(abs(load<Floats>(x + i) * load<Floats>(scales + i)), peak);
      centered = multiply_add(load<Floats>(x + i), load<Floats>(centers + i), centered);
    }
    peak = max_across(peak);
    const Floats inverse = limit / peak, step = peak * (1 / limit);
    for (int i = 0; i < size; i += kLanes) {
      const Floats shifted = multiply_add(load<Floats>(x + i) * load<Floats>(scales + i), inverse, all(kRounder));
      sum += shifted - kRounder;
      if constexpr (Bits == 8)
        store_crossed_shorts(codes[r] + i, rounded_int(shifted));
      else
        store_bytes(reinterpret_cast<int8_t*>(codes[r]) + i, rounded_int(shifted));
    }
    steps[r] = step[0];
    return multiply_add(sum, step * -midpoint, centered);
  }
};

// Adds the products with `count` rows of words, which for narrow sums may hold 32 four-bit codes at most.
template <int Bits, int Rows, int Vectors>
INLINE void add_words(const RoundedRows<Rows>& a, int first, int count, const uint8_t* words, int stride,
                      Prefetcher& ahead, Ints (&totals)[Rows][Vectors]) {
  constexpr int fields = Bits == 8 ? 2 : 8 / Bits, shift = Bits,
                mask = Bits == 8 ? 0x00ff00ff : 0x01010101 * ((1 << Bits % 8) - 1);
  Ints sums[Rows][Vectors] = {};
#pragma GCC unroll 1
  for (int word = first; word < first + count; ++word) {
    UNROLLED_FOR (int line = 0; line < Vectors * int(sizeof(Words)); line += 64) ahead.advance();
    UNROLLED_FOR (int field = 0; field < fields; ++field) {
      Ints codes[Vectors];
      UNROLLED_FOR (int c = 0; c < Vectors; ++c)
        codes[c] = Ints(load<Words>(words + word * stride + c * sizeof(Words)) >> field * shift & mask);
      asm("" ::: "memory");  // reloading the words for the next field is cheaper than spilling sums
      UNROLLED_FOR (int r = 0; r < Rows; ++r) {
        const Ints x = all_words(a.codes[r] + 2 * (word * fields + field));
        UNROLLED_FOR (int c = 0; c < Vectors; ++c)
          sums[r][c] = Bits == 8 ? dot_shorts(sums[r][c], codes[c], x) : dot_bytes(sums[r][c], codes[c], x);
      }
    }
  }
  UNROLLED_FOR (int r = 0; r < Rows; ++r)
    UNROLLED_FOR (int c = 0; c < Vectors; ++c) totals[r][c] += Bits == 8 ? sums[r][c] : widen(sums[r][c]);
}

// Calls emit(row, column, products) for the integers of a [Rows, depth] times packed codes [depth, columns].
template <int Bits, int Rows, class Emit>
INLINE void packed_product(const RoundedRows<Rows>& a, const uint8_t* words, int depth, int columns, const void* next,
                           Emit emit) {
  const int count = depth * Bits / 32, per_sum = kNarrowSums && Bits == 4 ? 4 : count;
  Prefetcher ahead{reinterpret_cast<uintptr_t>(next ? next : words), next ? 64 : 0};
  for_strips<lesser(4, tile_vectors(Rows))>(
      columns, [&](auto vectors, int column) __attribute__((always_inline)) {
        Ints totals[Rows][vectors.value] = {};
        for (int first = 0; first < count; first += per_sum)
          add_words<Bits>(a, first, lesser(per_sum, count - first), words + 4 * column, 4 * columns, ahead, totals);
        UNROLLED_FOR (int r = 0; r < Rows; ++r)
          UNROLLED_FOR (int c = 0; c < vectors.value; ++c) emit(r, column + c * kLanes, to_floats(totals[r][c]));
      });
}
