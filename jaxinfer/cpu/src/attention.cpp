#include "attention.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "threads.h"

namespace jaxinfer {
namespace {

// The new tokens of one sequence that fall in one page.
struct Run {
  int sequence, token, position, count;
  bool first, last;  // of its sequence in this call
  Page exact;        // the f16 page that takes its rows, at KV head 0

  int page() const { return position / kPageTokens; }
  bool fills_page() const { return (position + count) % kPageTokens == 0; }
};

class Attention {
 public:
  Attention(const AttentionCall& call, int threads)
      : call_(call), quantized_(call.shape.key_bits < 16), exact_shape_{call.shape.dim, 16, 16}, team_(threads) {}

  void run() {
    find_runs();
    find_blocks();
    // With few blocks, as in decode, a long context is shared out split by split. The bits are the same either way.
    const bool share_splits = blocks_.size() < 16u * team_.threads() && splits_.size() > blocks_.size() &&
                              split_floats_ * sizeof(float) <= kMostSplitBytes;
    const int64_t split_bytes = share_splits * split_floats_ * sizeof(float);
    const int64_t staged = std::count_if(runs_.begin(), runs_.end(), [&](const Run& run) { return is_staged(run); });
    uint8_t* scratch = team_.scratch(split_bytes + staged * 2 * plane_bytes());
    float* states = reinterpret_cast<float*>(scratch);
    if (call_.k) place_runs(scratch + split_bytes);
    if (call_.k && !std::all_of(runs_.begin(), runs_.end(), [&](const Run& run) { return is_stored_late(run); }))
      team_.for_each(runs_.size() * call_.kv_heads, 4, [&](int64_t i) {
        if (const Run& run = runs_[i / call_.kv_heads]; !is_stored_late(run)) store(run, i % call_.kv_heads);
      });
    if (share_splits)
      team_.for_each(splits_.size(), 4, [&](int64_t i) {
        vector_.attend_split(query_block(blocks_[splits_[i].block]), splits_[i].index, states + splits_[i].offset);
      });
    team_.for_each(blocks_.size(), 4, [&](int64_t i) {
      if (const Run& run = runs_[blocks_[i].run]; is_stored_late(run)) store(run, blocks_[i].head);
      vector_.attend(query_block(blocks_[i]), share_splits ? states + blocks_[i].offset : nullptr);
    });
    for (const Run& run : runs_)
      if (is_staged(run) && run.last) {
        std::memcpy(tail(run).keys, run.exact.keys, plane_bytes());
        std::memcpy(tail(run).values, run.exact.values, plane_bytes());
      }
  }

 private:
  static constexpr size_t kMostSplitBytes = 64 << 20;

  struct Block {
    int run, head, first;
    int64_t offset;  // of its splits' states
  };

  struct Split {
    int block, index;
    int64_t offset;
  };

  int group() const { return call_.heads / call_.kv_heads; }
  int64_t plane_bytes() const { return int64_t{2} * call_.kv_heads * call_.shape.dim * kPageTokens; }
  const int32_t* table(const Run& run) const {
    return call_.tables + int64_t{run.sequence} * call_.table_pages + quantized_;
  }
  Page pool_page(int32_t id, int head) const {
    return page_after(call_.pool, call_.shape, id * call_.page_stride + head);
  }
  Page tail(const Run& run) const {
    return page_after(call_.tails, exact_shape_, call_.tail_ids[run.sequence] * call_.page_stride);
  }

  // A sequence has one tail, so the further pages that it touches in this call are built in scratch memory.
  bool is_staged(const Run& run) const { return call_.k && quantized_ && !run.first; }

  // Only one block reads the page of such a token. It stores the token itself, so the page comes from memory once.
  bool is_stored_late(const Run& run) const {
    return call_.k && run.count == 1 && run.first && !run.fills_page() && group() <= kBlockQueries;
  }

  void find_runs() {
    for (int s = 0; s < call_.sequences; ++s)
      for (int token = call_.starts[s], end = call_.starts[s + 1]; token < end; token += runs_.back().count) {
        const int position = call_.past[s] + (token - call_.starts[s]);
        const int count = std::min(end - token, kPageTokens - position % kPageTokens);
        runs_.push_back({s, token, position, count, token == call_.starts[s], token + count == end, {}});
      }
  }

