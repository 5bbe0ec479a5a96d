// Integer dot products of a tile of packed weights with a few tokens. A lane is a weight row, so nothing is summed
// across lanes. The integers are exact and each block's float step is the same in every variant, so a token's result
// does not depend on which tokens it is computed with.
#pragma once

using TileRow = Floats[kTileVectors];  // one token's results for the rows of a tile

// Up to this many tokens meet a block where it lies.
constexpr int kTileTokens = kRegisters / 2 / kTileVectors > 8 ? 8 : kRegisters / 2 / kTileVectors;
// With more tokens than that, this many tiles meet this many tokens at a time.
constexpr int kGroupTiles = kLanes == 16 ? 2 : 1, kGroupTokens = kLanes == 16 ? 6 : kTileTokens;

// Up to kGroupTiles tiles, or up to kMostStreams when there are at most kTileTokens tokens.
struct Tiles {
  const uint8_t* first;
  int count;
  int64_t stride;
};

// Prefetches weights at the pace they are used. Some cores read memory faster from several distant places at once, line
// by line in turn, than from one, so with few tokens several tiles may be worked on together.
template <class W>
struct WeightPrefetcher {
  static constexpr int kPanelBytes = W::tile_bytes * (kPanel / W::values);
  // Each run's bytes are fetched in four quarters, which are dealt to the 1, 2 or 4 streams.
  static constexpr int kQuarter = (W::tile_bytes / BlockScales<W>::runs + 3) / 4;
  static_assert(kMostStreams == 4);

  uintptr_t address;
  int64_t to_odd_quarter, to_second_half, step;

  // For the panel at `panel` in the first of the tiles, while `tile` has its turn.
  WeightPrefetcher(const uint8_t* panel, const Tiles& tiles, int tile, int distance)
      : to_odd_quarter(tiles.count == 4 ? 2 * tiles.stride : kQuarter),
        to_second_half(tiles.count > 1 ? tiles.stride : 2 * kQuarter),
        step(kQuarter * (4 >> tiles.count / 2)) {
    address = reinterpret_cast<uintptr_t>(panel) + kPanelBytes + distance + (tile * kPanelBytes >> tiles.count / 2);
  }

  INLINE void advance() {
    UNROLLED_FOR (int line = 0; line < kQuarter; line += 64)
      UNROLLED_FOR (int i = 0; i < 4; ++i)
        __builtin_prefetch(
            reinterpret_cast<const void*>(address + i % 2 * to_odd_quarter + i / 2 * to_second_half + line));
    address += step;
  }
};

// Prefetches the next panel evenly over several passes through this one; all at once, the core would wait for it.
// A group of tiles is quick enough to wait for activations too, so it also fetches those of the next pass.
template <class W>
struct LinePrefetcher {
  static constexpr int kBytes = W::tile_bytes * (kPanel / W::values), kRuns = kPanel / W::group;
  static constexpr int kLines = (kBytes / kRuns / 2 + 63) / 64;  // enough for two passes
  static constexpr int kInputLines = kGroupTiles > 1 ? kGroupTokens * sizeof(CoarsePanel) / kRuns / 64 : 0;

  Prefetcher lines;
  uintptr_t inputs = 0;
  int64_t tile_stride;

  LinePrefetcher(const uint8_t* panel, int64_t tile_stride, int passes, int distance)
      : lines{reinterpret_cast<uintptr_t>(panel) + kBytes + distance, (kBytes - 1) / (passes * kRuns * kLines) + 1},
        tile_stride(tile_stride) {}

  INLINE void advance() {
    UNROLLED_FOR (int i = 0; i < kLines; ++i) {
      UNROLLED_FOR (int tile = 1; tile < kGroupTiles; ++tile)
        __builtin_prefetch(reinterpret_cast<const void*>(lines.address + tile * tile_stride));
      lines.advance();
    }
    prefetch<64 * kInputLines>(reinterpret_cast<const void*>(inputs), 0);
    inputs += 64 * kInputLines;
  }
  void skip_pass() { lines.address += kRuns * kLines * lines.step; }
};

// The same block of `Count` tiles, as one wider tile. Each activation that is loaded then serves them all.
template <class Block, int Count>
struct BlockGroup {
  static constexpr int vectors = Count * kTileVectors;

  const Block* blocks;
  TileRow* totals;  // [tile, token]
  int tokens;

  INLINE Ints codes(int run, int quad, int v) const {
    return blocks[v / kTileVectors].codes(run, quad, v % kTileVectors);
  }
  INLINE const auto& scales(int v) const { return scales_of(blocks[v / kTileVectors]); }
  INLINE Floats& total(int t, int v) const { return totals[v / kTileVectors * tokens + t][v % kTileVectors]; }
};

