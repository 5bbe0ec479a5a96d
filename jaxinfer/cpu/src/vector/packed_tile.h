// Integer dot products of a tile of packed weights with a few tokens. A lane is a weight row, so nothing is summed
// across lanes. The integers are exact and each block's float step is the same in every variant, so a token's result
// does not depend on which tokens it is computed with.
#pragma once

constexpr int kTileVectors = kTileRows / kLanes;
using TileRow = Floats[kTileVectors];  // one token's results for the rows of a tile

// Up to this many tokens meet a block where it lies.
constexpr int kTileTokens = kRegisters / 2 / kTileVectors > 8 ? 8 : kRegisters / 2 / kTileVectors;
// With more tokens than that, this many tiles meet this many tokens at a time.
constexpr int kGroupTiles = kLanes == 16 ? 2 : 1, kGroupTokens = kLanes == 16 ? 6 : kTileTokens;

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
// A group of tiles is quick enough to wait for activations too, so it also fetches those of the next pass.
template <class W>
struct LinePrefetcher {
  static constexpr int kBytes = W::tile_bytes * (kPanel / W::values), kRuns = kPanel / W::scale_run;
  static constexpr int kLines = (kBytes / kRuns / 2 + 63) / 64;  // enough for two passes
  static constexpr int kInputLines = kGroupTiles > 1 ? kGroupTokens * sizeof(CoarsePanel) / kRuns / 64 : 0;

  Prefetcher lines;
  uintptr_t inputs = 0;
  int64_t tile_stride;

  LinePrefetcher(const uint8_t* panel, int64_t tile_stride, int passes)
      : lines{reinterpret_cast<uintptr_t>(panel) + kBytes, (kBytes - 1) / (passes * kRuns * kLines) + 1},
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

// Codes 4 * group to 4 * group + 3 of a run, one in each byte.
template <class W>
INLINE Ints unpack_codes(const uint8_t* data, int run, int group, int v) {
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

// A block read where it lies, unpacked in registers: for few tokens, where memory is the limit.
template <class W>
struct PackedBlock {
  const uint8_t* data;
  BlockScales<W> scales;

  INLINE explicit PackedBlock(const uint8_t* block) : data(block) { scales.read(block); }

  INLINE Ints codes(int run, int group, int v) const { return unpack_codes<W>(data, run, group, v); }
};

// A block unpacked once into the first-level cache: for many tokens, where arithmetic is the limit.
template <class W>
struct UnpackedBlock {
  Ints bytes[BlockScales<W>::runs][W::scale_run / 4][kTileVectors];
  BlockScales<W> scales;

  INLINE void read(const uint8_t* data) {
    scales.read(data);
    for (int run = 0; run < BlockScales<W>::runs; ++run) {
      UNROLLED_FOR (int group = 0; group < W::scale_run / 4; ++group)
        UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) bytes[run][group][v] = unpack_codes<W>(data, run, group, v);
    }
  }

  INLINE Ints codes(int run, int group, int v) const { return bytes[run][group][v]; }
};

// Fills an UnpackedBlock as the first tokens pass, so that the arithmetic hides the loads and stores.
template <class W>
struct UnpackingBlock {
  const uint8_t* data;
  UnpackedBlock<W>* into;

  INLINE Ints codes(int run, int group, int v) const {
    return into->bytes[run][group][v] = unpack_codes<W>(data, run, group, v);
  }
};

template <class Block>
INLINE const auto& scales_of(const Block& block) {
  return block.scales;
}

template <class W>
INLINE const auto& scales_of(const UnpackingBlock<W>& block) {
  return block.into->scales;
}

// The same block of `Count` tiles, as one wider tile. Each activation that is loaded then serves them all.
template <class Block, int Count>
struct BlockGroup {
  static constexpr int vectors = Count * kTileVectors;

  const Block* blocks;
  TileRow* totals;  // [tile, token]
  int tokens;

