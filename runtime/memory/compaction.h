// Chooses blocks to move within the device, so that its gaps join into one that is large enough.
//
// An allocator that has no such gap flushes: it waits for the device, and unmaps and maps memory.
// A copy within the device takes a hundredth of that time, and nothing waits for it.

#ifndef LOWTIDE_RUNTIME_MEMORY_COMPACTION_H_
#define LOWTIDE_RUNTIME_MEMORY_COMPACTION_H_

#include <cstdint>
#include <span>

namespace lowtide::core {

// A block or a gap.
struct Extent {
  // A block that is being copied over the link can be moved only by waiting for that.
  enum class State : uint8_t { kFree, kMovable, kCopying, kFixed };

  const char* begin = nullptr;
  int64_t bytes = 0;
  State state = State::kFixed;

  const char* end() const { return begin + bytes; }
};

// Neighbours among `extents`, which are in address order, that come to `bytes` and take the least
// time to clear. A block that fits into no gap elsewhere must go to the host. Empty if fixed blocks
// are in the way.
std::span<const Extent> ChooseClearing(std::span<const Extent> extents, int64_t bytes);

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_MEMORY_COMPACTION_H_
