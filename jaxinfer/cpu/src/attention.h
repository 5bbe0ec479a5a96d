// Shares an attention call among the threads. `ops/paged_attention.py` says what it computes.
#pragma once

#include "kernels.h"

namespace jaxinfer {

struct AttentionCall {
  CacheShape shape;
  int heads, kv_heads, window;
  float scale;
  const float *q, *k, *v;  // k and v are null when nothing is stored
  float *out, *log_totals;
  Page pool, tails;     // at this call's slot, in page 0 and tail 0
  int64_t page_stride;  // heads from one page, or tail, to the next
  int sequences, table_pages;
  const int32_t *starts, *past, *tables, *tail_ids;
  Angles angles;  // by which q and k are still to be turned
};

void run_attention(const AttentionCall& call, int threads);

}  // namespace jaxinfer