  INLINE Ints codes(int run, int group, int v) const {
    return blocks[v / kTileVectors].codes(run, group, v % kTileVectors);
  }
  INLINE const auto& scales(int v) const { return scales_of(blocks[v / kTileVectors]); }
  INLINE Floats& total(int t, int v) const { return totals[v / kTileVectors * tokens + t][v % kTileVectors]; }
};

template <class W, int Tokens, class Group, class Panel>
INLINE void dot_groups(const Group& block, int run, int first_group, int groups, const Panel* x, int column,
                       Ints (&sums)[Tokens][Group::vectors]) {
  UNROLLED_FOR (int group = first_group; group < first_group + groups; ++group) {
    Ints codes[Group::vectors];
    UNROLLED_FOR (int v = 0; v < Group::vectors; ++v) codes[v] = block.codes(run, group, v);
    UNROLLED_FOR (int t = 0; t < Tokens; ++t) {
      const Ints four = all_words(x[t].codes + column + 4 * group);
      UNROLLED_FOR (int v = 0; v < Group::vectors; ++v)
        sums[t][v] =
            W::low_bits == 8 ? dot_signed_bytes(sums[t][v], codes[v], four) : dot_bytes(sums[t][v], codes[v], four);
    }
  }
}

// A block of 256. Narrow sums may wrap on the way, since the final value, with the offset taken off, fits 16 bits.
template <class W, int Tokens, class Group, class Ahead>
INLINE void add_block(const Group& block, const CoarsePanel* x, int, Ahead& ahead) {
  constexpr int groups = W::scale_run / 4, groups_per_sum = kNarrowSums && W::high_bits ? 4 : groups;
  Ints dots[Tokens][Group::vectors] = {};
#pragma GCC unroll 1
  for (int run = 0; run < BlockScales<W>::runs; ++run) {
    ahead.advance();
    UNROLLED_FOR (int first = 0; first < groups; first += groups_per_sum) {
      Ints sums[Tokens][Group::vectors];
      UNROLLED_FOR (int t = 0; t < Tokens; ++t)
        UNROLLED_FOR (int v = 0; v < Group::vectors; ++v)
          sums[t][v] = W::offset ? all_words(x[t].starts + run) : Ints{};
      dot_groups<W>(block, run, first, groups_per_sum, x, run * W::scale_run, sums);
      UNROLLED_FOR (int v = 0; v < Group::vectors; ++v) {
        const Ints factor = block.scales(v).factors[run][v % kTileVectors];
        UNROLLED_FOR (int t = 0; t < Tokens; ++t) dots[t][v] = add_scaled(dots[t][v], sums[t][v], factor);
      }
    }
  }
  Ints lows[Tokens][Group::vectors] = {};
  if constexpr (W::halves == 2)
    UNROLLED_FOR (int i = 0; i < 4; ++i)
      UNROLLED_FOR (int t = 0; t < Tokens; ++t)
        UNROLLED_FOR (int v = 0; v < Group::vectors; ++v)
          lows[t][v] =
              dot_shorts(lows[t][v], block.scales(v).minimums[i][v % kTileVectors], all_words(x[t].sums + 2 * i));
  UNROLLED_FOR (int v = 0; v < Group::vectors; ++v) {
    const Floats scale = block.scales(v).block[0][v % kTileVectors];
    const Floats low_scale = block.scales(v).block[W::halves - 1][v % kTileVectors];
    UNROLLED_FOR (int t = 0; t < Tokens; ++t) {
      Floats value = to_floats(dots[t][v]) * scale;
      if constexpr (W::halves == 2) value = multiply_add(-to_floats(lows[t][v]), low_scale, value);
      block.total(t, v) = multiply_add(value, all(x[t].scale), block.total(t, v));
    }
  }
}

// A block of 32, number `index` in its panel.
template <class W, int Tokens, class Group, class Ahead>
INLINE void add_block(const Group& block, const FinePanel* x, int index, Ahead& ahead) {
  constexpr int kind = W::low_bits == 8 ? 2 : W::high_bits;
  ahead.advance();
  Ints sums[Tokens][Group::vectors];
  UNROLLED_FOR (int t = 0; t < Tokens; ++t)
    UNROLLED_FOR (int v = 0; v < Group::vectors; ++v) sums[t][v] = all_words(x[t].starts[kind] + index);
  dot_groups<W>(block, 0, 0, 8, x, 32 * index, sums);
  UNROLLED_FOR (int t = 0; t < Tokens; ++t)
    UNROLLED_FOR (int v = 0; v < Group::vectors; ++v) {
      const Floats dot = to_floats(W::low_bits == 8 ? sums[t][v] : widen(sums[t][v]));
      const Floats scale = block.scales(v).block[0][v % kTileVectors] * x[t].scales[index];
      block.total(t, v) = multiply_add(dot, scale, block.total(t, v));
    }
}

// Up to kGroupTiles tiles, or up to kStreams when there are at most kTileTokens tokens.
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
      for (int i = 0; i < lesser<int64_t>(per_panel, blocks - first); ++i) {
        const PackedBlock<W> block(panel + tile * tiles.stride + i * W::tile_bytes);
        add_block<W, Tokens>(BlockGroup<PackedBlock<W>, 1>{&block, totals + tile * Tokens, Tokens}, x, i, ahead);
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
  UnpackedBlock<W> panel[per_panel][kGroupTiles];
  for (int64_t first = 0; first < blocks; first += per_panel, x += stride) {
    const int count = lesser<int64_t>(per_panel, blocks - first);
    const uint8_t* data = tiles.first + first * W::tile_bytes;
    if constexpr (kGroupTiles == 1)  // it has no registers to spare for unpacking on the way
      for (int i = 0; i < count; ++i) panel[i][0].read(data + i * W::tile_bytes);
    LinePrefetcher<W> ahead(data, tile_stride, passes);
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
