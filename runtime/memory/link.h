// The way between a device and its host: one queue of copies in each direction.

#ifndef LOWTIDE_RUNTIME_MEMORY_LINK_H_
#define LOWTIDE_RUNTIME_MEMORY_LINK_H_

#include <c10/core/Stream.h>

#include <cstdint>
#include <span>

namespace lowtide::core {

enum class Way : uint8_t { kOut, kIn };

// Names a copy. They are numbered from 1 each way, and finish in that order.
struct Ticket {
  Way way = Way::kOut;
  int64_t number = 0;
};

// Nothing here makes the host wait, but Finish.
class Link {
 public:
  virtual ~Link() = default;

  // Later copies that way start after all that `streams` have queued by now.
  virtual void Follow(Way way, std::span<const c10::Stream> streams) = 0;
  virtual Ticket Copy(Way way, void* to, const void* from, int64_t bytes) = 0;
  // What `stream` is given from now on starts after that copy.
  virtual void Await(Ticket ticket, c10::Stream stream) = 0;
  // Returns once the device has nothing left to do.
  virtual void Finish() = 0;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_MEMORY_LINK_H_
