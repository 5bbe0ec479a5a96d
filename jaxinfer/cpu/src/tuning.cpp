// The table of processors. `scripts/bench/cpu_tuning.py` measures a row of it.
#include "tuning.h"

#include <atomic>

#include "kernels.h"

namespace jaxinfer {
namespace {

Tuning from_table() {
#if defined(__x86_64__)
  if (__builtin_cpu_is("amd")) return {2, 2048};  // measured on Zen 3 and Zen 5
#endif
  return {4, 512};  // measured on Ice Lake
}

std::atomic<Tuning>& chosen() {
  static std::atomic<Tuning> instance{from_table()};
  return instance;
}

}  // namespace

Tuning tuning() { return chosen(); }

// Exchanges the tuning in use with this one. Returns 0 if this one is not valid.
JAXINFER_EXPORT int jaxinfer_swap_tuning(Tuning* other) {
  if (other->streams < 1 || kMostStreams % other->streams || other->distance < 0) return 0;
  *other = chosen().exchange(*other);
  return 1;
}

}  // namespace jaxinfer
