// A value of the running step, and the claims on it.

#ifndef LOWTIDE_RUNTIME_RERUN_TRACKED_H_
#define LOWTIDE_RUNTIME_RERUN_TRACKED_H_

#include <c10/core/Storage.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "graph/graph.h"
#include "runtime/memory/buffer.h"
#include "runtime/rerun/recipe.h"

namespace lowtide::core {

// Autograd's claim on a value. As in plain PyTorch it sees whatever is written to the storage
// later, so it moves on to each new version.
struct Claim {
  TrackedPtr value;
};

// One version of one storage.
//
// A claimed value can always be had: it is held, on the device or off it, or it is armed. An armed
// value relies on its recipe, and claims that recipe's inputs in turn.
struct Tracked : std::enable_shared_from_this<Tracked> {
  bool claimed() const { return !saves.empty() || readers > 0 || planned; }

  // The storage, if anyone has it.
  c10::Storage Find() const;
  bool present() const { return storage && !storage->expired(); }
  // Whether anyone but Lowtide has it. If not, nothing can write to it, and letting go frees it.
  bool InProgram() const;

  // Where it is.
  std::optional<WeakStorage> storage;  // None after it has been overwritten.
  BufferPtr buffer;                    // Null if the memory is not the pager's.
  int trips = 0;                       // The buffer's, when this version began.
  size_t storage_bytes = 0;
  int64_t bytes = 0;  // As the allocator rounds it.

  // Claims.
  absl::InlinedVector<Claim*, 2> saves;
  int readers = 0;       // Recipes that armed values rely on.
  bool planned = false;  // A plan holds it.

  // Ways to have it.
  c10::Storage held;
  std::shared_ptr<Recipe> recipe;
  bool armed = false;

  std::weak_ptr<Tracked> cast;  // The latest made of it that repeats no earlier one.

  bool weight = false;    // The model's: trusted, though it is older than the pager's knowledge.
  bool external = false;  // First seen as an op's input.
  bool refilled = false;  // A sharded weight, whose storage comes and goes unseen.
  bool away = false;      // Counted among what is saved but dropped.

  int place = -1;  // Among the values of this step's plan.
  OpId producer;   // Among its ops.
  OpId origin;     // The producer of its storage's first version.

  // Its id in the profile that is being recorded, if `recording` is that one's serial number.
  ValueId recorded;
  int64_t recording = 0;
};

inline c10::Storage Tracked::Find() const {
  if (held) return held;
  return storage ? c10::Storage(storage->lock()) : c10::Storage();
}

inline bool Tracked::InProgram() const {
  if (!storage) return false;
  const auto others = static_cast<int>(storage->use_count()) - (held ? 1 : 0);
  // Once Python has asked for a storage, its wrapper stays around with a reference of its own.
  if (others == 1 && held)
    return !held.unsafeGetStorageImpl()->pyobj_slot()->has_unique_reference();
  return others > 0;
}

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_RERUN_TRACKED_H_
