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
using FloatMatrix = ffi::BufferR2<ffi::F32>;
using IntMatrix = ffi::BufferR2<ffi::S32>;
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

inline int64_t live_tokens(Scalar count, int64_t tokens) {
  return within(count, tokens + 1, "more live tokens than rows");
}

// The start of item `index` in a buffer of items of `bytes` bytes.
template <class T>
T* item(const ffi::AnyBuffer& buffer, int64_t index, int64_t bytes) {
  require(bytes > 0 && index >= 0 && index < int64_t(buffer.size_bytes()) / bytes,
          "a buffer is smaller than its description");
  return reinterpret_cast<T*>(static_cast<uint8_t*>(buffer.untyped_data()) + index * bytes);
}

inline ffi::AnyBuffer operand(ffi::RemainingArgs operands, size_t index) {
  auto buffer = operands.get<ffi::AnyBuffer>(index);
  require(buffer.has_value(), "an operand is missing");
  return *buffer;
}

inline ffi::AnyBuffer result(ffi::RemainingRets results, size_t index) {
  auto buffer = results.get<ffi::AnyBuffer>(index);
  require(buffer.has_value(), "a result is missing");
  return **buffer;
}

inline void check_choices(FloatMatrix x, IntMatrix chosen, Floats shares, FloatResult out) {
  require(chosen.dimensions()[0] == x.dimensions()[0] && shares.element_count() == chosen.element_count() &&
              out->element_count() == x.element_count(),
          "the choices do not fit the tokens");
}

}  // namespace jaxinfer
