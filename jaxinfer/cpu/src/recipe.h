// Finds one layer's matrices among a call's operands. `cpu/bindings.py` writes the recipe.
#pragma once

#include "ffi_checks.h"
#include "formats.h"
#include "kernels.h"
#include "tiles.h"

namespace jaxinfer {

class Recipe {
 public:
  Recipe(ffi::Span<const int32_t> numbers, ffi::RemainingArgs operands) : numbers_(numbers), operands_(operands) {}

  bool has_more() const { return step_ < numbers_.size(); }
  int32_t number() { return require(has_more(), "the recipe is cut short"), numbers_[step_++]; }
  ffi::AnyBuffer buffer() { return operand(operands_, used_++); }

  // Reads a weight: its rows, banks and bias?, then for each bank its format and each layer's index in it. Its operands
  // are the banks and the bias.
  Matrix matrix(int64_t layer, int64_t layers, int64_t columns, int64_t& rows) {
    Matrix found{};
    rows = number();
    const int banks = number(), has_bias = number();
    for (int bank = 0; bank < banks; ++bank, step_ += layers) {
      const int format = number();
      const ffi::AnyBuffer planes = buffer();
      require(step_ + layers <= numbers_.size(), "the recipe is cut short");
      if (numbers_[step_ + layer] < 0) continue;
      found.format = format, found.tile_stride = tile_bytes(format, columns);
      const int64_t bytes = (rows + kTileRows - 1) / kTileRows * found.tile_stride;
      found.tiles = item<uint8_t>(planes, numbers_[step_ + layer], bytes);
    }
    require(found.tiles, "no bank holds this layer");
    if (has_bias) found.bias = item<float>(buffer(), layer, 4 * rows);
    return found;
  }

 private:
  ffi::Span<const int32_t> numbers_;
  ffi::RemainingArgs operands_;
  size_t step_ = 0, used_ = 0;
};

}  // namespace jaxinfer
