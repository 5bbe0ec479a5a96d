// Instructions that access memory. An address takes two operands: a base, and a constant to add to it.
#pragma once

#include "collective.h"

namespace ptx {

template <Space kSpace>
Values<U64> addresses(const Step& step, int operand) {
  Values<U64> result;
  u64 offset = step[operand + 1][0].lane[0] | u64(step[operand + 1][1].lane[0]) << 32;
  if constexpr (kSpace == Space::shared || kSpace == Space::local) {
    for (int i = 0; i < kLanes; ++i) result[i] = u32(step[operand]->lane[i] + offset);
  } else {
    result = Values<U64>(step[operand]);
    for (int i = 0; i < kLanes; ++i) result[i] += offset;
  }
  return result;
}

// `Target` is the type of the registers, which may be wider than what is `Stored`.
template <Space kSpace, class Stored, class Target, int kCount>
void load(const Step& step) {
  typename Stored::Value data[kLanes][kCount];
  read_memory(step.warp, kSpace, addresses<kSpace>(step, kCount).at, step.active, sizeof data[0], data);
  for (int part = 0; part < kCount; ++part) {
    Values<Target> values;
    for (int i = 0; i < kLanes; ++i) values[i] = data[i][part];
    values.store(step[part], step.active);
  }
}

template <Space kSpace, class Stored, int kCount>
void store(const Step& step) {
  typename Stored::Value data[kLanes][kCount];
  for (int part = 0; part < kCount; ++part) {
    Values<Stored> values(step[2 + part]);
    for (int i = 0; i < kLanes; ++i) data[i][part] = values[i];
  }
  write_memory(step.warp, kSpace, addresses<kSpace>(step, 0).at, step.active, sizeof data[0], data);
}

// Operands: the old value, the address, and b and c for `update(old, b, c)`.
template <Space kSpace, class Type, Atomic kKind, class Update>
void atomic(const Step& step, Ordering ordering, Update update) {
  using Value = typename Type::Value;
  Values<U64> at = addresses<kSpace>(step, 1);
  Values<Type> old, b(step[3]), c(step[4]);
  for_each_lane(step.active, [&](int i) {
    Value* place = static_cast<Value*>(atomic_access(step.warp, kSpace, at[i], sizeof(Value), kKind, ordering));
    old[i] = *place;
    if (kKind != Atomic::load) *place = update(old[i], b[i], c[i]);
  });
  old.store(step[0], step.active);
}

// Each of the first 8 * kCount lanes gives the address of a row of 16 bytes.
template <int kCount>
constexpr Mask kRowLanes = kAllLanes >> (kLanes - 8 * kCount);

template <Space kSpace, int kCount, bool kTransposed>
void load_matrices(const Step& step) {
  require_whole_warp(step);
  Register matrices[4];
  read_memory(step.warp, kSpace, addresses<kSpace>(step, kCount).at, kRowLanes<kCount>, 16, matrices);
  for (int i = 0; i < kCount; ++i) *step[i] = kTransposed ? transposed(matrices[i]) : matrices[i];
}

template <Space kSpace, int kCount, bool kTransposed>
void store_matrices(const Step& step) {
  require_whole_warp(step);
  Register matrices[4];
  for (int i = 0; i < kCount; ++i) matrices[i] = kTransposed ? transposed(*step[2 + i]) : *step[2 + i];
  write_memory(step.warp, kSpace, addresses<kSpace>(step, 0).at, kRowLanes<kCount>, 16, matrices);
}

// Operands: the shared address, the global address, the bytes to write, and the bytes to read. The rest are zeros.
// With `kByPredicate`, the last operand says instead whether to read nothing.
template <bool kByPredicate>
void copy_async(const Step& step) {
  u32 width = step[4]->lane[0];
  if (width != 4 && width != 8 && width != 16) fault("cp.async cannot copy %u bytes", width);
  Mask reading = 0;
  for_each_lane(step.active, [&](int i) {
    u32 last = step[5]->lane[i], wanted = !kByPredicate ? last : last & 1 ? 0 : width;
    if (wanted != 0 && wanted != width) fault("unknown instruction: a cp.async of %u of %u bytes", wanted, width);
    reading |= Mask(wanted != 0) << i;
  });
  u8 data[kLanes * 16] = {};
  read_memory(step.warp, Space::global, addresses<Space::global>(step, 2).at, reading, width, data);
  start_copy(step.warp, addresses<Space::shared>(step, 0).at, step.active, width, data);
}

}  // namespace ptx
