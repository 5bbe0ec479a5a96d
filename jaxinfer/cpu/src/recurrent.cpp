#include "recurrent.h"

#include <vector>

#include "threads.h"

namespace jaxinfer {

void run_causal_conv(const ConvCall& call, int threads) {
  const Kernels& vector = kernels();
  const int64_t blocks = (call.channels + kConvChannels - 1) / kConvChannels;
  Team(threads).for_each(blocks, 4, [&](int64_t block) { vector.convolve(call, block * kConvChannels); });
}

void run_gated_delta(const DeltaCall& call, int threads) {
  const Kernels& vector = kernels();
  const RowBatch& batch = call.batch;
  std::vector<int> live;
  for (int s = 0; s < batch.sequences; ++s)
    if (batch.starts[s] < batch.starts[s + 1]) live.push_back(s);
  auto state = [&](int64_t task) {
    return row_of(batch, live[task / call.heads]) + task % call.heads * call.dim * call.dim;
  };
  // In decode memory is the limit, and a thread fetches ahead only within its run. Prefill's heads are long work.
  const bool is_decode = batch.starts[batch.sequences] <= 8 * int64_t(live.size());
  Team(threads).share(live.size() * call.heads, is_decode ? 32 : 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task)
      vector.delta_head(call, live[task / call.heads], task % call.heads, task + 1 < end ? state(task + 1) : nullptr);
  });
}

}  // namespace jaxinfer
