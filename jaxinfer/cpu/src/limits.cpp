// Measures the machine's read bandwidth and integer multiply-add rate on the kernels' own threads.
#include <algorithm>
#include <atomic>

#include "kernels.h"
#include "threads.h"

namespace jaxinfer {

JAXINFER_EXPORT void jaxinfer_read_through(const uint8_t* data, int64_t bytes, Tuning how, int32_t threads) {
  constexpr int64_t kPiece = 1 << 20;
  Team(threads).for_each((bytes + kPiece - 1) / kPiece, 1, [&](int64_t i) {
    kernels().read_through(data + i * kPiece, std::min(kPiece, bytes - i * kPiece), how);
  });
}

JAXINFER_EXPORT int64_t jaxinfer_multiply_adds(int32_t threads) {
  std::atomic<int64_t> done{0};
  Team(threads).for_each(20 * threads, 1, [&](int64_t) { done += kernels().multiply_adds(100000); });
  return done;
}

}  // namespace jaxinfer
