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
};

// One call's updates. The team first takes every token down to the rank. Each thread then expands the rows that it is
// about to project, so that they are in its own cache and nobody waits for them.
class Updates {
 public:
  Updates() = default;  // there are none
  Updates(const Adapters&, const float* x, int64_t tokens, float* scratch, Team&);

  // The projection with this number, with updates for some rows. They lie in the calling thread's scratch.
  Projection expanded(Projection, int number, int64_t first_row, int64_t end_row) const;

 private:
  // Neighbouring tokens that have one adapter.
  struct Run {
    int64_t first, tokens, adapter;
  };

  struct Term : LowRank {
    float* low;  // [tokens, rank]
  };

  int64_t tokens_ = 0;
  std::vector<Run> runs_;
  std::vector<Term> terms_;
};

}  // namespace jaxinfer
