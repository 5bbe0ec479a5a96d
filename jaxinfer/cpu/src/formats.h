// The geometry of the weight formats in the "cpu" layout, which `quant/layouts.py` describes.
#pragma once

#include <cstdint>

namespace jaxinfer {

constexpr int kTileRows = 16;
constexpr int kWordRowBytes = 4 * kTileRows;  // one 32-bit word of each row in a tile

template <int Type, int Values, int ScaleRun, int Halves, int ScaleWords, int LowBits, int HighBits, int Offset>
struct PackedFormat {
  static constexpr bool packed = true;
  static constexpr int type = Type;           // GGUF's number for it
  static constexpr int values = Values;       // per block
  static constexpr int scale_run = ScaleRun;  // values that share a scale
  static constexpr int halves = Halves;       // f16 scales per block; a second one scales the minimums
  static constexpr int scale_words = ScaleWords, low_bits = LowBits, high_bits = HighBits;
  static constexpr int offset = Offset;  // subtracted from each code
  // Byte offsets within one block of a tile.
  static constexpr int scales_at = 2 * Halves * kTileRows;
  static constexpr int low_at = scales_at + ScaleWords * kWordRowBytes;
  static constexpr int high_at = low_at + Values * LowBits / 32 * kWordRowBytes;
  static constexpr int tile_bytes = high_at + Values * HighBits / 32 * kWordRowBytes;
};

template <int Type, int Bytes>
struct FloatFormat {
  static constexpr bool packed = false;
  static constexpr int type = Type, values = 1, bytes = Bytes, tile_bytes = Bytes * kTileRows;
};

using F32 = FloatFormat<0, 4>;
using F16 = FloatFormat<1, 2>;
using BF16 = FloatFormat<30, 2>;
using Q4_0 = PackedFormat<2, 32, 32, 1, 0, 4, 0, 8>;
using Q5_0 = PackedFormat<6, 32, 32, 1, 0, 4, 1, 16>;
using Q8_0 = PackedFormat<8, 32, 32, 1, 0, 8, 0, 0>;
using Q4_K = PackedFormat<12, 256, 32, 2, 3, 4, 0, 0>;
using Q5_K = PackedFormat<13, 256, 32, 2, 3, 4, 1, 0>;
using Q6_K = PackedFormat<14, 256, 16, 1, 4, 4, 2, 32>;

// Calls `visit` with the format that has this GGUF number. False if there is none.
template <class Visit>
static bool with_format(int type, Visit visit) {
  auto attempt = [&](auto... formats) { return ((type == formats.type && (visit(formats), true)) || ...); };
  return attempt(Q4_K{}, Q6_K{}, Q5_K{}, Q4_0{}, Q5_0{}, Q8_0{}, F16{}, BF16{}, F32{});
}

// Q4_K and Q5_K keep eight 6-bit scales and minimums in three words. This gives them as bytes, four to a word.
template <class Word>
static void split_six_bit_scales(const Word (&words)[3], Word (&scales)[2], Word (&minimums)[2]) {
  scales[0] = words[0] & 0x3f3f3f3f;
  minimums[0] = words[1] & 0x3f3f3f3f;
  scales[1] = (words[2] & 0x0f0f0f0f) | (words[0] >> 2 & 0x30303030);
  minimums[1] = (words[2] >> 4 & 0x0f0f0f0f) | (words[1] >> 2 & 0x30303030);
}

}  // namespace jaxinfer
