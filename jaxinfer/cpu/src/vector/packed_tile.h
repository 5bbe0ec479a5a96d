// Integer dot products of a tile of packed weights with a few tokens. A lane is a weight row, so nothing is summed
// across lanes. The integers are exact and each block's float step is the same in every variant, so a token's result
// does not depend on which tokens it is computed with.
#pragma once

constexpr int kTileVectors = kTileRows / kLanes;
using TileRow = Floats[kTileVectors];  // one token's results for the rows of a tile

template <class W>
struct BlockScales {
  static constexpr int runs = W::values / W::scale_run;

  Floats block[W::halves][kTileVectors];
  Ints factors[runs][kTileVectors];
  Ints minimums[W::halves == 2 ? 4 : 1][kTileVectors];  // int16 pairs, in the order of CoarsePanel::sums

  INLINE void read(const uint8_t* data) {
    UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) {
      UNROLLED_FOR (int i = 0; i < W::halves; ++i) block[i][v] = load_halves(data + 2 * (i * kTileRows + v * kLanes));
      auto word = [&](int i) { return load<Words>(data + W::scales_at + i * kWordRowBytes + v * sizeof(Words)); };
      if constexpr (W::halves == 2) {
        Words scales[2], lows[2];
        split_six_bit_scales({word(0), word(1), word(2)}, scales, lows);
        UNROLLED_FOR (int run = 0; run < runs; ++run) factors[run][v] = byte_as_factor<false>(scales[run / 4], run % 4);
        UNROLLED_FOR (int i = 0; i < 4; ++i) minimums[i][v] = Ints(lows[i / 2] >> i % 2 * 8 & 0x00ff00ff);
      } else if constexpr (runs > 1) {
        UNROLLED_FOR (int run = 0; run < runs; ++run) factors[run][v] = byte_as_factor<true>(word(run / 4), run % 4);
      }
    }
  }
};

// Prefetches weights at the pace they are used. One core reads memory faster from several distant places at once, line
// by line in turn, than from one, so with few tokens kStreams tiles are worked on together.
template <class W>
struct WeightPrefetcher {
  static constexpr int kShare = (W::tile_bytes / BlockScales<W>::runs + kStreams - 1) / kStreams;
  static constexpr int kDistance = W::tile_bytes * (kPanel / W::values) + 512;

  uintptr_t address;
  int64_t stride, step;

  // For the panel at `panel` in the first of `streams` tiles, while tile `stream` has its turn.
  WeightPrefetcher(const uint8_t* panel, int streams, int64_t stream_stride, int stream)
      : address(reinterpret_cast<uintptr_t>(panel) + kDistance +
                stream * (W::tile_bytes * (kPanel / W::values) / kStreams)),
        stride(streams > 1 ? stream_stride : kShare),
        step(streams > 1 ? kShare : kShare * kStreams) {}

  INLINE void advance() {
    UNROLLED_FOR (int line = 0; line < kShare; line += 64)
      UNROLLED_FOR (int i = 0; i < kStreams; ++i)
        __builtin_prefetch(reinterpret_cast<const void*>(address + i * stride + line));
    address += step;
  }
};

// Prefetches the next panel evenly over several passes through this one; all at once, the core would wait for it.
template <class W>
struct LinePrefetcher {
  static constexpr int kBytes = W::tile_bytes * (kPanel / W::values), kRuns = kPanel / W::scale_run;
  static constexpr int kLines = (kBytes / kRuns / 2 + 63) / 64;  // enough for two passes

  Prefetcher lines;

  LinePrefetcher(const uint8_t* panel, int passes)
      : lines{reinterpret_cast<uintptr_t>(panel) + kBytes, (kBytes - 1) / (passes * kRuns * kLines) + 1} {}

  INLINE void advance() {
    UNROLLED_FOR (int i = 0; i < kLines; ++i) lines.advance();
  }
  void skip_pass() { lines.address += kRuns * kLines * lines.step; }
};

// A block read where it lies, unpacked in registers: for few tokens, where memory is the limit.
template <class W>
struct PackedBlock {
  const uint8_t* data;
  BlockScales<W> scales;

