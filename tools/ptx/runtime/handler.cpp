// The custom call by which XLA's CPU back end launches a kernel.
#include <atomic>
#include <cfenv>
#include <map>
#include <mutex>

#include "machine.h"
#include "xla/ffi/api/ffi.h"

namespace ptx {
namespace {

namespace ffi = xla::ffi;

struct Entry {
  const Kernel* kernel;  // program.py keeps it alive
  u64 launches;
};

std::mutex lock;
std::map<std::string, Entry, std::less<>> kernels;
std::atomic<u64> all_launches;

Array array_of(ffi::AnyBuffer buffer, Array::Role role) {
  ffi::DataType type = buffer.element_type();
  bool is_float = type == ffi::F16 || type == ffi::BF16 || type == ffi::F32;
  int mark_bytes = is_float ? ffi::ByteWidth(type) : sizeof kUnwritten;  // any four bytes may be packed weights
  return {static_cast<u8*>(buffer.untyped_data()), buffer.size_bytes(), role, mark_bytes};
}

// The inputs, the outputs, and the module's variables. An array that is updated in place is used as the input.
std::vector<Array> arrays_of(const Kernel& kernel, ffi::RemainingArgs inputs, ffi::RemainingRets outputs) {
  std::vector<Array> arrays;
  for (size_t i = 0; i < inputs.size(); ++i) arrays.push_back(array_of(*inputs.get<ffi::AnyBuffer>(i), Array::input));
  for (size_t i = 0; i < outputs.size(); ++i) {
    Array output = array_of(**outputs.get<ffi::AnyBuffer>(i), Array::output);
    for (size_t input = 0; input < inputs.size(); ++input) {
      if (arrays[input].data != output.data || arrays[input].size == 0) continue;
      arrays[input].role = Array::updated;
      output.size = 0;
    }
    arrays.push_back(output);
  }
  arrays.push_back({kernel.variables, u64(kernel.variable_bytes), Array::input, sizeof kUnwritten});
  return arrays;
}

// XLA's threads flush subnormal numbers to zero, and a card does not.
struct DefaultFloats {
  std::fenv_t before;

  DefaultFloats() {
    std::fegetenv(&before);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloats() { std::fesetenv(&before); }
};

ffi::Error launch(ffi::RemainingArgs inputs, ffi::RemainingRets outputs, std::string_view key) {
  std::unique_lock guard(lock);
  auto found = kernels.find(key);
  if (found == kernels.end()) return ffi::Error::Internal("this process has not loaded the kernel");
  const Kernel& kernel = *found->second.kernel;
  bool backwards = found->second.launches++ % 2;  // no result may depend on the order of the blocks
  guard.unlock();
  ++all_launches;
  DefaultFloats floats;
  try {
    run(kernel, arrays_of(kernel, inputs, outputs), backwards);
  } catch (const Fault& cause) {
    return ffi::Error::Internal(cause.message);
  }
  return ffi::Error::Success();
}

}  // namespace

extern "C" void ptx_register(const char* key, const Kernel* kernel) {
  std::lock_guard guard(lock);
  kernels[key] = {kernel, 0};
}

extern "C" u64 ptx_launch_count() { return all_launches; }

}  // namespace ptx

XLA_FFI_DEFINE_HANDLER_SYMBOL(ptx_launch, ptx::launch,
                              xla::ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<std::string_view>("kernel"));