template <class W, int Tokens, class Group, class Panel>
INLINE void dot_quads(const Group& block, int run, int first_quad, int quads, const Panel* x, int column,
                      Ints (&sums)[Tokens][Group::vectors]) {
  UNROLLED_FOR (int quad = first_quad; quad < first_quad + quads; ++quad) {
    Ints codes[Group::vectors];
    UNROLLED_FOR (int v = 0; v < Group::vectors; ++v) codes[v] = block.codes(run, quad, v);
    UNROLLED_FOR (int t = 0; t < Tokens; ++t) {
      const int8_t* four = x[t].codes + column + 4 * quad;
      UNROLLED_FOR (int v = 0; v < Group::vectors; ++v)
        sums[t][v] = kSignedBytes<W>       ? dot_signed_bytes(sums[t][v], codes[v], all_words(four))
                     : Group::vectors == 1 ? dot_bytes_once(sums[t][v], codes[v], four)
                                           : dot_bytes(sums[t][v], codes[v], all_words(four));
    }
  }
}

// How many quads of a block of 256 share a sum. Narrow sums may wrap on the way, since the final value, with the
// offset taken off, fits 16 bits.
template <class W>
constexpr int kQuadsPerSum = kNarrowSums && (W::largest_level > 15 || byte_offset<W>()) ? 4 : W::group / 4;

// Takes a block's minimums off `value`. `minimum(i)` gives BlockScales::minimums[i], and `word(at)` the word that is
// `at` bytes into a CoarsePanel.
template <class W, class Minimum, class Word>
INLINE Floats less_minimums(Floats value, Floats factor, Minimum minimum, Word word) {
  Ints dots = {};
  if constexpr (W::scales == Scales::kSixBitPairs) {
    UNROLLED_FOR (int i = 0; i < 4; ++i) dots = dot_shorts(dots, minimum(i), word(offsetof(CoarsePanel, sums) + 4 * i));
    return multiply_add(-to_floats(dots), factor, value);
  } else if constexpr (W::scales == Scales::kNibblePairs) {  // a start is the sum of 16 codes times -kCoarseOffset
    UNROLLED_FOR (int i = 0; i < 16; ++i)
      dots = add_scaled(dots, word(offsetof(CoarsePanel, starts) + 4 * i), minimum(i));
    return multiply_add(to_floats(dots), factor * (1.f / kCoarseOffset), value);
  }
  return value;
}

// A block of 256.
template <class W, int Tokens, class Group, class Ahead>
INLINE void add_block(const Group& block, const CoarsePanel* x, int, Ahead& ahead) {
  constexpr int quads = W::group / 4;
  Ints dots[Tokens][Group::vectors] = {};
#pragma GCC unroll 1
  for (int run = 0; run < BlockScales<W>::runs; ++run) {
    ahead.advance();
    UNROLLED_FOR (int first = 0; first < quads; first += kQuadsPerSum<W>) {
      Ints sums[Tokens][Group::vectors];
      UNROLLED_FOR (int t = 0; t < Tokens; ++t) {
        const int32_t* starts = x[t].starts + run * (quads / 4) + first / 4;
        const int32_t start = !byte_offset<W>() ? 0 : kQuadsPerSum<W> == 4 ? starts[0] : starts[0] + starts[1];
        UNROLLED_FOR (int v = 0; v < Group::vectors; ++v) sums[t][v] = Ints{} + start;
      }
      dot_quads<W>(block, run, first, kQuadsPerSum<W>, x, run * W::group, sums);
      UNROLLED_FOR (int v = 0; v < Group::vectors; ++v) {
        const Ints scale = block.scales(v).scales[run][v % kTileVectors];
        UNROLLED_FOR (int t = 0; t < Tokens; ++t) dots[t][v] = add_scaled(dots[t][v], sums[t][v], scale);
      }
    }
  }
  UNROLLED_FOR (int v = 0; v < Group::vectors; ++v) {
    const BlockScales<W>& scales = block.scales(v);
    const Floats first = scales.factors[0][v % kTileVectors], second = scales.factors[W::factors - 1][v % kTileVectors];
    UNROLLED_FOR (int t = 0; t < Tokens; ++t) {
      const Floats value = less_minimums<W>(
          to_floats(dots[t][v]) * first, second, [&](int i) { return scales.minimums[i][v % kTileVectors]; },
          [&](int at) { return all_words(reinterpret_cast<const char*>(x + t) + at); });
      block.total(t, v) = multiply_add(value, all(x[t].scale), block.total(t, v));
    }
  }
}

// A block of 32, number `index` in its panel. Codes with a minimum are summed about their middle, to fit narrow sums.
template <class W, int Tokens, class Group, class Ahead>
INLINE void add_block(const Group& block, const FinePanel* x, int index, Ahead& ahead) {
  constexpr int offset = W::has_minimums ? (W::largest_level + 1) / 2 : byte_offset<W>();
  constexpr int kind = kSignedBytes<W> ? 2 : offset / 16;
  ahead.advance();
  Ints sums[Tokens][Group::vectors];
  UNROLLED_FOR (int t = 0; t < Tokens; ++t)
    UNROLLED_FOR (int v = 0; v < Group::vectors; ++v) sums[t][v] = all_words(x[t].starts[kind] + index);
  dot_quads<W>(block, 0, 0, 8, x, 32 * index, sums);
  UNROLLED_FOR (int t = 0; t < Tokens; ++t)
    UNROLLED_FOR (int v = 0; v < Group::vectors; ++v) {
      const Floats dot = to_floats(kSignedBytes<W> ? sums[t][v] : widen(sums[t][v]));
      const Floats step = block.scales(v).factors[0][v % kTileVectors];
      Floats total = multiply_add(dot, step * x[t].scales[index], block.total(t, v));
      if constexpr (W::has_minimums) {
        const Floats middle = multiply_add(step, all(offset), block.scales(v).factors[1][v % kTileVectors]);
        total = multiply_add(middle, all(x[t].sums[index]), total);
      }
      block.total(t, v) = total;
    }
}

