// The kernels that work on one token: norm, RoPE and the rounding of activations to 8 bits.
#pragma once

void rms_norm(const float* x, const float* weight, float eps, int64_t size, float* out) {
  Floats squares[2] = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats part = load_some(x + i, size - i), sum = multiply_add(part, part, squares[0]);
    squares[0] = squares[1], squares[1] = sum;  // two chains hide the latency
  }
  const float inverse = 1 / __builtin_sqrtf(sum_across(squares[0] + squares[1])[0] / size + eps);
  for (int64_t i = 0; i < size; i += kLanes)
    store_some(out + i, size - i, load_some(x + i, size - i) * inverse * load_some(weight + i, size - i));
}

void rope(const float* x, const float* cos, const float* sin, int64_t heads, int64_t dim, float* out) {
  const int64_t half = dim / 2;
  for (int64_t head = 0; head < heads; ++head, x += dim, out += dim)
    for (int64_t i = 0; i < half; i += kLanes) {
      const int64_t left = half - i;
      const Floats first = load_some(x + i, left), second = load_some(x + half + i, left);
      const Floats c = load_some(cos + i, left), s = load_some(sin + i, left);
      store_some(out + i, left, first * c - second * s);
      store_some(out + half + i, left, second * c + first * s);
    }
}

// One head after RoPE, which is written to `room` if there are angles.
INLINE const float* turned(const float* head, Angles angles, int dim, float* room) {
  if (!angles.pairs) return head;
  rope(head, angles.cos, angles.sin, 1, 2 * angles.pairs, room);
  for (int d = 2 * angles.pairs; d < dim; ++d) room[d] = 0;
  return room;
}

// Magnitudes are compared as integers, so that a NaN wins and reaches the result.
INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }

template <int Count>
INLINE float largest_magnitude(const float* x) {
  Ints largest = {};
  for (int i = 0; i < Count; i += kLanes) largest = larger(largest, Ints(abs(load<Floats>(x + i))));
  return Floats(across(largest, larger))[0];
}

// The peak to round a panel to for weights with levels of up to 127. `dot_bytes` may add two products in 16 bits, and
// four such pairs share a narrow sum. Neither overflows if two codes' sizes add up to 127, and those eight's to 254.
// Signed bytes would take full-size codes, at twice the instructions.
INLINE float peak_for_large_levels(const float* x) {
  Ints largest = {};
  for (int i = 0; i < kPanel; i += 16) {
    Floats eights = {};
    UNROLLED_FOR (int j = 0; j < 16; j += kLanes) {
      const Floats sizes = abs(load<Floats>(x + i + j)), pairs = sizes + swap_lanes<1>(sizes);
      largest = larger(largest, Ints(pairs)), eights += pairs;
    }
    if constexpr (kLanes > 4) eights += swap_lanes<4>(eights);
    if constexpr (kLanes > 8) eights += swap_lanes<8>(eights);
    largest = larger(largest, Ints(eights * 0.5f));
  }
  return Floats(across(largest, larger))[0];
}

// Rounds so that `peak` would become 127, and returns the scale.
template <int Count>
INLINE float round_to_bytes(const float* x, float peak, int8_t* codes) {
  const bool usable = peak > 1e-30f && peak < __builtin_inff();
  const Floats inverse = all(127 / peak);
  for (int i = 0; i < Count; i += kLanes)
    store_bytes(codes + i, usable ? rounded_int(multiply_add(load<Floats>(x + i), inverse, all(kRounder))) : Ints{});
  return peak / 127;
}

// The sums of the first two and of the last two codes of every four, which `dot_bytes` may keep apart.
struct CodeSums {
  int first, last;

  // What `dot_bytes` must start from to subtract `offset` from every weight.
  int32_t start(int offset) const {
    return kNarrowSums ? int32_t(uint16_t(-offset * first) | uint32_t(-offset * last) << 16) : -offset * (first + last);
  }
};

template <int Count>
INLINE CodeSums sum_codes(const int8_t* codes) {
  uint64_t shorts = 0;  // four sums at a time, of codes made unsigned
  for (int i = 0; i < Count; i += 8) {
    const uint64_t bytes = load<uint64_t>(codes + i) ^ 0x8080808080808080;
    shorts += (bytes & 0x00ff00ff00ff00ff) + (bytes >> 8 & 0x00ff00ff00ff00ff);
  }
  shorts += shorts >> 32;
  return {int(shorts & 0xffff) - 64 * Count, int(shorts >> 16 & 0xffff) - 64 * Count};
}

INLINE void fill_panel(const float* x, float peak, int offset, CoarsePanel& panel) {
  panel.scale = round_to_bytes<kPanel>(x, peak, panel.codes);
  for (int run = 0; run < 8; ++run) {
    const CodeSums a = sum_codes<16>(panel.codes + 32 * run), b = sum_codes<16>(panel.codes + 32 * run + 16);
    panel.starts[2 * run] = a.start(offset), panel.starts[2 * run + 1] = b.start(offset);
    panel.sums[(run & 4) | (run >> 1 & 1) | (run << 1 & 2)] = a.first + a.last + b.first + b.last;
  }
}

INLINE void fill_block(const float* x, int block, FinePanel& panel) {
  panel.scales[block] = round_to_bytes<32>(x, largest_magnitude<32>(x), panel.codes + 32 * block);
  const CodeSums sums = sum_codes<32>(panel.codes + 32 * block);
  panel.sums[block] = panel.scales[block] * (sums.first + sums.last);
  panel.starts[0][block] = sums.start(8);
  panel.starts[1][block] = sums.start(16);
  panel.starts[2][block] = sums.start(kSignedOffset);
}

void quantize_token(const float* row, int64_t token, const Activations& into) {
  CoarsePanel *usual = into.coarse[0].panels, *for_large_levels = into.coarse[1].panels;
  for (int64_t column = 0; column < into.columns; column += kPanel, token += into.tokens) {
    const float* x = row + column;
    if (usual) fill_panel(x, largest_magnitude<kPanel>(x), kCoarseOffset, usual[token]);
    if (for_large_levels) fill_panel(x, peak_for_large_levels(x), kLargeOffset, for_large_levels[token]);
    for (int block = 0; into.fine && block < lesser<int64_t>(kPanel, into.columns - column) / 32; ++block)
      fill_block(x + 32 * block, block, into.fine[token]);
  }
}
