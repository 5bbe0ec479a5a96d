#include "sampler.h"

#include <cfloat>

#include "logit_scans.h"

namespace jaxinfer {
namespace {

constexpr int kTailFreeSample = 128;
constexpr int kMirostatSample = 100;

struct Ranked {
  float score, weight;
};

// Buffers that each thread keeps from call to call.
struct Workspace {
  std::vector<float> logits;
  std::vector<int32_t> uses;  // per token: 1 if in the prompt, plus 2 for each time in the output; zero between calls
  Candidates candidates;
  std::vector<Ranked> ranked;
};
thread_local Workspace workspace;

void penalize(const SamplingRow& row, float* logits) {
  const int64_t position = row.integers.position, end = position + row.steps;
  const int64_t first = std::max<int64_t>(end - row.integers.penalty_window, 0);
  auto for_window = [&](auto visit) {
    auto visit_run = [&](Run<const int32_t> run, int64_t offset, int64_t last) {
      for (int64_t place = std::max(first, offset); place < std::min(last, offset + run.size); ++place)
        if (const int32_t token = run.data[place - offset]; token >= 0 && token < row.logits.size) visit(token, place);
    };
    visit_run(row.history, 0, position);
    visit_run(row.recent, position, end);
  };
  std::vector<int32_t>& uses = workspace.uses;
  uses.resize(row.logits.size);
  for_window([&](int32_t token, int64_t place) {
    uses[token] = place < row.integers.prompt_length ? uses[token] | 1 : uses[token] + 2;
  });
  for_window([&](int32_t token, int64_t) {
    if (!uses[token]) return;
    float& logit = logits[token];
    logit = logit > 0 ? logit / row.reals.repetition_penalty : logit * row.reals.repetition_penalty;
    if (uses[token] > 1) logit = logit - (uses[token] / 2) * row.reals.frequency_penalty - row.reals.presence_penalty;
    uses[token] = 0;
  });
}

// Subtracting infinity, rather than storing it, keeps a forbidden NaN in sight.
void forbid(const uint32_t* allowed, Run<float> logits) {
  for (int64_t start = 0; start < logits.size; start += 32) {
    const uint32_t word = allowed[start / 32];
    float* block = logits.data + start;
    if (word == 0 && start + 32 <= logits.size) {
      for (int i = 0; i < 32; ++i) block[i] -= INFINITY;
      continue;
    }
    for (uint32_t rest = ~word; rest; rest &= rest - 1)
      if (const int i = __builtin_ctz(rest); start + i < logits.size) block[i] -= INFINITY;
  }
}

Run<const float> adjusted_logits(const SamplingRow& row) {
  if (!row.integers.biased && row.integers.penalty_window <= 0 && !row.integers.masked) return row.logits;
  workspace.logits.assign(row.logits.data, row.logits.data + row.logits.size);
  float* logits = workspace.logits.data();
  for (int64_t i = 0; row.integers.biased && i < row.bias_tokens.size; ++i)
    if (const int32_t token = row.bias_tokens.data[i]; token >= 0 && token < row.logits.size) logits[token] += row.bias_values[i];
  if (row.integers.penalty_window > 0) penalize(row, logits);
  if (row.integers.masked) forbid(row.allowed, {logits, row.logits.size});
  return {logits, row.logits.size};
}

float peak_of(const Candidates& candidates) { return std::min_element(candidates.begin(), candidates.end(), likelier)->logit; }

double weight_of(const Candidates& candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
  return total;
}

// Gives the likeliest candidate a weight of 1.
void weigh(Candidates& candidates, float temperature) {
  const float peak = peak_of(candidates);
  for (Candidate& candidate : candidates) candidate.weight = std::exp((candidate.logit - peak) / temperature);
}

template <class Drops>
void drop(Candidates& candidates, Drops drops) {
  candidates.erase(std::remove_if(candidates.begin(), candidates.end(), drops), candidates.end());
}

// Keeps the fewest highest scores, ties included, whose weights reach `target`. It halves instead of sorting.
template <class Score>
void keep_leading(Candidates& candidates, double target, Score score) {
  std::vector<Ranked>& ranked = workspace.ranked;
  ranked.clear();
  for (const Candidate& candidate : candidates) ranked.push_back({score(candidate), candidate.weight});
  auto begin = ranked.begin(), end = ranked.end();
  while (end - begin > 1) {
    const auto middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, [](Ranked a, Ranked b) { return a.score > b.score; });
    double ahead = 0;
    for (auto it = begin; it < middle; ++it) ahead += it->weight;
    if (ahead >= target) end = middle;
    else begin = middle, target -= ahead;
  }
  drop(candidates, [&](const Candidate& candidate) { return score(candidate) < begin->score; });
}

void keep_typical(Candidates& candidates, const SamplingReals& reals) {
  const float peak = peak_of(candidates);
  const double total = weight_of(candidates);
  double mean = 0;  // surprise differs from the scaled logit by a constant, so the entropy stands at the mean logit
  for (const Candidate& candidate : candidates)
    if (candidate.weight > 0) mean += candidate.weight / total * (candidate.logit - peak);
  keep_leading(candidates, reals.typical_p * total, [&](const Candidate& c) { return float(-std::abs(c.logit - peak - mean)); });
}

// `sorted` has been weighed.
int64_t tail_free_count(const Candidates& sorted, int64_t top_k, float z) {
  auto bend = [&](size_t i) { return std::abs(sorted[i].weight - 2.0 * sorted[i + 1].weight + sorted[i + 2].weight); };
  double total = 0, passed = 0;
  for (size_t i = 0; i + 2 < sorted.size(); ++i) total += bend(i);
  for (size_t i = 0; i + 2 < sorted.size(); ++i)
    if ((passed += bend(i)) > z * total) return std::max<int64_t>(i, 1);
  return top_k;
}

int64_t mirostat_count(const Candidates& sorted, const SamplingReals& reals, int64_t vocab_size) {
  double drops = 0, steps = 0;
  for (size_t i = 1; i < sorted.size(); ++i) {
    const double step = std::log((i + 1.0) / i);
    drops += step * std::min((sorted[i - 1].logit - sorted[i].logit) / reals.temperature, 256.f), steps += step * step;
  }
  const double exponent = drops / steps, excess = exponent == 1 ? 1e-6 : exponent - 1;
  const double count = std::pow(excess * std::exp2(reals.mu) / -std::expm1(-excess * std::log(vocab_size)), 1 / exponent);
  return count >= 1 ? int64_t(std::min<double>(count, vocab_size)) : 1;
}

// Without a top-k: the tokens that the later filters could keep, in order. Returns the whole vocabulary's weight,
// where a filter needs it.
double gather_plausible(Run<const float> logits, float peak, const SamplingRow& row, Candidates& found) {
  const SamplingReals& reals = row.reals;
  double total = 0, least = 0;
  if (reals.typical_p >= 1) {
    if (reals.top_p < 1 || row.integers.mirostat == 2) total = total_weight(logits, peak, reals.filter_temperature);
    // All tokens under the first bound together weigh less than top-p leaves out.
    least = std::max<double>((1 - reals.top_p) * total / logits.size, reals.min_p);
    if (row.integers.mirostat == 2) least = std::min(total * std::exp2(-reals.mu), 1.0);
  }
  const float bound = peak + reals.filter_temperature * std::log(least);
  // The float next to zero is a denormal, which compares equal to it here.
  const float floor = std::min(std::nextafter(bound, -INFINITY), bound - FLT_MIN);
  found.clear();
  scan_above(logits, floor, [&](int32_t token) { found.push_back({logits.data[token], token, 0}); });
  return total;
}

// Leaves the tokens that pass every filter, in order of their ids. False if the logits hold no distribution.
bool filter(Run<const float> logits, const SamplingRow& row, Candidates& kept) {
  const SamplingReals& reals = row.reals;
  int64_t top_k = std::max(row.integers.top_k, 1);
  if (row.integers.mirostat == 1 || reals.tail_free_z < 1) {
    const int64_t sample = row.integers.mirostat == 1 ? kMirostatSample : std::min<int64_t>(top_k, kTailFreeSample);
    if (!find_likeliest(logits, sample, kept)) return false;
    std::sort(kept.begin(), kept.end(), likelier);
    weigh(kept, reals.filter_temperature);
    top_k = row.integers.mirostat == 1 ? mirostat_count(kept, reals, logits.size) : tail_free_count(kept, top_k, reals.tail_free_z);
  }
  const bool limited = top_k < logits.size;
  if (!find_likeliest(logits, limited ? top_k : 1, kept)) return false;
  if (limited) std::sort(kept.begin(), kept.end(), [](const Candidate& a, const Candidate& b) { return a.token < b.token; });
  const double whole = limited ? 0 : gather_plausible(logits, kept[0].logit, row, kept);
  if (kept.empty()) return false;
  weigh(kept, reals.filter_temperature);
  if (reals.typical_p < 1) keep_typical(kept, reals), weigh(kept, reals.filter_temperature);
  if (reals.top_p < 1)
    keep_leading(kept, reals.top_p * (whole > 0 ? whole : weight_of(kept)), [](const Candidate& c) { return c.logit; });
  drop(kept, [&](const Candidate& candidate) { return candidate.weight < std::min(reals.min_p, 1.f); });
  if (reals.temperature != reals.filter_temperature) weigh(kept, reals.temperature);
  return true;
}

double uniform(const SamplingRow& row) {
  uint32_t bits = row.integers.position + row.steps;
  for (uint32_t key : {row.integers.key_low, row.integers.key_high, row.integers.key_low}) {
    bits += key;
    bits = (bits ^ bits >> 16) * 0x85EBCA6B;
    bits = (bits ^ bits >> 13) * 0xC2B2AE35;
    bits ^= bits >> 16;
  }
  return (bits >> 8) / double(1 << 24);
}

}  // namespace

