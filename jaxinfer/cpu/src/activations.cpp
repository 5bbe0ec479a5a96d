#include "activations.h"

#include <algorithm>

#include "formats.h"

namespace jaxinfer {

void Forms::add(const Matrix& matrix) {
  if (!matrix.tiles) return;
  with_format(matrix.format, [&](auto w) {
    (w.values == kPanel ? coarse[w.large_levels] : w.packed ? fine : floats) = true;
  });
}

ActivationRoom::ActivationRoom(Forms forms, int64_t tokens, int64_t columns, bool holds_floats)
    : forms_(forms), tokens_(tokens), columns_(columns) {
  const int64_t panels = (columns + kPanel - 1) / kPanel * tokens;
  const bool crosses = (forms.coarse[0] || forms.coarse[1]) && kernels().cross_tokens;
  crossed_tokens_ = crosses ? tokens / kBlockTokens * kBlockTokens : 0;
  crossed_bytes_ = (crossed_tokens_ + crossed_tokens_ % kCrossedTokens) * (columns / kPanel) * sizeof(CoarsePanel);
  coarse_bytes_ = panels * sizeof(CoarsePanel);
  fine_bytes_ = forms.fine * panels * sizeof(FinePanel);
  float_bytes_ = (forms.floats && holds_floats) * tokens * columns * sizeof(float);
}

int64_t ActivationRoom::bytes() const {
  const int coarse_forms = forms_.coarse[0] + forms_.coarse[1];
  return (coarse_forms * (crossed_bytes_ + coarse_bytes_) + fine_bytes_ + float_bytes_ + 63) / 64 * 64;
}

Activations ActivationRoom::at(uint8_t* memory, const float* rows) const {
  auto take = [&](int64_t bytes) -> void* { return bytes ? (memory += bytes) - bytes : nullptr; };
  Activations x{const_cast<float*>(rows), {}, nullptr, tokens_, columns_};
  for (int i : {0, 1}) x.coarse[i].crossed = take(forms_.coarse[i] * crossed_bytes_);
  for (int i : {0, 1}) x.coarse[i].panels = static_cast<CoarsePanel*>(take(forms_.coarse[i] * coarse_bytes_));
  x.fine = static_cast<FinePanel*>(take(fine_bytes_));
  if (float_bytes_) x.floats = static_cast<float*>(take(float_bytes_));
  return x;
}

void ActivationRoom::finish_group(const Activations& x, int64_t first_token) const {
  for (const CoarseForm& form : x.coarse)
    if (form.crossed && first_token < crossed_tokens_) kernels().cross_tokens(x, form, first_token);
}

void copy_token(const Activations& from, int64_t source, const Activations& to, int64_t target, bool with_floats) {
  if (with_floats) std::copy_n(from.floats + source * from.columns, from.columns, to.floats + target * to.columns);
  for (int64_t column = 0; column < from.columns; column += kPanel, source += from.tokens, target += to.tokens) {
    for (int i : {0, 1})
      if (to.coarse[i].panels) to.coarse[i].panels[target] = from.coarse[i].panels[source];
    if (to.fine) to.fine[target] = from.fine[source];
  }
}

}  // namespace jaxinfer
