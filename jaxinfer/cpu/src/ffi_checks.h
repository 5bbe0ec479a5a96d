// What the XLA entry points share: their buffer types, and checks that become errors in Python.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "xla/ffi/api/ffi.h"

namespace jaxinfer {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;
using Scalar = ffi::BufferR0<ffi::S32>;
using FloatResult = ffi::ResultBuffer<ffi::F32>;

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

template <class Work>
ffi::Error guarded(Work work) {
  try {
    work();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("jaxinfer: ") + error.what());
  }
}

inline int64_t within(Scalar scalar, int64_t end, const char* problem) {
  require(*scalar.typed_data() >= 0 && *scalar.typed_data() < end, problem);
  return *scalar.typed_data();
}

}  // namespace jaxinfer
