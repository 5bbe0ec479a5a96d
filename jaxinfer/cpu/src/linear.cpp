#include "linear.h"

#include <algorithm>

#include "activations.h"
#include "formats.h"
#include "threads.h"

namespace jaxinfer {
namespace {

int64_t tile_count(const Projection& projection) { return (projection.rows + kTileRows - 1) / kTileRows; }

// Normalizes each token and rounds it once into every form that the weights need.
Activations prepare(const LinearCall& call, const ActivationRoom& room, uint8_t* memory, Forms forms, Team& team) {
  const Kernels& vector = kernels();
  const Activations prepared = room.at(memory, call.x);
  auto quantize = [&](int64_t token) {
    const float* row = call.x + token * call.columns;
    if (call.norm_weight) {
      float* normed = forms.floats ? prepared.floats + token * call.columns
                                   : static_cast<float*>(thread_scratch(call.columns * sizeof(float)));
      vector.rms_norm(row, call.norm_weight, call.eps, call.columns, normed);
      row = normed;
    }
    vector.quantize_token(row, token, prepared);
  };
  const int64_t group = room.group();
  team.for_each((call.tokens + group - 1) / group, 16 / group, [&](int64_t i) {
    for (int64_t token = i * group; token < std::min((i + 1) * group, call.tokens); ++token) quantize(token);
    room.finish_group(prepared, i * group);
  });
  return prepared;
}

}  // namespace

void run_linear(const LinearCall& call, int threads) {
  if (call.tokens == 0) return;
  const Kernels& vector = kernels();
  Team team(threads);
  const bool is_adapted = call.adapters.is_used(call.tokens);
  Forms forms;
  forms.floats = is_adapted;
  for (const Projection& projection : call.projections) forms.add(projection.matrix), forms.add(projection.gate);
  const ActivationRoom room(forms, call.tokens, call.columns, call.norm_weight);
  uint8_t* memory = team.scratch(room.bytes() + is_adapted * call.adapters.scratch_floats(call.tokens) * sizeof(float));
  const Activations x = prepare(call, room, memory, forms, team);
  float* rest = reinterpret_cast<float*>(memory + room.bytes());
  const Updates updates = is_adapted ? Updates(call.adapters, x.floats, call.tokens, rest, team) : Updates();
  const Runs runs(call.tokens);
  const int64_t unit = runs.unit;
  auto units = [&](const Projection& projection) { return (tile_count(projection) + unit - 1) / unit; };
  int64_t total = 0;
  for (const Projection& projection : call.projections) total += units(projection);
  team.share(total, runs.longest, [&](int64_t begin, int64_t end) {
    for (const Projection& projection : call.projections) {
      if (begin < units(projection) && end > 0) {
        const int64_t first = std::max<int64_t>(begin, 0) * unit, last = std::min(end * unit, tile_count(projection));
        const int number = &projection - call.projections.data();
        if (is_adapted)
          vector.project(updates.expanded(projection, number, first * kTileRows, last * kTileRows), x, first, last);
        else
          vector.project(projection, x, first, last);
      }
      begin -= units(projection), end -= units(projection);
    }
  });
}

}  // namespace jaxinfer