  INLINE explicit PackedBlock(const uint8_t* block) : data(block) { scales.read(block); }

  // Codes 4 * group to 4 * group + 3 of a run, one in each byte.
  INLINE Ints codes(int run, int group, int v) const {
    auto word = [&](int at, int i) { return load<Words>(data + at + i * kWordRowBytes + v * sizeof(Words)); };
    if constexpr (W::low_bits == 8) return Ints(word(W::low_at, group));
    Words codes = word(W::low_at, run * (W::scale_run / 8) + group / 2) >> group % 2 * 4 & 0x0f0f0f0f;
    if constexpr (W::high_bits > 0) {
      const Words high = word(W::high_at, run);
      const int at = group * W::high_bits;
      codes |= (at < 4 ? high << (4 - at) : high >> (at - 4)) & 0x10101010 * ((1 << W::high_bits) - 1);
    }
    return Ints(codes);
  }
};

// A block unpacked once into the first-level cache: for many tokens, where arithmetic is the limit.
template <class W>
struct UnpackedBlock {
  Ints bytes[BlockScales<W>::runs][W::scale_run / 4][kTileVectors];
  BlockScales<W> scales;

  INLINE void read(const uint8_t* data) {
    const PackedBlock<W> packed(data);
    scales.read(data);
    for (int run = 0; run < BlockScales<W>::runs; ++run) {
      UNROLLED_FOR (int group = 0; group < W::scale_run / 4; ++group)
        UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) bytes[run][group][v] = packed.codes(run, group, v);
    }
  }

  INLINE Ints codes(int run, int group, int v) const { return bytes[run][group][v]; }
};

template <class W, int Tokens, class Block, class Panel>
INLINE void dot_groups(const Block& block, int run, int first_group, int groups, const Panel* x, int column,
                       Ints (&sums)[Tokens][kTileVectors]) {
  UNROLLED_FOR (int group = first_group; group < first_group + groups; ++group) {
    Ints codes[kTileVectors];
    UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) codes[v] = block.codes(run, group, v);
    UNROLLED_FOR (int t = 0; t < Tokens; ++t) {
      const Ints four = all_words(x[t].codes + column + 4 * group);
      UNROLLED_FOR (int v = 0; v < kTileVectors; ++v)
        sums[t][v] =
            W::low_bits == 8 ? dot_signed_bytes(sums[t][v], codes[v], four) : dot_bytes(sums[t][v], codes[v], four);
    }
  }
}

// A block of 256. Narrow sums may wrap on the way, since the final value, with the offset taken off, fits 16 bits.
template <class W, int Tokens, class Block, class Ahead>
INLINE void add_block(const Block& block, const CoarsePanel* x, int, TileRow* totals, Ahead& ahead) {
  constexpr int groups = W::scale_run / 4, groups_per_sum = kNarrowSums && W::high_bits ? 4 : groups;
  const BlockScales<W>& scales = block.scales;
  Ints dots[Tokens][kTileVectors] = {};
#pragma GCC unroll 1
  for (int run = 0; run < scales.runs; ++run) {
    ahead.advance();
    UNROLLED_FOR (int first = 0; first < groups; first += groups_per_sum) {
      Ints sums[Tokens][kTileVectors];
      UNROLLED_FOR (int t = 0; t < Tokens; ++t)
        UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) sums[t][v] = W::offset ? all_words(x[t].starts + run) : Ints{};
      dot_groups<W>(block, run, first, groups_per_sum, x, run * W::scale_run, sums);
      UNROLLED_FOR (int v = 0; v < kTileVectors; ++v)
        UNROLLED_FOR (int t = 0; t < Tokens; ++t)
          dots[t][v] = add_scaled(dots[t][v], sums[t][v], scales.factors[run][v]);
    }
  }
  UNROLLED_FOR (int t = 0; t < Tokens; ++t)
    UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) {
      Floats value = to_floats(dots[t][v]) * scales.block[0][v];
      if constexpr (W::halves == 2) {
        Ints lows = {};
        UNROLLED_FOR (int i = 0; i < 4; ++i)
          lows = dot_shorts(lows, scales.minimums[i][v], all_words(x[t].sums + 2 * i));
        value = multiply_add(-to_floats(lows), scales.block[1][v], value);
      }
      totals[t][v] = multiply_add(value, all(x[t].scale), totals[t][v]);
    }
}

