#include "experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "activations.h"
#include "formats.h"
#include "linear.h"
#include "threads.h"

namespace jaxinfer {
namespace {

constexpr int64_t kReadCost = 6;         // reading an expert from memory takes about as long as this many tokens' sums
constexpr int64_t kPiecesPerThread = 3;  // enough that the threads finish together

// The choices of one expert, which lie side by side once sorted.
struct Group {
  int64_t expert, first, tokens;
  int64_t pieces;  // above 1, that many threads share its rows
};

struct Piece {
  const Group* group;
  int64_t number;
};

// A counting sort of the choices by expert.
struct Sorted {
  std::vector<Group> groups;    // the largest first
  std::vector<int32_t> tokens;  // by place
  std::vector<int32_t> places;  // by choice; -1 if it names no expert

  explicit Sorted(const ExpertsCall& call) : places(call.tokens * call.used, -1) {
    auto is_expert = [&](int32_t number) { return number >= 0 && number < call.weights.experts; };
    std::vector<int32_t> next(call.weights.experts + 1);
    for (size_t i = 0; i < places.size(); ++i)
      if (is_expert(call.chosen[i])) ++next[call.chosen[i] + 1];
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (int64_t expert = 0; expert < call.weights.experts; ++expert)
      if (next[expert + 1] > next[expert]) groups.push_back({expert, next[expert], next[expert + 1] - next[expert], 1});
    tokens.resize(next.back());
    for (size_t i = 0; i < places.size(); ++i)
      if (is_expert(call.chosen[i])) tokens[places[i] = next[call.chosen[i]]++] = i / call.used;
    std::stable_sort(groups.begin(), groups.end(), [](const Group& a, const Group& b) { return a.tokens > b.tokens; });
  }

  // A thread takes a small group whole, so that what lies between its products stays in that core's cache. A group that
  // would hold the others up is cut by rows.
  void cut_for(int threads) {
    if (threads == 1) return;
    const int64_t total = tokens.size() + kReadCost * groups.size();
    for (Group& group : groups)
      group.pieces = ((group.tokens + kReadCost) * kPiecesPerThread * threads - 1) / total + 1;
  }
};

Matrix of_expert(Matrix matrix, int64_t expert, int64_t rows) {
  matrix.tiles += expert * (rows / kTileRows) * matrix.tile_stride;
  if (matrix.bias) matrix.bias += expert * rows;
  return matrix;
}

// A piece's share of a projection's rows.
void project_rows(const Projection& projection, const Activations& x, Piece piece) {
  const Runs runs(x.tokens);
  const int64_t tiles = projection.rows / kTileRows, units = (tiles + runs.unit - 1) / runs.unit;
  auto edge = [&](int64_t number) { return std::min(units * number / piece.group->pieces * runs.unit, tiles); };
  const int64_t end = edge(piece.number + 1), longest = runs.longest * runs.unit;
  for (int64_t tile = edge(piece.number); tile < end; tile += longest)
    kernels().project(projection, x, tile, std::min(tile + longest, end));
}

// Calls fill(token) for each of x's tokens.
template <class Fill>
void fill_tokens(const ActivationRoom& room, const Activations& x, Fill fill) {
  for (int64_t first = 0; first < x.tokens; first += room.group()) {
    for (int64_t token = first; token < std::min(first + room.group(), x.tokens); ++token) fill(token);
    room.finish_group(x, first);
  }
}

class Mixture {
 public:
  Mixture(const ExpertsCall& call, int threads) : call_(call), w_(call.weights), sorted_(call), team_(threads) {
    input_forms_.add(w_.gate), input_forms_.add(w_.up), hidden_forms_.add(w_.down);
    sorted_.cut_for(threads);
    const ActivationRoom room(input_forms_, call.tokens, w_.width, false);
    const int64_t places = sorted_.tokens.size();
    uint8_t* memory = team_.scratch(room.bytes() + places * (w_.ffn_width + w_.width) * sizeof(float));
    x_ = room.at(memory, call.x);
    hidden_ = reinterpret_cast<float*>(memory + room.bytes());
    outputs_ = hidden_ + places * w_.ffn_width;
  }

  void run() {
    std::vector<Piece> pieces;
    int64_t shared = 0;  // the first pieces, since their groups are the largest
    for (const Group& group : sorted_.groups)
      for (int64_t number = 0; number < group.pieces; ++number)
        pieces.push_back({&group, number}), shared += group.pieces > 1;
    team_.for_each(call_.tokens, 16, [&](int64_t t) { kernels().quantize_token(call_.x + t * w_.width, t, x_); });
    team_.for_each(pieces.size(), 1, [&](int64_t i) { i < shared ? start_shared(pieces[i]) : do_whole(pieces[i]); });
    team_.for_each(shared, 1, [&](int64_t i) { finish_shared(pieces[i]); });
    team_.for_each(call_.tokens, 16, [&](int64_t t) { combine(t); });
  }

