// The weight formats, which `quant/formats.py` describes, and their geometry in the "cpu" layout of `quant/layouts.py`.
#pragma once

#include <cstdint>

namespace jaxinfer {

constexpr int kTileRows = 16;
constexpr int kWordRowBytes = 4 * kTileRows;  // one 32-bit word of each row in a tile
constexpr int kCoarseOffset = 32;             // makes the levels of most formats with blocks of 256 unsigned

struct Bits {
  int at, width, run;  // a width of 0: the format has no such part
};

enum class Scales { kNone, kSigned, kNibblePairs, kSixBitPairs };

template <class Description>
struct PackedFormat : Description {
  using D = Description;
  static constexpr bool packed = true;
  static constexpr bool large_levels = D::largest_level > kCoarseOffset;
  // Byte offsets within one block of a tile.
  static constexpr int scales_at = 2 * D::factors * kTileRows;
  static constexpr int low_at = scales_at + D::scale_bytes * kTileRows;
  static constexpr int high_at = low_at + D::code_count * D::low.width / 8 * kTileRows;
  static constexpr int signs_at = high_at + D::code_count * D::high.width / 8 * kTileRows;
  static constexpr int tile_bytes = D::held_bytes * kTileRows;
};

template <int Type, int Bytes>
struct FloatFormat {
  static constexpr bool packed = false, large_levels = false;
  static constexpr int type = Type, values = 1, plain_bytes = Bytes, tile_bytes = Bytes * kTileRows;
};

template <class... Formats>
struct FormatList {};

#include "format_table.h"  // written by write_format_table.py

template <class Visit, class... Formats>
static bool with_format(int type, Visit visit, FormatList<Formats...>) {
  return ((type == Formats::type && (visit(Formats{}), true)) || ...);
}

// Calls `visit` with the format that has this GGUF number. False if there is none.
template <class Visit>
static bool with_format(int type, Visit visit) {
  return with_format(type, visit, EveryFormat{});
}

// A format's grid, as `quant/blocks.py` packs it. It has an entry for every index that the format's bits can hold.
template <class W>
inline uint32_t grid_of[1 << (W::low.width + W::high.width)];

// Eight 6-bit scales and minimums in three words. This gives them as bytes, four to a word.
template <class Word>
static void split_six_bit_scales(const Word (&words)[3], Word (&scales)[2], Word (&minimums)[2]) {
  scales[0] = words[0] & 0x3f3f3f3f;
  minimums[0] = words[1] & 0x3f3f3f3f;
  scales[1] = (words[2] & 0x0f0f0f0f) | (words[0] >> 2 & 0x30303030);
  minimums[1] = (words[2] >> 4 & 0x0f0f0f0f) | (words[1] >> 2 & 0x30303030);
}

}  // namespace jaxinfer
