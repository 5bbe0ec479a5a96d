// Loops that find the processor's limits, for benchmarks to compare against.
#pragma once

int64_t multiply_adds(int64_t steps) {
  constexpr int kChains = 12;
  volatile int32_t opaque = 1;
  Ints sums[kChains], x = Ints{} + opaque;
  UNROLL for (int i = 0; i < kChains; ++i) sums[i] = x + i;
  // Each step depends on its own chain, so that the compiler can share no product.
  for (int64_t step = 0; step < steps; ++step) UNROLL for (Ints& sum : sums) sum = dot_bytes(sum, sum, x);
  UNROLL for (Ints sum : sums) opaque = across(sum, [](Ints a, Ints b) { return a ^ b; })[0];
  return steps * kChains * 4 * kLanes;
}

void read_through(const uint8_t* data, int64_t bytes) {
  constexpr int kStreams = 4;
  const int64_t span = bytes / kStreams / 64 * 64;
  Ints seen = {};
  for (int64_t at = 0; at < span; at += 64)
    UNROLL for (int stream = 0; stream < kStreams; ++stream)
      UNROLL for (int i = 0; i < 64; i += sizeof(Ints)) seen |= load<Ints>(data + stream * span + at + i);
  [[maybe_unused]] volatile int32_t opaque = across(seen, [](Ints a, Ints b) { return a | b; })[0];
}
