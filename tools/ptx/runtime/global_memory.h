// A launch's arrays, and a record of who has touched each byte of those that it may write.
#pragma once

#include <array>
#include <memory>

#include "order.h"

namespace ptx {

// Array i starts at (i + 1) << kArrayShift, plus kArrayOffset. No wrong 32-bit offset reaches another array.
constexpr int kArrayShift = 40;
constexpr u64 kArrayOffset = 256;

// Fills new outputs. It is a NaN as f16, bf16 and f32, and one that no instruction produces, so a later kernel that
// reads it is known to read what was never written, even if XLA has moved it in between.
constexpr u64 kUnwritten = 0x7FDA7FDA7FDA7FDA;

struct Array {
  enum Role { input, output, updated };

  u8* data;
  u64 size;
  Role role;
  int mark_bytes;  // how many bytes of `kUnwritten` in a row cannot be data
};

class GlobalMemory {
 public:
  GlobalMemory(std::vector<Array> arrays, Order& order) : arrays_(std::move(arrays)), order_(order) {
    for (const Array& array : arrays_) {
      pages_.emplace_back(array.role == Array::input ? 0 : array.size / kPageBytes + 1);
      if (array.role == Array::output)
        for (u64 i = 0; i < array.size; ++i) array.data[i] = u8(kUnwritten >> i % 2 * 8);
    }
  }

  template <int kWidth>
  void read(u64 address, void* data, bool is_coherent) {
    Place place = locate(address, kWidth);
    refuse_marks<kWidth>(place);
    if (place.array.role != Array::input) record_read(place, kWidth, is_coherent);
    std::memcpy(data, place.bytes(), kWidth);
  }

  void write(u64 address, int width, const void* data) {
    Place place = locate(address, width);
    // Warps of a block may hold copies of a value and all store it.
    bool is_repeat = std::memcmp(place.bytes(), data, width) == 0;
    update_history(place, width, [&](History& history) {
      if (!(is_repeat && order_.in_this_block(history.written))) require_past(place, history.written, "wrote");
      require_past(place, history.changed_atomically, "atomically changed");
      require_past_readers(place, history);
      history = {order_.now(), kNever, 0};
    });
    std::memcpy(place.bytes(), data, width);
  }

  template <int kWidth>
  void* access_atomically(u64 address, Atomic kind) {
    Place place = locate(address, kWidth);
    if (kind != Atomic::store) refuse_marks<kWidth>(place);
    if (kind == Atomic::load && place.array.role == Array::input) return place.bytes();
    update_history(place, kWidth, [&](History& history) {
      if (kind != Atomic::store) require_written(place, history);
      require_past(place, history.written, "wrote");
      if (kind == Atomic::load) return;
      require_past_readers(place, history);
      history.changed_atomically = order_.now();
    });
    return place.bytes();
  }

  const u8* peek(u64 address, int width) { return locate(address, width).bytes(); }

 private:
  struct Place {
    const Array& array;
    u64 index, offset;

    u8* bytes() const { return array.data + offset; }
  };

  struct History {  // of one byte
    Moment written, changed_atomically;
    u32 readers;  // since it was written: a list in `reads_`

    bool operator==(const History&) const = default;
  };

  struct Read {
    Moment moment;
    u32 earlier;
  };

  static constexpr u64 kPageBytes = 1024;
  using Page = std::array<History, kPageBytes>;

  Place locate(u64 address, int width) const {
    u64 index = (address >> kArrayShift) - 1, offset = address % (1ull << kArrayShift) - kArrayOffset;
    if (index >= arrays_.size()) fault("out of bounds: global address %#lx is in no array", address);
    const Array& array = arrays_[index];
    if (offset & (width - 1)) fault("misaligned: %d bytes at %lu of array %lu", width, offset, index);
    if (offset >= array.size || offset + width > array.size)
      fault("out of bounds: %d bytes at %ld of array %lu, which has %lu", width, s64(offset), index, array.size);
    return {array, index, offset};
  }

  [[noreturn]] static void refuse_unwritten(const Place& place) {
    fault("read of unwritten memory: byte %lu of array %lu", place.offset, place.index);
  }

  template <int kWidth>
  static void refuse_marks(const Place& place) {
    auto scan = [&]<class Mark>(Mark mark) {
      constexpr u64 kSpan = std::max<u64>(kWidth, sizeof mark);
      u64 first = place.offset / kSpan * kSpan;
      if (first + kSpan > place.array.size) return;
      for (u64 at = 0; at < kSpan; at += sizeof mark)
        if (std::memcmp(place.array.data + first + at, &mark, sizeof mark) == 0) refuse_unwritten(place);
    };
    if (place.array.role == Array::output) return;  // its history says so exactly
    if (place.array.mark_bytes == 2) scan(u16(kUnwritten));
    else if (place.array.mark_bytes == 4) scan(u32(kUnwritten));
    else scan(kUnwritten);
  }

  static void require_written(const Place& place, const History& history) {
    if (place.array.role == Array::output && !history.written && !history.changed_atomically) refuse_unwritten(place);
  }

  void require_past(const Place& place, Moment moment, const char* deed) const {
    if (order_.precedes(moment)) return;
    fault("race between %s: warp %u of block %u %s byte %lu of array %lu",
          order_.in_this_block(moment) ? "warps" : "blocks", order_.warp_at(moment), order_.block_at(moment), deed,
          place.offset, place.index);
  }

  void require_past_readers(const Place& place, const History& history) const {
    for (u32 read = history.readers; read; read = reads_[read].earlier)
      require_past(place, reads_[read].moment, "read");
  }

  void record_read(const Place& place, int width, bool is_coherent) {
    update_history(place, width, [&](History& history) {
      require_written(place, history);
      require_past(place, history.written, "wrote");
      require_past(place, history.changed_atomically, "atomically changed");
      if (!is_coherent && (history.written || history.changed_atomically))
        fault("race with a cache: ld.global.nc of byte %lu of array %lu, which has changed", place.offset, place.index);
      if (reads_[history.readers].moment == order_.now()) return;
      // Bytes that had the same readers share the longer list too.
      if (reads_.back().moment != order_.now() || reads_.back().earlier != history.readers)
        reads_.push_back({order_.now(), history.readers});
      history.readers = reads_.size() - 1;
    });
  }

  template <class Update>
  void update_history(const Place& place, int width, Update update) {
    if (place.array.role == Array::input) fault("write to an input: byte %lu of array %lu", place.offset, place.index);
    std::unique_ptr<Page>& page = pages_[place.index][place.offset / kPageBytes];
    if (!page) page = std::make_unique<Page>();
    History* bytes = page->data() + place.offset % kPageBytes;
    for (int i = 0; i < width;) {  // once for each run of bytes with the same history
      History before = bytes[i], after = before;
      update(after);
      for (; i < width && bytes[i] == before; ++i) bytes[i] = after;
    }
  }

  std::vector<Array> arrays_;
  Order& order_;
  std::vector<std::vector<std::unique_ptr<Page>>> pages_;  // by array; made when first touched
  std::vector<Read> reads_ = {{kNever, 0}};
};

}  // namespace ptx
