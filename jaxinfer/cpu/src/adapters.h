// What LoRA adapters add to the products of a linear call. Each token names its adapter.
#pragma once

#include <vector>

#include "kernels.h"
#include "threads.h"

namespace jaxinfer {

// One matrix's factors in one layer, as `LowRank` in formulas.py holds them. These are the first adapter's.
struct LowRank {
  Factor a, b;      // [rank, columns] and [rank, rows]
  int64_t layers;   // from one adapter's factors to the next's
  int projection;   // the matrix that it belongs to
  bool is_of_gate;  // in that projection
};

struct Adapters {
  const int32_t* chosen;  // by token; negative for none
  std::vector<LowRank> terms;

  bool is_used(int64_t tokens) const;
  int64_t scratch_floats(int64_t tokens) const;
  // Computes the updates for x [tokens, columns] in `scratch`, and points the projections' matrices to them.
  void apply(const float* x, int64_t tokens, float* scratch, Team& team, std::vector<Projection>& projections) const;
};

}  // namespace jaxinfer
