// Online softmax over pages, in base 2. A query takes the same steps whichever block it is in: page by page within a
// split, the splits merged in order, then the sink tokens and its own page. A page that it cannot see changes no bit.
#pragma once

struct Softmax {
  float* weighted;  // [dim], followed by the members below
  int dim;

  float& peak() const { return weighted[dim]; }
  // These two are summed over their lanes only at the end.
  Floats& total() const { return *reinterpret_cast<Floats*>(weighted + dim + 16); }
  Floats& offset() const { return *reinterpret_cast<Floats*>(weighted + dim + 32); }  // owed to every channel

  void clear() const {
    __builtin_memset(weighted, 0, (dim + kSoftmaxExtra) * sizeof(float));
    peak() = -1e30f;
  }

  void raise_peak(float to) const {
    const Floats kept = exp2(all(peak() - to));
    for (int d = 0; d < dim; d += kLanes) store(weighted + d, load<Floats>(weighted + d) * kept);
    total() *= kept, offset() *= kept, peak() = to;
  }

  INLINE void add(int d, Floats x) const { store(weighted + d, load<Floats>(weighted + d) + x); }

  void merge(const Softmax& other) const {
    if (other.peak() > peak()) raise_peak(other.peak());
    const Floats share = exp2(all(other.peak() - peak()));
    for (int d = 0; d < dim; d += kLanes) add(d, load<Floats>(other.weighted + d) * share);
    total() += other.total() * share, offset() += other.offset() * share;
  }

  // Turns a page's scores into weights. Tokens outside `begin` up to `end` get exactly zero.
  INLINE void weigh(float* scores, int begin, int end) const {
    if (begin > 0 || end < kPageTokens)
      for (int t = 0; t < kPageTokens; t += kLanes) {
        const Ints token = lane_numbers() + t;
        store(scores + t, ((token >= begin) & (token < end)) ? load<Floats>(scores + t) : all(-__builtin_inff()));
      }
    Floats highest = load<Floats>(scores), sum = {};
    UNROLLED_FOR (int t = kLanes; t < kPageTokens; t += kLanes) highest = max(highest, load<Floats>(scores + t));
    if (const float top = max_across(highest)[0]; top > peak()) raise_peak(top);
    const Floats shift = all(peak());
    UNROLLED_FOR (int t = 0; t < kPageTokens; t += kLanes) {
      const Floats weights = exp2(load<Floats>(scores + t) - shift);
      store(scores + t, weights), sum += weights;
    }
    total() += sum;
  }
};

// A block's queries, scaled and made contiguous, with a softmax state each.
struct Queries {
  const QueryBlock& block;
  int dim;
  float *q, *states;
  int positions[kBlockQueries];

  Queries(const QueryBlock& b, float* q, float* states) : block(b), dim(b.shape.dim), q(q), states(states) {
    for (int i = 0; i < b.count; ++i) positions[i] = b.position + (b.first + i) / b.group;
  }

  int64_t head(int i) const {
    return (block.first + i) / block.group * block.token_stride + (block.first + i) % block.group;
  }
  Softmax state(int i) const { return {states + i * (dim + kSoftmaxExtra), dim}; }

  void read(bool rotated) const {
    for (int i = 0; i < block.count; ++i) {
      const Angles angles = angles_after(block.angles, positions[i] - block.position);
      const float* source = turned(block.q + head(i) * dim, angles, dim, q + i * dim);
      for (int d = 0; d < dim; d += kLanes) store(q + i * dim + d, load<Floats>(source + d) * (block.scale * kLog2E));
      if (rotated) hadamard(q + i * dim, dim);
    }
  }

  void clear() const {
    for (int i = 0; i < block.count; ++i) state(i).clear();
  }

  // Query i may see tokens `begin` up to `end` of a page, as far as its position and the window allow.
  INLINE void weigh(int i, float* scores, int page, int begin, int end) const {
    const int last = positions[i] - page * kPageTokens;
    state(i).weigh(scores, block.window ? greater(begin, last - (block.window - 1)) : begin, lesser(end, last + 1));
  }

