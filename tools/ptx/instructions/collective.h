// Instructions in which a warp's lanes exchange values.
#pragma once

#include "arithmetic.h"

namespace ptx {

inline void require_whole_warp(const Step& step) {
  if (step.active != kAllLanes) fault("only lanes %08x execute an instruction that needs the whole warp", step.active);
}

inline Mask members(const Step& step, int operand, int lane) {
  Mask named = step[operand]->lane[lane];
  if (!(named >> lane & 1)) fault("lane %d is not among the members %08x", lane, named);
  return named & step.active;
}

enum class Shuffle { up, down, bfly, idx };

// Operands: result, whether its source was in range, value, lane or distance, segment and limit, members.
template <Shuffle kMode>
void shuffle(const Step& step) {
  Values<U32> result, in_range;
  Mask sources = 0;
  for (int i = 0; i < kLanes; ++i) {
    int by = step[3]->lane[i] & 31, segment = step[4]->lane[i] >> 8 & 31;
    int first = i & segment, limit = first | (step[4]->lane[i] & 31 & ~segment);
    int source = kMode == Shuffle::up     ? i - by
                 : kMode == Shuffle::down ? i + by
                 : kMode == Shuffle::bfly ? i ^ by
                                          : first | (by & ~segment);
    in_range[i] = kMode == Shuffle::up ? source >= limit : source <= limit;
    source = in_range[i] ? source : i;
    result[i] = step[2]->lane[source];
    sources |= (step.active >> i & 1) << source;
  }
  if (sources & ~step.active) fault("a shuffle reads lanes %08x, which do not take part", sources & ~step.active);
  result.store(step[0], step.active);
  in_range.store(step[1], step.active);
}

// `redux`
template <class Type, class Combine>
void reduce(const Step& step, Combine combine) {
  Values<Type> values(step[1]), result = values;
  for_each_lane(step.active, [&](int i) {
    for_each_lane(members(step, 2, i) & ~(1u << i), [&](int other) { result[i] = combine(result[i], values[other]); });
  });
  result.store(step[0], step.active);
}

template <class Decide>
void vote(const Step& step, Decide decide) {
  Mask ayes = true_lanes(*step[1]);
  for_each_lane(step.active, [&](int i) {
    Mask voters = members(step, 2, i);
    step[0]->lane[i] = decide(ayes & voters, voters);
  });
}

inline void elect(const Step& step) {
  for_each_lane(step.active, [&](int i) {
    int leader = __builtin_ctz(members(step, 2, i));
    step[0]->lane[i] = leader;
    step[1]->lane[i] = i == leader;
  });
}

// Across a warp, a register is a row-major matrix of 8 rows, with four lanes to a row. Here it has 16-bit entries.
inline Register transposed(const Register& matrix) {
  u16 from[8][8], to[8][8];
  std::memcpy(from, &matrix, sizeof from);
  for (int row = 0; row < 8; ++row)
    for (int column = 0; column < 8; ++column) to[row][column] = from[column][row];
  return bit_cast<Register>(to);
}

inline void move_matrix(const Step& step) {
  require_whole_warp(step);
  *step[0] = transposed(*step[1]);
}

// The types that only `mma` takes.

struct TF32 : F32 {
  static void decode(const Register* from, float* values) {
    for (int i = 0; i < kLanes; ++i) values[i] = bit_cast<float>(from->lane[i] & ~0x1FFFu);
  }
};

// As floats, in which one instruction's sums are exact.
template <class Integer, int kWidth>
struct SmallIntegers {
  using Value = float;
  static constexpr int kPerByte = 8 / kWidth, kValues = sizeof(Register) * kPerByte;

  static void decode(const Register* from, float* values) {
    const u8* bytes = reinterpret_cast<const u8*>(from);
    for (int i = 0; i < kValues; ++i)
      values[i] = Integer(bytes[i / kPerByte] << (8 - kWidth - i % kPerByte * kWidth)) >> (8 - kWidth);
  }
};

// `mma`: D = A B + C, with A [kRows, kDepth] and B [kDepth, 8]. Products are summed in float32, and C is added last.
template <int kRows, int kDepth, class D, class A, class B, class C, bool kSaturates>
void multiply_matrices(const Step& step) {
  typedef float Row __attribute__((vector_size(32)));
  constexpr int kBands = kRows / 8, kColumns = A::kValues / 8, kSlices = kDepth / kColumns;
  constexpr int kPerBandD = 64 / D::kValues, kPerBandC = 64 / C::kValues;  // registers for 8 x 8 sums
  constexpr int kFirstA = kBands * kPerBandD, kFirstB = kFirstA + kBands * kSlices, kFirstC = kFirstB + kSlices;
  require_whole_warp(step);

  alignas(64) float b[kDepth][8];
  for (int slice = 0; slice < kSlices; ++slice) {
    Values<B> columns(step[kFirstB + slice]);
    for (int k = 0; k < kColumns; ++k)
      for (int n = 0; n < 8; ++n) b[slice * kColumns + k][n] = columns[n * kColumns + k];
  }

  Values<D> d[kBands][kPerBandD];
  for (int band = 0; band < kBands; ++band) {
    Row rows[8] = {};
    for (int slice = 0; slice < kSlices; ++slice) {
      Values<A> a(step[kFirstA + slice * kBands + band]);
      for (int k = 0; k < kColumns; ++k)
#pragma GCC unroll 8
        for (int m = 0; m < 8; ++m) rows[m] += a[m * kColumns + k] * bit_cast<Row>(b[slice * kColumns + k]);
    }
    // A lane has two neighbouring sums: in one register if they are f16, and otherwise in two.
    typename D::Value sums[64];
    float products[64];
    std::memcpy(products, rows, sizeof products);
    for (int part = 0; part < kPerBandC; ++part) {
      Values<C> c(step[kFirstC + band * kPerBandC + part]);
      for (int i = 0; i < C::kValues; ++i) {
        int place = i * kPerBandC + part;
        if constexpr (kSaturates) sums[place] = clamp<s64>(s64(c[i]) + s32(products[place]), INT32_MIN, INT32_MAX);
        else sums[place] = c[i] + typename D::Value(products[place]);
      }
    }
    for (int part = 0; part < kPerBandD; ++part)
      for (int i = 0; i < D::kValues; ++i) d[band][part][i] = sums[i * kPerBandD + part];
  }
  for (int i = 0; i < kFirstA; ++i) d[i / kPerBandD][i % kPerBandD].store(step[i], kAllLanes);
}

}  // namespace ptx
