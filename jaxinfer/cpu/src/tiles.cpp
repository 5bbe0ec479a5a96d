// Conversions between rows of plain blocks, weight tiles and floats.
#include "tiles.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

#include "formats.h"
#include "half.h"
#include "kernels.h"

namespace jaxinfer {
namespace {

// Adds one part of a block's integers, as `Bits` describes it, at bit `shift` of each.
template <int Count, const Bits& Part>
void add_part(const uint8_t* __restrict block, int shift, uint8_t* __restrict integers) {
  constexpr int width = Part.width, run = width == 8 ? Count : Part.run;
  if constexpr (width > 0)
    for (int first = Part.at; first < Part.at + Count * width / 8; first += run)
#pragma GCC unroll 8
      for (int field = 0; field < 8 / width; ++field, integers += run)
        for (int i = 0; i < run; ++i) integers[i] |= (block[first + i] >> field * width & ((1 << width) - 1)) << shift;
}

template <int Count, int Width>
void store_words(const uint8_t* integers, uint8_t* words) {
  for (int word = 0; word < Count * Width / 32; ++word) {
    uint32_t packed = 0;
#pragma GCC unroll 8
    for (int field = 0; field < 8 / Width; ++field, integers += 4) packed |= load<uint32_t>(integers) << field * Width;
    store(words + word * kWordRowBytes, packed);
  }
}

template <int Count, const Bits& Part>
void repack_part(const uint8_t* block, uint8_t* words) {
  if constexpr (Part.width > 0) {
    uint8_t integers[Count] = {};
    add_part<Count, Part>(block, 0, integers);
    store_words<Count, Part.width>(integers, words);
  }
}

template <class W>
void repack_block(const uint8_t* block, int row, uint8_t* tile) {
  if constexpr (!W::packed) {
    std::memcpy(tile + row * W::plain_bytes, block, W::plain_bytes);
  } else {
    for (int i = 0; i < W::factors; ++i)
      std::memcpy(tile + 2 * (i * kTileRows + row), block + W::factors_at + 2 * i, 2);
    uint8_t* words = tile + 4 * row;
    if constexpr (W::scale_bytes > 0) {
      uint8_t scales[W::scale_bytes] = {};
      add_part<W::scale_bytes, W::scale_low>(block, 0, scales);
      add_part<W::scale_bytes, W::scale_high>(block, W::scale_low.width, scales);
      for (uint8_t& scale : scales) scale -= W::scale_offset;
      store_words<W::scale_bytes, 8>(scales, words + W::scales_at);
    }
    repack_part<W::code_count, W::low>(block, words + W::low_at);
    repack_part<W::code_count, W::high>(block, words + W::high_at);
    repack_part<W::values, W::signs>(block, words + W::signs_at);
  }
}

template <int Width>
int field_of(const uint8_t* words, int index) {
  constexpr int fields = 8 / Width;
  return words[index / 4 / fields * kWordRowBytes + index % 4] >> index / 4 % fields * Width & ((1 << Width) - 1);
}

template <class W>
int level_of(const uint8_t* words, int column) {
  const int index = column / (W::values / W::code_count);
  int code = field_of<W::low.width>(words + W::low_at, index);
  if constexpr (W::high.width > 0) code |= field_of<W::high.width>(words + W::high_at, index) << W::low.width;
  if constexpr (W::grid_values > 0) {
    const int place = column % W::grid_values;
    code = (grid_of<W>[code] >> (place % 4 * 8 + place / 4 * 4) & 7) | field_of<1>(words + W::signs_at, column) << 3;
  }
  return W::has_codebook ? W::codebook[code] : int8_t(code) - W::offset;
}

template <class W>
std::pair<int, int> scale_and_minimum(const uint8_t* words, int run) {
  if constexpr (W::scales == Scales::kNone) return {1, -1};
  if constexpr (W::scales == Scales::kSixBitPairs) {
    uint32_t stored[3], scales[2], minimums[2];
    for (int i = 0; i < 3; ++i) stored[i] = load<uint32_t>(words + W::scales_at + i * kWordRowBytes);
    split_six_bit_scales(stored, scales, minimums);
    return {scales[run / 4] >> run % 4 * 8 & 255, minimums[run / 4] >> run % 4 * 8 & 255};
  }
  const int byte = field_of<8>(words + W::scales_at, run);
  if constexpr (W::scales == Scales::kNibblePairs) return {byte & 15, byte >> 4};
  return {int8_t(byte), 0};
}

float half_at(const uint8_t* from, bool is_bfloat) {
  const uint16_t bits = load<uint16_t>(from);
  return is_bfloat ? bit_cast<float>(uint32_t(bits) << 16) : half_to_float(bits);
}

template <class W>
void dequantize_block(const uint8_t* tile, int row, float* out) {
  if constexpr (W::type == F32::type) {
    *out = load<float>(tile + 4 * row);
  } else if constexpr (!W::packed) {
    *out = half_at(tile + 2 * row, W::type == BF16::type);
  } else {
    auto factor = [&](int i) { return half_at(tile + 2 * (i * kTileRows + row), W::bfloat_factors); };
    const uint8_t* words = tile + 4 * row;
    for (int run = 0; run < W::values / W::group; ++run) {
      const auto [scale, minimum] = scale_and_minimum<W>(words, run);
      const float step = factor(0) * W::unit * scale, lowered_by = W::has_minimums ? factor(1) * minimum : 0;
      for (int i = run * W::group; i < (run + 1) * W::group; ++i) out[i] = step * level_of<W>(words, i) - lowered_by;
    }
  }
}

}  // namespace

int64_t tile_bytes(int format, int64_t columns) {
  int64_t bytes = 0;
  with_format(format, [&](auto w) { bytes = columns % w.values ? 0 : columns / w.values * w.tile_bytes; });
  return bytes;
}

void dequantize_row(int format, const uint8_t* tile, int row, int64_t columns, float* out) {
  with_format(format, [&](auto w) {
    for (int64_t block = 0; block < columns / w.values; ++block)
      dequantize_block<decltype(w)>(tile + block * w.tile_bytes, row, out + block * w.values);
  });
}

// Returns 0 unless the format has a grid of this many entries.
JAXINFER_EXPORT int jaxinfer_set_grid(int32_t format, const uint32_t* entries, int64_t count) {
  bool fits = false;
  with_format(format, [&](auto w) {
    using W = decltype(w);
    if constexpr (W::packed)
      if constexpr (W::grid_values > 0)
        if ((fits = count == int64_t(std::size(grid_of<W>)))) std::copy_n(entries, count, grid_of<W>);
  });
  return fits;
}

// `tiles` starts as zeros, which pad the last tile.
JAXINFER_EXPORT void jaxinfer_repack(int32_t format, const uint8_t* source, int64_t rows, int64_t blocks,
                                     uint8_t* tiles) {
  with_format(format, [&](auto w) {
    using W = decltype(w);
    for (int64_t first = 0; first < rows; first += kTileRows)
      for (int64_t block = 0; block < blocks; ++block, tiles += W::tile_bytes)
        for (int row = 0; row < std::min<int64_t>(kTileRows, rows - first); ++row)
          repack_block<W>(source + ((first + row) * blocks + block) * W::plain_bytes, row, tiles);
  });
}

}  // namespace jaxinfer