// A block of 32, number `index` in its panel.
template <class W, int Tokens, class Block, class Ahead>
INLINE void add_block(const Block& block, const FinePanel* x, int index, TileRow* totals, Ahead& ahead) {
  constexpr int kind = W::low_bits == 8 ? 2 : W::high_bits;
  ahead.advance();
  Ints sums[Tokens][kTileVectors];
  UNROLLED_FOR (int t = 0; t < Tokens; ++t)
    UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) sums[t][v] = all_words(x[t].starts[kind] + index);
  dot_groups<W>(block, 0, 0, 8, x, 32 * index, sums);
  UNROLLED_FOR (int t = 0; t < Tokens; ++t)
    UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) {
      const Floats dot = to_floats(W::low_bits == 8 ? sums[t][v] : widen(sums[t][v]));
      totals[t][v] = multiply_add(dot, block.scales.block[0][v] * x[t].scales[index], totals[t][v]);
    }
}

constexpr int kTileTokens = kRegisters / 2 / kTileVectors > 8 ? 8 : kRegisters / 2 / kTileVectors;

// One tile, or kStreams of them when there are at most kTileTokens tokens.
struct Tiles {
  const uint8_t* first;
  int count;
  int64_t stride;
};

template <class W, int Tokens, class Panel>
NOINLINE void add_packed_tiles(Tiles tiles, int64_t blocks, const Panel* x, int64_t stride, TileRow* totals) {
  constexpr int per_panel = kPanel / W::values;
  for (int64_t first = 0; first < blocks; first += per_panel, x += stride)
    for (int tile = 0; tile < tiles.count; ++tile) {
      const uint8_t* panel = tiles.first + first * W::tile_bytes;
      WeightPrefetcher<W> ahead(panel, tiles.count, tiles.stride, tile);
      for (int i = 0; i < lesser<int64_t>(per_panel, blocks - first); ++i)
        add_block<W, Tokens>(PackedBlock<W>(panel + tile * tiles.stride + i * W::tile_bytes), x, i,
                             totals + tile * Tokens, ahead);
    }
}

template <class W, int Tokens, class Panel>
NOINLINE void add_unpacked_panel(const UnpackedBlock<W>* blocks, int count, const Panel* x, TileRow* totals,
                                 LinePrefetcher<W> ahead) {
  for (int i = 0; i < (W::values == kPanel ? 1 : count); ++i) add_block<W, Tokens>(blocks[i], x, i, totals, ahead);
}

// Adds the products with `tokens` tokens, whose panels are `stride` apart, to totals [tile, token].
template <class W, class Panel>
void add_tiles(Tiles tiles, int64_t columns, const Panel* x, int64_t stride, int tokens, TileRow* totals) {
  const int64_t blocks = columns / W::values;
  if (tokens <= kTileTokens)
    return with_constant<kTileTokens>(tokens,
                                      [&](auto n) { add_packed_tiles<W, n.value>(tiles, blocks, x, stride, totals); });
  constexpr int per_panel = kPanel / W::values;
  UnpackedBlock<W> panel[per_panel];
  for (int64_t first = 0; first < blocks; first += per_panel, x += stride) {
    const int count = lesser<int64_t>(per_panel, blocks - first);
    const uint8_t* data = tiles.first + first * W::tile_bytes;
    for (int i = 0; i < count; ++i) panel[i].read(data + i * W::tile_bytes);
    LinePrefetcher<W> ahead(data, (tokens + kTileTokens - 1) / kTileTokens);
    for (int t = 0; t < tokens; t += kTileTokens, ahead.skip_pass())
      with_constant<kTileTokens>(lesser(kTileTokens, tokens - t), [&](auto n) {
        add_unpacked_panel<W, n.value>(panel, count, x + t, totals + t, ahead);
      });
  }
}
