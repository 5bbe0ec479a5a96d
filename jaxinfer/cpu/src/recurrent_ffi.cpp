// The XLA entry points of the ops with a row of state. Every size and index is checked, as in ffi.cpp.
#include "ffi_checks.h"
#include "recurrent.h"

namespace jaxinfer {
namespace {


template <class Buffer>
bool has_shape(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  return std::equal(shape.begin(), shape.end(), buffer.dimensions().begin(), buffer.dimensions().end());
}

// `rows` is [rows, slots, ...], and is the result that shares its operand's memory.
RowBatch row_batch(Floats operand, FloatResult rows, Scalar slot, Ints starts, Ints past, Ints tails, int64_t tokens) {
  const auto extent = rows->dimensions();
  require(rows->typed_data() == operand.typed_data() && rows->element_count() == operand.element_count() &&
              rows->element_count() > 0,
          "the state is not updated in place");
  const int64_t stride = rows->element_count() / extent[0], sequences = past.element_count();
  require(has_shape(starts, {sequences + 1}) && has_shape(tails, {sequences}), "the batch's arrays differ in length");
  float* first = rows->typed_data() + within(slot, extent[1], "the slot is outside the state") * (stride / extent[1]);
  const RowBatch batch{int(sequences), starts.typed_data(), past.typed_data(), tails.typed_data(), first, stride};
  require(batch.starts[0] == 0, "the batch does not start at token 0");
  for (int s = 0; s < sequences; ++s) {
    require(batch.starts[s] <= batch.starts[s + 1] && batch.starts[s + 1] <= tokens,
            "the batch's starts do not fit its tokens");
    if (batch.starts[s] == batch.starts[s + 1]) continue;
    require(batch.past[s] >= 0, "a sequence's past is negative");
    require(batch.tails[s] >= 0 && batch.tails[s] < extent[0], "a row is outside the state");
  }
  return batch;
}

ffi::Error causal_conv(Floats history, Scalar slot, Ints starts, Ints past, Ints tails, Scalar layer, FloatMatrix x,
                       ffi::BufferR3<ffi::F32> taps, FloatResult out, FloatResult updated, bool silu, int32_t threads) {
  return guarded([&] {
    const int64_t tokens = x.dimensions()[0], channels = x.dimensions()[1], count = taps.dimensions()[2];
    require(count >= 2 && count <= kMaxTaps && taps.dimensions()[1] == channels, "the taps do not fit the input");
    const auto extent = updated->dimensions();
    require(extent.size() == 4 && extent[2] == count - 1 && extent[3] == channels, "the history does not fit the taps");
    require(has_shape(*out, {tokens, channels}), "the result does not fit the input");
    const float* own_taps =
        taps.typed_data() + within(layer, taps.dimensions()[0], "the layer is outside the taps") * channels * count;
    const RowBatch batch = row_batch(history, updated, slot, starts, past, tails, tokens);
    run_causal_conv({batch, channels, int(count), silu, x.typed_data(), own_taps, out->typed_data()}, threads);
  });
}

ffi::Error gated_delta(Floats state, Scalar slot, Ints starts, Ints past, Ints tails, Scalar layer_index,
                       FloatMatrix qkv, Floats gate, Floats beta, Floats alpha, FloatMatrix decay, Floats dt_bias,
                       Floats norm, FloatResult out, FloatResult updated, float eps, int32_t threads) {
  return guarded([&] {
    const auto extent = updated->dimensions();
    require(extent.size() == 5 && extent[3] == extent[4], "a head's state is not square");
    const int64_t tokens = qkv.dimensions()[0], heads = extent[2], dim = extent[3], layers = decay.dimensions()[0];
    require(dim > 0 && dim % 16 == 0 && dim <= kMaxHeadDim, "the head size is not a multiple of 16 up to 512");
    const int64_t key_heads = (qkv.dimensions()[1] / dim - heads) / 2;
    require(key_heads > 0 && qkv.dimensions()[1] == (2 * key_heads + heads) * dim &&
                has_shape(gate, {tokens, heads * dim}) && has_shape(*out, {tokens, heads * dim}) &&
                has_shape(beta, {tokens, heads}) && has_shape(alpha, {tokens, heads}),
            "the inputs do not fit the state");
    require(has_shape(decay, {layers, heads}) && has_shape(dt_bias, {layers, heads}) && has_shape(norm, {layers, dim}),
            "the weights do not fit the state");
    const int64_t layer = within(layer_index, layers, "the layer is outside the weights");
    DeltaCall call{row_batch(state, updated, slot, starts, past, tails, tokens), int(key_heads), int(heads), int(dim)};
    call.qkv = qkv.typed_data(), call.gate = gate.typed_data();
    call.beta = beta.typed_data(), call.alpha = alpha.typed_data();
    call.decay = decay.typed_data() + layer * heads, call.dt_bias = dt_bias.typed_data() + layer * heads;
    call.norm_weight = norm.typed_data() + layer * dim, call.eps = eps, call.out = out->typed_data();
    run_gated_delta(call, threads);
  });
}

// The rows, the slot, the batch's starts, past and tails, and the layer.
auto bind_rows() {
  return ffi::Ffi::Bind().Arg<Floats>().Arg<Scalar>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Scalar>();
}

}  // namespace

#pragma GCC visibility push(default)
// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_causal_conv, causal_conv, bind_rows()
    .Arg<FloatMatrix>().Arg<ffi::BufferR3<ffi::F32>>().Ret<Floats>().Ret<Floats>()
    .Attr<bool>("silu").Attr<int32_t>("threads"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_gated_delta, gated_delta, bind_rows()
    .Arg<FloatMatrix>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<FloatMatrix>().Arg<Floats>().Arg<Floats>()
    .Ret<Floats>().Ret<Floats>().Attr<float>("eps").Attr<int32_t>("threads"));
// clang-format on
#pragma GCC visibility pop

}  // namespace jaxinfer
