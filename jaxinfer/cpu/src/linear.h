// Shares a linear call among the threads.
#pragma once

#include <vector>

#include "kernels.h"

namespace jaxinfer {

struct LinearCall {
  const float* x;  // [tokens, columns]
  int64_t tokens, columns;
  const float* norm_weight;  // or null
  float eps;
  std::vector<Projection> projections;
};

void run_linear(const LinearCall& call, int threads);

}  // namespace jaxinfer
