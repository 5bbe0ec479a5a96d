// A kernel as program.py hands it over, and the state of one launch of it.
#pragma once

#include <deque>
#include <optional>
#include <string>

#include "global_memory.h"
#include "shared_memory.h"

namespace ptx {

// program.py has the same layouts and numbers.

enum class Flow : s32 { next, converge, branch, barrier, exit };

struct Instruction {
  void (*execute)(const Step&);
  Flow flow;
  s32 guard;  // the register of its predicate, or -1
  s32 guard_is_negated;
  s32 target;         // of a branch
  s32 first_operand;  // in `Kernel::operands`
  s32 line;
};

// The first registers. Constants follow them.
enum SpecialRegister { kThreadX, kThreadY, kThreadZ, kBlockX, kBlockY, kBlockZ, kLane, kFirstConstant };

struct Kernel {
  const char* name;
  const char* source;
  const Instruction* code;
  const s32* operands;
  const u32* constants;
  u8* variables;  // the module's initialized data, which counts as one more input
  s32 constant_count, register_count, variable_bytes, shared_bytes, local_bytes;
  s32 grid[3], threads[3];
};

struct Launch {
  Order order;
  GlobalMemory global;
  SharedMemory shared;

  Launch(std::vector<Array> arrays, u64 shared_bytes) : global(std::move(arrays), order), shared(shared_bytes) {}
};

struct Warp {
  struct Path {  // lanes that are at the same instruction
    s32 at;
    Mask lanes;
  };
  struct Copy {  // one `cp.async`
    u32 addresses[kLanes];
    Mask lanes;
    u32 width, group;
  };

  Launch& launch;
  u32 index;
  std::vector<Register> registers;
  std::vector<Path> paths;  // sorted by `at`; empty when all lanes have ended
  std::deque<Copy> copies;
  u32 committed_groups = 0;
  std::vector<std::optional<u8>> local;  // each lane's bytes in turn
};

struct Fault {
  std::string message;
};

// Throws a `Fault`.
void run(const Kernel& kernel, std::vector<Array> arrays, bool backwards);

}  // namespace ptx
