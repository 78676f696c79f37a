// A value of the running step, and the claims on it.

#ifndef LOWTIDE_RUNTIME_TRACKED_H_
#define LOWTIDE_RUNTIME_TRACKED_H_

#include <c10/core/Storage.h>
#include <c10/core/TensorImpl.h>

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "graph/graph.h"
#include "runtime/recipe.h"
#include "runtime/swap_tier.h"

namespace lowtide::core {

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// One tensor that autograd saved. As in plain PyTorch it sees whatever is written to its storage
// later, so it moves on to each new version.
struct Slot {
  TrackedPtr value;

  // While its claim is deferred, it has these in place of a value. See follower_skim.cc.
  c10::Storage storage;
  c10::VariableVersion version_counter;
  int place = -1;  // Among the step's deferred slots.
};

// One version of one storage.
//
// A claimed value can always be had: it is held, or it has a copy, or it is armed. An armed value
// claims its recipe's inputs in turn.
struct Tracked : std::enable_shared_from_this<Tracked> {
  bool claimed() const { return !slots.empty() || readers > 0 || planned; }

  // The storage, if anyone has it.
  c10::Storage Find() const;
  bool present() const { return storage && !storage->expired(); }
  // Whether anyone but Lowtide has it. If not, nothing can write to it, and letting go frees it.
  bool InProgram() const;
  // False once something has changed it without an op that Lowtide saw.
  bool Intact() const;

  std::optional<WeakStorage> storage;  // None after it has been overwritten.
  size_t storage_bytes = 0;
  int64_t bytes = 0;  // As the allocator rounds it.
  c10::VariableVersion version_counter;
  uint32_t version = 0;

  // Claims.
  absl::InlinedVector<Slot*, 2> slots;
  int readers = 0;       // Recipes that armed values rely on.
  bool planned = false;  // A plan holds it.

  // Ways to have it.
  c10::Storage held;
  std::unique_ptr<HostCopy> copy;
  std::shared_ptr<Recipe> recipe;
  bool armed = false;

  std::weak_ptr<Tracked> cast;  // The latest made of it that repeats no earlier one.

  bool weight = false;         // A parameter: nothing is expected to write to it unseen.
  bool external = false;       // First seen as an op's input.
  bool uninitialized = false;  // As `empty` made it.
  bool read = false;           // Some recipe has it as an input.
  bool exposed = false;        // In the ledger's list of values that raw code could spoil.
  bool shielded = false;       // Like a weight, out of the reach of raw code.
  bool refilled = false;       // A sharded weight, whose storage comes and goes unseen.
  bool lost = false;           // Known to have been changed unseen.
  bool other_stream = false;   // Used on a stream that Lowtide's events do not order.

  // In an audited step: its bytes, and the ops that made or read them.
  struct Seal {
    explicit Seal(uint64_t sum) : checksum(sum) {}
    uint64_t checksum;
    std::vector<uint64_t> signatures;
  };
  std::unique_ptr<Seal> seal;

  // The ledger's accounts.
  bool away = false;
  std::optional<std::list<Tracked*>::iterator> held_position;

  int place = -1;  // Among the values of this step's plan.
  OpId producer;   // Among its ops.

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

inline bool Tracked::Intact() const {
  if (lost) return false;
  if (version_counter.enabled() && version_counter.current_version() != version) return false;
  return !present() || storage->_unsafe_get_target()->nbytes() == storage_bytes;
}

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_TRACKED_H_
