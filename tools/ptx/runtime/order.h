// Which accesses to global memory happen before which, by barriers and by atomics that release and acquire.
//
// Blocks run one after the other, and a block's warps take turns between barriers. A `Moment` numbers one warp's
// stretch of work, so an earlier access has a smaller or equal one. Vector clocks say which of those a warp may rely on.
#pragma once

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "../instructions/step.h"

namespace ptx {

using Moment = u32;
constexpr Moment kNever = 0;
constexpr u32 kMostWarps = 32;  // in a block

// For each warp of the launch, its last moment that is known to be over.
using Clock = std::unordered_map<u32, Moment>;

inline void merge(Clock& into, const Clock& from) {
  for (auto [warp, moment] : from) into[warp] = std::max(into[warp], moment);
}

class Order {
 public:
  Moment now() const { return warp_at_.size() - 1; }
  u32 block_at(Moment moment) const { return warp_at_[moment] / kMostWarps; }
  u32 warp_at(Moment moment) const { return warp_at_[moment] % kMostWarps; }
  bool in_this_block(Moment moment) const { return moment >= block_start_; }

  void start_block(u32 block, u32 warps) {
    block_ = block;
    block_start_ = now() + 1;
    last_barrier_ = now();
    known_to_block_.clear();
    views_.assign(warps, {});
  }

  void switch_to(u32 warp) {
    warp_ = warp;
    warp_at_.push_back(block_ * kMostWarps + warp);
  }

  void pass_barrier() {
    last_barrier_ = now();
    for (View& view : views_) {
      merge(known_to_block_, view.acquired);
      view.acquired.clear();
    }
  }

  // Whether what happened at `moment` is certain to precede what the running warp does now.
  bool precedes(Moment moment) const {
    if (moment == kNever) return true;
    if (in_this_block(moment) && (moment <= last_barrier_ || warp_at(moment) == warp_)) return true;
    return covers(known_to_block_, moment) || covers(views_[warp_].acquired, moment);
  }

  // A fence acquires for the atomics before it, and releases for those after it.
  void fence() {
    View& view = views_[warp_];
    merge(view.acquired, view.observed);
    view.fenced = release();
  }

  void synchronize(u64 address, Atomic kind, Ordering ordering) {
    View& view = views_[warp_];
    Clock& published = published_[address];
    if (kind == Atomic::store) published.clear();
    else merge(ordering.acquires ? view.acquired : view.observed, published);
    if (kind != Atomic::load) merge(published, ordering.releases ? release() : view.fenced);
  }

 private:
  struct View {
    Clock acquired;  // since the last barrier
    Clock observed;  // by relaxed atomics
    Clock fenced;    // what the last fence released
  };

  bool covers(const Clock& clock, Moment moment) const {
    auto found = clock.find(warp_at_[moment]);
    return found != clock.end() && found->second >= moment;
  }

  // All that precedes the running warp. Of the block's other warps, that is only what they did before a barrier.
  Clock release() {
    Clock past = known_to_block_;
    merge(past, views_[warp_].acquired);
    for (u32 warp = 0; warp < views_.size(); ++warp) {
      Moment& known = past[block_ * kMostWarps + warp];
      known = std::max(known, warp == warp_ ? now() : last_barrier_);
    }
    switch_to(warp_);
    return past;
  }

  std::vector<u32> warp_at_ = {0};  // by moment
  u32 block_ = 0, warp_ = 0;
  Moment block_start_ = 1, last_barrier_ = kNever;
  Clock known_to_block_;
  std::vector<View> views_;
  std::unordered_map<u64, Clock> published_;  // by the address of an atomic
};

}  // namespace ptx
