#include "threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <new>
#include <thread>

#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace jaxinfer {
namespace {

constexpr auto kStayAwake = std::chrono::microseconds(1500);  // outlasts the sampling between two decode steps
constexpr int kSpinsPerYield = 64;

// Every thread must treat denormals alike, or a result would depend on which of them computed it.
#if defined(__x86_64__)
constexpr uint64_t kFlushDenormals = 0x9fc0;
uint64_t exchange_float_mode(uint64_t mode) {
  const uint64_t before = _mm_getcsr();
  _mm_setcsr(mode);
  return before;
}
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushDenormals = 1 << 24;
uint64_t exchange_float_mode(uint64_t mode) {
  uint64_t before;
  asm volatile("mrs %0, fpcr\n msr fpcr, %1" : "=&r"(before) : "r"(mode));
  return before;
}
void relax() { asm volatile("yield"); }
#else
constexpr uint64_t kFlushDenormals = 0;
uint64_t exchange_float_mode(uint64_t) { return 0; }
void relax() {}
#endif

void wait_a_little(int spins) { spins % kSpinsPerYield ? relax() : std::this_thread::yield(); }

class Buffer {
 public:
  uint8_t* reserve(int64_t bytes) {
    if (bytes > size_) {
      data_.reset();
      size_ = 0;
      data_.reset(new uint8_t[bytes + 63]);
      size_ = bytes;
    }
    return data_.get() + -reinterpret_cast<uintptr_t>(data_.get()) % 64;
  }

 private:
  std::unique_ptr<uint8_t[]> data_;
  int64_t size_ = 0;
};

struct Pool {
  std::mutex team_mutex;
  Buffer scratch;
  int workers = 0;
  std::chrono::duration<double> shared_time{};  // in jobs that several threads could work on

  // A job's fields are read only after a claim on `unclaimed`, and the job cannot end while a claim is open.
  void (*work)(void*, int64_t, int64_t) = nullptr;
  void* context = nullptr;
  int64_t count = 0;
  std::atomic<int64_t> longest_run{1};
  std::atomic<int> threads{1};
  std::atomic<bool> out_of_memory{false};
  alignas(64) std::atomic<int64_t> unclaimed{0};
  alignas(64) std::atomic<int64_t> unfinished{0};

  alignas(64) std::atomic<int> sleepers{0};
  std::mutex sleep_mutex;
  std::condition_variable wake;

  void drain() {
    for (int64_t left = unclaimed; left > 0;) {
      // Runs shrink towards the end, so that the threads finish together.
      const int64_t run = std::clamp<int64_t>(left / (2 * threads), 1, longest_run.load());
      if (!unclaimed.compare_exchange_weak(left, left - run)) continue;
      try {
        work(context, count - left, count - left + run);
      } catch (const std::bad_alloc&) {
        out_of_memory = true;  // the caller throws it, once no thread is left in the job
      }
      unfinished -= run;
      left = unclaimed;
    }
  }

  [[noreturn]] void serve(int rank) {
    exchange_float_mode(kFlushDenormals);
    auto wanted = [&] { return unclaimed > 0 && rank < threads; };
    for (;;) {
      const auto bedtime = std::chrono::steady_clock::now() + kStayAwake;
      for (int spins = 1; !wanted(); ++spins) {
        wait_a_little(spins);
        if (spins % kSpinsPerYield || std::chrono::steady_clock::now() < bedtime) continue;
        std::unique_lock<std::mutex> lock(sleep_mutex);
        ++sleepers;
        wake.wait(lock, wanted);
        --sleepers;
        break;
      }
      drain();
    }
  }
};

Pool& pool() {
  static Pool* instance = new Pool;  // never destroyed, since its threads outlive static destructors
  return *instance;
}

}  // namespace

Team::Team(int threads) : lock_(pool().team_mutex), threads_(std::max(threads, 1)) {
  for (Pool& p = pool(); p.workers + 1 < threads_; ++p.workers)
    std::thread([&p, rank = p.workers + 1] { p.serve(rank); }).detach();
  float_mode_ = exchange_float_mode(kFlushDenormals);
}

Team::~Team() { exchange_float_mode(float_mode_); }

uint8_t* Team::scratch(int64_t bytes) { return pool().scratch.reserve(bytes); }

void Team::run(int64_t count, int64_t longest_run, void (*work)(void*, int64_t, int64_t), void* context) {
  if (count <= 1) return work(context, 0, std::max<int64_t>(count, 0));
  Pool& p = pool();
  const auto started = std::chrono::steady_clock::now();
  p.work = work, p.context = context, p.count = count;
  p.longest_run = std::max<int64_t>(longest_run, 1), p.threads = threads_;
  p.unfinished = count;
  p.unclaimed = count;
  if (threads_ > 1 && p.sleepers > 0) {
    std::lock_guard<std::mutex> lock(p.sleep_mutex);
    p.wake.notify_all();
  }
  p.drain();
  for (int spins = 1; p.unfinished > 0; ++spins) wait_a_little(spins);
  p.shared_time += std::chrono::steady_clock::now() - started;
  if (p.out_of_memory.exchange(false)) throw std::bad_alloc();
}

JAXINFER_EXPORT double jaxinfer_shared_seconds() {
  const Team exclusive(1);
  return pool().shared_time.count();
}

void* thread_scratch(int64_t bytes) {
  thread_local Buffer buffer;
  return buffer.reserve(bytes);
}

}  // namespace jaxinfer
