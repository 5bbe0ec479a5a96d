// A run of weight tiles times all tokens, with the bias, gate and residual applied on the way out.
#pragma once

constexpr int kFloatTileTokens = lesser(12, (kRegisters - 4) / kTileVectors);
static_assert(kMostStreams * kTileTokens <= kBlockTokens && kGroupTiles * kBlockTokens <= kCrossedTokens);

template <class W, int Tokens>
NOINLINE void multiply_float_tile(const uint8_t* tile, const float* x, int64_t columns, TileRow* totals) {
  Prefetcher ahead{reinterpret_cast<uintptr_t>(tile) + 2048, W::tile_bytes};
  float_tile<W>(x, columns, tile, W::tile_bytes, columns, ahead, *reinterpret_cast<TileRow(*)[Tokens]>(totals));
}

// Tiles first_tile, first_tile + tile_step and so on, times a run of tokens.
struct Piece {
  int64_t first_tile, tile_step;
  int tiles;
  int64_t first_token;
  int tokens;
};

void multiply(const Matrix& matrix, const Activations& x, const Piece& piece, TileRow* totals) {
  const Tiles tiles{matrix.tiles + piece.first_tile * matrix.tile_stride, piece.tiles,
                    piece.tile_step * matrix.tile_stride};
  with_format(matrix.format, [&](auto format) {
    using W = decltype(format);
#ifdef JAXINFER_ISA_avx2
    if constexpr (W::values == kPanel)
      if (piece.tokens >= kBlockTokens)
        return with_constant<kCrossedTokens / kBlockTokens>(piece.tokens / kBlockTokens, [&](auto blocks) {
          const CrossedPanel* panels = crossed_panels(x.coarse[W::large_levels], x.columns, piece.first_token);
          multiply_crossed<W, blocks.value * kBlockTokens / kLanes>(tiles.first, x.columns, panels, totals);
        });
#endif
    __builtin_memset(totals, 0, greater(piece.tiles, kGroupTiles) * piece.tokens * sizeof(TileRow));
    if constexpr (W::values == kPanel) {
      add_tiles<W>(tiles, x.columns, x.coarse[W::large_levels].panels + piece.first_token, x.tokens, piece.tokens,
                   totals);
    } else if constexpr (W::packed) {
      add_tiles<W>(tiles, x.columns, x.fine + piece.first_token, x.tokens, piece.tokens, totals);
    } else {
      for (int tile = 0; tile < tiles.count; ++tile)
        for (int t = 0; t < piece.tokens; t += kFloatTileTokens)
          with_constant<kFloatTileTokens>(lesser(kFloatTileTokens, piece.tokens - t), [&](auto n) {
            multiply_float_tile<W, n.value>(tiles.first + tile * tiles.stride,
                                            x.floats + (piece.first_token + t) * x.columns, x.columns,
                                            totals + tile * piece.tokens + t);
          });
    }
  });
}

INLINE Floats gated(Gate kind, Floats gate, Floats up) {
  if (kind != Gate::kClamped) return up * (kind == Gate::kGelu ? gelu(gate) : silu(gate));
  const Floats limit = all(7);  // a NaN fails each comparison, and so stays
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return times_sigmoid(gate, gate * 1.702f) * (up + 1);
}

// Each token's results lie in lines of their own, too far apart for the processor to foresee.
INLINE void prefetch_results(const Projection& p, const Piece& piece) {
  constexpr int kSecondLevel = 2;  // lines so far apart would evict each other from the first
  for (int tile = 0; tile < piece.tiles; ++tile)
    for (int64_t token = piece.first_token; token < piece.first_token + piece.tokens; ++token) {
      const int64_t at = token * p.rows + (piece.first_tile + tile * piece.tile_step) * kTileRows;
      __builtin_prefetch(p.out + at, 0, kSecondLevel);
      if (p.residual) __builtin_prefetch(p.residual + at, 0, kSecondLevel);
    }
}

// A result that outgrows a core's caches is not worth reading into them, unless it is there as the residual.
INLINE bool is_streamed(const Projection& p, int64_t tokens) {
  constexpr int64_t kLeastBytes = 4 << 20;
  const bool has_whole_lines = p.rows % kTileRows == 0 && reinterpret_cast<uintptr_t>(p.out) % 64 == 0;
  return has_whole_lines && !p.residual && tokens * p.rows * int64_t{sizeof(float)} >= kLeastBytes;
}

void project_piece(const Projection& p, const Activations& x, const Piece& piece) {
  const bool streamed = is_streamed(p, x.tokens);
  if (!streamed) prefetch_results(p, piece);
  TileRow totals[kCrossedTokens], gates[kCrossedTokens];
  if (p.gate.tiles) multiply(p.gate, x, piece, gates);
  multiply(p.matrix, x, piece, totals);
  for (int tile = 0, i = 0; tile < piece.tiles; ++tile)
    for (int64_t token = piece.first_token; token < piece.first_token + piece.tokens; ++token, ++i) {
      int64_t row = (piece.first_tile + tile * piece.tile_step) * kTileRows;
      for (int v = 0; v < kTileVectors && row < p.rows; ++v, row += kLanes) {
        const int64_t at = token * p.rows + row, left = p.rows - row;
        const int64_t in_update = token * p.updated_rows + row - p.first_updated_row;
        auto completed = [&](Floats sum, const Matrix& matrix) __attribute__((always_inline)) {
          if (matrix.bias) sum += load_some(matrix.bias + row, left);
          return matrix.update ? sum + load_some(matrix.update + in_update, left) : sum;
        };
        Floats value = completed(totals[i][v], p.matrix);
        if (p.gate.tiles) value = gated(p.activation, completed(gates[i][v], p.gate), value);
        if (p.residual) value += load_some(p.residual + at, left);
        streamed ? stream(p.out + at, value) : store_some(p.out + at, left, value);
      }
    }
}

// Tiles that are worked on together lie far apart, so that each begins an unbroken stream of weights.
void project(const Projection& p, const Activations& x, int64_t first_tile, int64_t end_tile) {
  const int streams = x.tokens <= kTileTokens ? tuning().streams : kGroupTiles;
  const int64_t step = (end_tile - first_tile) / streams;
  const bool crossed = x.coarse[0].crossed || x.coarse[1].crossed;
  for (int64_t token = 0, left = x.tokens; left > 0;) {
    const int tokens = crossed && left >= kCrossedTokens ? kCrossedTokens : lesser<int64_t>(kBlockTokens, left);
    for (int64_t i = 0; i < step; ++i) project_piece(p, x, {first_tile + i, step, streams, token, tokens});
    for (int64_t tile = first_tile + step * streams; tile < end_tile; ++tile)
      project_piece(p, x, {tile, 1, 1, token, tokens});
    token += tokens, left -= tokens;
  }
  if (is_streamed(p, x.tokens)) finish_streaming();
}
