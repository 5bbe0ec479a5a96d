// Loops that find the processor's limits, for benchmarks to compare against.
#pragma once

// Keeps the compiler from reusing a product.
INLINE void forget([[maybe_unused]] Ints& x) {
#if defined(__x86_64__) && !defined(JAXINFER_EMULATED)
  asm volatile("" : "+v"(x));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(x));
#else
  asm volatile("" : "+m"(x));
#endif
}

int64_t multiply_adds(int64_t steps) {
  constexpr int kChains = lesser(16, kRegisters / 2 + 2);  // UNROLLED_FOR unrolls no more
  volatile int32_t opaque = 1;
  Ints sums[kChains], x = Ints{} + opaque;
  UNROLLED_FOR (int i = 0; i < kChains; ++i) sums[i] = x + i;
  for (int64_t step = 0; step < steps; ++step)
    UNROLLED_FOR (Ints& sum : sums) {
      forget(x);
      sum = dot_bytes(sum, x, x);
    }
  UNROLLED_FOR (Ints sum : sums) opaque = across(sum, [](Ints a, Ints b) { return a ^ b; })[0];
  return steps * kChains * 4 * kLanes;
}

void read_through(const uint8_t* data, int64_t bytes, Tuning how) {
  const int64_t span = bytes / how.streams / 64 * 64;
  Ints seen = {};
  for (int64_t at = 0; at < span; at += 64)
    for (int stream = 0; stream < how.streams; ++stream) {
      const uint8_t* line = data + stream * span + at;
      if (how.distance) prefetch<64>(line, how.distance);
      UNROLLED_FOR (int i = 0; i < 64; i += sizeof(Ints)) seen |= load<Ints>(line + i);
    }
  [[maybe_unused]] volatile int32_t opaque = across(seen, [](Ints a, Ints b) { return a | b; })[0];
}
