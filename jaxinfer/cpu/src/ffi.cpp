// The XLA entry points. Every size and index is checked here, so that no input can take a kernel outside its buffers.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>

#include "attention.h"
#include "ffi_checks.h"
#include "formats.h"
#include "linear.h"
#include "recipe.h"
#include "threads.h"
#include "tiles.h"

namespace jaxinfer {
namespace {

// One layer of the first adapter, in an array [adapters, layers, rank, columns] that has every token's adapter.
Factor factor_in(ffi::AnyBuffer bank, int64_t layer, int64_t layers, int64_t columns, const LinearCall& call) {
  const auto size = bank.dimensions();
  const bool is_bfloat16 = bank.element_type() == ffi::BF16;
  require((is_bfloat16 || bank.element_type() == ffi::F32) && size.size() == 4 && size[1] == layers &&
              size[2] % kRankBlock == 0 && size[3] == columns,
          "an adapter does not fit its weight");
  const int32_t* chosen = call.adapters.chosen;
  require(std::all_of(chosen, chosen + call.tokens, [&](int32_t number) { return number < size[0]; }),
          "a token's adapter is outside the bank");
  return {item<uint8_t>(bank, layer, size[2] * columns * (is_bfloat16 ? 2 : 4)), size[2], columns, columns,
          is_bfloat16};
}

// The recipe is: norm?, residual?, adapters?, the gate, layers, and then the weights, each followed by whether it has
// an adapter's two factors. The operands come in the same order.
ffi::Error linear(ffi::BufferR2<ffi::F32> x, Scalar layer_index, Scalar count, ffi::RemainingArgs operands,
                  ffi::RemainingRets results, ffi::Span<const int32_t> numbers, float eps, int32_t threads) {
  return guarded([&] {
    Recipe recipe(numbers, operands);
    const int64_t tokens = x.dimensions()[0], columns = x.dimensions()[1];
    const bool has_norm = recipe.number(), has_residual = recipe.number(), has_adapters = recipe.number();
    const Gate gate = Gate(recipe.number());
    require(gate >= Gate::kNone && gate <= Gate::kGelu, "the gate's activation is not known");
    const int64_t layers = recipe.number(), layer = within(layer_index, layers, "the layer is outside the weight");
    LinearCall call{x.typed_data(), live_tokens(count, tokens), columns, nullptr, eps, {}, {}};
    if (has_norm) call.norm_weight = item<float>(recipe.buffer(), layer, 4 * columns);
    const auto residual = has_residual ? std::optional(recipe.buffer()) : std::nullopt;
    if (has_adapters) call.adapters.chosen = item<int32_t>(recipe.buffer(), 0, 4 * tokens);
    while (recipe.has_more()) {
      Projection projection{};
      projection.matrix = recipe.matrix(layer, layers, columns, projection.rows);
      const int64_t rows = projection.rows;
      if (gate != Gate::kNone && !call.projections.empty()) {
        require(call.projections.back().rows == rows, "the gate's size differs from the weight's");
        projection.gate = call.projections.back().matrix, projection.activation = gate;
        call.projections.pop_back();
        for (LowRank& term : call.adapters.terms) term.is_of_gate = true;
      }
      if (recipe.number()) {
        require(has_adapters, "the tokens name no adapters");
        const Factor a = factor_in(recipe.buffer(), layer, layers, columns, call);
        const Factor b = factor_in(recipe.buffer(), layer, layers, rows, call);
        require(a.rows == b.rows, "an adapter's factors differ in rank");
        call.adapters.terms.push_back({a, b, layers, int(call.projections.size()), false});
      }
      projection.out = item<float>(result(results, call.projections.size()), 0, 4 * tokens * rows);
      if (residual) projection.residual = item<float>(*residual, 0, 4 * tokens * rows);
      call.projections.push_back(projection);
    }
    run_linear(call, threads);
  });
}

void check_batch(const AttentionCall& call, int64_t tokens, int64_t pages, int64_t tails) {
  const bool quantized = call.shape.key_bits < 16;
  require(call.starts[0] == 0, "the batch does not start at token 0");
  for (int s = 0; s < call.sequences; ++s) {
    require(call.starts[s] <= call.starts[s + 1] && call.starts[s + 1] <= tokens,
            "the batch's starts do not fit its tokens");
    const int64_t count = call.starts[s + 1] - call.starts[s], past = call.past[s];
    if (count == 0) continue;
    const int64_t entries = quantized + (past + count + kPageTokens - 1) / kPageTokens - !call.k;
    require(past >= 0 && past + count < 1 << 30 && entries <= call.table_pages,
            "a sequence is longer than its page table");
    const int32_t* table = call.tables + int64_t{s} * call.table_pages;
    require(std::all_of(table, table + entries, [&](int32_t id) { return id < pages; }), "a page is outside the pool");
    if (!call.k) continue;
    if (quantized)
      require(call.tail_ids[s] >= 0 && call.tail_ids[s] < tails, "a tail is outside the pool");
    else
      require(*std::min_element(table + past / kPageTokens, table + entries) >= 0, "new tokens have no page");
  }
}

// The operands are the pool's planes, then k and v if there are any. The planes are then results too, in place.
ffi::Error attention(ffi::BufferR3<ffi::F32> q, Scalar slot_index, Ints starts, Ints past,
                     ffi::BufferR2<ffi::S32> tables, Ints tail_ids, ffi::BufferR2<ffi::F32> cos, Floats sin,
                     ffi::RemainingArgs operands, FloatResult out, FloatResult log_totals, ffi::RemainingRets written,
                     int32_t key_bits, int32_t value_bits, int32_t window, float scale, int32_t threads) {
  return guarded([&] {
    const int64_t tokens = q.dimensions()[0], heads = q.dimensions()[1], dim = q.dimensions()[2];
    require(dim > 0 && dim % 16 == 0 && dim <= kMaxHeadDim, "the head size is not a multiple of 16 up to 512");
    const bool quantized = key_bits < 16, stores = written.size() > 0;
    require((key_bits == value_bits && (key_bits == 16 || key_bits == 8 || key_bits == 4)) ||
                (key_bits == 4 && value_bits == 2),
            "the cache format is not known");
    const auto extent = operand(operands, 0).dimensions();
    require(extent.size() == 5 && extent[2] > 0 && heads % extent[2] == 0 && window >= 0,
            "the pool does not fit the queries");
    const int64_t pages = extent[0], kv_heads = extent[2], page_stride = extent[1] * kv_heads;
    const int64_t slot = within(slot_index, extent[1], "the slot is outside the pool");
    const int64_t tails = quantized ? operand(operands, 4).size_bytes() / (page_stride * 2 * dim * kPageTokens) : 0;
    auto plane = [&](size_t index, int64_t count, int64_t head_bytes) {
      const ffi::AnyBuffer buffer = stores ? result(written, index) : operand(operands, index);
      return item<uint8_t>(buffer, 0, count * page_stride * head_bytes) + slot * kv_heads * head_bytes;
    };

    AttentionCall call{};
    call.shape = {int(dim), key_bits, value_bits};
    call.heads = heads, call.kv_heads = kv_heads, call.window = window, call.scale = scale,
    call.page_stride = page_stride;
    call.q = q.typed_data(), call.out = out->typed_data(), call.log_totals = log_totals->typed_data();
    require(out->element_count() == q.element_count() && int64_t(log_totals->element_count()) == tokens * heads,
            "the results do not fit the queries");
    const int64_t pairs = cos.dimensions()[1];
    require(cos.dimensions()[0] == tokens && 2 * pairs <= dim && sin.element_count() == cos.element_count(),
            "the angles do not fit the heads");
    call.angles = {cos.typed_data(), sin.typed_data(), int(pairs)};
    call.pool.keys = plane(0, pages, dim * kPageTokens * key_bits / 8);
    call.pool.values = plane(1, pages, dim * kPageTokens * value_bits / 8);
    if (quantized) {
      call.pool.key_ranges = reinterpret_cast<uint16_t*>(plane(2, pages, 4 * dim));
      call.pool.value_ranges = reinterpret_cast<uint16_t*>(plane(3, pages, 4 * kPageTokens));
      call.tails.keys = plane(4, tails, 2 * dim * kPageTokens),
      call.tails.values = plane(5, tails, 2 * dim * kPageTokens);
    }
    if (stores) {
      call.k = item<float>(operand(operands, written.size()), 0, 4 * tokens * kv_heads * dim);
      call.v = item<float>(operand(operands, written.size() + 1), 0, 4 * tokens * kv_heads * dim);
    }
    const size_t sequences = call.sequences = tables.dimensions()[0];
    require(starts.element_count() == sequences + 1 && past.element_count() == sequences &&
                tail_ids.element_count() == sequences,
            "the batch's arrays differ in length");
    call.table_pages = tables.dimensions()[1], call.tables = tables.typed_data();
    call.starts = starts.typed_data(), call.past = past.typed_data(), call.tail_ids = tail_ids.typed_data();
    check_batch(call, tokens, pages, tails);
    run_attention(call, threads);
  });
}

ffi::Error rms_norm(Floats x, ffi::BufferR2<ffi::F32> weight, Scalar layer, Scalar count, FloatResult out, float eps,
                    int32_t threads) {
  return guarded([&] {
    const int64_t size = weight.dimensions()[1];
    require(x.dimensions().size() >= 2 && x.element_count() > 0 && x.dimensions().back() == size &&
                out->element_count() == x.element_count(),
            "the norm does not fit its input");
    const float* row =
        weight.typed_data() + within(layer, weight.dimensions()[0], "the layer is outside the norm") * size;
    const int64_t per_token = x.element_count() / x.dimensions()[0] / size;
    Team(threads).for_each(live_tokens(count, x.dimensions()[0]), 16, [&](int64_t token) {
      for (int64_t at = token * per_token * size; at < (token + 1) * per_token * size; at += size)
        kernels().rms_norm(x.typed_data() + at, row, eps, size, out->typed_data() + at);
    });
  });
}

ffi::Error rope(ffi::BufferR3<ffi::F32> x, Floats cos, Floats sin, Scalar count, FloatResult out, int32_t threads) {
  return guarded([&] {
    const int64_t tokens = x.dimensions()[0], heads = x.dimensions()[1], dim = x.dimensions()[2];
    require(int64_t(2 * cos.element_count()) == tokens * dim && dim % 2 == 0 &&
                sin.element_count() == cos.element_count() && out->element_count() == x.element_count(),
            "the angles do not fit the heads");
    Team(threads).for_each(live_tokens(count, tokens), 16, [&](int64_t t) {
      kernels().rope(x.typed_data() + t * heads * dim, cos.typed_data() + t * dim / 2, sin.typed_data() + t * dim / 2,
                     heads, dim, out->typed_data() + t * heads * dim);
    });
  });
}

ffi::Error embed(Ints tokens, ffi::AnyBuffer table, Scalar count, ffi::ResultBufferR2<ffi::F32> out, int32_t format,
                 int32_t rows, int32_t threads) {
  return guarded([&] {
    const int64_t columns = out->dimensions()[1], stride = tile_bytes(format, columns);
    const uint8_t* tiles = item<uint8_t>(table, 0, (int64_t{rows} + kTileRows - 1) / kTileRows * stride);
    require(int64_t(tokens.element_count()) == out->dimensions()[0], "the result does not fit the tokens");
    Team(threads).for_each(live_tokens(count, tokens.element_count()), 16, [&](int64_t t) {
      const int32_t id = tokens.typed_data()[t];
      float* row = out->typed_data() + t * columns;
      if (id < 0 || id >= rows)
        std::fill_n(row, columns, NAN);
      else
        dequantize_row(format, tiles + id / kTileRows * stride, id % kTileRows, columns, row);
    });
  });
}

// Calls work(first, size) on runs of the values of the live tokens of x [T, ...].
template <class Work>
void share_values(Floats x, Scalar count, FloatResult out, int threads, Work work) {
  require(x.dimensions().size() >= 1 && x.element_count() > 0 && out->element_count() == x.element_count(),
          "the result does not fit the input");
  constexpr int64_t kRun = 8192;
  const int64_t size = live_tokens(count, x.dimensions()[0]) * (x.element_count() / x.dimensions()[0]);
  Team(threads).for_each((size + kRun - 1) / kRun, 16,
                         [&](int64_t run) { work(run * kRun, std::min(kRun, size - run * kRun)); });
}

template <auto Kernel>
ffi::Error apply_gate(Floats x, Floats gate, Scalar count, FloatResult out, int32_t threads) {
  return guarded([&] {
    require(gate.element_count() == x.element_count(), "the gate does not fit the input");
    share_values(x, count, out, threads, [&](int64_t first, int64_t size) {
      (kernels().*Kernel)(x.typed_data() + first, gate.typed_data() + first, size, out->typed_data() + first);
    });
  });
}

ffi::Error soft_cap(Floats x, Scalar count, FloatResult out, float cap, int32_t threads) {
  return guarded([&] {
    share_values(x, count, out, threads, [&](int64_t first, int64_t size) {
      kernels().soft_cap(x.typed_data() + first, cap, size, out->typed_data() + first);
    });
  });
}

// Fresh anonymous pages read as zeros and take memory only once written, so they replace the buffer's whole pages.
ffi::Error zeros(ffi::Result<ffi::AnyBuffer> out) {
  return guarded([&] {
    uint8_t* data = static_cast<uint8_t*>(out->untyped_data());
    const size_t page = sysconf(_SC_PAGESIZE), size = out->size_bytes();
    const size_t head = std::min(size, -reinterpret_cast<uintptr_t>(data) % page), whole = (size - head) / page * page;
    std::memset(data, 0, head);
    std::memset(data + head + whole, 0, size - head - whole);
    if (whole == 0) return;
    const int flags = MAP_PRIVATE | MAP_ANON | MAP_FIXED | MAP_NORESERVE;
    require(mmap(data + head, whole, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED, "out of address space");
#ifdef MADV_HUGEPAGE
    madvise(data + head, whole, MADV_HUGEPAGE);
#endif
  });
}

}  // namespace

#pragma GCC visibility push(default)
// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_linear, linear, ffi::Ffi::Bind()
    .Arg<ffi::BufferR2<ffi::F32>>().Arg<Scalar>().Arg<Scalar>().RemainingArgs().RemainingRets()
    .Attr<ffi::Span<const int32_t>>("recipe").Attr<float>("eps").Attr<int32_t>("threads"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_attention, attention, ffi::Ffi::Bind()
    .Arg<ffi::BufferR3<ffi::F32>>().Arg<Scalar>().Arg<Ints>().Arg<Ints>().Arg<ffi::BufferR2<ffi::S32>>().Arg<Ints>()
    .Arg<ffi::BufferR2<ffi::F32>>().Arg<Floats>().RemainingArgs().Ret<Floats>().Ret<Floats>().RemainingRets()
    .Attr<int32_t>("key_bits").Attr<int32_t>("value_bits").Attr<int32_t>("window").Attr<float>("scale").Attr<int32_t>("threads"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_rms_norm, rms_norm, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<ffi::BufferR2<ffi::F32>>().Arg<Scalar>().Arg<Scalar>().Ret<Floats>()
    .Attr<float>("eps").Attr<int32_t>("threads"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_rope, rope, ffi::Ffi::Bind()
    .Arg<ffi::BufferR3<ffi::F32>>().Arg<Floats>().Arg<Floats>().Arg<Scalar>().Ret<Floats>().Attr<int32_t>("threads"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_embed, embed, ffi::Ffi::Bind()
    .Arg<Ints>().Arg<ffi::AnyBuffer>().Arg<Scalar>().Ret<ffi::BufferR2<ffi::F32>>()
    .Attr<int32_t>("format").Attr<int32_t>("rows").Attr<int32_t>("threads"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_sigmoid_gate, apply_gate<&Kernels::sigmoid_gate>, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Floats>().Arg<Scalar>().Ret<Floats>().Attr<int32_t>("threads"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_gelu_gate, apply_gate<&Kernels::gelu_gate>, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Floats>().Arg<Scalar>().Ret<Floats>().Attr<int32_t>("threads"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_soft_cap, soft_cap, ffi::Ffi::Bind()
    .Arg<Floats>().Arg<Scalar>().Ret<Floats>().Attr<float>("cap").Attr<int32_t>("threads"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_zeros, zeros, ffi::Ffi::Bind().Ret<ffi::AnyBuffer>());
// clang-format on
#pragma GCC visibility pop

}  // namespace jaxinfer
