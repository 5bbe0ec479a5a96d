// A mixture of experts: the router's choice, and the products of tokens grouped by expert.
// `backends/reference/experts.py` defines both.
#pragma once

#include "kernels.h"

namespace jaxinfer {

// One layer's. Each matrix has all experts' rows, one expert's after another's.
struct ExpertWeights {
  Matrix gate, up, down;
  int64_t experts, width, ffn_width;
  Gate activation;
};

struct ExpertsCall {
  ExpertWeights weights;
  int64_t tokens, used;
  const float* x;         // [tokens, width], like `out`
  const int32_t* chosen;  // [tokens, used], like `shares`
  const float* shares;
  float* out;
};

// One token's `used` choices from its logits.
void route_token(const float* logits, int experts, int used, int32_t* chosen, float* shares);

void run_experts(const ExpertsCall& call, int threads);

}  // namespace jaxinfer
