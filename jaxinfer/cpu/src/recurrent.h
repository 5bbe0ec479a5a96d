// Shares the ops with a row of state among the threads. `ops/recurrent.py` says what they compute.
#pragma once

#include "kernels.h"

namespace jaxinfer {

void run_causal_conv(const ConvCall& call, int threads);
void run_gated_delta(const DeltaCall& call, int threads);

}  // namespace jaxinfer