Drawn draw_token(const SamplingRow& row) {
  Candidates& kept = workspace.candidates;
  if (!filter(adjusted_logits(row), row, kept)) return {0, true, row.reals.mu};
  const double total = weight_of(kept), point = uniform(row) * total;
  auto chosen = kept.begin();
  for (double passed = chosen->weight; passed <= point && chosen + 1 < kept.end();) passed += (++chosen)->weight;
  const float surprise = -std::log2(chosen->weight / total);
  const float correction = row.integers.mirostat ? row.reals.mirostat_eta * (surprise - row.reals.mirostat_tau) : 0;
  return {chosen->token, false, row.reals.mu - correction};
}

float report_logprobs(Run<const float> logits, int64_t token, Run<int32_t> top_tokens, float* top_logprobs) {
  Candidates& top = workspace.candidates;
  const bool finite = find_likeliest(logits, top_tokens.size, top);
  std::sort(top.begin(), top.end(), likelier);
  const float peak = finite ? top[0].logit : NAN, log_total = finite ? std::log(total_weight(logits, peak, 1)) : NAN;
  top.resize(top_tokens.size, {-INFINITY, 0, 0});
  for (int64_t i = 0; i < top_tokens.size; ++i) top_tokens.data[i] = top[i].token, top_logprobs[i] = top[i].logit - peak - log_total;
  return logits.data[std::clamp<int64_t>(token, 0, logits.size - 1)] - peak - log_total;
}

}  // namespace jaxinfer
