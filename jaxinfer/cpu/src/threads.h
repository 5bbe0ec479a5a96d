// One pool of threads for every kernel, awake between the kernels of a step and asleep when there is no work.
#pragma once

#include <cstdint>
#include <mutex>

namespace jaxinfer {

// Exclusive use of the pool and of a scratch buffer, for the length of one kernel call.
class Team {
 public:
  explicit Team(int threads);
  ~Team();

  int threads() const { return threads_; }

  // 64-byte aligned. A later call may move the buffer.
  uint8_t* scratch(int64_t bytes);

  // Calls work(begin, end) on runs of at most `longest_run` that together cover 0 up to `count`. Threads take runs as
  // they become free, so one that loses its core holds up only the run that it has.
  template <class Work>
  void share(int64_t count, int64_t longest_run, Work work) {
    run(
        count, longest_run, [](void* work, int64_t begin, int64_t end) { (*static_cast<Work*>(work))(begin, end); },
        &work);
  }

  template <class Work>
  void for_each(int64_t count, int64_t longest_run, Work work) {
    share(count, longest_run, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) work(i);
    });
  }

 private:
  void run(int64_t count, int64_t longest_run, void (*work)(void*, int64_t, int64_t), void* context);

  std::unique_lock<std::mutex> lock_;
  int threads_;
  uint64_t float_mode_;
};

}  // namespace jaxinfer
