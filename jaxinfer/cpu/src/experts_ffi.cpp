// The XLA entry points of the router and the experts.
#include "experts.h"
#include "ffi_checks.h"
#include "recipe.h"
#include "threads.h"

namespace jaxinfer {
namespace {

ffi::Error route(FloatMatrix logits, Scalar count, ffi::ResultBufferR2<ffi::S32> chosen, FloatResult shares,
                 int32_t threads) {
  return guarded([&] {
    const int64_t tokens = logits.dimensions()[0], experts = logits.dimensions()[1], used = chosen->dimensions()[1];
    require(chosen->dimensions()[0] == tokens && shares->element_count() == chosen->element_count() && used <= experts,
            "the choices do not fit the logits");
    constexpr int64_t kRun = 32;
    const int64_t live = live_tokens(count, tokens);
    Team(threads).for_each((live + kRun - 1) / kRun, 1, [&](int64_t run) {
      for (int64_t t = run * kRun; t < std::min(live, (run + 1) * kRun); ++t)
        route_token(logits.typed_data() + t * experts, experts, used, chosen->typed_data() + t * used,
                    shares->typed_data() + t * used);
    });
  });
}

// The recipe is: the gate, layers, an expert's width, and then the weights gate, up and down.
ffi::Error experts(FloatMatrix x, IntMatrix chosen, Floats shares, Scalar layer_index, Scalar count,
                   ffi::RemainingArgs operands, FloatResult out, ffi::Span<const int32_t> numbers, int32_t threads) {
  return guarded([&] {
    check_choices(x, chosen, shares, out);
    Recipe recipe(numbers, operands);
    ExpertWeights w{};
    w.activation = Gate(recipe.number());
    const int64_t layers = recipe.number(), layer = within(layer_index, layers, "the layer is outside the weight");
    w.width = x.dimensions()[1], w.ffn_width = recipe.number();
    int64_t gate_rows, up_rows, down_rows;
    w.gate = recipe.matrix(layer, layers, w.width, gate_rows);
    w.up = recipe.matrix(layer, layers, w.width, up_rows);
    w.down = recipe.matrix(layer, layers, w.ffn_width, down_rows);
    w.experts = gate_rows / w.ffn_width;
    require(w.width % kTileRows == 0 && w.ffn_width % kTileRows == 0 && up_rows == gate_rows &&
                down_rows == w.experts * w.width,
            "the experts' matrices do not fit each other");
    run_experts({w, live_tokens(count, x.dimensions()[0]), chosen.dimensions()[1], x.typed_data(), chosen.typed_data(),
                 shares.typed_data(), out->typed_data()},
                threads);
  });
}

}  // namespace

#pragma GCC visibility push(default)
// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_route, route, ffi::Ffi::Bind()
    .Arg<FloatMatrix>().Arg<Scalar>().Ret<IntMatrix>().Ret<Floats>().Attr<int32_t>("threads"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxinfer_experts, experts, ffi::Ffi::Bind()
    .Arg<FloatMatrix>().Arg<IntMatrix>().Arg<Floats>().Arg<Scalar>().Arg<Scalar>().RemainingArgs().Ret<Floats>()
    .Attr<ffi::Span<const int32_t>>("recipe").Attr<int32_t>("threads"));
// clang-format on
#pragma GCC visibility pop

}  // namespace jaxinfer
