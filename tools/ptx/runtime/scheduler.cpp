// Runs a grid: block after block, and within a block each warp in turn as far as the next barrier.
#include <sstream>

#include "machine.h"

namespace ptx {
namespace {

constexpr u64 kMostJumpsBack = 1 << 22;  // in one block

class Scheduler {
 public:
  Scheduler(const Kernel& kernel, std::vector<Array> arrays)
      : kernel_(kernel), launch_(std::move(arrays), kernel.shared_bytes) {
    const s32* size = kernel.threads;
    thread_count_ = size[0] * size[1] * size[2];
    for (u32 index = 0; index * kLanes < thread_count_; ++index) {
      Warp& warp = warps_.emplace_back(Warp{launch_, index, std::vector<Register>(kernel.register_count)});
      for (s32 i = 0; i < kernel.constant_count; ++i) broadcast(warp, kFirstConstant + i, kernel.constants[i]);
      for (int lane = 0; lane < kLanes; ++lane) {
        auto position = coordinates(index * kLanes + lane, size);
        for (int axis = 0; axis < 3; ++axis) warp.registers[kThreadX + axis].lane[lane] = position[axis];
        warp.registers[kLane].lane[lane] = lane;
      }
    }
  }

  void run_block(u32 block) {
    start_block(block);
    for (bool is_waiting = true; is_waiting;) {
      is_waiting = false;
      for (Warp& warp : warps_) {
        launch_.order.switch_to(warp.index);
        try {
          is_waiting |= run_to_barrier(warp);
        } catch (const Fault& cause) {
          throw Fault{cause.message + whereabouts(block, warp)};
        }
      }
      launch_.order.pass_barrier();
      launch_.shared.pass_barrier();
    }
  }

 private:
  static std::array<u32, 3> coordinates(u32 number, const s32* size) {
    return {number % size[0], number / size[0] % size[1], number / size[0] / size[1]};
  }

  static void broadcast(Warp& warp, int number, u32 value) { std::fill_n(warp.registers[number].lane, kLanes, value); }

  void start_block(u32 block) {
    jumps_back_ = 0;
    launch_.order.start_block(block, warps_.size());
    launch_.shared.start_block();
    auto position = coordinates(block, kernel_.grid);
    for (Warp& warp : warps_) {
      for (int axis = 0; axis < 3; ++axis) broadcast(warp, kBlockX + axis, position[axis]);
      u32 lanes = std::min<u32>(kLanes, thread_count_ - warp.index * kLanes);
      warp.paths = {{0, kAllLanes >> (kLanes - lanes)}};
      for (const Warp::Copy& copy : warp.copies)
        for_each_lane(copy.lanes, [&](int lane) { launch_.shared.abandon_copy(copy.addresses[lane], copy.width); });
      warp.copies.clear();
      warp.local.assign(kLanes * kernel_.local_bytes, std::nullopt);
    }
  }

  bool needs_whole_warp(s32 at) const {
    return kernel_.code[at].flow == Flow::converge || kernel_.code[at].flow == Flow::barrier;
  }

  static void add_path(Warp& warp, s32 at, Mask lanes) {
    if (!lanes) return;
    auto place = std::find_if(warp.paths.begin(), warp.paths.end(), [&](auto path) { return path.at >= at; });
    if (place != warp.paths.end() && place->at == at) place->lanes |= lanes;
    else warp.paths.insert(place, {at, lanes});
  }

  // Lanes that have branched apart run lowest address first, and so meet again. Returns false if the warp has ended.
  bool run_to_barrier(Warp& warp) {
    while (!warp.paths.empty()) {
      auto next = warp.paths.begin();
      if (warp.paths.size() > 1) {
        next = std::find_if(next, warp.paths.end(), [&](auto path) { return !needs_whole_warp(path.at); });
        if (next == warp.paths.end()) fault("divergence: lanes wait for each other at different instructions");
      }
      Warp::Path path = *next;
      warp.paths.erase(next);
      if (follow(warp, path)) return true;
    }
    return false;
  }

  // Runs until the lanes branch or may meet others. Returns whether they have arrived at a barrier.
  bool follow(Warp& warp, Warp::Path path) {
    const bool is_divided = !warp.paths.empty();
    Register* registers = warp.registers.data();
    for (at_ = path.at;; ++at_) {
      const Instruction& instruction = kernel_.code[at_];
      Mask active = path.lanes;
      if (instruction.guard >= 0)
        active &= true_lanes(registers[instruction.guard]) ^ (instruction.guard_is_negated ? kAllLanes : 0);
      if (instruction.flow == Flow::branch || instruction.flow == Flow::exit) {
        if (instruction.flow == Flow::branch) jump(warp, instruction.target, active);
        add_path(warp, at_ + 1, path.lanes & ~active);
        return false;
      }
      bool is_barrier = instruction.flow == Flow::barrier && active;
      if (is_barrier && active != path.lanes) fault("divergence: only lanes %08x arrive at a barrier", active);
      if (active) instruction.execute({warp, registers, kernel_.operands + instruction.first_operand, active});
      if (is_barrier || is_divided) {
        add_path(warp, at_ + 1, path.lanes);
        return is_barrier;
      }
    }
  }

  void jump(Warp& warp, s32 target, Mask lanes) {
    if (target <= at_ && ++jumps_back_ > kMostJumpsBack)
      fault("endless loop: a block may not wait for another, nor loop more than %lu times", kMostJumpsBack);
    add_path(warp, target, lanes);
  }

  std::string whereabouts(u32 block, const Warp& warp) const {
    std::istringstream source(kernel_.source);
    std::string text;
    s32 line = kernel_.code[at_].line;
    for (s32 i = 0; i < line; ++i) std::getline(source, text);
    auto [x, y, z] = coordinates(block, kernel_.grid);
    std::ostringstream out;
    out << "\n  in warp " << warp.index << " of block " << block << " (" << x << ", " << y << ", " << z << ") of "
        << kernel_.name << ", line " << line << ":\n" << text;
    return out.str();
  }

  const Kernel& kernel_;
  Launch launch_;
  std::vector<Warp> warps_;
  u32 thread_count_;
  s32 at_ = 0;
  u64 jumps_back_ = 0;
};

}  // namespace

void run(const Kernel& kernel, std::vector<Array> arrays, bool backwards) {
  Scheduler scheduler(kernel, std::move(arrays));
  u32 blocks = kernel.grid[0] * kernel.grid[1] * kernel.grid[2];
  for (u32 i = 0; i < blocks; ++i) scheduler.run_block(backwards ? blocks - 1 - i : i);
}

}  // namespace ptx
