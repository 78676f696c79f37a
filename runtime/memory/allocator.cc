#include "runtime/memory/allocator.h"

#include <c10/util/Exception.h>

#include <algorithm>

namespace lowtide::core {

c10::DataPtr Allocator::Allocate(int64_t bytes, Shortage shortage) {
  const int64_t most_bytes = backend_.MostBytes(bytes);
  const auto spill = [&] {
    return shortage == Shortage::kSpill ? owner_.Spill(bytes) : c10::DataPtr();
  };
  if (most_bytes > limit_bytes_) {  // Evicting would be in vain.
    if (c10::DataPtr home = spill(); home || shortage == Shortage::kRefuse) return home;
  }
  if (bytes > 0 && !MakeRoom(most_bytes)) {
    if (c10::DataPtr home = spill(); home || shortage == Shortage::kRefuse) return home;
    // Once the limit has been passed, staying lower than that would only cost time.
    if (shortage == Shortage::kSpill) limit_bytes_ = most_bytes_ + most_bytes;
  }
  for (int attempt = 0;; ++attempt) {
    if (most_bytes_ + bytes > cap_bytes_ / 2 && backend_.WouldFlush(bytes, cap_bytes_)) {
      owner_.Compact(backend_.RoundedBytes(bytes));
    }
    try {
      return Forward(bytes);
    } catch (c10::OutOfMemoryError& error) {
      if (MakeRoomOnDevice(most_bytes, attempt)) continue;
      if (c10::DataPtr home = spill(); home || shortage == Shortage::kRefuse) return home;
      if (std::string text = owner_.DescribeShortage(); !text.empty()) error.add_context(text);
      throw;
    }
  }
}

c10::DataPtr Allocator::AllocateIfRoom(int64_t bytes) {
  const bool fits = LiveBytes() <= limit_bytes_ - backend_.MostBytes(bytes);
  return fits && !backend_.WouldFlush(bytes, cap_bytes_) ? Forward(bytes) : c10::DataPtr();
}

c10::DataPtr Allocator::Forward(int64_t bytes) {
  c10::DataPtr block = backend_.AllocateBlock(bytes);
  most_bytes_ += backend_.MostBytes(bytes);
  if (most_bytes_ > peak_bytes_) Note();
  return block;
}

bool Allocator::MakeRoom(int64_t bytes) {
  if (most_bytes_ <= limit_bytes_ - bytes) return true;
  while (LiveBytes() > limit_bytes_ - bytes) {
    if (!owner_.Reclaim(most_bytes_ + bytes - limit_bytes_)) return false;
  }
  return true;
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
