// The boundary between the code that plans and checks a call and the vector code, which is built once per
// instruction set. Functions in shared headers are static, so the linker never mixes those builds.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tuning.h"

#define JAXINFER_EXPORT extern "C" __attribute__((visibility("default")))

namespace jaxinfer {

constexpr int kInterfaceVersion = 7;
constexpr int kPanel = 256;       // activations are handled this many at a time
constexpr int kBlockTokens = 64;  // their activations stay in cache while the tiles pass
constexpr int kCrossedTokens = 2 * kBlockTokens, kCrossedGroup = 8;  // see vector/token_tile.h
constexpr int kPageTokens = 64;
constexpr int kSinkTokens = 4;
constexpr int kMaxHeadDim = 512;
constexpr int kSplitPages = 16;  // a context is summed in runs of this many pages, whoever computes them
constexpr int kBlockQueries = 48;
constexpr int kMaxTaps = 8;
constexpr int kConvChannels = 512;   // a thread filters this many at a time
constexpr float kLengthEps = 1e-6f;  // added to the squared length of a delta rule's query or key

// One token's activations in 8 bits. `starts` holds what a dot product begins from to cancel a format's offset.
struct alignas(32) CoarsePanel {  // one scale, for blocks of 256
  int8_t codes[kPanel];
  int32_t starts[16];  // of each 16 codes
  int16_t sums[8];     // of each 32 codes, in the order 0 2 1 3 4 6 5 7
  float scale;
};

struct alignas(32) FinePanel {  // a scale for every 32
  int8_t codes[kPanel];
  float scales[8];
  float sums[8];         // of the values that the codes stand for
  int32_t starts[3][8];  // for offsets of 8 and 16, and for signed bytes
};

struct CoarseForm {
  CoarsePanel* panels;  // [panels, tokens]
  void* crossed;        // the same again, for as many whole blocks of tokens as there are
};

// The input of a linear call in each form that its weights need. The others are null.
struct Activations {
  float* floats;         // [tokens, columns]
  CoarseForm coarse[2];  // the second is for formats with large levels
  FinePanel* fine;       // [panels, tokens]
  int64_t tokens, columns;
};

struct Matrix {
  const uint8_t* tiles;
  int64_t tile_stride;
  int format;
  const float* bias;    // or null
  const float* update;  // or null: what adapters add to the product, for the rows that `Projection` names
};

constexpr int kRankBlock = 4;  // divides every adapter's rank

// Some rows and columns of one of an adapter's two factors, whose rows count the rank.
struct Factor {
  const uint8_t* values;
  int64_t rows, columns, stride;  // the stride counts values
  bool is_bfloat16;               // or else float32
};

enum class Gate : int32_t { kNone, kSilu, kGelu, kClamped };  // as in formulas.py

// out = matrix * x, times activation(gate * x) if `gate.tiles` is set, plus `residual` if that is set.
struct Projection {
  Matrix matrix, gate;
  const float* residual;
  float* out;
  int64_t rows;
  Gate activation;
  int64_t first_updated_row, updated_rows;  // each matrix's `update` is [tokens, updated_rows]
};

// One KV head of one page, as `cache/pool.py` describes it. The ranges are null for f16.
struct Page {
  uint8_t *keys, *values;
  uint16_t *key_ranges, *value_ranges;
};

struct CacheShape {
  int dim, key_bits, value_bits;
};

// The page that lies this many heads further on in the same arrays.
static inline Page page_after(Page page, CacheShape shape, int64_t heads) {
  page.keys += heads * (shape.dim * kPageTokens / 8 * shape.key_bits);
  page.values += heads * (shape.dim * kPageTokens / 8 * shape.value_bits);
  if (page.key_ranges) page.key_ranges += heads * 2 * shape.dim, page.value_ranges += heads * 2 * kPageTokens;
  return page;
}

// RoPE's, each [tokens, pairs]. Channels past the pairs are padding. With no pairs, heads stay as they are.
struct Angles {
  const float *cos, *sin;
  int pairs;
};

static inline Angles angles_after(Angles angles, int64_t tokens) {
  return {angles.cos + tokens * angles.pairs, angles.sin + tokens * angles.pairs, angles.pairs};
}

// Up to kBlockQueries queries that share a KV head and a page. They run over (token, head in the group).
struct QueryBlock {
  CacheShape shape;
  int group, first, count;  // query i is head (first + i) % group of token (first + i) / group
  int position;             // of token 0
  int window;               // 0: none
  float scale;
  int64_t token_stride;  // heads per token
  const float* q;        // at token 0 and the group's first head, like `out` and `log_totals`
  float *out, *log_totals;
  Angles angles;         // at token 0
  Page pool;             // this head's part of the pool's page 0
  int64_t page_stride;   // heads from one page of the pool to the next
  const int32_t* table;  // negative: held elsewhere
  int first_page, own_page;
  const uint8_t* sinks;  // or null
  Page own;              // f16; null keys for none
};

static inline int split_count(const QueryBlock& block) {
  return block.first_page < block.own_page ? (block.own_page - 1) / kSplitPages - block.first_page / kSplitPages + 1
                                           : 0;
}

constexpr int kSoftmaxExtra = 48;  // floats in a query's softmax state beyond its `dim` weighted values

// A ragged batch whose sequences each have a row of state.
struct RowBatch {
  int sequences;
  const int32_t *starts, *past, *tails;
  float* rows;     // at this call's slot, in row 0
  int64_t stride;  // from one row to the next
};

static inline float* row_of(const RowBatch& batch, int sequence) {
  return batch.rows + batch.tails[sequence] * batch.stride;
}

// The arrays of these two are as in `ops/recurrent.py`, and the weights are one layer's.
struct ConvCall {
  RowBatch batch;
  int64_t channels;
  int tap_count;
  bool silu;
  const float *x, *taps;
  float* out;
};

struct DeltaCall {
  RowBatch batch;
  int key_heads, heads, dim;
  const float *qkv, *gate, *beta, *alpha;
  const float *decay, *dt_bias, *norm_weight;
  float eps;
  float* out;
};

struct Kernels {
  const char* name;
  void (*rms_norm)(const float* x, const float* weight, float eps, int64_t size, float* out);
  void (*rope)(const float* x, const float* cos, const float* sin, int64_t heads, int64_t dim, float* out);
  void (*quantize_token)(const float* x, int64_t token, const Activations& into);
  // Copies kCrossedGroup tokens from `panels` to `crossed`. Null where that form does not pay.
  void (*cross_tokens)(const Activations&, const CoarseForm&, int64_t first_token);
  void (*project)(const Projection&, const Activations&, int64_t first_tile, int64_t end_tile);
  // out[t][r] = x[t] . a[r], for a multiple of kRankBlock rows. Rows of `out` have `rank` values.
  void (*to_low_rank)(const Factor& a, const float* x, int64_t tokens, float* out, int64_t rank);
  // out[t] = sum over r of low[t][r] b[r].
  void (*from_low_rank)(const Factor& b, const float* low, int64_t tokens, float* out);
  void (*write_token)(const float* key, const float* value, Angles, int dim, int row, const Page& exact);
  void (*pack_page)(const Page& exact, CacheShape, bool is_first, const Page& packed);
  // Writes the block's softmax states over one split of the pages before its own.
  void (*attend_split)(const QueryBlock&, int split, float* states);
  // Writes the block's results. `splits` holds the states of all its splits in order, or is null to compute them here.
  void (*attend)(const QueryBlock&, const float* splits);
  void (*sigmoid_gate)(const float* x, const float* gate, int64_t size, float* out);
  void (*gelu_gate)(const float* x, const float* gate, int64_t size, float* out);
  void (*soft_cap)(const float* x, float cap, int64_t size, float* out);
  void (*convolve)(const ConvCall&, int64_t first_channel);
  // `next_state` is the head that this thread takes next, or null.
  void (*delta_head)(const DeltaCall&, int sequence, int head, const float* next_state);
  // Roughly `steps` of the multiply-adds that the matmul is built on; returns how many it did.
  int64_t (*multiply_adds)(int64_t steps);
  void (*read_through)(const uint8_t* data, int64_t bytes, Tuning);
};

const Kernels& kernels();

// At least this many bytes, 64-byte aligned, that are the calling thread's until it asks again.
void* thread_scratch(int64_t bytes);

}  // namespace jaxinfer
