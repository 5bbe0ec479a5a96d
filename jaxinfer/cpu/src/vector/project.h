// A run of weight tiles times all tokens, with the bias, gate and residual applied on the way out.
#pragma once

constexpr int kBlockTokens = 64;  // their activations stay in cache while the tiles pass
constexpr int kFloatTileTokens = lesser(12, (kRegisters - 4) / kTileVectors);

template <class W, int Tokens>
NOINLINE void multiply_float_tile(const uint8_t* tile, const float* x, int64_t columns, TileRow* totals) {
  Prefetcher ahead{reinterpret_cast<uintptr_t>(tile) + kPrefetchDistance, W::tile_bytes};
  float_tile<W>(x, columns, tile, W::tile_bytes, columns, ahead, *reinterpret_cast<TileRow(*)[Tokens]>(totals));
}

void multiply(const Matrix& matrix, int64_t index, int64_t rows, const Activations& x, int64_t first, int tokens,
              TileRow* totals) {
  const uint8_t* tile = matrix.tiles + index * matrix.tile_stride;
  __builtin_memset(totals, 0, tokens * sizeof(TileRow));
  with_format(matrix.format, [&](auto format) {
    using W = decltype(format);
    if constexpr (W::values == kPanel) {
      add_tile<W>(tile, x.columns, x.coarse + first, x.tokens, tokens, totals);
    } else if constexpr (W::packed) {
      add_tile<W>(tile, x.columns, x.fine + first, x.tokens, tokens, totals);
    } else {
      for (int t = 0; t < tokens; t += kFloatTileTokens)
        with_constant<kFloatTileTokens>(lesser(kFloatTileTokens, tokens - t), [&](auto n) {
          multiply_float_tile<W, n.value>(tile, x.floats + (first + t) * x.columns, x.columns, totals + t);
        });
    }
  });
  for (int64_t v = 0, row = index * kTileRows; matrix.bias && v < kTileVectors && row < rows; ++v, row += kLanes)
    for (int t = 0; t < tokens; ++t) totals[t][v] += load_some(matrix.bias + row, rows - row);
}

void project(const Projection& p, const Activations& x, int64_t first_tile, int64_t end_tile) {
  TileRow totals[kBlockTokens], gates[kBlockTokens];
  for (int64_t first = 0; first < x.tokens; first += kBlockTokens) {
    const int tokens = lesser<int64_t>(kBlockTokens, x.tokens - first);
    for (int64_t tile = first_tile; tile < end_tile; ++tile) {
      if (p.gate.tiles) multiply(p.gate, tile, p.rows, x, first, tokens, gates);
      multiply(p.matrix, tile, p.rows, x, first, tokens, totals);
      for (int t = 0; t < tokens; ++t)
        for (int64_t v = 0, row = tile * kTileRows; v < kTileVectors && row < p.rows; ++v, row += kLanes) {
          const int64_t at = (first + t) * p.rows + row;
          Floats value = p.gate.tiles ? silu(gates[t][v]) * totals[t][v] : totals[t][v];
          if (p.residual) value += load_some(p.residual + at, p.rows - row);
          store_some(p.out + at, p.rows - row, value);
        }
    }
  }
}