  // Blocks of one head follow each other, so that its pages stay in cache.
  void find_blocks() {
    for (int head = 0; head < call_.kv_heads; ++head)
      for (int r = 0; r < int(runs_.size()); ++r)
        for (int first = 0; first < runs_[r].count * group(); first += kBlockQueries) {
          blocks_.push_back({r, head, first, split_floats_});
          if (blocks_.size() >= 16u * team_.threads()) continue;
          const QueryBlock block = query_block(blocks_.back());
          for (int i = 0; i < split_count(block); ++i, split_floats_ += block.count * (block.shape.dim + kSoftmaxExtra))
            splits_.push_back({int(blocks_.size()) - 1, block.first_page / kSplitPages + i, split_floats_});
        }
  }

  void place_runs(uint8_t* staging) {
    for (Run& run : runs_) {
      if (is_staged(run))
        run.exact = {staging, staging + plane_bytes(), nullptr, nullptr}, staging += 2 * plane_bytes();
      else
        run.exact = quantized_ ? tail(run) : pool_page(table(run)[run.page()], 0);
    }
  }

  void store(const Run& run, int head) const {
    const int dim = call_.shape.dim;
    const Page exact = page_after(run.exact, exact_shape_, head);
    for (int d = 0; d < dim; ++d)  // a key touches a line in each channel, and stores would wait for them in turn
      __builtin_prefetch(exact.keys + 2 * (d * kPageTokens + run.position % kPageTokens), 1);
    for (int i = 0; i < run.count; ++i) {
      const int64_t at = (int64_t{run.token + i} * call_.kv_heads + head) * dim;
      vector_.write_token(call_.k + at, call_.v + at, angles_after(call_.angles, run.token + i), dim,
                          (run.position + i) % kPageTokens, exact);
    }
    if (!quantized_ || !run.fills_page()) return;
    if (const int32_t id = table(run)[run.page()]; id >= 0)
      vector_.pack_page(exact, call_.shape, run.page() == 0, pool_page(id, head));
    if (run.page() > 0 || table(run)[-1] < 0) return;
    uint8_t* sinks = pool_page(table(run)[-1], head).keys;
    for (int t = 0; t < kSinkTokens; ++t)
      for (int d = 0; d < dim; ++d) std::memcpy(sinks + 2 * (t * dim + d), exact.keys + 2 * (d * kPageTokens + t), 2);
    std::memcpy(sinks + 2 * kSinkTokens * dim, exact.values, 2 * kSinkTokens * dim);
  }

  QueryBlock query_block(const Block& at) const {
    const Run& run = runs_[at.run];
    const int64_t head = int64_t{run.token} * call_.heads + at.head * group();
    QueryBlock block{};
    block.shape = call_.shape, block.window = call_.window, block.scale = call_.scale;
    block.group = group(), block.first = at.first,
    block.count = std::min(kBlockQueries, run.count * group() - at.first);
    block.position = run.position, block.token_stride = call_.heads;
    block.q = call_.q + head * call_.shape.dim, block.out = call_.out + head * call_.shape.dim;
    block.log_totals = call_.log_totals + head, block.angles = angles_after(call_.angles, run.token);
    block.pool = pool_page(0, at.head), block.page_stride = call_.page_stride, block.table = table(run);
    block.own_page = run.page();
    // From the run's page, not from this block's tokens, so that every query in a page takes the same steps.
    block.first_page = call_.window ? std::max(0, run.page() * kPageTokens - (call_.window - 1)) / kPageTokens : 0;
    if (quantized_ && block.first_page == 0 && block.table[-1] >= 0)
      block.sinks = pool_page(block.table[-1], at.head).keys;
    if (run.exact.keys) block.own = page_after(run.exact, exact_shape_, at.head);
    return block;
  }

  const AttentionCall& call_;
  const Kernels& vector_ = kernels();
  const bool quantized_;
  const CacheShape exact_shape_;
  Team team_;
  std::vector<Run> runs_;
  std::vector<Block> blocks_;
  std::vector<Split> splits_;
  int64_t split_floats_ = 0;
};

}  // namespace

void run_attention(const AttentionCall& call, int threads) { Attention(call, threads).run(); }

}  // namespace jaxinfer
