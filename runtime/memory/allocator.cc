#include "runtime/memory/allocator.h"

#include <c10/util/Exception.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"

namespace lowtide::core {

c10::DataPtr Allocator::Allocate(int64_t bytes, Shortage shortage) {
  if (bytes == 0) return backend_.AllocateBlock(0);
  const int64_t most_bytes = backend_.MostBytes(bytes);
  const auto spill = [&] {
    return shortage == Shortage::kSpill ? owner_.Spill(bytes) : c10::DataPtr();
  };
  if (most_bytes > limit_bytes_) {  // Evicting would be in vain.
    if (c10::DataPtr home = spill(); home || shortage == Shortage::kRefuse) return home;
  }
  for (int failures = 0;;) {
    const bool fits = failures == 0 && MakeRoom(most_bytes);
    if (failures == 0 && !fits) {
      if (c10::DataPtr home = spill(); home || shortage == Shortage::kRefuse) return home;
      // Once the limit has been passed, staying lower than that would only cost time.
      if (shortage == Shortage::kSpill) {
        limit_bytes_ = std::max(limit_bytes(), MostLiveBytes() + most_bytes);
      }
    }
    if (MostLiveBytes() + bytes > cap_bytes_ / 2 && backend_.WouldFlush(bytes, cap_bytes_)) {
      owner_.Compact(backend_.RoundedBytes(bytes));
    }
    try {
      // Another thread may have taken the room meanwhile.
      if (c10::DataPtr block = Forward(bytes, fits ? limit_bytes() : kNoLimit)) return block;
    } catch (c10::OutOfMemoryError& error) {
      if (MakeRoomOnDevice(most_bytes, failures++)) continue;
      if (c10::DataPtr home = spill(); home || shortage == Shortage::kRefuse) return home;
      if (std::string text = owner_.DescribeShortage(); !text.empty()) error.add_context(text);
      throw;
    }
  }
}

c10::DataPtr Allocator::AllocateIfRoom(int64_t bytes) {
  return backend_.WouldFlush(bytes, cap_bytes_) ? c10::DataPtr() : Forward(bytes, limit_bytes_);
}

// Null if it does not fit beside what other threads are asking for.
c10::DataPtr Allocator::Forward(int64_t bytes, int64_t limit_bytes) {
  const int64_t most_bytes = backend_.MostBytes(bytes);
  const int64_t room_bytes = limit_bytes - (asked_bytes_ += most_bytes);
  const absl::Cleanup answered = [&] { asked_bytes_ -= most_bytes; };
  if (MostLiveBytes() > room_bytes && LiveBytes() > room_bytes) return {};
  c10::DataPtr block = backend_.AllocateBlock(bytes);
  given_bytes_ += most_bytes;
  if (MostLiveBytes() > peak_bytes_) Note();
  return block;
}

int64_t Allocator::LiveBytes() {
  const int64_t given_bytes = given_bytes_;  // First, so that no later block passes for freed.
  const int64_t live_bytes = backend_.AllocatedBytes();
  freed_bytes_ = given_bytes - live_bytes;
  return live_bytes;
}

bool Allocator::MakeRoom(int64_t bytes) {
  for (;;) {
    const int64_t room_bytes = limit_bytes_ - asked_bytes_ - bytes;
    if (MostLiveBytes() <= room_bytes) return true;
    const int64_t excess_bytes = LiveBytes() - room_bytes;
    if (excess_bytes <= 0) return true;
    if (!owner_.Reclaim(excess_bytes)) return false;
  }
}

// The count can be inside the limit while the device has no gap that is large enough. Each try
// costs a flush of PyTorch's cache, so each frees twice as much as the last.
bool Allocator::MakeRoomOnDevice(int64_t bytes, int attempt) {
  constexpr int kAttempts = 5;
  if (attempt > kAttempts) return false;
  const int64_t live_bytes = LiveBytes();
  const int64_t freed_bytes = std::max(bytes, live_bytes >> (kAttempts - attempt));
  if (!owner_.Reclaim(freed_bytes)) return false;
  if (ran_out_bytes_ == 0) ran_out_bytes_ = live_bytes + bytes;
  limit_bytes_ = std::min<int64_t>(limit_bytes_, live_bytes + bytes - (live_bytes >> kAttempts));
  return true;
}

void Allocator::Note() { peak_bytes_ = std::max(peak_bytes_.load(), LiveBytes()); }

void Allocator::SetLimit(int64_t bytes) {
  limit_bytes_ = bytes;
  cap_bytes_ = bytes != kNoLimit && backend_.Expandable() ? backend_.CapacityBytes() : kNoLimit;
  ran_out_bytes_ = 0;
  LiveBytes();
}

}  // namespace lowtide::core
