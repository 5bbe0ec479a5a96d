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

constexpr int kTile = 256;  // one K block, or eight small ones
constexpr float kLargestHalf = 65504;

template <int kCount>
float largest_in_size(const float (&values)[kCount]) {
  return *std::max_element(values, values + kCount, [](float a, float b) { return std::fabs(a) < std::fabs(b); });
}

void put_half(uint8_t* out, float exact_half) {
  const float size = std::fabs(exact_half);
  uint32_t bits = size < 0x1p-14f ? uint32_t(size * 0x1p24f) : (cast_bits<uint32_t>(size) >> 13) - (112 << 10);
  if (exact_half < 0) bits |= 0x8000;
  out[0] = bits & 0xFF;
  out[1] = bits >> 8;
}

// Writes the bits from kShift up of kCount integers to the place in a block that kBits describes.
template <const Bits& kBits, int kCount, int kShift = 0>
void put_bits(uint8_t* __restrict block, const uint8_t* __restrict integers) {
  if constexpr (kBits.width > 0) {
    constexpr int kWidth = kBits.width, kRun = kBits.run, kFields = 8 / kWidth;
    for (int first = 0; first < kCount / kFields; first += kRun) {
      for (int j = 0; j < kRun; ++j) {
        uint8_t byte = 0;
        for (int field = 0; field < kFields; ++field) {
          byte |= (integers[first * kFields + field * kRun + j] >> kShift & ((1 << kWidth) - 1)) << (field * kWidth);
        }
        block[kBits.at + first + j] = byte;
      }
    }
  }
}

// Writes a block from its parts, and returns its end. Codes and scales have the format's offsets added already.
template <class W>
uint8_t* put_block(uint8_t* out, std::initializer_list<float> factors, const uint8_t* codes,
                   const uint8_t* scales = nullptr) {
  for (int i = 0; i < W::factors; ++i) put_half(out + W::factors_at + 2 * i, factors.begin()[i]);
  put_bits<W::low, W::values>(out, codes);
  put_bits<W::high, W::values, W::low.width>(out, codes);
  put_bits<W::scale_low, W::scale_bytes>(out, scales);
  put_bits<W::scale_high, W::scale_bytes, W::scale_low.width>(out, scales);
  return out + W::plain_bytes;
}

// Q4_0, Q5_0 and Q8_0: value = step * code.
template <class V, class W>
uint8_t* small_blocks(const float* values, int blocks, uint8_t* out) {
  constexpr int kBits = W::low.width + W::high.width;
  constexpr float kHighest = (1 << (kBits - 1)) - 1;
  constexpr float kLowest = kBits == 8 ? -127 : -kHighest - 1;  // kernels that negate int8 codes cannot take -128
  float steps[8];
  uint8_t codes[kTile];
  for (int first = 0; first < 8; first += lanes<V>) {
    const Groups<V, 32> groups(values + first * 32, kLowest, kHighest);
    const V step = unit(groups.fit_step({kBits == 8 ? Places{4, kLowest, 1} : Places{10, kLowest - 0.75f, 0.25f}}));
    store(steps + first, step);
    groups.encode(step, V{}, W::offset, codes + first * 32);
  }
  for (int block = 0; block < blocks; ++block) out = put_block<W>(out, {steps[block]}, codes + block * 32);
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
    out = put_block<Q5_1>(out, {steps[block], -offsets[block]}, codes + block * 32);
  }
  return out;
}

// What Q3_K and the IQ4 types search. Their codes are lopsided, so the peak is tried at both ends.
template <class V>
struct Q3Groups : Groups<V, 16> {
  explicit Q3Groups(const float* values) : Groups<V, 16>(values, -4, 3, kThreeBitEmphasis) { this->guard_outliers(); }
  V fit() const { return this->fit_step({{9, -5, 0.25f}, {4, 2.75f, 0.25f}}); }
};

