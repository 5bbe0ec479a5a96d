// Instructions in which each lane works alone. translate/arithmetic.py has their formulas; the longer ones are here.
#pragma once

#include <cfenv>
#include <limits>
#include <utility>

#include "types.h"

namespace ptx {

template <class Result, class Formula, class... Sources>
void apply(const Step& step, Formula formula, const Sources&... sources) {
  Values<Result> result;
  for (int i = 0; i < Result::kValues; ++i) result[i] = formula(sources[i]...);
  result.store(step[0], step.active);
}

// Sets operand 0 to `formula` of the others. Idle lanes compute too, so a formula must not trap.
template <class Result, class... Sources, class Formula>
void lanewise(const Step& step, Formula formula) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    apply<Result>(step, formula, Values<Sources>(step[1 + kIndex])...);
  }(std::make_integer_sequence<int, sizeof...(Sources)>());
}

// `mov {low, ..., high}, whole`
template <class Part, class Whole>
void split(const Step& step) {
  constexpr int kBytes = sizeof(typename Part::Value), kParts = sizeof(typename Whole::Value) / kBytes;
  Values<Whole> whole(step[kParts]);
  for (int index = 0; index < kParts; ++index) {
    Values<Part> part;
    for (int i = 0; i < kLanes; ++i) part[i] = whole[i] >> 8 * kBytes * index;
    part.store(step[index], step.active);
  }
}

// `cvt.f16x2.f32 pair, high, low`
template <class Pair, class Formula>
void convert_pair(const Step& step, Formula formula) {
  Values<F32> high(step[1]), low(step[2]);
  Values<Pair> pair;
  for (int i = 0; i < kLanes; ++i) {
    pair[2 * i] = formula(low[i]);
    pair[2 * i + 1] = formula(high[i]);
  }
  pair.store(step[0], step.active);
}

// Changes the processor's rounding while it lives.
struct Rounding {
  explicit Rounding(int mode) { std::fesetround(mode); }
  ~Rounding() { std::fesetround(FE_TONEAREST); }
};

inline float flush(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }
inline float saturate(float x) { return x > 0 ? (x < 1 ? x : 1) : 0; }
inline float relu(float x) { return x < 0 ? 0 : x; }

template <class T>
T clamp(T x, T low, T high) {
  return x < low ? low : x > high ? high : x;
}

// A number beats NaN, and +0 is greater than -0.
inline float maximum(float a, float b) {
  return a == b ? bit_cast<float>(bit_cast<u32>(a) & bit_cast<u32>(b)) : (a > b) | (b != b) ? a : b;
}
inline float minimum(float a, float b) { return -maximum(-a, -b); }
inline float maximum_or_nan(float a, float b) { return (a != a) | (b != b) ? __builtin_nanf("") : maximum(a, b); }
inline float minimum_or_nan(float a, float b) { return -maximum_or_nan(-a, -b); }

// a * b + c for f16 or bf16. An inexact sum is made odd, so that narrowing it rounds as if only once.
inline float narrow_fma(float a, float b, float c) {
  float product = a * b, sum = product + c, from_c = sum - product;
  float error = (product - (sum - from_c)) + (c - from_c);
  u32 bits = bit_cast<u32>(sum), overshot = (bits ^ bit_cast<u32>(error)) >> 31;
  return (error < 0) | (error > 0) ? bit_cast<float>((bits - overshot) | 1) : sum;
}

// Of a whole number. It saturates, and NaN gives 0.
template <class Integer, class Float>
Integer to_integer(Float x) {
  constexpr Integer kLeast = std::numeric_limits<Integer>::min(), kMost = std::numeric_limits<Integer>::max();
  return x != x ? 0 : x <= Float(kLeast) ? kLeast : x >= Float(kMost) ? kMost : Integer(x);
}

template <class Integer>
Integer saturated(__int128 x) {
  return clamp<__int128>(x, std::numeric_limits<Integer>::min(), std::numeric_limits<Integer>::max());
}

template <class T>
constexpr u32 kBits = 8 * sizeof(T);

template <class T>
T shift_left(T x, u32 by) {
  return by < kBits<T> ? x << by : 0;
}

template <class T>
T shift_right(T x, u32 by) {
  return by < kBits<T> ? x >> by : x < 0 ? -1 : 0;
}

template <class T>
T high_product(T a, T b) {
  if constexpr (sizeof(T) < 8) return std::conditional_t<std::is_signed_v<T>, s64, u64>(a) * b >> kBits<T>;
  else return (unsigned __int128)a * (unsigned __int128)b >> 64;
}

// PTX leaves division by zero unspecified.
template <class T>
T quotient(T a, T b) {
  return b == 0 ? T(-1) : std::is_signed_v<T> && b == T(-1) ? T(-a) : T(a / b);
}

template <class T>
T extract_field(T x, u32 start, u32 length) {
  if (length == 0) return 0;
  u32 unused = length < kBits<T> ? kBits<T> - length : 0;
  return T(shift_right(x, start) << unused) >> unused;
}

template <class T>
T insert_field(T field, T into, u32 start, u32 length) {
  T place = shift_left<T>(~shift_left<T>(~T(0), length), start);
  return (into & ~place) | (shift_left(field, start) & place);
}

template <class T>
u32 leading_zeros(T x) {
  return x ? __builtin_clzll(x) - (64 - kBits<T>) : kBits<T>;
}

template <class T>
T reverse_bits(T x) {
  T reversed = 0;
  for (u32 bit = 0; bit < kBits<T>; ++bit) reversed = reversed << 1 | (x >> bit & 1);
  return reversed;
}

inline u64 join(u32 low, u32 high) { return u64(high) << 32 | low; }

// `lop3`: bit 4a + 2b + c of `table` is the result for those three bits.
inline u32 look_up(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
#pragma GCC unroll 8
  for (int row = 0; row < 8; ++row)
    result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

// `prmt`: each nibble of `choices` picks a byte of a or b, or with its top bit that byte's sign.
inline u32 permute_bytes(u32 a, u32 b, u32 choices) {
  u32 result = 0;
#pragma GCC unroll 4
  for (int place = 0; place < 4; ++place) {
    u32 choice = choices >> 4 * place, byte = (choice & 4 ? b : a) >> 8 * (choice & 3) & 255;
    result |= (choice & 8 ? (byte >> 7) * 255 : byte) << 8 * place;
  }
  return result;
}

// `dp4a` and `dp2a`
template <class A, class B>
u32 dot_product(u32 a, u32 b) {
  u32 sum = 0;
  for (u32 i = 0; i < 4 / sizeof(A); ++i) sum += A(a >> kBits<A> * i) * B(b >> 8 * i);
  return sum;
}

}  // namespace ptx
