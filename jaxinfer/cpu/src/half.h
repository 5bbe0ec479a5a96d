// Scalar f16 conversions that need no hardware support and are right when denormals are flushed.
#pragma once

#include <cstdint>

namespace jaxinfer {

template <class To, class From>
static inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
static inline T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
static inline void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

static inline float half_to_float(uint16_t half) {
  const uint32_t magnitude = half & 0x7fff, rebias = magnitude >= 0x7c00 ? 224 : 112;
  const uint32_t bits =
      magnitude < 0x400 ? bit_cast<uint32_t>(magnitude * 0x1p-24f) : (magnitude << 13) + (rebias << 23);
  return bit_cast<float>(bits | uint32_t(half & 0x8000) << 16);
}

// Rounds to nearest, ties to even.
static inline uint16_t float_to_half(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffff, sign = bits >> 16 & 0x8000;
  if (magnitude >= 0x47800000) return sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00);
  // Below f16's normal range, adding one half leaves the rounded multiple of 2^-24 in the low bits.
  if (magnitude < 0x38800000) return sign | (bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) & 0x7ff);
  return sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

}  // namespace jaxinfer
