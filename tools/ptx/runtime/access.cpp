// Sends each lane's access to the memory that it belongs to.
#include <cstdarg>
#include <cstdio>

#include "machine.h"

namespace ptx {
namespace {

// Makes the width a constant, so that the checks of an access become a few vector instructions.
template <class Visit>
auto with_width(int width, Visit visit) {
  switch (width) {
    case 1: return visit.template operator()<1>();
    case 2: return visit.template operator()<2>();
    case 4: return visit.template operator()<4>();
    case 8: return visit.template operator()<8>();
    case 16: return visit.template operator()<16>();
    case 32: return visit.template operator()<32>();
  }
  fault("unknown instruction: an access of %d bytes", width);
}

std::pair<Space, u64> resolve(Space space, u64 address) {
  if (space != Space::generic) return {space, address};
  if (address >> 32 == kSharedWindow >> 32) return {Space::shared, u32(address)};
  if (address >> 32 == kLocalWindow >> 32) return {Space::local, u32(address)};
  return {Space::global, address};
}

std::optional<u8>* local_bytes(Warp& warp, int lane, u64 address, int width) {
  u64 size = warp.local.size() / kLanes;
  if (address + width > size) fault("out of bounds: %d bytes at %lu of local memory", width, address);
  if (address % width) fault("misaligned: %d bytes at %lu of local memory", width, address);
  return &warp.local[lane * size + address];
}

void read_local(Warp& warp, int lane, u64 address, int width, u8* data) {
  const std::optional<u8>* bytes = local_bytes(warp, lane, address, width);
  for (int i = 0; i < width; ++i) {
    if (!bytes[i]) fault("read of unwritten memory: local byte %lu", address + i);
    data[i] = *bytes[i];
  }
}

}  // namespace

void fault(const char* format, ...) {
  char message[256];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  throw Fault{message};
}

void read_memory(Warp& warp, Space named, const u64* addresses, Mask lanes, int width, void* data) {
  with_width(width, [&]<int kWidth>() {
    for_each_lane(lanes, [&](int lane) {
      auto [space, address] = resolve(named, addresses[lane]);
      u8* to = static_cast<u8*>(data) + lane * kWidth;
      if (space == Space::shared) warp.launch.shared.read<kWidth>(warp.index, address, to);
      else if (space == Space::local) read_local(warp, lane, address, kWidth, to);
      else warp.launch.global.read<kWidth>(address, to, space == Space::global);
    });
  });
}

void write_memory(Warp& warp, Space named, const u64* addresses, Mask lanes, int width, const void* data) {
  Launch& launch = warp.launch;
  with_width(width, [&]<int kWidth>() {
    auto value = [&](int lane) { return static_cast<const u8*>(data) + lane * kWidth; };
    for_each_lane(lanes, [&](int lane) {
      auto [space, address] = resolve(named, addresses[lane]);
      if (space == Space::shared) launch.shared.write<kWidth>(warp.index, address, value(lane), false);
      else if (space == Space::global) launch.global.write(address, kWidth, value(lane));
      else std::copy_n(value(lane), kWidth, local_bytes(warp, lane, address, kWidth));
    });
    for_each_lane(lanes, [&](int lane) {
      auto [space, address] = resolve(named, addresses[lane]);
      if (space == Space::local) return;
      const u8* kept =
          space == Space::shared ? launch.shared.peek(address, kWidth) : launch.global.peek(address, kWidth);
      if (std::memcmp(kept, value(lane), kWidth) != 0)
        fault("race between lanes: lane %d and a later one write different values to one place", lane);
    });
  });
}

void* atomic_access(Warp& warp, Space named, u64 generic_address, int width, Atomic kind, Ordering ordering) {
  auto [space, address] = resolve(named, generic_address);
  if (space == Space::shared) return warp.launch.shared.access_atomically(warp.index, address, width);
  GlobalMemory& global = warp.launch.global;
  void* bytes = with_width(width, [&]<int kWidth>() { return global.access_atomically<kWidth>(address, kind); });
  warp.launch.order.synchronize(address, kind, ordering);
  return bytes;
}

void fence(Warp& warp) { warp.launch.order.fence(); }

void start_copy(Warp& warp, const u64* addresses, Mask lanes, int width, const void* data) {
  Warp::Copy& copy = warp.copies.emplace_back(Warp::Copy{{}, lanes, u32(width), warp.committed_groups});
  std::copy_n(addresses, kLanes, copy.addresses);
  with_width(width, [&]<int kWidth>() {
    for_each_lane(lanes, [&](int lane) {
      warp.launch.shared.write<kWidth>(warp.index, addresses[lane], static_cast<const u8*>(data) + lane * kWidth, true);
    });
  });
}

void commit_copies(Warp& warp) { ++warp.committed_groups; }

void wait_for_copies(Warp& warp, u32 groups_left) {
  auto& copies = warp.copies;
  for (; !copies.empty() && copies.front().group + groups_left < warp.committed_groups; copies.pop_front()) {
    const Warp::Copy& copy = copies.front();
    with_width(copy.width, [&]<int kWidth>() {
      for_each_lane(copy.lanes, [&](int i) { warp.launch.shared.finish_copy(warp.index, copy.addresses[i], kWidth); });
    });
  }
}

}  // namespace ptx
