#include "adapters.h"

#include <algorithm>

namespace jaxinfer {
namespace {

constexpr int64_t kRunTokens = 24;  // their inputs stay in cache while a factor passes

Factor part_of(Factor factor, int64_t matrix, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  factor.values += ((matrix * factor.rows + row) * factor.stride + column) * (factor.is_bfloat16 ? 2 : 4);
  factor.rows = rows, factor.columns = columns;
  return factor;
}

}  // namespace

bool Adapters::is_used(int64_t tokens) const {
  return !terms.empty() && std::any_of(chosen, chosen + tokens, [](int32_t adapter) { return adapter >= 0; });
}

int64_t Adapters::scratch_floats(int64_t tokens) const {
  int64_t floats = 0;
  for (const LowRank& term : terms) floats += tokens * term.b.rows;
  return floats;
}

Updates::Updates(const Adapters& adapters, const float* x, int64_t tokens, float* scratch, Team& team)
    : tokens_(tokens) {
  for (int64_t t = 0; t < tokens; ++t) {
    if (runs_.empty() || runs_.back().adapter != adapters.chosen[t] || runs_.back().tokens == kRunTokens)
      runs_.push_back({t, 0, adapters.chosen[t]});
    ++runs_.back().tokens;
  }
  int64_t blocks = 0;  // of ranks, over all terms
  terms_.reserve(adapters.terms.size());
  for (const LowRank& term : adapters.terms) {
    terms_.push_back({term, scratch});
    scratch += tokens * term.b.rows, blocks += term.a.rows / kRankBlock;
  }
  // A few tokens wait for memory, so each thread gets one unbroken share of a run's blocks.
  const int64_t shares = std::min<int64_t>(blocks, (team.threads() - 1) / int64_t(runs_.size()) + 1);
  team.for_each(runs_.size() * shares, 1, [&](int64_t i) {
    const Run& run = runs_[i / shares];
    int64_t begin = i % shares * blocks / shares * kRankBlock, end = (i % shares + 1) * blocks / shares * kRankBlock;
    for (const Term& term : terms_) {
      const int64_t rank = term.a.rows, row = std::max<int64_t>(begin, 0), rows = std::min(end, rank) - row;
      begin -= rank, end -= rank;
      if (rows <= 0 || run.adapter < 0) continue;
      const Factor a = part_of(term.a, run.adapter * term.layers, row, rows, 0, term.a.columns);
      kernels().to_low_rank(a, x + run.first * a.columns, run.tokens, term.low + run.first * rank + row, rank);
    }
  });
}

Projection Updates::expanded(Projection projection, int number, int64_t first_row, int64_t end_row) const {
  const int64_t rows = std::min(end_row, projection.rows) - first_row;
  projection.first_updated_row = first_row, projection.updated_rows = rows;
  float* memory = static_cast<float*>(thread_scratch(2 * tokens_ * rows * sizeof(float)));
  for (const Term& term : terms_) {
    if (term.projection != number) continue;
    float* update = memory + term.is_of_gate * tokens_ * rows;
    (term.is_of_gate ? projection.gate : projection.matrix).update = update;
    for (const Run& run : runs_) {
      if (run.adapter < 0) {
        std::fill_n(update + run.first * rows, run.tokens * rows, -0.f);  // adding it changes no number, not even -0
        continue;
      }
      const Factor b = part_of(term.b, run.adapter * term.layers, 0, term.b.rows, first_row, rows);
      kernels().from_low_rank(b, term.low + run.first * b.rows, run.tokens, update + run.first * rows);
    }
  }
  return projection;
}

}  // namespace jaxinfer
