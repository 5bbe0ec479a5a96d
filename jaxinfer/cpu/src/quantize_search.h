// The search for each group's grid of values, one group per vector lane. It minimizes the squared error, with large
// values counted for more: clipping them costs a model more than the plain error shows.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#include "formats.h"

namespace jaxinfer::quantize {

typedef float Float4 __attribute__((vector_size(16)));
typedef float Float8 __attribute__((vector_size(32)));

template <class V>
constexpr int lanes = sizeof(V) / sizeof(float);

constexpr float kNegligible = 0x1p-30f;  // below every format's smallest step; zeroing such values keeps sums normal
constexpr float kEmphasis = 0.5f;        // the extra weight of a value of average size
constexpr float kThreeBitEmphasis = 2;   // with so few codes, less emphasis would shrink the whole matrix
constexpr float kOutlier = 2.5f;         // times the average size; see `guard_outliers`
constexpr float kGridMargins[] = {-0.6f, -0.3f, 0.0f, 0.3f, 0.6f};  // in steps
constexpr auto& kIq4Levels = IQ4_NL::codebook;

template <class To, class From>
To cast_bits(const From& from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class V>
V load(const float* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
void store(float* to, const V& value) {
  std::memcpy(to, &value, sizeof value);
}

template <class V>
V larger(V a, V b) {
  return a > b ? a : b;
}

template <class V>
V smaller(V a, V b) {
  return a < b ? a : b;
}

template <class V>
V magnitude(V value) {
  return larger(value, -value);
}

template <class V>
V ratio(V above, V below) {
  return below != 0 ? above / below : V{};
}

// The nearest integer in the range, ties to even.
template <class V>
V nearest(V value, V lowest, V highest) {
  return (smaller(larger(value, lowest), highest) + 0x1.8p23f) - 0x1.8p23f;
}

// A block's float16 unit, never zero. A subnormal one rounds up, since rounding down would clip the block.
template <class V>
V unit(V wanted) {
  const V size = magnitude(wanted) + 0x1p-25f;
  const V power = larger(cast_bits<V>(cast_bits<decltype(size < size)>(size) & 0x7F800000), V{} + 0x1p-14f);
  const V large = power * 0x1.8p13f;  // adding it pushes out the bits that float16 lacks
  const V rounded = larger((size + large) - large, V{} + 0x1p-24f);
  return wanted < 0 ? -rounded : rounded;
}

inline float unit(float wanted) { return unit(Float4{} + wanted)[0]; }

template <class V>
struct Grid {  // value = step * code - offset
  V step, offset;
};

struct Places {  // evenly spaced positions among the codes
  int count;
  float first, spacing;
};

template <class V, int kSize, bool kCodebook = false>
class Groups {
 public:
  // `values` holds the groups one after another. Codes run from `lowest` to `highest`: through the integers, or with
  // kCodebook through kIq4Levels.
  Groups(const float* values, float lowest, float highest, float emphasis = kEmphasis)
      : lowest_(V{} + lowest), highest_(V{} + highest) {
    V total{};
    for (int i = 0; i < kSize; ++i) {
      V x;
      for (int lane = 0; lane < lanes<V>; ++lane) x[lane] = values[lane * kSize + i];
      x_[i] = x;
      total += magnitude(x);
    }
    const V slope = ratio(V{} + kSize * emphasis, total);
    for (int i = 0; i < kSize; ++i) weight_[i] = 1 + magnitude(x_[i]) * slope;
  }

  // Makes a value count steeply more once it is an outlier. A model may hinge on a few of those being nearly exact.
  void guard_outliers() {
    V total{};
    for (const V& x : x_) total += magnitude(x);
    const V inverse_outlier = ratio(V{} + kSize / kOutlier, total);
    for (int i = 0; i < kSize; ++i) {
      const V relative = x_[i] * inverse_outlier, square = relative * relative;
      weight_[i] += square * square;
    }
  }

  // The value of largest magnitude, with its sign.
  V peak() const {
    const V low = minimum(), high = maximum();
    return high > -low ? high : low;
  }

  // Tries putting the peak at each of the places, with the least-squares step for the codes that this gives.
  V fit_step(std::initializer_list<Places> runs) const {
    const V inverse_peak = ratio(V{} + 1, peak());
    V best_gain{}, best_step{};
    for (const Places& places : runs) {
      for (int trial = 0; trial < places.count; ++trial) {
        const V inverse_step = (places.first + trial * places.spacing) * inverse_peak;
        V code_x{}, code_code{};
        for (int i = 0; i < kSize; ++i) {
          const V code = nearest_code(x_[i] * inverse_step), weighted = weight_[i] * code;
          code_x += weighted * x_[i];
          code_code += weighted * code;
        }
        const V step = ratio(code_x, code_code), gain = step * code_x;
        best_step = gain > best_gain ? step : best_step;
        best_gain = larger(gain, best_gain);
      }
    }
    return best_step;
  }

  // The best signed 6-bit multiple of `step_unit` around `wanted`.
  V snap_scale(V wanted, float step_unit) const {
    V best_error = V{} + INFINITY, best_scale{};
    for (const float move : {0.0f, -1.0f, 1.0f}) {
      const V scale = nearest(wanted / step_unit + move, V{} - 32, V{} + 31);
      const V trial_error = error({scale * step_unit, V{}});
      best_scale = trial_error < best_error ? scale : best_scale;
      best_error = smaller(trial_error, best_error);
    }
    return best_scale;
  }

  // The best int8 multiple of `step_unit` among those that put the peak near the lowest code.
  V snap_step(float step_unit) const {
    const V reach = peak() / step_unit;
    V best_error = V{} + INFINITY, best_scale{};
    for (int trial = 0; trial < 14; ++trial) {
      const V wanted = reach / (lowest_ + (trial * 0.35f - 0.5f));
      const float push = trial * 0.04f;  // so that a small scale is tried rounded up as well
      const V scale = nearest(wanted < 0 ? wanted - push : wanted + push, V{} - 128, V{} + 127);
      const V trial_error = error({scale * step_unit, V{}});
      best_scale = trial_error < best_error ? scale : best_scale;
      best_error = smaller(trial_error, best_error);
    }
    return best_scale;
  }

  // Tries grids that end a little inside and outside the values' range, each refitted to its codes by least squares.
  Grid<V> fit_grid() const {
    const V low = smaller(minimum(), V{}), span = maximum() - low, inverse_span = ratio(V{} + 1, span);
    V total{}, total_x{};
    for (int i = 0; i < kSize; ++i) {
      total += weight_[i];
      total_x += weight_[i] * x_[i];
    }
    Grid<V> best{span / highest_, -low};
    V best_gain{};
    for (const float below : kGridMargins) {
      for (const float above : kGridMargins) {
        const V inverse_step = (highest_ - (below + above)) * inverse_span, shift = below - low * inverse_step;
        V total_code{}, code_x{}, code_code{};
        for (int i = 0; i < kSize; ++i) {
          const V code = nearest(x_[i] * inverse_step + shift, lowest_, highest_), weighted = weight_[i] * code;
          total_code += weighted;
          code_x += weighted * x_[i];
          code_code += weighted * code;
        }
        const V free_step = ratio(total * code_x - total_code * total_x, total * code_code - total_code * total_code);
        const V free_offset = (free_step * total_code - total_x) / total;
        const auto allowed = free_offset >= 0;
        const V step = allowed ? free_step : ratio(code_x, code_code), offset = allowed ? free_offset : V{};
        const V gain = step * code_x - offset * total_x;
        const auto better = (gain > best_gain) & (step > 0) & (step <= span);
        best = {better ? step : best.step, better ? offset : best.offset};
        best_gain = better ? gain : best_gain;
      }
    }
    return best;
  }

  // The best 6-bit multiples of the units around `wanted`. The offset follows the step, so the grid's middle stays put.
  Grid<V> snap_grid(Grid<V> wanted, float step_unit, float offset_unit) const {
    const V top = V{} + 63;
    Grid<V> best{};
    V best_error = V{} + INFINITY;
    for (const float scale_move : {0.0f, -1.0f, 1.0f}) {
      const V scale = nearest(wanted.step / step_unit + scale_move, V{}, top), step = scale * step_unit;
      const V centred = (wanted.offset + (step - wanted.step) * (highest_ * 0.5f)) / offset_unit;
      for (const float minimum_move : {-0.5f, 0.5f}) {
        const V minimum = nearest(centred + minimum_move, V{}, top);
        const V trial_error = error({step, minimum * offset_unit});
        const auto better = trial_error < best_error;
        best = {better ? scale : best.step, better ? minimum : best.offset};
        best_error = smaller(trial_error, best_error);
      }
    }
    return best;
  }

  // Writes each value's nearest code plus `bias`, or its index in the codebook, in the order of the values.
  void encode(V step, V offset, float bias, uint8_t* codes) const {
    const V inverse_step = ratio(V{} + 1, step);
    for (int i = 0; i < kSize; ++i) {
      const V position = (x_[i] + offset) * inverse_step;
      const V code = kCodebook ? level_index(position) : nearest_code(position) + bias;
      const auto whole = __builtin_convertvector(code, decltype(code < code));
      for (int lane = 0; lane < lanes<V>; ++lane) codes[lane * kSize + i] = uint8_t(whole[lane]);
    }
  }

 private:
  static auto passes_level(V position, int level) {
    return position > (kIq4Levels[level] + kIq4Levels[level + 1]) * 0.5f;
  }

  static V level_index(V position) {
    V index{};
    for (int level = 0; level < 15; ++level) index += passes_level(position, level) ? V{} + 1 : V{};
    return index;
  }

  V nearest_code(V position) const {
    if (!kCodebook) return nearest(position, lowest_, highest_);
    V code = lowest_;
    for (int level = 0; level < 15; ++level)
      code = passes_level(position, level) ? V{} + float(kIq4Levels[level + 1]) : code;
    return code;
  }

  V minimum() const {
    V result = x_[0];
    for (const V& x : x_) result = smaller(result, x);
    return result;
  }

  V maximum() const {
    V result = x_[0];
    for (const V& x : x_) result = larger(result, x);
    return result;
  }

  V error(Grid<V> grid) const {
    const V inverse_step = ratio(V{} + 1, grid.step);
    V total{};
    for (int i = 0; i < kSize; ++i) {
      const V shifted = x_[i] + grid.offset;
      const V miss = nearest_code(shifted * inverse_step) * grid.step - shifted;
      total += weight_[i] * miss * miss;
    }
    return total;
  }

  V x_[kSize], weight_[kSize], lowest_, highest_;
};

}  // namespace jaxinfer::quantize