  template <class Visit>
  void for_tiles(Visit visit) const {
    for (int i = 0; i < block.count; i += kTileQueries)
      with_constant<kTileQueries>(lesser(kTileQueries, block.count - i), [&](auto rows) { visit(rows, i); });
  }
};

template <int Rows>
NOINLINE void absorb_exact(const Queries& queries, int first, const Page& page, int index, const Page* next) {
  const int dim = queries.dim,
            tokens = lesser(kPageTokens, queries.positions[first + Rows - 1] - index * kPageTokens + 1);
  alignas(64) float scores[Rows][kPageTokens];
  exact_product<Rows>(queries.q + first * dim, dim, page.keys, kPageTokens, dim, (tokens + 15) & ~15,
                      first ? nullptr : page.values, [&](int r, int t, Floats x) { store(scores[r] + t, x); });
  for (int r = 0; r < Rows; ++r) queries.weigh(first + r, scores[r], index, 0, kPageTokens);
  const Softmax states = queries.state(first);
  exact_product<Rows>(&scores[0][0], kPageTokens, page.values, dim, tokens, dim, next && !first ? next->keys : nullptr,
                      [&](int r, int d, Floats x) { states.add(r * (dim + kSoftmaxExtra) + d, x); });
}

struct PageRanges {
  alignas(64) float keys[2 * kMaxHeadDim], values[2 * kPageTokens];
};

template <int KeyBits, int ValueBits, int Rows>
NOINLINE void absorb_packed(const Queries& queries, int first, const Page& page, const PageRanges& ranges, int index,
                            const Page* next) {
  const int dim = queries.dim;
  if (first) next = nullptr;
  RoundedRows<Rows> rounded;
  alignas(64) float scores[Rows][kPageTokens];
  float bases[Rows];
  for (int r = 0; r < Rows; ++r)
    bases[r] = sum_across(
        rounded.template set<KeyBits>(r, queries.q + (first + r) * dim, ranges.keys, ranges.keys + dim, dim))[0];
  packed_product<KeyBits>(
      rounded, page.keys, dim, kPageTokens, next ? next->keys : nullptr,
      [&](int r, int t, Floats x) { store(scores[r] + t, multiply_add(x, all(rounded.steps[r]), all(bases[r]))); });
  for (int r = 0; r < Rows; ++r) queries.weigh(first + r, scores[r], index, index ? 0 : kSinkTokens, kPageTokens);
  for (int r = 0; r < Rows; ++r)
    queries.state(first + r).offset() +=
        rounded.template set<ValueBits>(r, scores[r], ranges.values, ranges.values + kPageTokens, kPageTokens);
  const Softmax states = queries.state(first);
  packed_product<ValueBits>(
      rounded, page.values, kPageTokens, dim, next ? next->values : nullptr,
      [&](int r, int d, Floats x) { states.add(r * (dim + kSoftmaxExtra) + d, x * rounded.steps[r]); });
}

template <int KeyBits, int ValueBits>
void absorb_packed_page(const Queries& queries, const Page& page, int index, const Page* next) {
  PageRanges ranges;
  for (int i = 0; i < 2 * queries.dim; i += kLanes) store(ranges.keys + i, load_halves(page.key_ranges + i));
  for (int i = 0; i < 2 * kPageTokens; i += kLanes) store(ranges.values + i, load_halves(page.value_ranges + i));
  if (next) {
    for (int i = 0; i < 4 * queries.dim; i += 64) prefetch<64>(next->key_ranges, i);
    prefetch<4 * kPageTokens>(next->value_ranges, 0);
  }
  queries.for_tiles(
      [&](auto rows, int i) { absorb_packed<KeyBits, ValueBits, rows.value>(queries, i, page, ranges, index, next); });
}

