// One row of the sampler. `sampling/reference.py` defines the result, and docs/reference/sampling.md the rules.
#pragma once

#include <cstdint>

namespace jaxinfer {

// The columns of `Integers` and `Reals` in runtime/sampling_batch.py.
struct SamplingIntegers {
  int32_t live, key_low, key_high, position, prompt_length, top_k, mirostat, penalty_window, masked, biased, wants_logprobs;
};

struct SamplingReals {
  float temperature, filter_temperature, top_p, min_p, typical_p, tail_free_z, repetition_penalty, presence_penalty,
      frequency_penalty, mirostat_tau, mirostat_eta, mu;
};

template <class T>
struct Run {
  T* data;
  int64_t size;
};

struct SamplingRow {
  Run<const float> logits;
  SamplingIntegers integers;
  SamplingReals reals;
  const uint32_t* allowed;  // a bit for each logit
  Run<const int32_t> bias_tokens;
  const float* bias_values;
  Run<const int32_t> history, recent;  // the tokens before `position`, and the `steps` drawn since
  int64_t steps;
};

struct Drawn {
  int32_t token;
  bool failed;
  float mu;
};

Drawn draw_token(const SamplingRow& row);

// Returns the token's logprob, and writes the likeliest tokens and theirs. Logits with NaN or +inf give NaN.
float report_logprobs(Run<const float> logits, int64_t token, Run<int32_t> top_tokens, float* top_logprobs);

}  // namespace jaxinfer
