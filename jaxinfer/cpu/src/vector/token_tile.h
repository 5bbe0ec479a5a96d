// The products of `packed_tile.h` for blocks of 256 and many tokens, with a token in each lane. A weight row's 32 codes
// stay in registers while the activations pass as memory operands, which saves a fifth of the instructions on AVX2.
// The integers and the float steps are the same, and so are the bits.
#pragma once

constexpr int kCrossedVectors = kCrossedTokens / kLanes;
constexpr int kPanelWords = sizeof(CoarsePanel) / sizeof(int32_t);

// The CoarsePanels of kCrossedTokens tokens, transposed word by word and kept in the order of use.
struct CrossedPanel {
  Ints words[kPanelWords / kLanes][kCrossedVectors][kLanes];

  // The word that is `bytes` into a CoarsePanel, for one vector of tokens.
  INLINE const Ints& at(int bytes, int v) const { return words[bytes / sizeof(Ints)][v][bytes / 4 % kLanes]; }
};
static_assert(sizeof(CrossedPanel) == kCrossedTokens * sizeof(CoarsePanel));

INLINE CrossedPanel* crossed_panels(const CoarseForm& form, int64_t columns, int64_t token) {
  return static_cast<CrossedPanel*>(form.crossed) + token / kCrossedTokens * (columns / kPanel);
}

template <int Distance = kLanes / 2>
INLINE void transpose(Ints (&rows)[kLanes]) {
  const Ints upper = (lane_numbers() & Distance) != 0;
  UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
    if (i & Distance) continue;
    const Ints first = rows[i], second = rows[i + Distance];
    rows[i] = upper ? swap_lanes<Distance>(second) : first;
    rows[i + Distance] = upper ? second : swap_lanes<Distance>(first);
  }
  if constexpr (Distance > 1) transpose<Distance / 2>(rows);
}

void cross_tokens(const Activations& x, const CoarseForm& form, int64_t first_token) {
  static_assert(kLanes == kCrossedGroup);
  CrossedPanel* to = crossed_panels(form, x.columns, first_token);
  const CoarsePanel* from = form.panels + first_token;
  for (int64_t column = 0; column < x.columns; column += kPanel, from += x.tokens, ++to)
    for (int part = 0; part < kPanelWords / kLanes; ++part) {
      Ints rows[kLanes];
      UNROLLED_FOR (int t = 0; t < kLanes; ++t) rows[t] = load<Ints>(reinterpret_cast<const Ints*>(from + t) + part);
      transpose(rows);
      UNROLLED_FOR (int i = 0; i < kLanes; ++i) to->words[part][first_token % kCrossedTokens / kLanes][i] = rows[i];
    }
}

