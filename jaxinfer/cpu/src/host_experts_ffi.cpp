// Computes experts that lie in RAM from inside a device's compiled step, so that no Python runs between its layers.
// The weights cannot be that program's operands, so `cpu/host_experts.py` puts them on a numbered shelf beforehand.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "experts.h"
#include "ffi_checks.h"
#include "tiles.h"

struct CUstream_st;

namespace jaxinfer {
namespace {

// The link to a device that is a CPU.
struct SameMemory {
  void copy(void* to, const void* from, int64_t bytes) const { std::memcpy(to, from, bytes); }
  void wait() const {}
  void* allocate(int64_t bytes) const { return std::malloc(bytes); }
  void release(void* memory) const { std::free(memory); }
};

// The link to a card. Its driver is found at run time, so that this library builds and loads without CUDA.
struct CudaStream {
  CUstream_st* stream;

  template <class... Arguments>
  static auto driver(const char* name) {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    void* function = library ? dlsym(library, name) : nullptr;
    require(function, "the CUDA driver was not found");
    return [=](Arguments... arguments) {
      if (const int status = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...))
        throw std::runtime_error(std::string(name) + " failed with CUDA error " + std::to_string(status));
    };
  }

  void copy(void* to, const void* from, int64_t bytes) const {
    static const auto call = driver<void*, const void*, size_t, CUstream_st*>("cuMemcpyAsync");
    call(to, from, bytes, stream);
  }
  void wait() const {
    static const auto call = driver<CUstream_st*>("cuStreamSynchronize");
    call(stream);
  }
  void* allocate(int64_t bytes) const {  // pinned, or each copy would be a wait of its own
    constexpr unsigned kForEveryCard = 1;
    void* memory = nullptr;
    driver<void**, size_t, unsigned>("cuMemHostAlloc")(&memory, bytes, kForEveryCard);
    return memory;
  }
  void release(void* memory) const { driver<void*>("cuMemFreeHost")(memory); }
};

// Host memory that a link copies to and from. It only grows, and stays with its shelf's number.
template <class Link>
class Mailbox {
 public:
  template <class T>
  T* reserve(Link link, int64_t count) {
    if (const int64_t bytes = count * sizeof(T); bytes > size_) {
      if (memory_) link.release(memory_);
      memory_ = nullptr, size_ = 0;
      require(memory_ = link.allocate(bytes), "out of memory");
      size_ = bytes;
    }
    return static_cast<T*>(memory_);
  }

 private:
  void* memory_ = nullptr;
  int64_t size_ = 0;
};

template <class Link>
struct Mailboxes {
  Mailbox<Link> header, floats, chosen;
};

struct Shelf : Mailboxes<SameMemory>, Mailboxes<CudaStream> {
  std::mutex in_use;
  std::map<int32_t, ExpertWeights> layers;
  int threads = 1;
};

Shelf& shelf_numbered(int32_t number) {
  static std::mutex mutex;
  static auto* shelves = new std::map<int32_t, Shelf>;
  const std::lock_guard<std::mutex> lock(mutex);
  return (*shelves)[number];
}

// The buffers are in the device's memory. Only the live tokens cross.
template <class Link>
void visit_host(Link link, FloatMatrix x, IntMatrix chosen, Floats shares, Scalar layer, Scalar count, FloatResult out,
                int32_t number) {
  check_choices(x, chosen, shares, out);
  Shelf& shelf = shelf_numbered(number);
  const std::lock_guard<std::mutex> lock(shelf.in_use);
  Mailboxes<Link>& boxes = shelf;
  int32_t* header = boxes.header.template reserve<int32_t>(link, 2);
  link.copy(header, layer.typed_data(), 4), link.copy(header + 1, count.typed_data(), 4);
  link.wait();  // after which the previous layer's result has left the mailbox too

  const int64_t tokens = header[1], width = x.dimensions()[1], used = chosen.dimensions()[1];
  const auto found = shelf.layers.find(header[0]);
  require(found != shelf.layers.end() && found->second.width == width, "the host does not hold this layer's experts");
  require(tokens >= 0 && tokens <= x.dimensions()[0], "more live tokens than rows");
  if (tokens == 0) return;
  float* inputs = boxes.floats.template reserve<float>(link, tokens * (2 * width + used));
  float *results = inputs + tokens * width, *own_shares = results + tokens * width;
  int32_t* own_chosen = boxes.chosen.template reserve<int32_t>(link, tokens * used);
  link.copy(inputs, x.typed_data(), 4 * tokens * width);
  link.copy(own_chosen, chosen.typed_data(), 4 * tokens * used);
  link.copy(own_shares, shares.typed_data(), 4 * tokens * used);
  link.wait();
  run_experts({found->second, tokens, used, inputs, own_chosen, own_shares, results}, shelf.threads);
  link.copy(out->typed_data(), results, 4 * tokens * width);
}

ffi::Error from_cpu(FloatMatrix x, IntMatrix chosen, Floats shares, Scalar layer, Scalar count, FloatResult out,
                    int32_t shelf) {
  return guarded([&] { visit_host(SameMemory{}, x, chosen, shares, layer, count, out, shelf); });
}

ffi::Error from_cuda(FloatMatrix x, IntMatrix chosen, Floats shares, Scalar layer, Scalar count, FloatResult out,
                     int32_t shelf, CUstream_st* stream) {
  return guarded([&] { visit_host(CudaStream{stream}, x, chosen, shares, layer, count, out, shelf); });
}

auto bind_visit() {
  auto operands = ffi::Ffi::Bind().Arg<FloatMatrix>().Arg<IntMatrix>().Arg<Floats>().Arg<Scalar>().Arg<Scalar>();
  return std::move(operands).Ret<Floats>().Attr<int32_t>("shelf");
}

}  // namespace

// `sizes` are the number of experts, the stream's width and an expert's. The other arrays are for gate, up and down.
JAXINFER_EXPORT void jaxinfer_shelve_experts(int32_t number, int32_t layer, const int32_t* sizes, int32_t activation,
                                             const int32_t* formats, const uint8_t* const* tiles,
                                             const float* const* biases, int32_t threads) {
  auto matrix = [&](int i, int64_t columns) {
    return Matrix{tiles[i], tile_bytes(formats[i], columns), formats[i], biases[i]};
  };
  Shelf& shelf = shelf_numbered(number);
  const std::lock_guard<std::mutex> lock(shelf.in_use);
  shelf.threads = threads;
  shelf.layers[layer] = {matrix(0, sizes[1]), matrix(1, sizes[1]), matrix(2, sizes[2]), sizes[0], sizes[1], sizes[2],
                         Gate(activation)};
}

// Once this returns, nothing reads the shelf's weights.
JAXINFER_EXPORT void jaxinfer_clear_shelf(int32_t number) {
  Shelf& shelf = shelf_numbered(number);
  const std::lock_guard<std::mutex> lock(shelf.in_use);
  shelf.layers.clear();
}

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_host_experts_cpu, from_cpu, bind_visit());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_host_experts_cuda, from_cuda,
                              bind_visit().Ctx<ffi::PlatformStream<CUstream_st*>>());
#pragma GCC visibility pop

}  // namespace jaxinfer
