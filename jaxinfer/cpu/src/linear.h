// Shares a linear call among the threads.
#pragma once

#include <vector>

#include "adapters.h"
#include "kernels.h"

namespace jaxinfer {

struct LinearCall {
  const float* x;  // [tokens, columns]
  int64_t tokens, columns;
  const float* norm_weight;  // or null
  float eps;
  std::vector<Projection> projections;
  Adapters adapters;
};

// Few tokens want long unbroken streams of weights; many want a run's weights to stay in cache, and tiles in pairs.
struct Runs {
  int64_t unit;     // tiles that go together
  int64_t longest;  // in units

  explicit Runs(int64_t tokens) : unit(tokens <= 8 ? tuning().streams : 2), longest((tokens <= 16 ? 64 : 16) / unit) {}
};

void run_linear(const LinearCall& call, int threads);

}  // namespace jaxinfer
