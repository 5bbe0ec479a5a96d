// Room for the input of a product, in each form that its weights need.
#pragma once

#include "kernels.h"

namespace jaxinfer {

struct Forms {
  bool floats = false, coarse[2] = {}, fine = false;

  void add(const Matrix& matrix);
};

class ActivationRoom {
 public:
  // Without `holds_floats`, float weights read the caller's own rows.
  ActivationRoom(Forms forms, int64_t tokens, int64_t columns, bool holds_floats);

  int64_t bytes() const;  // a multiple of 64

  // Lays the forms out in `memory`, which is 64-byte aligned. `rows` are the caller's.
  Activations at(uint8_t* memory, const float* rows) const;

  // Tokens are filled in groups of this many, each followed by `finish_group`.
  int64_t group() const { return crossed_tokens_ ? kCrossedGroup : 1; }
  void finish_group(const Activations& x, int64_t first_token) const;

 private:
  Forms forms_;
  int64_t tokens_, columns_, crossed_tokens_;
  int64_t crossed_bytes_, coarse_bytes_, fine_bytes_, float_bytes_;
};

// Copies a token between two `Activations` of the same forms.
void copy_token(const Activations& from, int64_t source, const Activations& to, int64_t target, bool with_floats);

}  // namespace jaxinfer
