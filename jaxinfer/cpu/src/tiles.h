// Reading single rows back out of weight tiles.
#pragma once

#include <cstdint>

namespace jaxinfer {

// The bytes in one tile of a matrix with this many columns, or 0 if the format is unknown or does not divide them.
int64_t tile_bytes(int format, int64_t columns);

void dequantize_row(int format, const uint8_t* tile, int row, int64_t columns, float* out);

}  // namespace jaxinfer