template <class V>
struct Iq4Groups : Groups<V, 32, true> {
  explicit Iq4Groups(const float* values) : Groups<V, 32, true>(values, kIq4Levels[0], kIq4Levels[15]) {
    this->guard_outliers();
  }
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
  for (int block = 0; block < blocks; ++block) out = put_block<IQ4_NL>(out, {steps[block]}, codes + block * 32);
  return out;
}

// Q3_K and IQ4_XS: value = step_unit * scale * code, with signed 6-bit scales.
template <class V, class W, class Search>
uint8_t* signed_scale_block(const float* values, uint8_t* out) {
  constexpr int kGroups = kTile / W::group;
  float steps[kGroups];
  for (int first = 0; first < kGroups; first += lanes<V>) store(steps + first, Search(values + first * W::group).fit());
  const float step_unit = unit(largest_in_size(steps) / -32);

  uint8_t codes[kTile], scales[kGroups];
  for (int first = 0; first < kGroups; first += lanes<V>) {
    const Search groups(values + first * W::group);
    const V scale = groups.snap_scale(load<V>(steps + first), step_unit);
    groups.encode(scale * step_unit, V{}, W::offset, codes + first * W::group);
    for (int lane = 0; lane < lanes<V>; ++lane) scales[first + lane] = uint8_t(scale[lane] + W::scale_offset);
  }
  return put_block<W>(out, {step_unit}, codes, scales);
}

// Q4_K and Q5_K: value = step_unit * scale * code - offset_unit * minimum, with 6-bit scales and minimums per 32.
template <class V, class W>
uint8_t* offset_block(const float* values, uint8_t* out) {
  constexpr int kLanes = lanes<V>;
  constexpr float kHighest = W::largest_level;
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

  uint8_t pairs[12];
  for (int j = 0; j < 4; ++j) {
    pairs[j] = scales[j] | (scales[j + 4] >> 4) << 6;
    pairs[j + 4] = minimums[j] | (minimums[j + 4] >> 4) << 6;
    pairs[j + 8] = (scales[j + 4] & 15) | (minimums[j + 4] & 15) << 4;
  }
  return put_block<W>(out, {step_unit, offset_unit}, codes, pairs);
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
  return put_block<Q6_K>(out, {step_unit}, codes, scales);
}

// Returns false if a value is not a number or beyond float16's range.
bool read_tile(const uint8_t* source, int type, int count, float* values) {
  uint16_t halves[kTile];
  std::memcpy(type == F32::type ? static_cast<void*>(values) : halves, source, count * (type == F32::type ? 4 : 2));
  if (type == BF16::type) {
    for (int i = 0; i < count; ++i) values[i] = cast_bits<float>(uint32_t(halves[i]) << 16);
  } else if (type == F16::type) {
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
    if (!read_tile(source + first * (source_type == F32::type ? 4 : 2), source_type, size, values)) return false;
    switch (type) {
      case Q4_0::type:
        out = small_blocks<V, Q4_0>(values, size / 32, out);
        break;
      case Q5_0::type:
        out = small_blocks<V, Q5_0>(values, size / 32, out);
        break;
      case Q8_0::type:
        out = small_blocks<V, Q8_0>(values, size / 32, out);
        break;
      case Q5_1::type:
        out = q5_1_blocks<V>(values, size / 32, out);
        break;
      case IQ4_NL::type:
        out = iq4_nl_blocks<V>(values, size / 32, out);
        break;
      case IQ4_XS::type:
        out = signed_scale_block<V, IQ4_XS, Iq4Groups<V>>(values, out);
        break;
      case Q3_K::type:
        out = signed_scale_block<V, Q3_K, Q3Groups<V>>(values, out);
        break;
      case Q4_K::type:
        out = offset_block<V, Q4_K>(values, out);
        break;
      case Q5_K::type:
        out = offset_block<V, Q5_K>(values, out);
        break;
      case Q6_K::type:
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
