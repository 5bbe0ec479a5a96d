// What suits one processor better than another. No field changes a result.
#pragma once

#include <cstdint>

namespace jaxinfer {

constexpr int kMostStreams = 4;

struct Tuning {
  int32_t streams;   // weight tiles that are read side by side when memory is the limit: 1, 2 or kMostStreams
  int32_t distance;  // bytes by which each stream's prefetches lead, beyond one panel
};

Tuning tuning();

}  // namespace jaxinfer