 private:
  ActivationRoom input_room(Piece piece) const { return {input_forms_, piece.group->tokens, w_.width, true}; }
  ActivationRoom hidden_room(Piece piece) const { return {hidden_forms_, piece.group->tokens, w_.ffn_width, false}; }
  float* shared_hidden(Piece piece) const { return hidden_ + piece.group->first * w_.ffn_width; }
  static uint8_t* own_memory(int64_t bytes) { return static_cast<uint8_t*>(thread_scratch(bytes)); }

  void start_shared(Piece piece) { gate_and_up(piece, own_memory(input_room(piece).bytes()), shared_hidden(piece)); }
  void finish_shared(Piece piece) { down(piece, own_memory(hidden_room(piece).bytes()), shared_hidden(piece)); }

  void do_whole(Piece piece) {
    const int64_t room = std::max(input_room(piece).bytes(), hidden_room(piece).bytes());
    uint8_t* memory = own_memory(room + piece.group->tokens * w_.ffn_width * sizeof(float));
    float* hidden = reinterpret_cast<float*>(memory + room);
    gate_and_up(piece, memory, hidden);
    down(piece, memory, hidden);
  }

  void gate_and_up(Piece piece, uint8_t* memory, float* hidden) {
    const Group& group = *piece.group;
    const ActivationRoom room = input_room(piece);
    const Activations x = room.at(memory, nullptr);
    fill_tokens(room, x,
                [&](int64_t t) { copy_token(x_, sorted_.tokens[group.first + t], x, t, input_forms_.floats); });
    const Matrix up = of_expert(w_.up, group.expert, w_.ffn_width),
                 gate = of_expert(w_.gate, group.expert, w_.ffn_width);
    project_rows({up, gate, nullptr, hidden, w_.ffn_width, w_.activation}, x, piece);
  }

  void down(Piece piece, uint8_t* memory, const float* hidden) {
    const Group& group = *piece.group;
    const ActivationRoom room = hidden_room(piece);
    const Activations x = room.at(memory, hidden);
    fill_tokens(room, x, [&](int64_t t) { kernels().quantize_token(hidden + t * w_.ffn_width, t, x); });
    float* out = outputs_ + group.first * w_.width;
    project_rows({of_expert(w_.down, group.expert, w_.width), {}, nullptr, out, w_.width, Gate::kNone}, x, piece);
  }

  // In the order of the token's choices, whoever computed them.
  void combine(int64_t token) const {
    const int64_t width = w_.width;
    float* __restrict total = call_.out + token * width;
    std::fill_n(total, width, 0.f);
    for (int64_t choice = token * call_.used; choice < (token + 1) * call_.used; ++choice) {
      if (sorted_.places[choice] < 0) continue;
      const float* __restrict output = outputs_ + sorted_.places[choice] * width, share = call_.shares[choice];
      for (int64_t i = 0; i < width; ++i) total[i] += share * output[i];
    }
  }

  const ExpertsCall& call_;
  const ExpertWeights& w_;
  Sorted sorted_;
  Team team_;
  Forms input_forms_, hidden_forms_;
  Activations x_;
  float *hidden_, *outputs_;  // [places, ffn_width] and [places, width]
};

}  // namespace

void route_token(const float* logits, int experts, int used, int32_t* chosen, float* shares) {
  std::iota(chosen, chosen + used, 0);
  if (!std::all_of(logits, logits + experts, [](float x) { return std::isfinite(x); }))
    return std::fill(shares, shares + used, NAN);
  // An insertion sort that keeps only the leaders. A later expert passes an earlier one only with a larger logit.
  for (int expert = 0; expert < experts; ++expert) {
    int place = std::min(expert, used);
    for (; place > 0 && logits[expert] > logits[chosen[place - 1]]; --place)
      if (place < used) chosen[place] = chosen[place - 1];
    if (place < used) chosen[place] = expert;
  }
  float total = 0;
  for (int i = 0; i < used; ++i) total += shares[i] = std::exp(logits[chosen[i]] - logits[chosen[0]]);
  for (int i = 0; i < used; ++i) shares[i] /= total;
}

void run_experts(const ExpertsCall& call, int threads) {
  if (call.tokens > 0) Mixture(call, threads).run();
}

}  // namespace jaxinfer
