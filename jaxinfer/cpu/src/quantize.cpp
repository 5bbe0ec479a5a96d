// Turns float weights into GGUF blocks. ops/quantize_reference.py states the same search in NumPy, and the two agree
// bit for bit: every vector lane works on a group of values of its own, in a fixed order, with plain IEEE operations
// (the build turns fused multiply-adds off).

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "quantize_search.h"

namespace jaxinfer::quantize {
namespace {

enum GgmlType { kF32 = 0, kF16 = 1, kQ4_0 = 2, kQ5_0 = 6, kQ8_0 = 8, kQ4_K = 12, kQ5_K = 13, kQ6_K = 14, kBF16 = 30 };

constexpr int kTile = 256;  // one K block, or eight small ones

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
    const V step = unit(kBits == 8 ? groups.fit_step(4, 0, 1) : groups.fit_step(10, -0.75f, 0.25f));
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
  const float peak = *std::max_element(peaks, peaks + 16, [](float a, float b) { return std::fabs(a) < std::fabs(b); });
  const float step_unit = unit(peak / (128 * 30));  // leaves the largest group, too, a choice of scales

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
  return largest <= cast_bits<int32_t>(65504.0f);
}

template <class V>
bool quantize_all(const uint8_t* source, int source_type, int64_t count, uint8_t* out, int type) {
  for (int64_t first = 0; first < count; first += kTile) {
    const int size = int(std::min<int64_t>(kTile, count - first));
    float values[kTile];
    if (!read_tile(source + first * (source_type == kF32 ? 4 : 2), source_type, size, values)) return false;
    switch (type) {
      case kQ4_0: out = small_blocks<V, 4>(values, size / 32, out); break;
      case kQ5_0: out = small_blocks<V, 5>(values, size / 32, out); break;
      case kQ8_0: out = small_blocks<V, 8>(values, size / 32, out); break;
      case kQ4_K: out = offset_block<V, 4>(values, out); break;
      case kQ5_K: out = offset_block<V, 5>(values, out); break;
      case kQ6_K: out = q6_k_block<V>(values, out); break;
      default: return false;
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
