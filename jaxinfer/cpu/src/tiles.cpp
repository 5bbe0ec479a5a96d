// Conversions between GGUF rows, weight tiles and floats.
#include "tiles.h"

#include <algorithm>
#include <cstring>

#include "formats.h"
#include "half.h"
#include "kernels.h"

namespace jaxinfer {
namespace {

// GGUF's order: in each run of bytes, the lowest field of every byte comes first, then the next field.
template <int Values, int Bits, int Run>
void add_planar_fields(const uint8_t* __restrict bytes, int shift, uint8_t* __restrict codes) {
  for (int run = 0; run < Values * Bits / 8; run += Run)
#pragma GCC unroll 8
    for (int field = 0; field < 8 / Bits; ++field, codes += Run)
      for (int i = 0; i < Run; ++i) codes[i] |= (bytes[run + i] >> field * Bits & ((1 << Bits) - 1)) << shift;
}

template <class W>
void gguf_codes(const uint8_t* block, uint8_t* codes) {
  if constexpr (W::type == Q4_0::type) {
    add_planar_fields<32, 4, 16>(block + 2, 0, codes);
  } else if constexpr (W::type == Q5_0::type) {
    add_planar_fields<32, 4, 16>(block + 6, 0, codes), add_planar_fields<32, 1, 1>(block + 2, 4, codes);
  } else if constexpr (W::type == Q8_0::type) {
    std::memcpy(codes, block + 2, 32);
  } else if constexpr (W::type == Q4_K::type) {
    add_planar_fields<256, 4, 32>(block + 16, 0, codes);
  } else if constexpr (W::type == Q5_K::type) {
    add_planar_fields<256, 4, 32>(block + 48, 0, codes), add_planar_fields<256, 1, 32>(block + 16, 4, codes);
  } else {
    add_planar_fields<256, 4, 64>(block, 0, codes), add_planar_fields<256, 2, 32>(block + 128, 4, codes);
  }
}

template <int Values, int Bits>
void store_words(const uint8_t* codes, int shift, uint8_t* words) {
  for (int word = 0; word < Values * Bits / 32; ++word) {
    uint32_t packed = 0;
#pragma GCC unroll 8
    for (int field = 0; field < 8 / Bits; ++field, codes += 4)
      packed |= (load<uint32_t>(codes) >> shift & 0x01010101u * ((1 << Bits) - 1)) << field * Bits;
    store(words + word * kWordRowBytes, packed);
  }
}

template <class W>
void repack_block(const uint8_t* block, int row, uint8_t* tile) {
  if constexpr (!W::packed) {
    std::memcpy(tile + row * W::bytes, block, W::bytes);
  } else {
    constexpr bool scales_last = W::type == Q6_K::type;
    const uint8_t *halves = block + (scales_last ? 208 : 0), *scales = block + (scales_last ? 192 : 4);
    for (int i = 0; i < W::halves; ++i) std::memcpy(tile + 2 * (i * kTileRows + row), halves + 2 * i, 2);
    for (int i = 0; i < W::scale_words; ++i)
      std::memcpy(tile + W::scales_at + i * kWordRowBytes + 4 * row, scales + 4 * i, 4);
    uint8_t codes[W::values] = {};
    gguf_codes<W>(block, codes);
    store_words<W::values, W::low_bits>(codes, 0, tile + W::low_at + 4 * row);
    if constexpr (W::high_bits > 0) store_words<W::values, W::high_bits>(codes, 4, tile + W::high_at + 4 * row);
  }
}

template <int Bits>
int field_of(const uint8_t* words, int index) {
  constexpr int fields = 8 / Bits;
  return words[index / 4 / fields * kWordRowBytes + index % 4] >> index / 4 % fields * Bits & ((1 << Bits) - 1);
}

template <class W>
void dequantize_block(const uint8_t* tile, int row, float* out) {
  if constexpr (W::type == F32::type) {
    *out = load<float>(tile + 4 * row);
  } else if constexpr (!W::packed) {
    const uint16_t bits = load<uint16_t>(tile + 2 * row);
    *out = W::type == F16::type ? half_to_float(bits) : bit_cast<float>(uint32_t(bits) << 16);
  } else {
    auto half = [&](int i) { return half_to_float(load<uint16_t>(tile + 2 * (i * kTileRows + row))); };
    const uint8_t* words = tile + 4 * row;
    for (int run = 0; run < W::values / W::scale_run; ++run) {
      float scale = half(0), minimum = 0;
      if constexpr (W::halves == 2) {
        uint32_t stored[3], scales[2], minimums[2];
        for (int i = 0; i < 3; ++i) stored[i] = load<uint32_t>(words + W::scales_at + i * kWordRowBytes);
        split_six_bit_scales(stored, scales, minimums);
        scale *= scales[run / 4] >> run % 4 * 8 & 255, minimum = half(1) * (minimums[run / 4] >> run % 4 * 8 & 255);
      } else if constexpr (W::scale_words > 0) {
        scale *= int8_t(field_of<8>(words + W::scales_at, run));
      }
      for (int i = run * W::scale_run; i < (run + 1) * W::scale_run; ++i) {
        int code = field_of<W::low_bits>(words + W::low_at, i);
        if constexpr (W::high_bits > 0) code |= field_of<W::high_bits>(words + W::high_at, i) << 4;
        out[i] = scale * (int8_t(code) - W::offset) - minimum;
      }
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

// `tiles` starts as zeros, which pad the last tile.
JAXINFER_EXPORT void jaxinfer_repack(int32_t format, const uint8_t* source, int64_t rows, int64_t blocks,
                                     uint8_t* tiles) {
  with_format(format, [&](auto w) {
    using W = decltype(w);
    for (int64_t first = 0; first < rows; first += kTileRows)
      for (int64_t block = 0; block < blocks; ++block, tiles += W::tile_bytes)
        for (int row = 0; row < std::min<int64_t>(kTileRows, rows - first); ++row)
          repack_block<W>(source + ((first + row) * blocks + block) * (W::tile_bytes / kTileRows), row, tiles);
  });
}

}  // namespace jaxinfer
