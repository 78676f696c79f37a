// One allocation of the device's, and where its bytes are. Only the pager changes it.

#ifndef LOWTIDE_RUNTIME_MEMORY_BUFFER_H_
#define LOWTIDE_RUNTIME_MEMORY_BUFFER_H_

#include <c10/core/ScalarType.h>
#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <thread>

#include "absl/container/inlined_vector.h"
#include "runtime/memory/link.h"

namespace lowtide::core {

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// The program sees the home's address whenever the home is current, and else the block's.
//
//   kDevice ──Offload──► kLeaving ──Evict──► kHome ◄──Evict── kBoth
//      ▲                    │                  └───Prefetch───►  │
//      └────── a write, or Recall ───────────────────────────────┘
enum class Place : uint8_t {
  kDevice,   // In a block.
  kLeaving,  // In a block, and being copied to a home.
  kHome,     // In a home.
  kBoth,     // In a home, and in a block or on the way there.
  kGone,     // Freed, or given back to PyTorch.
};

// For how long the address that the program sees must stay valid, as someone has taken it.
enum class Lease : uint8_t {
  kNone,
  kStep,  // A raw pointer: to the step's end.
  // A collective's operand: to the next step's end. To ask its Work when it is done would keep
  // that, and so its tensors, alive.
  kWork,
  kAlias,  // NumPy's or DLPack's: for as long as the program has the tensor.
  kLife,
};

struct Buffer : std::enable_shared_from_this<Buffer> {
  std::optional<WeakStorage> storage;  // None for a spill that no op has met yet.
  int64_t bytes = 0;
  int64_t counted_bytes = 0;  // As the allocator rounds it.
  // Of the tensor that it was first met in, for messages.
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  absl::InlinedVector<int64_t, 4> sizes;

  Place place = Place::kDevice;
  c10::DataPtr block;
  void* home = nullptr;
  void* shown = nullptr;                        // Which of the two its storage points to.
  Ticket copy;                                  // Its latest.
  bool arriving = false;                        // No kernel has waited for that yet.
  absl::InlinedVector<c10::Stream, 1> streams;  // That have used it.
  bool moved = false;                           // The block is not the one that the program got.

  int borrowers = 0;         // Ops that are running on it. They see its block, if it has one.
  std::thread::id borrower;  // The thread of them all, if that is one.
  Lease lease = Lease::kNone;

  enum class Wire : uint8_t { kOff, kSilent, kAlarmed };
  Wire wire = Wire::kOff;
  bool guarded = false;  // Its wire is to have an alarm.
  int trips = 0;         // Rises whenever raw code may have written to it.
  bool exposed = true;   // Its address has been taken at some time, or was before the pager met it.

  bool fleeting = false;  // Made by this step's forward: once back and read, it gives up its home.
  int64_t last_use = 0;   // On the pager's clock.
  std::optional<std::list<Buffer*>::iterator> position;  // Among those that have blocks.
};

using BufferPtr = std::shared_ptr<Buffer>;

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_MEMORY_BUFFER_H_
