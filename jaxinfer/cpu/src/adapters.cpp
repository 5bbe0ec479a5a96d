#include "adapters.h"

#include <algorithm>

namespace jaxinfer {
namespace {

constexpr int64_t kRunTokens = 24;      // their inputs stay in cache while a factor passes
constexpr int64_t kPieceColumns = 512;  // the most of an update that a thread takes at once

// Neighbouring tokens that have one adapter.
struct Run {
  int64_t first, tokens, adapter;
};

// A run's share of some rows of a term's first factor, or of some columns of its second.
struct Piece {
  const Run* run;
  size_t term;
  int64_t first, size;
};

std::vector<Run> runs_of(const int32_t* chosen, int64_t tokens) {
  std::vector<Run> runs;
  for (int64_t t = 0; t < tokens; ++t) {
    if (runs.empty() || runs.back().adapter != chosen[t] || runs.back().tokens == kRunTokens)
      runs.push_back({t, 0, chosen[t]});
    ++runs.back().tokens;
  }
  return runs;
}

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
  for (const LowRank& term : terms) floats += tokens * (term.b.rows + term.b.columns);
  return floats;
}

void Adapters::apply(const float* x, int64_t tokens, float* scratch, Team& team,
                     std::vector<Projection>& projections) const {
  std::vector<float*> lows, updates;
  for (const LowRank& term : terms) {
    lows.push_back(scratch), updates.push_back(scratch + tokens * term.b.rows);
    scratch = updates.back() + tokens * term.b.columns;
    Projection& projection = projections[term.projection];
    (term.is_of_gate ? projection.gate : projection.matrix).update = updates.back();
  }
  const std::vector<Run> runs = runs_of(chosen, tokens);
  std::vector<Piece> first_pieces, second_pieces;
  for (const Run& run : runs)
    for (size_t term = 0; term < terms.size(); ++term) {
      const int64_t rank = terms[term].b.rows, columns = terms[term].b.columns;
      for (int64_t row = 0; row < rank && run.adapter >= 0; row += kRankBlock)
        first_pieces.push_back({&run, term, row, kRankBlock});
      const int64_t pairs = (columns - 1) / (2 * kPieceColumns) + 1, size = (columns - 1) / (2 * pairs * 32) * 32 + 32;
      for (int64_t column = 0; column < columns; column += size)
        second_pieces.push_back({&run, term, column, std::min(size, columns - column)});
    }

  team.for_each(first_pieces.size(), 16, [&](int64_t i) {
    const auto [run, number, row, rows] = first_pieces[i];
    const LowRank& term = terms[number];
    const Factor a = part_of(term.a, run->adapter * term.layers, row, rows, 0, term.a.columns);
    float* low = lows[number] + run->first * term.a.rows + row;
    kernels().to_low_rank(a, x + run->first * a.columns, run->tokens, low, term.a.rows);
  });
  team.for_each(second_pieces.size(), 16, [&](int64_t i) {
    const auto [run, number, column, columns] = second_pieces[i];
    const LowRank& term = terms[number];
    float* out = updates[number] + run->first * term.b.columns + column;
    if (run->adapter < 0) {  // adding -0 changes no number, not even -0
      for (int64_t t = 0; t < run->tokens; ++t) std::fill_n(out + t * term.b.columns, columns, -0.f);
      return;
    }
    const Factor b = part_of(term.b, run->adapter * term.layers, 0, term.b.rows, column, columns);
    kernels().from_low_rank(b, lows[number] + run->first * b.rows, run->tokens, out);
  });
}

}  // namespace jaxinfer
