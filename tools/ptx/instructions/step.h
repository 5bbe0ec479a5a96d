// What an instruction sees of the machine. Every translated instruction includes this, so it avoids heavy headers.
#pragma once

#include <cstdint>
#include <cstring>

namespace ptx {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

constexpr int kLanes = 32;
using Mask = u32;  // a bit for each lane
constexpr Mask kAllLanes = ~0u;

// 32 bits for each lane of a warp. A 64-bit register is two of these in a row, the low halves first.
struct alignas(64) Register {
  u32 lane[kLanes];
};

struct Warp;

// One instruction, about to be executed by one warp.
struct Step {
  Warp& warp;
  Register* registers;
  const s32* operands;  // register numbers, in the order of the PTX; constants have registers too
  Mask active;

  Register* operator[](int operand) const { return registers + operands[operand]; }
};

template <class Visit>
void for_each_lane(Mask lanes, Visit visit) {
  for (; lanes; lanes &= lanes - 1) visit(__builtin_ctz(lanes));
}

// The lanes in which a predicate holds.
inline Mask true_lanes(const Register& predicate) {
  Mask lanes = 0;
  for (int i = 0; i < kLanes; ++i) lanes |= (predicate.lane[i] & 1) << i;
  return lanes;
}

// `read_only` is global memory through a cache that does not see the launch's writes.
enum class Space { global, read_only, shared, local, generic };
constexpr u64 kSharedWindow = 1ull << 32, kLocalWindow = 2ull << 32;  // where these lie among generic addresses

// How an atomic access or a fence orders the accesses around it, as other blocks see them.
struct Ordering {
  bool acquires, releases;
};
enum class Atomic { load, store, update };

// The runtime provides the rest. `data` has `width` bytes for each of the 32 lanes.

[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));

void read_memory(Warp&, Space, const u64* addresses, Mask, int width, void* data);
void write_memory(Warp&, Space, const u64* addresses, Mask, int width, const void* data);
// Checks and records one lane's atomic access, and returns the bytes for the caller to change.
void* atomic_access(Warp&, Space, u64 address, int width, Atomic, Ordering);
void fence(Warp&);

// `cp.async`: the data reaches shared memory only when its group is waited for.
void start_copy(Warp&, const u64* addresses, Mask, int width, const void* data);
void commit_copies(Warp&);
void wait_for_copies(Warp&, u32 groups_left);

}  // namespace ptx