template <class W, bool HasGrid = (W::grid_values > 0)>
struct BlockForFewTokens {
  using type = PackedBlock<W>;
};

template <class W>
struct BlockForFewTokens<W, true> {
  using type = UnpackedBlock<W>;
};

template <class W, int Tokens, class Panel>
NOINLINE void add_packed_tiles(Tiles tiles, int64_t blocks, const Panel* x, int64_t stride, TileRow* totals) {
  constexpr int per_panel = kPanel / W::values;
  const int distance = tuning().distance;
  for (int64_t first = 0; first < blocks; first += per_panel, x += stride)
    for (int tile = 0; tile < tiles.count; ++tile) {
      const uint8_t* panel = tiles.first + first * W::tile_bytes;
      WeightPrefetcher<W> ahead(panel, tiles, tile, distance);
      for (int i = 0; i < lesser<int64_t>(per_panel, blocks - first); ++i) {
        typename BlockForFewTokens<W>::type block;
        block.read(panel + tile * tiles.stride + i * W::tile_bytes);
        add_block<W, Tokens>(BlockGroup<decltype(block), 1>{&block, totals + tile * Tokens, Tokens}, x, i, ahead);
      }
    }
}

template <class W, int Tokens, class Panel>
NOINLINE void add_unpacked_panel(const UnpackedBlock<W> (*blocks)[kGroupTiles], int count, const Panel* x,
                                 TileRow* totals, int tokens, LinePrefetcher<W> ahead) {
  for (int i = 0; i < (W::values == kPanel ? 1 : count); ++i)
    add_block<W, Tokens>(BlockGroup<UnpackedBlock<W>, kGroupTiles>{blocks[i], totals, tokens}, x, i, ahead);
}

template <class W, class Panel>
NOINLINE void add_while_unpacking(const uint8_t* data, int64_t tile_stride, UnpackedBlock<W> (*blocks)[kGroupTiles],
                                  int count, const Panel* x, TileRow* totals, int tokens, LinePrefetcher<W> ahead) {
  for (int i = 0; i < (W::values == kPanel ? 1 : count); ++i) {
    UnpackingBlock<W> group[kGroupTiles];
    UNROLLED_FOR (int tile = 0; tile < kGroupTiles; ++tile) {
      group[tile] = {data + tile * tile_stride + i * W::tile_bytes, &blocks[i][tile]};
      blocks[i][tile].scales.read(group[tile].data);
    }
    add_block<W, kGroupTokens>(BlockGroup<UnpackingBlock<W>, kGroupTiles>{group, totals, tokens}, x, i, ahead);
  }
}

// Adds the products with `tokens` tokens, whose panels are `stride` apart, to totals [tile, token].
template <class W, class Panel>
void add_tiles(Tiles tiles, int64_t columns, const Panel* x, int64_t stride, int tokens, TileRow* totals) {
  const int64_t blocks = columns / W::values;
  if (tokens <= kTileTokens)
    return with_constant<kTileTokens>(tokens,
                                      [&](auto n) { add_packed_tiles<W, n.value>(tiles, blocks, x, stride, totals); });
  constexpr int per_panel = kPanel / W::values;
  const int64_t tile_stride = tiles.count > 1 ? tiles.stride : 0;  // a lone tile stands in for the rest of its group
  const int passes = (tokens + kGroupTokens - 1) / kGroupTokens;
  const int distance = tuning().distance;
  UnpackedBlock<W> panel[per_panel][kGroupTiles];
  for (int64_t first = 0; first < blocks; first += per_panel, x += stride) {
    const int count = lesser<int64_t>(per_panel, blocks - first);
    const uint8_t* data = tiles.first + first * W::tile_bytes;
    if constexpr (kGroupTiles == 1)  // it has no registers to spare for unpacking on the way
      for (int i = 0; i < count; ++i) panel[i][0].read(data + i * W::tile_bytes);
    LinePrefetcher<W> ahead(data, tile_stride, passes, distance);
    for (int t = 0; t < tokens; t += kGroupTokens, ahead.skip_pass()) {
      ahead.inputs =
          reinterpret_cast<uintptr_t>(x) + (t + kGroupTokens < tokens ? t + kGroupTokens : stride) * sizeof *x;
      if constexpr (kGroupTiles > 1)
        if (t == 0) {
          add_while_unpacking<W>(data, tile_stride, panel, count, x, totals, tokens, ahead);
          continue;
        }
      with_constant<kGroupTokens>(lesser(kGroupTokens, tokens - t), [&](auto n) {
        add_unpacked_panel<W, n.value>(panel, count, x + t, totals + t, tokens, ahead);
      });
    }
  }
}
