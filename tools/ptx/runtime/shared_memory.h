// A block's shared memory, with the warp that last wrote and read each byte, and between which barriers it did.
#pragma once

#include <algorithm>
#include <vector>

#include "../instructions/step.h"

namespace ptx {

constexpr u64 kSharedStart = 1024;  // as on a card, which keeps the first bytes for itself

class SharedMemory {
 public:
  explicit SharedMemory(u64 size) : bytes_(size), written_(size), read_(size) {}

  void start_block() {
    pass_barrier();
    block_start_ = phase_;
  }

  void pass_barrier() { phase_ += kStampsPerPhase; }

  template <int kWidth>
  void read(u32 warp, u64 address, void* data) {
    u64 at = locate(address, kWidth);
    const Stamp mine = phase_ + warp, phase = phase_, start = block_start_;
    const Stamp* __restrict written = &written_[at];
    Stamp* __restrict read = &read_[at];
    u32 is_wrong = 0;
#pragma GCC unroll 1  // so that it is vectorized instead
    for (int i = 0; i < kWidth; ++i) {
      is_wrong |= (written[i] < start) | ((written[i] >= phase) & (written[i] != mine));
      read[i] = (read[i] < phase) | (read[i] == mine) ? mine : phase + kSeveralWarps;
    }
    if (is_wrong) refuse_read(warp, at, kWidth);
    std::memcpy(data, &bytes_[at], kWidth);
  }

  // With `is_copy`, nobody may read the bytes until `finish_copy`.
  template <int kWidth>
  void write(u32 warp, u64 address, const void* data, bool is_copy) {
    u64 at = locate(address, kWidth);
    const Stamp mine = phase_ + warp, phase = phase_;
    Stamp* __restrict written = &written_[at];
    const Stamp* __restrict read = &read_[at];
    u32 is_shared = 0;
#pragma GCC unroll 1
    for (int i = 0; i < kWidth; ++i)
      is_shared |= ((written[i] >= phase) & (written[i] != mine)) | ((read[i] >= phase) & (read[i] != mine));
    // Warps may hold copies of a value and all store it.
    if (is_shared && std::memcmp(&bytes_[at], data, kWidth) != 0)
      fault("race between warps: no barrier or wait since the last access to shared byte %lu", at);
    std::fill_n(written, kWidth, is_copy ? kInFlight : mine);
    std::memcpy(&bytes_[at], data, kWidth);
  }

  void finish_copy(u32 warp, u64 address, int width) {
    std::fill_n(&written_[address - kSharedStart], width, phase_ + warp);
  }

  // The block has ended without waiting for it.
  void abandon_copy(u64 address, int width) { std::fill_n(&written_[address - kSharedStart], width, 0); }

  // Atomics do not race with each other, so they leave no stamp.
  void* access_atomically(u32 warp, u64 address, int width) {
    u64 at = locate(address, width);
    refuse_read(warp, at, width);
    return &bytes_[at];
  }

  const u8* peek(u64 address, int width) { return &bytes_[locate(address, width)]; }

 private:
  using Stamp = u32;  // the phase, which grows at each barrier and with each block, plus the warp
  static constexpr Stamp kSeveralWarps = 32, kStampsPerPhase = 33, kInFlight = ~0u;

  u64 locate(u64 address, int width) const {
    u64 at = address - kSharedStart;
    if (at & (width - 1)) fault("misaligned: %d bytes at %lu of shared memory", width, at);
    if (at >= bytes_.size() || at + width > bytes_.size())
      fault("out of bounds: %d bytes at %ld of shared memory, which has %zu", width, s64(at), bytes_.size());
    return at;
  }

  // Names what is wrong with reading these bytes, if anything is.
  void refuse_read(u32 warp, u64 first, int width) const {
    for (u64 at = first; at < first + width; ++at) {
      Stamp stamp = written_[at];
      if (stamp < block_start_) fault("read of unwritten memory: shared byte %lu", at);
      if (stamp == kInFlight) fault("read of unwritten memory: nobody waited for the copy to shared byte %lu", at);
      if (stamp >= phase_ && stamp != phase_ + warp)
        fault("race between warps: no barrier since warp %u wrote shared byte %lu", stamp - phase_, at);
    }
  }

  std::vector<u8> bytes_;
  std::vector<Stamp> written_, read_;
  Stamp phase_ = 0, block_start_ = 0;
};

}  // namespace ptx
