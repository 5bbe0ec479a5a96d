// The sampler's XLA entry points. Threads take whole rows, and a row that is not active costs nothing.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <new>
#include <vector>

#include "sampler.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace jaxinfer {
namespace {

namespace ffi = xla::ffi;
using Flags = ffi::BufferR1<ffi::PRED>;
using Floats = ffi::BufferR1<ffi::F32>;
using Ints = ffi::BufferR1<ffi::S32>;
using FloatRows = ffi::BufferR2<ffi::F32>;
using IntRows = ffi::BufferR2<ffi::S32>;
using MaskRows = ffi::BufferR2<ffi::U32>;

template <class Buffer>
int64_t columns(const Buffer& buffer) { return buffer.dimensions()[1]; }

template <class Buffer>
auto* row_start(const Buffer& buffer, int64_t row) { return buffer.typed_data() + row * columns(buffer); }

template <class... Buffers>
bool same_rows(const Flags& active, const Buffers&... buffers) {
  return ((buffers.dimensions()[0] == active.dimensions()[0]) && ...);
}

template <class... Buffers>
void clear(const Buffers&... buffers) { (std::memset(buffers.untyped_data(), 0, buffers.size_bytes()), ...); }

template <class Work>
ffi::Error for_active_rows(const Flags& active, int threads, Work work) {
  std::vector<int64_t> rows;
  for (size_t row = 0; row < active.element_count(); ++row)
    if (active.typed_data()[row]) rows.push_back(row);
  if (rows.empty()) return ffi::Error::Success();
  std::atomic<bool> out_of_memory{false};
  Team(threads).for_each(rows.size(), 1, [&](int64_t i) {
    try {
      work(rows[i]);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  });
  return out_of_memory ? ffi::Error::Internal("jaxinfer: the sampler is out of memory") : ffi::Error::Success();
}

ffi::Error mismatch() { return ffi::Error::InvalidArgument("jaxinfer: the sampler's arrays do not fit each other"); }

ffi::Error draw(FloatRows logits, Flags active, IntRows integers, FloatRows reals, MaskRows allowed, IntRows bias_tokens,
                FloatRows bias_values, IntRows history, Ints steps, IntRows recent, Floats mu, ffi::Result<Ints> tokens,
                ffi::Result<Flags> failed, ffi::Result<Floats> next_mu, int32_t threads) {
  if (!same_rows(active, logits, integers, reals, allowed, bias_tokens, bias_values, history, steps, recent, mu, *tokens,
                 *failed, *next_mu) ||
      columns(integers) * 4 != sizeof(SamplingIntegers) || columns(reals) * 4 != sizeof(SamplingReals) ||
      columns(allowed) * 32 < columns(logits) || columns(bias_tokens) != columns(bias_values))
    return mismatch();
  clear(*tokens, *failed);
  std::copy_n(mu.typed_data(), mu.element_count(), next_mu->typed_data());
  return for_active_rows(active, threads, [&](int64_t r) {
    SamplingRow row{};
    row.logits = {row_start(logits, r), columns(logits)};
    std::memcpy(&row.integers, row_start(integers, r), sizeof row.integers);
    std::memcpy(&row.reals, row_start(reals, r), sizeof row.reals);
    row.reals.mu = mu.typed_data()[r];
    row.allowed = row_start(allowed, r);
    row.bias_tokens = {row_start(bias_tokens, r), columns(bias_tokens)}, row.bias_values = row_start(bias_values, r);
    row.history = {row_start(history, r), columns(history)}, row.recent = {row_start(recent, r), columns(recent)};
    row.steps = steps.typed_data()[r];
    const Drawn drawn = draw_token(row);
    tokens->typed_data()[r] = drawn.token, failed->typed_data()[r] = drawn.failed, next_mu->typed_data()[r] = drawn.mu;
  });
}

ffi::Error logprobs(FloatRows logits, Flags active, Ints tokens, ffi::Result<Floats> logprob, ffi::Result<IntRows> top_tokens,
                    ffi::Result<FloatRows> top_logprobs, int32_t threads) {
  if (!same_rows(active, logits, tokens, *logprob, *top_tokens, *top_logprobs) || columns(logits) < 1 ||
      columns(*top_tokens) < 1 || columns(*top_tokens) != columns(*top_logprobs))
    return mismatch();
  clear(*logprob, *top_tokens, *top_logprobs);
  return for_active_rows(active, threads, [&](int64_t r) {
    logprob->typed_data()[r] = report_logprobs({row_start(logits, r), columns(logits)}, tokens.typed_data()[r],
                                               {row_start(*top_tokens, r), columns(*top_tokens)},
                                               row_start(*top_logprobs, r));
  });
}

}  // namespace

#pragma GCC visibility push(default)
// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_draw, draw, ffi::Ffi::Bind()
    .Arg<FloatRows>().Arg<Flags>().Arg<IntRows>().Arg<FloatRows>().Arg<MaskRows>().Arg<IntRows>().Arg<FloatRows>()
    .Arg<IntRows>().Arg<Ints>().Arg<IntRows>().Arg<Floats>().Ret<Ints>().Ret<Flags>().Ret<Floats>().Attr<int32_t>("threads"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_logprobs, logprobs, ffi::Ffi::Bind()
    .Arg<FloatRows>().Arg<Flags>().Arg<Ints>().Ret<Floats>().Ret<IntRows>().Ret<FloatRows>().Attr<int32_t>("threads"));
// clang-format on
#pragma GCC visibility pop

}  // namespace jaxinfer