// Makes the compiler load through this pointer anew. It would hoist the loads out of the loop and onto the stack.
template <class T>
INLINE const T* unhoisted(const T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

template <class Vector>
INLINE Vector of_row(const Vector (&tile)[kTileVectors], int row) {
  return Vector(all_words(reinterpret_cast<const int32_t*>(tile) + row));
}

template <class W, int Vectors>
struct CrossedProduct {
  const UnpackedBlock<W>& block;
  const CrossedPanel& x;
  Prefetcher next_weights, next_inputs;
  Ints dots[kTileRows][Vectors];

  INLINE CrossedProduct(const UnpackedBlock<W>& block, const CrossedPanel& x, const uint8_t* next_block)
      : block(block),
        x(x),
        next_weights{reinterpret_cast<uintptr_t>(next_block), W::tile_bytes / (8 * kTileRows)},
        next_inputs{reinterpret_cast<uintptr_t>(x.words[2]), 64} {}

  // The 32 columns from 32 * step on.
  template <bool First>
  INLINE void add_columns(int step) {
    constexpr int quads = W::group / 4, runs = 8 / quads;
    constexpr int chains = 2;  // one alone would wait for its own additions
#pragma GCC unroll 1
    for (int row = 0; row < kTileRows; ++row) {
      next_weights.advance();
      UNROLLED_FOR (int i = 0; i < kCrossedVectors / 4; ++i) next_inputs.advance();
      const int32_t* weights = unhoisted(reinterpret_cast<const int32_t*>(block.bytes[step * runs]) + row);
      const Ints* inputs = unhoisted(x.words[step][0]);
      const Ints* starts = unhoisted(&x.at(offsetof(CoarsePanel, starts) + 8 * step, 0));
      Ints codes[8], scales[runs];
      UNROLLED_FOR (int i = 0; i < 8; ++i) codes[i] = all_words(weights + i * kTileRows);
      UNROLLED_FOR (int i = 0; i < runs; ++i) scales[i] = of_row(block.scales.scales[step * runs + i], row);
      UNROLLED_FOR (int v = 0; v < Vectors; v += chains) {
        Ints dot[chains] = {};
        UNROLLED_FOR (int first = 0; first < 8; first += kQuadsPerSum<W>) {
          Ints sums[chains] = {};
          UNROLLED_FOR (int i = first; i < first + kQuadsPerSum<W>; ++i)
            UNROLLED_FOR (int c = 0; c < chains; ++c) sums[c] = dot_bytes(sums[c], codes[i], inputs[8 * (v + c) + i]);
          UNROLLED_FOR (int c = 0; c < chains; ++c) {
            if constexpr (byte_offset<W>() != 0) sums[c] = add_shorts(sums[c], starts[8 * (v + c) + first / 4]);
            dot[c] = dot_shorts(dot[c], sums[c], scales[first / quads]);
          }
        }
        UNROLLED_FOR (int c = 0; c < chains; ++c) dots[row][v + c] = First ? dot[c] : dots[row][v + c] + dot[c];
      }
    }
  }

  INLINE void scale_into(Floats (&totals)[kTileRows][Vectors]) {
#pragma GCC unroll 1
    for (int row = 0; row < kTileRows; ++row) {
      UNROLLED_FOR (int i = 0; i < kCrossedVectors / 2; ++i) next_inputs.advance();
      const CrossedPanel& inputs = *unhoisted(&x);
      const BlockScales<W>& scales = block.scales;
      const Floats first = of_row(scales.factors[0], row), second = of_row(scales.factors[W::factors - 1], row);
      UNROLLED_FOR (int v = 0; v < Vectors; ++v) {
        const Floats value = less_minimums<W>(
            to_floats(dots[row][v]) * first, second, [&](int i) { return of_row(scales.minimums[i], row); },
            [&](int at) { return inputs.at(at, v); });
        totals[row][v] = multiply_add(value, Floats(inputs.at(offsetof(CoarsePanel, scale), v)), totals[row][v]);
      }
    }
  }
};

// One tile times the first Vectors * kLanes tokens of a block.
template <class W, int Vectors>
NOINLINE void multiply_crossed(const uint8_t* tile, int64_t columns, const CrossedPanel* x, TileRow* results) {
  Floats totals[kTileRows][Vectors] = {};
  UnpackedBlock<W> block;
  for (int64_t column = 0; column < columns; column += kPanel, tile += W::tile_bytes, ++x) {
    block.read(tile);
    CrossedProduct<W, Vectors> product(block, *x, tile + W::tile_bytes);
    product.template add_columns<true>(0);
#pragma GCC unroll 1
    for (int step = 1; step < 8; ++step) product.template add_columns<false>(step);
    product.next_inputs.address = reinterpret_cast<uintptr_t>(x + 1);
    product.scale_into(totals);
  }
  for (int v = 0; v < Vectors; ++v)
    for (int half = 0; half < kTileVectors; ++half) {
      Ints rows[kLanes];
      UNROLLED_FOR (int i = 0; i < kLanes; ++i) rows[i] = Ints(totals[half * kLanes + i][v]);
      transpose(rows);
      UNROLLED_FOR (int t = 0; t < kLanes; ++t) results[v * kLanes + t][half] = Floats(rows[t]);
    }
}
