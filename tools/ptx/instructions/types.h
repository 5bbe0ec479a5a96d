// PTX's types: how a register's bits become a warp's values, and back.
#pragma once

#include <type_traits>

#include "step.h"

namespace ptx {

template <class To, class From>
To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

// A card gives this one NaN, whatever went in.
inline float canonical(float x) { return x == x ? x : bit_cast<float>(0x7FFFFFFFu); }

// Each type has `kValues` of `Value` in `kRegisters` registers, and `decode` and `encode` between the two.

template <class T>
struct Plain {
  using Value = T;
  static constexpr int kValues = kLanes, kRegisters = sizeof(T) == 8 ? 2 : 1;

  static void decode(const Register* from, T* values) {
    for (int i = 0; i < kLanes; ++i) {
      if constexpr (sizeof(T) == 8) values[i] = bit_cast<T>(from[0].lane[i] | u64(from[1].lane[i]) << 32);
      else if constexpr (sizeof(T) == 4) values[i] = bit_cast<T>(from->lane[i]);
      else values[i] = T(from->lane[i]);
    }
  }

  static void encode(const T* values, Register* to) {
    for (int i = 0; i < kLanes; ++i) {
      if constexpr (sizeof(T) == 8) {
        to[0].lane[i] = u32(bit_cast<u64>(values[i]));
        to[1].lane[i] = bit_cast<u64>(values[i]) >> 32;
      } else if constexpr (std::is_same_v<T, float>) {
        to->lane[i] = bit_cast<u32>(canonical(values[i]));
      } else {
        to->lane[i] = u32(values[i]);
      }
    }
  }
};

using U8 = Plain<u8>;
using U16 = Plain<u16>;
using U32 = Plain<u32>;
using U64 = Plain<u64>;
using S8 = Plain<s8>;
using S16 = Plain<s16>;
using S32 = Plain<s32>;
using S64 = Plain<s64>;
using F32 = Plain<float>;
using F64 = Plain<double>;

struct Pred : U32 {
  static void decode(const Register* from, u32* values) {
    for (int i = 0; i < kLanes; ++i) values[i] = from->lane[i] & 1;
  }
};

// Narrow floats are computed on as float. These convert eight at a time.

struct Half {
#ifdef __F16C__  // GCC does not vectorize the portable form, which makes whole kernels several times slower
  typedef short Halves __attribute__((vector_size(16), aligned(2), may_alias));
  typedef float Floats __attribute__((vector_size(32), aligned(4), may_alias));
  static constexpr int kCurrentRounding = 4;

  static void widen(const u16* from, float* to) { *(Floats*)to = __builtin_ia32_vcvtph2ps256(*(const Halves*)from); }
  static void narrow(const float* from, u16* to) {
    *(Halves*)to = __builtin_ia32_vcvtps2ph256(*(const Floats*)from, kCurrentRounding);
  }
#else
  static void widen(const u16* from, float* to) {
    for (int i = 0; i < 8; ++i) to[i] = bit_cast<_Float16>(from[i]);
  }
  static void narrow(const float* from, u16* to) {
    for (int i = 0; i < 8; ++i) to[i] = bit_cast<u16>(_Float16(from[i]));
  }
#endif
};

struct BrainFloat {
  static void widen(const u16* from, float* to) {
    for (int i = 0; i < 8; ++i) to[i] = bit_cast<float>(u32(from[i]) << 16);
  }
  static void narrow(const float* from, u16* to) {
    for (int i = 0; i < 8; ++i) {
      u32 bits = bit_cast<u32>(from[i]), to_even = 0x7FFF + (bits >> 16 & 1);
      to[i] = from[i] == from[i] ? (bits + to_even) >> 16 : 0x7FFF;
    }
  }
};

template <class Format, int kPerLane>
struct Narrow {
  using Value = float;
  static constexpr int kValues = kPerLane * kLanes, kRegisters = 1;

  static void decode(const Register* from, float* values) {
    u16 bits[kValues];
    if constexpr (kPerLane == 2) std::memcpy(bits, from, sizeof bits);
    else U16::decode(from, bits);
    for (int i = 0; i < kValues; i += 8) Format::widen(bits + i, values + i);
  }

  static void encode(const float* values, Register* to) {
    float clean[kValues];
    u16 bits[kValues];
    for (int i = 0; i < kValues; ++i) clean[i] = canonical(values[i]);
    for (int i = 0; i < kValues; i += 8) Format::narrow(clean + i, bits + i);
    if constexpr (kPerLane == 2) std::memcpy(to, bits, sizeof bits);
    else U16::encode(bits, to);
  }
};

using F16 = Narrow<Half, 1>;
using F16x2 = Narrow<Half, 2>;
using BF16 = Narrow<BrainFloat, 1>;
using BF16x2 = Narrow<BrainFloat, 2>;

struct F32x2 {
  using Value = float;
  static constexpr int kValues = 2 * kLanes, kRegisters = 2;

  static void decode(const Register* from, float* values) { std::memcpy(values, from, 2 * sizeof(Register)); }
  static void encode(const float* values, Register* to) {
    F32::encode(values, to);
    F32::encode(values + kLanes, to + 1);
  }
};

// Several small integers to a lane.
template <class T>
struct Packed {
  using Value = T;
  static constexpr int kValues = sizeof(Register) / sizeof(T), kRegisters = 1;

  static void decode(const Register* from, T* values) { std::memcpy(values, from, sizeof(Register)); }
  static void encode(const T* values, Register* to) { std::memcpy(to, values, sizeof(Register)); }
};

using S16x2 = Packed<s16>;
using U16x2 = Packed<u16>;

// An operand's values in all lanes.
template <class Type>
struct Values {
  alignas(64) typename Type::Value at[Type::kValues];

  Values() {}
  explicit Values(const Register* from) { Type::decode(from, at); }
  auto& operator[](int i) { return at[i]; }
  auto operator[](int i) const { return at[i]; }

  void store(Register* to, Mask active) const {
    if (active == kAllLanes) return Type::encode(at, to);
    Register all[Type::kRegisters];
    Type::encode(at, all);
    for (int part = 0; part < Type::kRegisters; ++part)
      for (int i = 0; i < kLanes; ++i) to[part].lane[i] = active >> i & 1 ? all[part].lane[i] : to[part].lane[i];
  }
};

}  // namespace ptx