void absorb_split(const Queries& queries, int split) {
  const QueryBlock& block = queries.block;
  auto page_at = [&](int index) { return page_after(block.pool, block.shape, block.table[index] * block.page_stride); };
  queries.clear();
  const int end = lesser(block.own_page, (split + 1) * kSplitPages);
  for (int index = greater(block.first_page, split * kSplitPages); index < end; ++index) {
    if (block.table[index] < 0) continue;
    const bool more = index + 1 < block.own_page && block.table[index + 1] >= 0;
    const Page page = page_at(index), following = page_at(index + more), *next = more ? &following : nullptr;
    switch (block.shape.value_bits) {
      case 2:
        absorb_packed_page<4, 2>(queries, page, index, next);
        break;
      case 4:
        absorb_packed_page<4, 4>(queries, page, index, next);
        break;
      case 8:
        absorb_packed_page<8, 8>(queries, page, index, next);
        break;
      default:
        queries.for_tiles([&](auto rows, int i) { absorb_exact<rows.value>(queries, i, page, index, next); });
    }
  }
}

void absorb_sinks(const Queries& queries, int i) {
  const int dim = queries.dim;
  auto halves = [&](int row, int d) { return load_halves(queries.block.sinks + 2 * (row * dim + d)); };
  alignas(64) float scores[kPageTokens] = {};
  for (int t = 0; t < kSinkTokens; ++t) {
    Floats sum = {};
    for (int d = 0; d < dim; d += kLanes) sum = multiply_add(load<Floats>(queries.q + i * dim + d), halves(t, d), sum);
    scores[t] = sum_across(sum)[0];
  }
  queries.weigh(i, scores, 0, 0, kSinkTokens);
  for (int t = 0; t < kSinkTokens; ++t)
    for (int d = 0; d < dim; d += kLanes) queries.state(i).add(d, halves(kSinkTokens + t, d) * scores[t]);
}

void attend_split(const QueryBlock& block, int split, float* states) {
  const Queries queries(block, static_cast<float*>(thread_scratch(block.count * block.shape.dim * sizeof(float))),
                        states);
  queries.read(block.shape.key_bits < 16);
  absorb_split(queries, split);
}

void attend(const QueryBlock& block, const float* splits) {
  const int dim = block.shape.dim, size = block.count * (dim + kSoftmaxExtra);
  float* scratch = static_cast<float*>(thread_scratch(3 * size * sizeof(float)));
  const Queries queries(block, scratch, scratch + size);
  Queries part(block, scratch, scratch + 2 * size);
  const bool rotated = block.shape.key_bits < 16 && block.first_page < block.own_page;
  queries.clear();
  queries.read(rotated && !splits);
  const int first_split = block.first_page / kSplitPages;
  for (int i = 0; i < split_count(block); ++i) {
    if (splits)
      part.states = const_cast<float*>(splits) + int64_t{i} * size;
    else
      absorb_split(part, first_split + i);
    for (int query = 0; query < block.count; ++query) queries.state(query).merge(part.state(query));
  }
  if (rotated && !splits) queries.read(false);
  for (int i = 0; rotated && i < block.count; ++i) {
    const Softmax state = queries.state(i);
    const Floats offset = sum_across(state.offset());
    for (int d = 0; d < dim; d += kLanes) state.add(d, offset);
    hadamard(state.weighted, dim);
    if (block.sinks) absorb_sinks(queries, i);
  }
  if (block.own.keys)
    queries.for_tiles(
        [&](auto rows, int i) { absorb_exact<rows.value>(queries, i, block.own, block.own_page, nullptr); });
  for (int i = 0; i < block.count; ++i) {
    const Softmax state = queries.state(i);
    const float total = sum_across(state.total())[0], inverse = total == 0 ? 0 : 1 / total;
    float* out = block.out + queries.head(i) * dim;
    for (int d = 0; d < dim; d += kLanes) store(out + d, load<Floats>(state.weighted + d) * inverse);
    block.log_totals[queries.head(i)] = state.peak() / kLog2E + __builtin_logf(total);
  }
}
