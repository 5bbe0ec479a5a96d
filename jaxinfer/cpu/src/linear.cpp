#include "linear.h"

#include <algorithm>

#include "formats.h"
#include "threads.h"

namespace jaxinfer {
namespace {

int64_t tile_count(const Projection& projection) { return (projection.rows + kTileRows - 1) / kTileRows; }

// Normalizes each token and rounds it once into every form that the weights need.
Activations prepare(const LinearCall& call, const Kernels& vector, Team& team) {
  bool floats = false, coarse[2] = {}, fine = false;
  for (const Projection& projection : call.projections)
    for (const Matrix& matrix : {projection.matrix, projection.gate})
      if (matrix.tiles)
        with_format(matrix.format, [&](auto w) {
          (w.values == kPanel ? coarse[w.large_levels] : w.packed ? fine : floats) = true;
        });
  const int64_t panels = (call.columns + kPanel - 1) / kPanel * call.tokens;
  const int64_t coarse_bytes = panels * sizeof(CoarsePanel), fine_bytes = fine * panels * sizeof(FinePanel);
  const int coarse_forms = coarse[0] + coarse[1];
  const int64_t crossed_tokens = coarse_forms && vector.cross_tokens ? call.tokens / kBlockTokens * kBlockTokens : 0;
  const int64_t crossed_bytes =
      (crossed_tokens + crossed_tokens % kCrossedTokens) * (call.columns / kPanel) * sizeof(CoarsePanel);
  const int64_t float_bytes = (floats && call.norm_weight) * call.tokens * call.columns * sizeof(float);
  uint8_t* scratch = team.scratch(coarse_forms * (crossed_bytes + coarse_bytes) + fine_bytes + float_bytes);
  auto take = [&](int64_t bytes) -> void* { return bytes ? (scratch += bytes) - bytes : nullptr; };
  Activations prepared{const_cast<float*>(call.x), {}, nullptr, call.tokens, call.columns};
  for (int i : {0, 1}) prepared.coarse[i].crossed = take(coarse[i] * crossed_bytes);
  for (int i : {0, 1}) prepared.coarse[i].panels = static_cast<CoarsePanel*>(take(coarse[i] * coarse_bytes));
  prepared.fine = static_cast<FinePanel*>(take(fine_bytes));
  if (float_bytes) prepared.floats = static_cast<float*>(take(float_bytes));
  auto quantize = [&](int64_t token) {
    const float* row = call.x + token * call.columns;
    if (call.norm_weight) {
      float* normed = float_bytes ? prepared.floats + token * call.columns
                                  : static_cast<float*>(thread_scratch(call.columns * sizeof(float)));
      vector.rms_norm(row, call.norm_weight, call.eps, call.columns, normed);
      row = normed;
    }
    vector.quantize_token(row, token, prepared);
  };
  const int64_t group = crossed_tokens ? kCrossedGroup : 1;
  team.for_each((call.tokens + group - 1) / group, 16 / group, [&](int64_t i) {
    for (int64_t token = i * group; token < std::min((i + 1) * group, call.tokens); ++token) quantize(token);
    for (const CoarseForm& form : prepared.coarse)
      if (form.crossed && i * group < crossed_tokens) vector.cross_tokens(prepared, form, i * group);
  });
  return prepared;
}

}  // namespace

void run_linear(const LinearCall& call, int threads) {
  if (call.tokens == 0) return;
  const Kernels& vector = kernels();
  Team team(threads);
  const Activations x = prepare(call, vector, team);
  // Few tokens want long unbroken streams of weights; many want a run's weights to stay in cache, and tiles in pairs.
  const int64_t unit = call.tokens <= 8 ? kStreams : 2, longest_run = (call.tokens <= 16 ? 64 : 16) / unit;
  auto units = [&](const Projection& projection) { return (tile_count(projection) + unit - 1) / unit; };
  int64_t total = 0;
  for (const Projection& projection : call.projections) total += units(projection);
  team.share(total, longest_run, [&](int64_t begin, int64_t end) {
    for (const Projection& projection : call.projections) {
      if (begin < units(projection) && end > 0)
        vector.project(projection, x, std::max<int64_t>(begin, 0) * unit, std::min(end * unit, tile_count(projection)));
      begin -= units(projection), end -= units(projection);
    }
  });
}

}  // namespace jaxinfer
