// Runs every build of the vector code against the portable one, without JAX, so that it can run under an emulator and
// under sanitizers. Buffers have their exact sizes. scripts/check_matrix.sh builds it.
#include <cmath>
#include <cstdio>
#include <functional>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "attention.h"
#include "formats.h"
#include "half.h"
#include "experts.h"
#include "linear.h"
#include "recurrent.h"

extern "C" const char* jaxinfer_instruction_sets();
extern "C" int jaxinfer_select(const char* name);

using namespace jaxinfer;
using Values = std::vector<float>;

static Values normal(size_t count, unsigned seed) {
  std::mt19937 random(seed);
  Values values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

template <class W>
static std::vector<uint8_t> random_tiles(int64_t blocks) {
  std::mt19937 random(1);
  std::vector<uint8_t> tiles(blocks * W::tile_bytes);
  for (uint8_t& byte : tiles) byte = random();
  if constexpr (W::packed)
    if constexpr (W::grid_values > 0)
      for (uint32_t& entry : grid_of<W>) entry = random() & 0x77777777;
  for (uint8_t* block = tiles.data(); block < tiles.data() + tiles.size(); block += W::tile_bytes) {
    const float sign = random() % 2 ? 1 : -1;
    if constexpr (W::packed) {
      for (int i = 0; i < W::factors * kTileRows; ++i) {
        const float factor = sign * (1 + random() % 9) * 1e-4f;
        store(block + 2 * i, W::bfloat_factors ? uint16_t(bit_cast<uint32_t>(factor) >> 16) : float_to_half(factor));
      }
    } else {
      for (int i = 1; i <= kTileRows; ++i) block[i * W::plain_bytes - 1] = sign > 0 ? 0x3c : 0xbb;  // a modest exponent
    }
  }
  return tiles;
}

// `step` tokens at a time. Blocks of 256 get enough to fill one and a half crossed blocks.
template <class W>
static Values linear(int step, int threads) {
  const int64_t tokens = W::values == kPanel ? 197 : 21, rows = W::values == kPanel ? 70 : 150,
                columns = W::values == 1    ? 101
                          : W::values == 32 ? 352
                                            : 512;
  const auto tiles = random_tiles<W>((rows + kTileRows - 1) / kTileRows * columns / W::values);
  const Values x = normal(tokens * columns, 2), gains = normal(columns, 3), bias = normal(rows, 4),
               residual = normal(tokens * rows, 5);
  const Matrix plain{tiles.data(), columns / W::values * W::tile_bytes, W::type, nullptr};
  Matrix biased = plain;
  biased.bias = bias.data();
  Values out(tokens * rows);
  const Gate gate = W::type % 2 ? Gate::kGelu : Gate::kSilu;
  for (int64_t t = 0; t < tokens; t += step) {
    const Projection projection{biased, plain, &residual[t * rows], &out[t * rows], rows, gate};
    run_linear({&x[t * columns], std::min<int64_t>(step, tokens - t), columns, gains.data(), 1e-5f, {projection}},
               threads);
  }
  return out;
}

// Two adapters on both matrices of a gate, one in each type, among tokens that have none.
static Values adapted(int step, int threads) {
  constexpr int64_t tokens = 40, rows = 1043, columns = 101, rank = 8, adapters = 2;
  const auto tiles = random_tiles<F16>((rows + kTileRows - 1) / kTileRows * columns);
  const Values x = normal(tokens * columns, 2), gains = normal(columns, 3);
  const Values a = normal(adapters * rank * columns, 4), b = normal(adapters * rank * rows, 5);
  auto narrowed = [](const Values& wide) {
    std::vector<uint16_t> narrow;
    for (float value : wide) narrow.push_back(bit_cast<uint32_t>(value) >> 16);
    return narrow;
  };
  const std::vector<uint16_t> narrow_a = narrowed(a), narrow_b = narrowed(b);
  auto factor = [](const auto& values, int64_t size) {
    return Factor{reinterpret_cast<const uint8_t*>(values.data()), rank, size, size, sizeof(values[0]) == 2};
  };
  const std::vector<LowRank> terms{{factor(a, columns), factor(b, rows), 1, 0, true},
                                   {factor(narrow_a, columns), factor(narrow_b, rows), 1, 0, false}};
  std::vector<int32_t> chosen(tokens, 1);
  for (int t = 0; t < 12; ++t) chosen[t] = t / 2 % 3 - 1;
  const Matrix plain{tiles.data(), columns * F16::tile_bytes, F16::type, nullptr};
  Values out(tokens * rows);
  for (int64_t t = 0; t < tokens; t += step) {
    const Projection projection{plain, plain, nullptr, &out[t * rows], rows, Gate::kSilu};
    const int64_t count = std::min<int64_t>(step, tokens - t);
    run_linear({&x[t * columns], count, columns, gains.data(), 1e-5f, {projection}, {&chosen[t], terms}}, threads);
  }
  return out;
}

// One expert is everyone's, so that its group is cut for the threads and fills a crossed block.
template <class W>
static Values mixture(int step, int threads) {
  constexpr int experts = 4, used = 2, tokens = 70;
  constexpr int64_t width = W::values == kPanel ? 256 : 96, ffn_width = W::values == kPanel ? 256 : 32;
  const auto tiles = random_tiles<W>(experts * ffn_width / kTileRows * width / W::values);
  const Values x = normal(tokens * width, 2), bias = normal(experts * width, 3);
  Values logits = normal(tokens * experts, 4), shares(tokens * used), out(tokens * width);
  std::vector<int32_t> chosen(tokens * used);
  for (int t = 0; t < tokens; ++t) {
    logits[t * experts + 1] += 9;
    route_token(&logits[t * experts], experts, used, &chosen[t * used], &shares[t * used]);
  }
  auto matrix = [&](int64_t columns) {
    return Matrix{tiles.data(), columns / W::values * W::tile_bytes, W::type, bias.data()};
  };
  const ExpertWeights weights{matrix(width), matrix(width), matrix(ffn_width), experts,
                              width,         ffn_width,     Gate::kClamped};
  for (int t = 0; t < tokens; t += step)
    run_experts({weights, std::min(step, tokens - t), used, &x[t * width], &chosen[t * used], &shares[t * used],
                 &out[t * width]},
                threads);
  return out;
}

static Values attention(CacheShape shape, int group, int window, int step, int threads) {
  const int tokens = shape.dim == 16 ? 1200 : 150, dim = shape.dim, pages = tokens / kPageTokens + 2,
            page = dim * kPageTokens;
  const Values q = normal(tokens * group * dim, 6), k = normal(tokens * dim, 7), v = normal(tokens * dim, 8);
  const int pairs = dim / 2 - (group > 1);  // which leaves two channels of padding
  Values cosines = normal(tokens * pairs, 9), sines = cosines;
  for (int i = 0; i < tokens * pairs; ++i) cosines[i] = std::cos(cosines[i]), sines[i] = std::sin(sines[i]);
  const Angles angles{cosines.data(), sines.data(), pairs};
  std::vector<uint8_t> keys(pages * page * shape.key_bits / 8), values(pages * page * shape.value_bits / 8), tails[2];
  std::vector<uint16_t> key_ranges(pages * 2 * dim), value_ranges(pages * 2 * kPageTokens);
  for (auto& tail : tails) tail.resize(2 * page);
  std::vector<int32_t> table(pages);
  for (int i = 0; i < pages; ++i) table[i] = pages - 1 - i;
  Values out(q.size()), log_totals(tokens * group);
  const bool packed = shape.key_bits < 16;
  const Page pool{keys.data(), values.data(), packed ? key_ranges.data() : nullptr,
                  packed ? value_ranges.data() : nullptr};
  for (int32_t past = 0, tail = 0; past < tokens; past += step) {
    const int32_t starts[] = {0, std::min(step, tokens - past)};
    run_attention({shape,
                   group,
                   1,
                   window,
                   1 / std::sqrt(float(dim)),
                   &q[past * group * dim],
                   &k[past * dim],
                   &v[past * dim],
                   &out[past * group * dim],
                   &log_totals[past * group],
                   pool,
                   {tails[0].data(), tails[1].data(), nullptr, nullptr},
                   1,
                   1,
                   pages,
                   starts,
                   &past,
                   table.data(),
                   &tail,
                   angles_after(angles, past)},
                  threads);
  }
  return out;
}

// Calls `run(batch, first token)` for each step of one sequence. Its row starts as NaN, which must not be read.
static void recur(int tokens, int step, int row_size, std::function<void(const RowBatch&, int)> run) {
  Values row(row_size, NAN);
  for (int32_t past = 0, tail = 0; past < tokens; past += step) {
    const int32_t starts[] = {0, std::min(step, tokens - past)};
    run({1, starts, &past, &tail, row.data(), row_size}, past);
  }
}

static Values convolution(int channels, int tap_count, int step, int threads) {
  const int tokens = 20;
  const Values x = normal(tokens * channels, 9), taps = normal(channels * tap_count, 10);
  Values out(x.size());
  recur(tokens, step, (tap_count - 1) * channels, [&](const RowBatch& batch, int t) {
    run_causal_conv({batch, channels, tap_count, true, &x[t * channels], taps.data(), &out[t * channels]}, threads);
  });
  return out;
}

static Values delta_rule(int dim, int step, int threads) {
  const int tokens = 70, key_heads = 1, heads = 2, inputs = (2 * key_heads + heads) * dim, outputs = heads * dim;
  const Values qkv = normal(tokens * inputs, 11), gate = normal(tokens * outputs, 12),
               beta = normal(tokens * heads, 13), alpha = normal(tokens * heads, 14), decay(heads, -0.1f),
               bias = normal(heads, 15), gains = normal(dim, 16);
  Values out(gate.size());
  recur(tokens, step, heads * dim * dim, [&](const RowBatch& batch, int t) {
    run_gated_delta({batch, key_heads, heads, dim, &qkv[t * inputs], &gate[t * outputs], &beta[t * heads],
                     &alpha[t * heads], decay.data(), bias.data(), gains.data(), 1e-6f, &out[t * outputs]},
                    threads);
  });
  return out;
}

static Values gates(int step, int /* threads */) {
  const Values x = normal(203, 17), gate = normal(x.size(), 18);
  Values out(x.size());
  for (size_t i = 0; i < x.size(); i += step) {
    const int64_t size = std::min<int64_t>(step, x.size() - i);
    kernels().sigmoid_gate(&x[i], &gate[i], size, &out[i]);
    kernels().gelu_gate(&out[i], &gate[i], size, &out[i]);
    kernels().soft_cap(&out[i], 2, size, &out[i]);
  }
  return out;
}

static int failures = 0, passes = 0;

// A build must give the same bits in any steps, and the portable build's result within `tolerance`.
static void check(const std::string& name, double tolerance, std::function<Values(int step, int threads)> run) {
  jaxinfer_select("portable");
  const Values want = run(100, 1);
  std::istringstream builds(jaxinfer_instruction_sets());
  for (std::string build; builds >> build;) {
    jaxinfer_select(build.c_str());
    const Values got = run(100, 1);
    double error = 0, size = 0;
    for (size_t i = 0; i < got.size(); ++i) error += std::pow(got[i] - want[i], 2), size += std::pow(want[i], 2);
    const bool same = run(200, 2) == got && run(1, 3) == got && run(4, 1) == got && run(7, 2) == got,
               close = std::sqrt(error / size) < tolerance;
    if (!same || !close)
      std::printf("%s on %s: error %g, same bits %d\n", name.c_str(), build.c_str(), std::sqrt(error / size), same);
    ++(same && close ? passes : failures);
  }
}

int main() {
  // Builds differ in fused multiply-adds, so now and then an 8-bit code or a page's range falls the other way.
  for (int type = 0; type < 256; ++type)
    with_format(type,
                [&](auto w) { check("linear " + std::to_string(type), w.packed ? 1e-3 : 1e-5, linear<decltype(w)>); });
  check("adapters", 1e-5, adapted);
  check("experts Q4_K", 1e-3, mixture<Q4_K>);
  check("experts MXFP4", 1e-3, mixture<MXFP4>);
  check("experts F16", 1e-5, mixture<F16>);
  const struct {
    CacheShape shape;
    int group, window;
  } cases[] = {{{16, 16, 16}, 1, 0}, {{80, 16, 16}, 7, 70}, {{16, 4, 4}, 2, 0},
               {{128, 4, 4}, 6, 0},  {{48, 8, 8}, 5, 100},  {{64, 4, 2}, 3, 0}};
  for (const auto& c : cases)
    check("attention " + std::to_string(c.shape.dim) + "/" + std::to_string(c.shape.value_bits),
          c.shape.key_bits < 16 ? 5e-3 : 1e-5,
          [&](int step, int threads) { return attention(c.shape, c.group, c.window, step, threads); });
  for (int taps : {2, 4, kMaxTaps})
    check("convolution " + std::to_string(taps), 1e-5,
          [&](int step, int threads) { return convolution(kConvChannels + 37, taps, step, threads); });
  for (int dim : {16, 48, 128})
    check("delta rule " + std::to_string(dim), 1e-5,
          [&](int step, int threads) { return delta_rule(dim, step, threads); });
  check("gates", 1e-5, gates);
  std::printf("%s: %d passed, %d failed\n", jaxinfer_instruction_sets(), passes, failures);
  return failures > 0;
}
