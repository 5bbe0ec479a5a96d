// Hopper's `wgmma`. Each of four warps computes 16 of the 64 rows, so here it is a row of `mma`s, which end at once.
#pragma once

#include "memory.h"

namespace ptx {

// An operand in shared memory, as a descriptor gives it. It consists of 8 x 16-byte pieces, two along the sum.
class SharedMatrix {
 public:
  SharedMatrix(const Register* descriptor, bool is_transposed) : is_transposed_(is_transposed) {
    u64 bits = join(descriptor[0].lane[0], descriptor[1].lane[0]);
    if (extract_field(bits, 49, 3)) fault("unknown instruction: a matrix descriptor with a base offset");
    start_ = 16 * extract_field(bits, 0, 14);
    leading_ = 16 * extract_field(bits, 16, 14);
    stride_ = 16 * extract_field(bits, 32, 14);
    constexpr u32 kPiecesBySwizzle[] = {1, 8, 4, 2};
    pieces_ = kPiecesBySwizzle[bits >> 62];
  }

  // The registers that `mma` takes for `bands` groups of 8 rows, from group `first` on.
  void read(Warp& warp, u32 first, u32 bands, Register* fragments) const {
    u64 rows[kLanes];
    for (u32 i = 0; i < 16 * bands; ++i) rows[i] = address(first + i / 8 % bands, i / 8 / bands, i % 8);
    read_memory(warp, Space::shared, rows, kAllLanes >> (kLanes - 16 * bands), 16, fragments);
    for (u32 i = 0; is_transposed_ && i < 2 * bands; ++i) fragments[i] = transposed(fragments[i]);
  }

 private:
  u32 address(u32 band, u32 slice, u32 row) const {
    u32 at = start_ + row * 16 * pieces_;
    if (pieces_ == 1) return at + band * stride_ + slice * leading_;
    if (is_transposed_) at += band % pieces_ * 16 + band / pieces_ * leading_ + slice * stride_;
    else at += band * stride_ + slice * 16;
    return at ^ (at >> 7) % pieces_ << 4;
  }

  bool is_transposed_;
  u32 start_, leading_, stride_;
  u32 pieces_;  // side by side in a swizzled row
};

// Operands: the sums, the thread's number, whether to add to the sums, B's descriptor, and A's or its four registers.
template <int kColumns, int kDepth, class D, class A, class B, bool kSharedA, bool kTransposedA, bool kTransposedB>
void multiply_in_warp_group(const Step& step) {
  constexpr int kPerTile = 128 / D::kValues, kSums = kColumns / 8 * kPerTile;
  require_whole_warp(step);
  Register tile[kPerTile + 6], *a = tile + kPerTile, *b = a + 4;  // the sums, A and B of one `mma`
  s32 operands[2 * kPerTile + 6];
  for (int i = 0; i < 2 * kPerTile + 6; ++i) operands[i] = i % (kPerTile + 6);

  u32 warp = step[kSums]->lane[0] / kLanes % 4;
  bool adds = step[kSums + 1]->lane[0] & 1;
  if constexpr (kSharedA) SharedMatrix(step[kSums + 3], kTransposedA).read(step.warp, 2 * warp, 2, a);
  else for (int i = 0; i < 4; ++i) a[i] = *step[kSums + 3 + i];
  SharedMatrix columns(step[kSums + 2], kTransposedB);
  for (int band = 0; band < kColumns / 8; ++band) {
    columns.read(step.warp, band, 1, b);
    for (int i = 0; i < kPerTile; ++i) tile[i] = adds ? *step[band * kPerTile + i] : Register{};
    multiply_matrices<16, kDepth, D, A, B, D, false>({step.warp, tile, operands, kAllLanes});
    for (int i = 0; i < kPerTile; ++i) *step[band * kPerTile + i] = tile[i];
  }
}

}  // namespace ptx
