// The sampler's passes over a whole vocabulary, in four-lane vectors that every processor has.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "sampler.h"

namespace jaxinfer {

using Float4 = float __attribute__((vector_size(16)));
using Int4 = int32_t __attribute__((vector_size(16)));

struct Candidate {
  float logit;
  int32_t token;
  float weight;
};
using Candidates = std::vector<Candidate>;

static inline bool likelier(const Candidate& a, const Candidate& b) {
  return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
}

static inline Float4 load4(const float* from) {
  Float4 lanes;
  std::memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

// Calls visit(token), in order, for each logit that is NaN or above `floor`, which `visit` may raise.
template <class Visit>
static void scan_above(Run<const float> logits, const float& floor, Visit visit) {
  constexpr int kStride = 32;
  for (int64_t start = 0; start < logits.size; start += kStride) {
    if (start + kStride <= logits.size) {
      Int4 below = load4(logits.data + start) <= floor;
#pragma GCC unroll 8
      for (int i = 4; i < kStride; i += 4) below &= load4(logits.data + start + i) <= floor;
      uint64_t halves[2];
      std::memcpy(halves, &below, sizeof halves);
      if ((halves[0] & halves[1]) == ~uint64_t{0}) continue;
    }
    for (int64_t token = start; token < std::min(start + kStride, logits.size); ++token)
      if (!(logits.data[token] <= floor)) visit(int32_t(token));
  }
}

// The `count` likeliest possible tokens in no order. False if there is none, or if a logit is NaN or +inf.
static inline bool find_likeliest(Run<const float> logits, size_t count, Candidates& found) {
  float floor = -INFINITY;
  bool finite = true;
  auto trim = [&] {
    std::nth_element(found.begin(), found.begin() + count - 1, found.end(), likelier);
    found.resize(count);
    floor = found.back().logit;
  };
  found.clear();
  scan_above(logits, floor, [&](int32_t token) {
    if (!std::isfinite(logits.data[token])) return void(finite = false);
    found.push_back({logits.data[token], token, 0});
    if (found.size() == 2 * count) trim();
  });
  if (found.size() > count) trim();
  return finite && !found.empty();
}

// exp(x) for x <= 0 to about one part in 10^7; anything below exp(-80) counts as that.
static inline Float4 exp4(Float4 x) {
  const Int4 tiny = x < -80.f;
  x = Float4((Int4(x) & ~tiny) | (Int4(Float4{} - 80.f) & tiny));
  constexpr float kRounder = 12582912.f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  const Float4 shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Float4 r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Float4 series = r * (1.f / 720) + 1.f / 120;
  for (float term : {1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
  using Bits4 = uint32_t __attribute__((vector_size(16)));
  return Float4(Bits4(series) + (Bits4(shifted) << 23));
}

// The sum of exp((logit - peak) / temperature).
static inline double total_weight(Run<const float> logits, float peak, float temperature) {
  constexpr int kStride = 64;
  const float scale = 1 / temperature;
  double total = 0;
  int64_t start = 0;
  for (; start + kStride <= logits.size; start += kStride) {
    Float4 sum{};
#pragma GCC unroll 4
    for (int i = 0; i < kStride; i += 4) sum += exp4((load4(logits.data + start + i) - peak) * scale);
    total += double(sum[0] + sum[1]) + double(sum[2] + sum[3]);
  }
  for (; start < logits.size; ++start) total += std::exp((logits.data[start] - peak) * scale);
  return total;
}

}  // namespace jaxinfer
