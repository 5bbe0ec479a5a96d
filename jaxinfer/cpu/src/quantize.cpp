// Turns float weights into GGUF blocks. backends/reference/quantize.py states the same search in NumPy, and the two
// agree bit for bit: every vector lane works on a group of values of its own, in a fixed order, with plain IEEE
// operations (the build turns fused multiply-adds off).

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "quantize_search.h"

namespace jaxinfer::quantize {
namespace {

enum FloatType { kF32 = 0, kF16 = 1, kBF16 = 30 };
enum SmallType { kQ4_0 = 2, kQ5_0 = 6, kQ5_1 = 7, kQ8_0 = 8, kIQ4_NL = 20 };
enum LargeType { kQ3_K = 11, kQ4_K = 12, kQ5_K = 13, kQ6_K = 14, kIQ4_XS = 23 };

constexpr int kTile = 256;  // one K block, or eight small ones
constexpr float kLargestHalf = 65504;

template <int kCount>
float largest_in_size(const float (&values)[kCount]) {
  return *std::max_element(values, values + kCount, [](float a, float b) { return std::fabs(a) < std::fabs(b); });
}

uint8_t* put_half(uint8_t* out, float exact_half) {
  const float size = std::fabs(exact_half);
  uint32_t bits = size < 0x1p-14f ? uint32_t(size * 0x1p24f) : (cast_bits<uint32_t>(size) >> 13) - (112 << 10);
  if (exact_half < 0) bits |= 0x8000;
  out[0] = bits & 0xFF;
  out[1] = bits >> 8;
  return out + 2;
}

// Byte j holds kBits bits, from kShift up, of the codes j, j + kBytes, j + 2 kBytes, ..., lowest first.
template <int kBytes, int kBits, int kShift = 0>
uint8_t* put_fields(uint8_t* __restrict out, const uint8_t* __restrict codes) {
  for (int j = 0; j < kBytes; ++j) {
    uint8_t byte = 0;
    for (int field = 0; field < 8 / kBits; ++field) {
      byte |= (codes[field * kBytes + j] >> kShift & ((1 << kBits) - 1)) << (field * kBits);
    }
    out[j] = byte;
  }
  return out + kBytes;
}

// Q4_0, Q5_0 and Q8_0: value = step * code.
template <class V, int kBits>
uint8_t* small_blocks(const float* values, int blocks, uint8_t* out) {
  constexpr int kLanes = lanes<V>;
  constexpr float kHighest = (1 << (kBits - 1)) - 1;
  constexpr float kLowest = kBits == 8 ? -127 : -kHighest - 1;  // kernels that negate int8 codes cannot take -128
  float steps[8];
  uint8_t codes[kTile];
  for (int first = 0; first < 8; first += kLanes) {
    const Groups<V, 32> groups(values + first * 32, kLowest, kHighest);
    const V step = unit(groups.fit_step({kBits == 8 ? Places{4, kLowest, 1} : Places{10, kLowest - 0.75f, 0.25f}}));
    store(steps + first, step);
    groups.encode(step, V{}, kBits == 8 ? 0 : -kLowest, codes + first * 32);
  }
  for (int block = 0; block < blocks; ++block) {
    const uint8_t* own = codes + block * 32;
    out = put_half(out, steps[block]);
    if (kBits == 5) {
      for (int byte = 0; byte < 4; ++byte) out = put_fields<1, 1, 4>(out, own + byte * 8);
    }
    out = kBits == 8 ? std::copy_n(own, 32, out) : put_fields<16, 4>(out, own);
  }
  return out;
}

// Q5_1: value = step * code - offset.
template <class V>
uint8_t* q5_1_blocks(const float* values, int blocks, uint8_t* out) {
  float steps[8], offsets[8];
  uint8_t codes[kTile];
  for (int first = 0; first < 8; first += lanes<V>) {
    const Groups<V, 32> groups(values + first * 32, 0, 31);
    const Grid<V> grid = groups.fit_grid();
    const V step = unit(grid.step), offset = grid.offset > 0 ? unit(smaller(grid.offset, V{} + kLargestHalf)) : V{};
    store(steps + first, step);
    store(offsets + first, offset);
    groups.encode(step, offset, 0, codes + first * 32);
  }
  for (int block = 0; block < blocks; ++block) {
    const uint8_t* own = codes + block * 32;
    out = put_half(put_half(out, steps[block]), -offsets[block]);
    for (int byte = 0; byte < 4; ++byte) out = put_fields<1, 1, 4>(out, own + byte * 8);
    out = put_fields<16, 4>(out, own);
  }
  return out;
}

// What Q3_K and the IQ4 types search. Their codes are lopsided, so the peak is tried at both ends.
template <class V>
struct Q3Groups : Groups<V, 16> {
  static constexpr int size = 16, bias = 4;
  explicit Q3Groups(const float* values) : Groups<V, 16>(values, -4, 3, kThreeBitEmphasis) {}
  V fit() const { return this->fit_step({{9, -5, 0.25f}, {4, 2.75f, 0.25f}}); }
};

template <class V>
struct Iq4Groups : Groups<V, 32, true> {
  static constexpr int size = 32, bias = 0;
  explicit Iq4Groups(const float* values) : Groups<V, 32, true>(values, kIq4Levels[0], kIq4Levels[15]) {}
  V fit() const { return this->fit_step({{9, -142, 5}, {5, 102, 6}}); }
};

// IQ4_NL: value = step * level.
template <class V>
uint8_t* iq4_nl_blocks(const float* values, int blocks, uint8_t* out) {
  float steps[8];
  uint8_t codes[kTile];
  for (int first = 0; first < 8; first += lanes<V>) {
    const Iq4Groups<V> groups(values + first * 32);
    const V fitted = groups.fit(), step = fitted != 0 ? unit(fitted) : V{};  // no level is zero, so the step has to be
    store(steps + first, step);
    groups.encode(step, V{}, 0, codes + first * 32);
  }
  for (int block = 0; block < blocks; ++block) out = put_fields<16, 4>(put_half(out, steps[block]), codes + block * 32);
  return out;
}

// Q3_K and IQ4_XS: value = step_unit * scale * code, with signed 6-bit scales. Returns step_unit, and adds 32 to
// scales.
template <class V, class Search>
float fit_signed_scales(const float* values, uint8_t* scales, uint8_t* codes) {
  constexpr int kGroups = kTile / Search::size;
  float steps[kGroups];
  for (int first = 0; first < kGroups; first += lanes<V>) {
    store(steps + first, Search(values + first * Search::size).fit());
  }
  const float step_unit = unit(largest_in_size(steps) / -32);
  for (int first = 0; first < kGroups; first += lanes<V>) {
    const Search groups(values + first * Search::size);
    const V scale = groups.snap_scale(load<V>(steps + first), step_unit);
    groups.encode(scale * step_unit, V{}, Search::bias, codes + first * Search::size);
    for (int lane = 0; lane < lanes<V>; ++lane) scales[first + lane] = uint8_t(scale[lane] + 32);
  }
  return step_unit;
}

template <class V>
uint8_t* q3_k_block(const float* values, uint8_t* out) {
  uint8_t codes[kTile], scales[16];
  const float step_unit = fit_signed_scales<V, Q3Groups<V>>(values, scales, codes);
  out = put_fields<32, 1, 2>(out, codes);
  for (int first = 0; first < kTile; first += 128) out = put_fields<32, 2>(out, codes + first);
  return put_half(put_fields<4, 2, 4>(put_fields<8, 4>(out, scales), scales), step_unit);
}

template <class V>
uint8_t* iq4_xs_block(const float* values, uint8_t* out) {
  uint8_t codes[kTile], scales[8];
  out = put_half(out, fit_signed_scales<V, Iq4Groups<V>>(values, scales, codes));
  for (int first = 0; first < 8; first += 4) out = put_fields<1, 2, 4>(out, scales + first);
  for (int first = 0; first < 8; first += 2) out = put_fields<1, 4>(out, scales + first);
  for (int first = 0; first < kTile; first += 32) out = put_fields<16, 4>(out, codes + first);
  return out;
}

// Q4_K and Q5_K: value = step_unit * scale * code - offset_unit * minimum, with 6-bit scales and minimums per 32.
template <class V, int kBits>
uint8_t* offset_block(const float* values, uint8_t* out) {
  constexpr int kLanes = lanes<V>;
  constexpr float kHighest = (1 << kBits) - 1;
  float steps[8], offsets[8];
  for (int first = 0; first < 8; first += kLanes) {
    const Grid<V> grid = Groups<V, 32>(values + first * 32, 0, kHighest).fit_grid();
    store(steps + first, grid.step);
    store(offsets + first, grid.offset);
  }
  const float step_unit = unit(*std::max_element(steps, steps + 8) / 63);
  const float offset_unit = unit(*std::max_element(offsets, offsets + 8) / 63);

  uint8_t codes[kTile], scales[8], minimums[8];
  for (int first = 0; first < 8; first += kLanes) {
    const Groups<V, 32> groups(values + first * 32, 0, kHighest);
    const Grid<V> chosen = groups.snap_grid({load<V>(steps + first), load<V>(offsets + first)}, step_unit, offset_unit);
    groups.encode(chosen.step * step_unit, chosen.offset * offset_unit, 0, codes + first * 32);
    for (int lane = 0; lane < kLanes; ++lane) {
      scales[first + lane] = uint8_t(chosen.step[lane]);
      minimums[first + lane] = uint8_t(chosen.offset[lane]);
    }
  }

  out = put_half(put_half(out, step_unit), offset_unit);
  for (int j = 0; j < 4; ++j) {
    out[j] = scales[j] | (scales[j + 4] >> 4) << 6;
    out[j + 4] = minimums[j] | (minimums[j + 4] >> 4) << 6;
    out[j + 8] = (scales[j + 4] & 15) | (minimums[j + 4] & 15) << 4;
  }
  out += 12;
  if (kBits == 5) out = put_fields<32, 1, 4>(out, codes);
  for (int first = 0; first < kTile; first += 64) out = put_fields<32, 4>(out, codes + first);
  return out;
}

// Q6_K: value = step_unit * scale * code, with an int8 scale per 16.
template <class V>
uint8_t* q6_k_block(const float* values, uint8_t* out) {
  constexpr int kLanes = lanes<V>;
  float peaks[16];
  for (int first = 0; first < 16; first += kLanes) {
    store(peaks + first, Groups<V, 16>(values + first * 16, -32, 31).peak());
  }
  const float step_unit =
      unit(largest_in_size(peaks) / (128 * 30));  // leaves the largest group, too, a choice of scales

  uint8_t codes[kTile], scales[16];
  for (int first = 0; first < 16; first += kLanes) {
    const Groups<V, 16> groups(values + first * 16, -32, 31);
    const V scale = groups.snap_step(step_unit);
    groups.encode(scale * step_unit, V{}, 32, codes + first * 16);
    for (int lane = 0; lane < kLanes; ++lane) scales[first + lane] = uint8_t(int(scale[lane]));
  }

  for (int first = 0; first < kTile; first += 128) out = put_fields<64, 4>(out, codes + first);
  for (int first = 0; first < kTile; first += 128) out = put_fields<32, 2, 4>(out, codes + first);
  return put_half(std::copy_n(scales, 16, out), step_unit);
}

// Returns false if a value is not a number or beyond float16's range.
bool read_tile(const uint8_t* source, int type, int count, float* values) {
  uint16_t halves[kTile];
  std::memcpy(type == kF32 ? static_cast<void*>(values) : halves, source, count * (type == kF32 ? 4 : 2));
  if (type == kBF16) {
    for (int i = 0; i < count; ++i) values[i] = cast_bits<float>(uint32_t(halves[i]) << 16);
  } else if (type == kF16) {
    for (int i = 0; i < count; ++i) {
      const uint32_t size = halves[i] & 0x7FFF, sign = uint32_t(halves[i] & 0x8000) << 16, subnormal = size < 0x400;
      const float with_leading_one = cast_bits<float>((size << 13) + ((112 + subnormal) << 23));
      const float magnitude = with_leading_one - cast_bits<float>(subnormal * (113 << 23));
      values[i] = cast_bits<float>(cast_bits<uint32_t>(magnitude) | sign);
    }
  }
  std::fill(values + count, values + kTile, 0.0f);
  int32_t largest = 0;
  for (int i = 0; i < kTile; ++i) {
    const int32_t bits = cast_bits<int32_t>(values[i]), size = bits & 0x7FFFFFFF;
    largest = std::max(largest, size);
    values[i] = cast_bits<float>(size < cast_bits<int32_t>(kNegligible) ? 0 : bits);
  }
  return largest <= cast_bits<int32_t>(kLargestHalf);
}

template <class V>
bool quantize_all(const uint8_t* source, int source_type, int64_t count, uint8_t* out, int type) {
  for (int64_t first = 0; first < count; first += kTile) {
    const int size = int(std::min<int64_t>(kTile, count - first));
    float values[kTile];
    if (!read_tile(source + first * (source_type == kF32 ? 4 : 2), source_type, size, values)) return false;
    switch (type) {
      case kQ4_0:
        out = small_blocks<V, 4>(values, size / 32, out);
        break;
      case kQ5_0:
        out = small_blocks<V, 5>(values, size / 32, out);
        break;
      case kQ8_0:
        out = small_blocks<V, 8>(values, size / 32, out);
        break;
      case kQ5_1:
        out = q5_1_blocks<V>(values, size / 32, out);
        break;
      case kIQ4_NL:
        out = iq4_nl_blocks<V>(values, size / 32, out);
        break;
      case kIQ4_XS:
        out = iq4_xs_block<V>(values, out);
        break;
      case kQ3_K:
        out = q3_k_block<V>(values, out);
        break;
      case kQ4_K:
        out = offset_block<V, 4>(values, out);
        break;
      case kQ5_K:
        out = offset_block<V, 5>(values, out);
        break;
      case kQ6_K:
        out = q6_k_block<V>(values, out);
        break;
      default:
        return false;
    }
  }
  return true;
}

__attribute__((flatten)) bool quantize_portable(const uint8_t* source, int source_type, int64_t count, uint8_t* out,
                                                int type) {
  return quantize_all<Float4>(source, source_type, count, out, type);
}

#if defined(__x86_64__)
__attribute__((flatten, target("avx2"))) bool quantize_avx2(const uint8_t* source, int source_type, int64_t count,
                                                            uint8_t* out, int type) {
  return quantize_all<Float8>(source, source_type, count, out, type);
}
#endif

}  // namespace
}  // namespace jaxinfer::quantize

// Quantizes `count` values, a whole number of blocks; the types are GGUF's ids. Returns 0 if a value is out of range.
extern "C" __attribute__((visibility("default"))) int jaxinfer_quantize(const uint8_t* source, int source_type,
                                                                        int64_t count, uint8_t* out, int type,
                                                                        [[maybe_unused]] int portable) {
  using namespace jaxinfer::quantize;
#if defined(__x86_64__)
  if (!portable && __builtin_cpu_supports("avx2")) return quantize_avx2(source, source_type, count, out, type);
#endif
  return quantize_portable(source, source_type, count, out, type);
}
