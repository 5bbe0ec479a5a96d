// The causal convolution, over one block of channels of every sequence.
#pragma once

using ChannelBlock = float[kConvChannels];

template <int Taps>
void convolve_sequence(const ConvCall& call, const ChannelBlock* taps, int64_t first, int width, int sequence) {
  static constexpr ChannelBlock kZeros = {};
  const RowBatch& batch = call.batch;
  const int64_t start = batch.starts[sequence], tokens = batch.starts[sequence + 1] - start;
  float* history = row_of(batch, sequence) + first;
  auto input = [&](int64_t token) -> const float* {
    if (token >= 0) return call.x + (start + token) * call.channels + first;
    return batch.past[sequence] ? history + (Taps - 1 + token) * call.channels : kZeros;
  };
  for (int64_t token = 0; token < tokens; ++token) {
    const float* inputs[Taps];
    UNROLLED_FOR (int tap = 0; tap < Taps; ++tap) inputs[tap] = input(token + tap - (Taps - 1));
    float* out = call.out + (start + token) * call.channels + first;
    for (int i = 0; i < width; i += kLanes) {
      Floats sum = {};
      UNROLLED_FOR (int tap = 0; tap < Taps; ++tap)
        sum = multiply_add(load_some(inputs[tap] + i, width - i), load<Floats>(taps[tap] + i), sum);
      store_some(out + i, width - i, call.silu ? silu(sum) : sum);
    }
  }
  // Oldest first, so that an entry is read before it is replaced.
  for (int entry = 0; entry < Taps - 1; ++entry)
    __builtin_memcpy(history + entry * call.channels, input(tokens + entry - (Taps - 1)), width * sizeof(float));
}

void convolve(const ConvCall& call, int64_t first_channel) {
  const int width = lesser<int64_t>(kConvChannels, call.channels - first_channel);
  with_constant<kMaxTaps>(call.tap_count, [&](auto count) {
    constexpr int kTaps = decltype(count)::value;
    alignas(64) ChannelBlock taps[kTaps] = {};
    const float* stored = call.taps + first_channel * kTaps;
    for (int i = 0; i < width; ++i)
      UNROLLED_FOR (int tap = 0; tap < kTaps; ++tap) taps[tap][i] = stored[i * kTaps + tap];
    for (int s = 0; s < call.batch.sequences; ++s)
      if (call.batch.starts[s] < call.batch.starts[s + 1]) convolve_sequence<kTaps>(call, taps, first_channel, width, s);
  });
}
