// A block of a weight tile as the operands of integer dot products. A lane is a weight row. A "run" is the weights
// that share a scale, and a "quad" four consecutive weights, one in each byte of a lane.
#pragma once

constexpr int kTileVectors = kTileRows / kLanes;

// Levels beyond what `dot_bytes` can sum, with no scale to keep the sums apart.
template <class W>
constexpr bool kSignedBytes = W::values < kPanel&& W::large_levels;

// What the bytes that `unpack_quad` gives exceed the levels by. A panel's `starts` cancel it.
template <class W>
constexpr int byte_offset() {
  if (kSignedBytes<W> || W::has_minimums) return 0;
  if (W::values < kPanel) return W::has_codebook ? 16 : W::offset;
  return W::large_levels ? kLargeOffset : kCoarseOffset;
}

INLINE Words word_row(const uint8_t* words, int index, int v) {
  return load<Words>(words + index * kWordRowBytes + v * sizeof(Words));
}

template <class W>
struct BlockScales {
  static constexpr int runs = W::values / W::group;
  static constexpr bool six_bit = W::scales == Scales::kSixBitPairs, nibbles = W::scales == Scales::kNibblePairs;

  Floats factors[W::factors][kTileVectors];
  Ints scales[runs][kTileVectors];  // as `add_scaled` takes them
  // Likewise, but six-bit ones are int16 pairs in the order of CoarsePanel::sums.
  Ints minimums[six_bit ? 4 : nibbles ? runs : 1][kTileVectors];

  INLINE void read(const uint8_t* data) {
    UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) {
      UNROLLED_FOR (int i = 0; i < W::factors; ++i) {
        const uint8_t* halves = data + 2 * (i * kTileRows + v * kLanes);
        factors[i][v] = W::bfloat_factors ? Floats(Words(load_halfwords(halves)) << 16) : load_halves(halves);
      }
      if constexpr (W::unit != 1) factors[0][v] *= W::unit;
      auto word = [&](int i) { return word_row(data + W::scales_at, i, v); };
      if constexpr (six_bit) {
        Words highs[2], lows[2];
        split_six_bit_scales({word(0), word(1), word(2)}, highs, lows);
        UNROLLED_FOR (int run = 0; run < runs; ++run) scales[run][v] = byte_as_factor<false>(highs[run / 4], run % 4);
        UNROLLED_FOR (int i = 0; i < 4; ++i) minimums[i][v] = Ints(lows[i / 2] >> i % 2 * 8 & 0x00ff00ff);
      } else if constexpr (nibbles) {
        UNROLLED_FOR (int run = 0; run < runs; ++run) {
          scales[run][v] = byte_as_factor<false>(word(run / 4) & 0x0f0f0f0f, run % 4);
          minimums[run][v] = byte_as_factor<false>(word(run / 4) >> 4 & 0x0f0f0f0f, run % 4);
        }
      } else if constexpr (runs > 1) {
        UNROLLED_FOR (int run = 0; run < runs; ++run) scales[run][v] = byte_as_factor<true>(word(run / 4), run % 4);
      }
    }
  }
};

// One quad's fields of `Width` bits, moved to bit `To` of each byte. Only `quad` is known when compiling.
template <class W, int Width, int To>
INLINE Words quad_fields(const uint8_t* words, int run, int quad, int v) {
  constexpr int run_bits = W::group / 4 * Width;  // of each byte
  Words word = word_row(words, (run * run_bits >> 3) + quad * Width / 8, v);
  if constexpr (run_bits < 8) word >>= run * run_bits & 7;
  const int at = quad * Width % 8;
  return (at < To ? word << (To - at) : word >> (at - To)) & 0x01010101u * (((1 << Width) - 1) << To);
}

// A quad's places in the codebook, without their signs.
template <class W>
INLINE Words grid_quad(const uint8_t* data, int run, int quad, int v) {
  const unsigned entry = run * (W::group / W::grid_values) + 4 * quad / W::grid_values;
  auto field = [&](int at, int width) {
    const int bit = entry / 4 * width;
    return word_row(data + at, bit / 8, v) >> (entry % 4 * 8 + bit % 8) & ((1 << width) - 1);
  };
  Words indices = field(W::low_at, W::low.width);
  if constexpr (W::high.width > 0) indices |= field(W::high_at, W::high.width) << W::low.width;
  return gather(grid_of<W>, indices) >> 4 * quad % W::grid_values & 0x0f0f0f0f;
}

template <class W>
struct ByteCodebook {  // repeated for every 16 bytes of a vector
  uint8_t bytes[sizeof(Words)] = {};

  constexpr ByteCodebook() {
    for (unsigned i = 0; i < sizeof bytes; ++i) bytes[i] = W::codebook[i % 16] + byte_offset<W>();
  }
};

template <class W>
constexpr ByteCodebook<W> kByteCodebook;

// A quad's levels plus `byte_offset`.
template <class W>
INLINE Ints unpack_quad(const uint8_t* data, int run, int quad, int v) {
  Words codes;
  if constexpr (W::grid_values > 0) {
    codes = grid_quad<W>(data, run, quad, v) | quad_fields<W, 1, 3>(data + W::signs_at, run, quad, v);
  } else {
    codes = quad_fields<W, W::low.width, 0>(data + W::low_at, run, quad, v);
    if constexpr (W::high.width > 0)
      codes |= quad_fields<W, W::high.width, W::low.width>(data + W::high_at, run, quad, v);
  }
  if constexpr (W::has_codebook) return Ints(look_up_bytes(load<Words>(kByteCodebook<W>.bytes), codes));
  return Ints(codes + 0x01010101u * (byte_offset<W>() - W::offset));
}

// A block read where it lies, unpacked in registers: for few tokens, where memory is the limit.
template <class W>
struct PackedBlock {
  const uint8_t* data;
  BlockScales<W> scales;

  INLINE void read(const uint8_t* block) { scales.read(data = block); }
  INLINE Ints codes(int run, int quad, int v) const { return unpack_quad<W>(data, run, quad, v); }
};

// A block unpacked once into the first-level cache: for many tokens, where arithmetic is the limit.
template <class W>
struct UnpackedBlock {
  Ints bytes[BlockScales<W>::runs][W::group / 4][kTileVectors];
  BlockScales<W> scales;

  INLINE void read(const uint8_t* data) {
    if constexpr (W::grid_values > 0) return unpack_apart(data);
    unpack(data);
  }
  INLINE Ints codes(int run, int quad, int v) const { return bytes[run][quad][v]; }

 private:
  INLINE void unpack(const uint8_t* data) {
    scales.read(data);
    for (int run = 0; run < BlockScales<W>::runs; ++run) {
      UNROLLED_FOR (int quad = 0; quad < W::group / 4; ++quad)
        UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) bytes[run][quad][v] = unpack_quad<W>(data, run, quad, v);
    }
  }
  NOINLINE void unpack_apart(const uint8_t* data) { unpack(data); }  // a grid's code is too long to repeat
};

// Fills an UnpackedBlock as the first tokens pass, so that the arithmetic hides the loads and stores.
template <class W>
struct UnpackingBlock {
  const uint8_t* data;
  UnpackedBlock<W>* into;

  INLINE Ints codes(int run, int quad, int v) const {
    return into->bytes[run][quad][v] = unpack_quad<W>(data, run, quad, v);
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
