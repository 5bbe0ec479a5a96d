// Writing tokens to f16 pages and quantizing whole pages. `cache/codec.py` is the reference.
#pragma once

INLINE void store_saturated(uint16_t* to, Floats x) { store_halves(to, clamp(x, -65504, 65504)); }

void write_token(const float* key, const float* value, Angles angles, int dim, int row, const Page& exact) {
  alignas(64) float room[kMaxHeadDim];
  key = turned(key, angles, dim, room);
  uint16_t *keys = reinterpret_cast<uint16_t*>(exact.keys), *values = reinterpret_cast<uint16_t*>(exact.values);
  for (int d = 0; d < dim; d += kLanes) {
    uint16_t halves[kLanes];
    store_saturated(halves, load<Floats>(key + d));
    for (int i = 0; i < kLanes; ++i) keys[(d + i) * kPageTokens + row] = halves[i];
    store_saturated(values + row * dim + d, load<Floats>(value + d));
  }
}

template <int Distance = 1>
INLINE Floats hadamard_within(Floats x) {
  x = swap_lanes<Distance>(x) + ((lane_numbers() & Distance) != 0 ? -x : x);
  if constexpr (2 * Distance < kLanes) return hadamard_within<2 * Distance>(x);
  return x;
}

// Rotates in blocks of the largest power of two that divides `dim`, which is at least 16.
void hadamard(float* x, int dim) {
  const int size = dim & -dim;
  const float scale = 1 / __builtin_sqrtf(size);
  for (int i = 0; i < dim; i += kLanes) store(x + i, hadamard_within(load<Floats>(x + i)) * scale);
  for (int distance = kLanes; distance < size; distance *= 2)
    for (int i = 0; i < dim; i += kLanes) {
      if (i & distance) continue;
      const Floats first = load<Floats>(x + i), second = load<Floats>(x + i + distance);
      store(x + i, first + second), store(x + i + distance, first - second);
    }
}

void transpose(const float* from, int rows, int columns, float* to) {
  for (int row = 0; row < rows; ++row)
    for (int column = 0; column < columns; ++column) to[column * rows + row] = from[row * columns + column];
}

struct ClipRatios {
  int count;
  float values[6];
};

constexpr ClipRatios clip_ratios(int bits) {
  if (bits == 8) return {1, {1}};
  if (bits == 4) return {6, {1, .97f, .94f, .91f, .88f, .85f}};
  return {6, {.85f, .76f, .68f, .6f, .52f, .44f}};
}

// Gives each column of x [rows, columns] a range, fitted from `first_row` on, and packs the codes of each row.
void quantize_columns(const float* x, int rows, int columns, int first_row, int bits, uint16_t* ranges,
                      uint8_t* words) {
  const float top = (1 << bits) - 1, count = rows - first_row;
  const ClipRatios ratios = clip_ratios(bits);
  __builtin_memset(words, 0, rows * columns * bits / 8);
  for (int column = 0; column < columns; column += kLanes) {
    auto entry = [&](int row) { return load<Floats>(x + row * columns + column); };
    auto inverse_of = [](Floats scale) { return scale > 0 ? 1 / scale : Floats{}; };
    auto code_plus_rounder = [&](Floats offset, Floats inverse) {
      return clamp(multiply_add(offset, inverse, all(top / 2)), 0, top) + kRounder;
    };
    Floats low = entry(first_row), high = low, mean = {};
    for (int row = first_row; row < rows; ++row)
      low = min(low, entry(row)), high = max(high, entry(row)), mean += entry(row);
    mean /= count;

    // Each clipped range proposes codes, and a least-squares line through them gives the range that is kept.
    Floats best_gain = all(-1), scale = {}, center = mean;
    for (int i = 0; i < ratios.count; ++i) {
      const Floats inverse = inverse_of(ratios.values[i] * (high - low) / top);
      const Floats middle = mean + ratios.values[i] * ((high + low) / 2 - mean);
      Floats sum = {}, squares = {}, covariance = {};
      for (int row = first_row; row < rows; ++row) {
        const Floats level = (code_plus_rounder(entry(row) - middle, inverse) - kRounder) - top / 2;
        sum += level, squares = multiply_add(level, level, squares);
        covariance = multiply_add(level, entry(row) - mean, covariance);
      }
      const Floats slope = covariance / max(squares - sum * sum / count, all(1e-6f)), gain = slope * covariance;
      const Ints better = gain > best_gain;
      best_gain = better ? gain : best_gain, scale = better ? slope : scale;
      center = better ? mean - slope * sum / count : center;
    }

    store_saturated(ranges + columns + column, center);
    const Floats middle = center;
    center = load_halves(ranges + columns + column);
    const Floats step = scale + abs(center - middle) * (2 / top), inverse = inverse_of(step);  // see `covering_step`
    Floats spread = {};
    for (int row = first_row; row < rows; ++row) spread = multiply_add(entry(row) - mean, entry(row) - mean, spread);
    store_saturated(ranges + column,
                    step * clamp(spread / max(best_gain, all(1e-30f)), 1, 1.5f));  // `unbiasing_stretch`
    for (int row = 0; row < rows; ++row) {
      int8_t codes[kLanes];
      // The codes are made signed for the trip through `store_bytes`, which may saturate.
      store_bytes(codes, (rounded_int(code_plus_rounder(entry(row) - center, inverse)) & int(top)) - 128);
      for (int i = 0; i < kLanes; i += 4) {
        const int bit = (column + i) / 4 * bits;
        uint8_t* word = words + 4 * (bit / 8 * rows + row);
        store(word, load<uint32_t>(word) | (load<uint32_t>(codes + i) ^ 0x80808080) << bit % 8);
      }
    }
  }
}

void pack_page(const Page& exact, CacheShape shape, bool is_first, const Page& packed) {
  const int dim = shape.dim, size = dim * kPageTokens;
  float *by_token = static_cast<float*>(thread_scratch(2 * size * sizeof(float))), *by_channel = by_token + size;
  auto widen_page = [&](const uint8_t* halves, float* to) {
    for (int i = 0; i < size; i += kLanes) store(to + i, load_halves(halves + 2 * i));
  };
  auto rotate_tokens = [&] {
    for (int token = 0; token < kPageTokens; ++token) hadamard(by_token + token * dim, dim);
  };
  widen_page(exact.keys, by_channel);
  transpose(by_channel, dim, kPageTokens, by_token);
  rotate_tokens();
  quantize_columns(by_token, kPageTokens, dim, is_first ? kSinkTokens : 0, shape.key_bits, packed.key_ranges,
                   packed.keys);
  widen_page(exact.values, by_token);
  rotate_tokens();
  transpose(by_token, kPageTokens, dim, by_channel);
  quantize_columns(by_channel, dim, kPageTokens, 0, shape.value_bits, packed.value_ranges, packed.values);
}
