// The gated delta rule for one head of one sequence.
//
// A state's columns do not meet, so a strip of them goes through a block of tokens in the first-level cache. One pass
// over a strip updates it for a token, and reads it with that token's query and with the next one's key. A lane is a
// column, and sums its keys in order, so the bits do not depend on where blocks begin.
#pragma once

constexpr int kDeltaTokens = 64;  // in a block
constexpr int kStripVectors = 2;

struct DeltaBlock {
  int dim, tokens;
  float *queries, *keys, *values;  // [tokens, dim]; a token's result replaces its value
  float decays[kDeltaTokens], strengths[kDeltaTokens];
};

// Brings the next head's state as far as the second-level cache, half a row of a strip at each step.
template <int Vectors>
INLINE void fetch_ahead(const char*& ahead) {
  if (ahead) __builtin_prefetch(ahead, 1, 2), ahead += Vectors * sizeof(Floats) / 2;
}

// `recalled` holds the strip's product with this token's key, and then with the next one's, unless this is the last.
template <int Vectors, bool IsLast>
INLINE void pass_token(const DeltaBlock& block, int token, int column, const Floats* strip, float* to, int stride,
                       Floats (&recalled)[Vectors], const char*& ahead) {
  const int dim = block.dim;
  const float *query = block.queries + token * dim, *key = block.keys + token * dim;
  float* value = block.values + token * dim + column;
  const Floats decay = all(block.decays[token]);
  Floats change[Vectors], out[Vectors] = {};
  UNROLLED_FOR (int v = 0; v < Vectors; ++v) {
    change[v] = (load<Floats>(value + v * kLanes) - recalled[v] * decay) * block.strengths[token];
    recalled[v] = Floats{};
  }
  _Pragma("GCC unroll 4") for (int i = 0; i < dim; ++i, strip += Vectors, to += stride) {
    if constexpr (IsLast) fetch_ahead<Vectors>(ahead);
    const Floats k = all(key[i]), q = all(query[i]), next = IsLast ? Floats{} : all(key[dim + i]);
    UNROLLED_FOR (int v = 0; v < Vectors; ++v) {
      const Floats entry = multiply_add(k, change[v], strip[v] * decay);
      store(to + v * kLanes, entry);
      out[v] = multiply_add(entry, q, out[v]);
      if constexpr (!IsLast) recalled[v] = multiply_add(entry, next, recalled[v]);
    }
  }
  UNROLLED_FOR (int v = 0; v < Vectors; ++v) store(value + v * kLanes, out[v]);
}

// The strip is worked on in a copy, since in the state its rows would all fall in a few of the cache's sets.
template <int Vectors>
NOINLINE const char* pass_strip(const DeltaBlock& block, float* state, int column, Floats* strip, const char* ahead) {
  const int dim = block.dim, last = block.tokens - 1;
  const float* key = block.keys;
  Floats recalled[Vectors] = {};
  for (int i = 0; i < dim; ++i) {
    fetch_ahead<Vectors>(ahead);
    UNROLLED_FOR (int v = 0; v < Vectors; ++v) {
      const Floats entry = strip[i * Vectors + v] = load<Floats>(state + i * dim + column + v * kLanes);
      recalled[v] = multiply_add(entry, all(key[i]), recalled[v]);
    }
  }
  float* in_place = reinterpret_cast<float*>(strip);
  for (int token = 0; token < last; ++token)
    pass_token<Vectors, false>(block, token, column, strip, in_place, Vectors * kLanes, recalled, ahead);
  pass_token<Vectors, true>(block, last, column, strip, state + column, dim, recalled, ahead);
  return ahead;
}

INLINE void scale_to_length(const float* x, int dim, float length, float* out) {
  Floats squares = {};
  for (int i = 0; i < dim; i += kLanes) squares = multiply_add(load<Floats>(x + i), load<Floats>(x + i), squares);
  const float factor = length / __builtin_sqrtf(sum_across(squares)[0] + kLengthEps);
  for (int i = 0; i < dim; i += kLanes) store(out + i, load<Floats>(x + i) * factor);
}

INLINE float softplus(float x) { return greater(x, 0.f) + __builtin_log1pf(__builtin_expf(-__builtin_fabsf(x))); }

void fill_delta_block(const DeltaCall& call, int head, int64_t first_token, DeltaBlock& block) {
  const int dim = call.dim, key_heads = call.key_heads;
  for (int t = 0; t < block.tokens; ++t) {
    const float* qkv = call.qkv + (first_token + t) * (2 * key_heads + call.heads) * dim;
    scale_to_length(qkv + head % key_heads * dim, dim, 1 / __builtin_sqrtf(dim), block.queries + t * dim);
    scale_to_length(qkv + (key_heads + head % key_heads) * dim, dim, 1, block.keys + t * dim);
    __builtin_memcpy(block.values + t * dim, qkv + (2 * key_heads + head) * dim, dim * sizeof(float));
    const int64_t at = (first_token + t) * call.heads + head;
    block.decays[t] = __builtin_expf(call.decay[head] * softplus(call.alpha[at] + call.dt_bias[head]));
    block.strengths[t] = 1 / (1 + __builtin_expf(-call.beta[at]));
  }
}

void write_delta_block(const DeltaCall& call, int head, int64_t first_token, const DeltaBlock& block) {
  for (int t = 0; t < block.tokens; ++t) {
    const int64_t at = ((first_token + t) * call.heads + head) * call.dim;
    float* result = block.values + t * call.dim;
    rms_norm(result, call.norm_weight, call.eps, call.dim, result);
    for (int i = 0; i < call.dim; i += kLanes)
      store(call.out + at + i, load<Floats>(result + i) * silu(load<Floats>(call.gate + at + i)));
  }
}

void delta_head(const DeltaCall& call, int sequence, int head, const float* next_state) {
  constexpr int kStripColumns = kStripVectors * kLanes;
  const int dim = call.dim, area = kDeltaTokens * dim;
  float* scratch = static_cast<float*>(thread_scratch((3 * area + kStripColumns * dim) * sizeof(float)));
  Floats* strip = reinterpret_cast<Floats*>(scratch + 3 * area);
  DeltaBlock block;
  block.dim = dim, block.queries = scratch, block.keys = scratch + area, block.values = scratch + 2 * area;
  float* state = row_of(call.batch, sequence) + int64_t{head} * dim * dim;
  if (call.batch.past[sequence] == 0) __builtin_memset(state, 0, dim * dim * sizeof(float));
  const int64_t end = call.batch.starts[sequence + 1];
  for (int64_t first = call.batch.starts[sequence]; first < end; first += kDeltaTokens) {
    block.tokens = lesser<int64_t>(kDeltaTokens, end - first);
    fill_delta_block(call, head, first, block);
    const char* ahead = first + kDeltaTokens >= end ? reinterpret_cast<const char*>(next_state) : nullptr;
    for (int column = 0; column < dim; column += kStripColumns)
      with_constant<kStripVectors>(lesser(kStripColumns, dim - column) / kLanes, [&](auto vectors) {
        ahead = pass_strip<vectors.value>(block, state, column, strip, ahead);
      });
    write_delta_block(call, head, first, block);
  }
}
