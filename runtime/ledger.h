// Knows which value each storage holds, and keeps every claimed value obtainable.
//
// This is where safety is decided. Whoever asks for an eviction, a plan or the budget, it happens
// only if the value can be had again, bit for bit.

#ifndef LOWTIDE_RUNTIME_LEDGER_H_
#define LOWTIDE_RUNTIME_LEDGER_H_

#include <ATen/core/TensorBase.h>

#include <cstdint>
#include <functional>
#include <limits>
#include <list>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "runtime/backend.h"
#include "runtime/tracked.h"

namespace lowtide::core {

// Bounds on what a drop may commit backward to.
struct RerunLimits {
  // The most that the reruns behind one value may allocate.
  int64_t bytes = std::numeric_limits<int64_t>::max();
  // How often one op may have been rerun in this backward pass already.
  int reruns = std::numeric_limits<int>::max();
  // An input up to this size that the program still has is held, not recomputed.
  int64_t hold_bytes = 0;
};

class Ledger {
 public:
  struct Client {
    virtual ~Client() = default;
    // The ledger is about to allocate.
    virtual void MakeRoom(int64_t bytes) = 0;
    // Runs `allocate`, again after evicting if the device is out of memory.
    virtual void WithRetry(absl::FunctionRef<void()> allocate) = 0;
    // Something is about to rely on the value's bytes being what they were.
    virtual void Audit(Tracked& value) = 0;
    // Raw code may have changed a value, before or after a recipe read it.
    virtual void OnSpoiled(const TrackedPtr& value, bool was_read) = 0;
  };

  Ledger(c10::Device device, Client& client);

  // --- Values ---

  // Whether the tensor is plain, on the device and has bytes. Lookup and Add take only such.
  bool Tracks(const at::TensorBase& tensor) const;
  TrackedPtr Lookup(const at::TensorBase& tensor) const;
  bool Knows(const c10::Storage& storage) const {
    return values_.contains(storage.unsafeGetStorageImpl());
  }
  TrackedPtr Add(const at::TensorBase& tensor);
  // Ends `value`, whose storage is about to be written, and gives the version that follows it.
  TrackedPtr Overwrite(const TrackedPtr& value);
  // What Overwrite would allocate.
  static int64_t OverwriteBytes(const Tracked& value);
  // Gives the value that `tensor` has now, which is a new one if `value` was changed unseen.
  TrackedPtr Refresh(TrackedPtr value, const at::TensorBase& tensor);

  // Ends an unclaimed value whose storage lives on as something else.
  void Forget(Tracked& value) { Unbind(value); }

  // Notes that a recipe reads or makes `value`, so that Barrier knows of it.
  void Expose(const TrackedPtr& value);
  // Code that Lowtide cannot see is about to get `value`, and may write to it.
  void Spoil(const TrackedPtr& value);
  // The same for all that the program has, but its weights.
  void Barrier();

  // Audits every value that is on the device.
  void AuditAll();

  // Forgets the recipes that no value relies on, and storages that are gone.
  void ForgetRecipes();
  void EndStep();

  // --- Claims ---

  void Save(Slot& slot, TrackedPtr value);
  void Unsave(Slot& slot);
  void Hold(const TrackedPtr& value);
  void Release(const TrackedPtr& value);
  // Claims a value as a recipe that is relied on would, if it can be a source.
  bool Pin(Tracked& value);
  void Unpin(Tracked& value);

  // --- Moves. Each does nothing, and says so, if it would not be safe. ---

  static bool Evictable(const Tracked& value);
  bool Offload(Tracked& value, SwapTier& tier);
  bool Drop(Tracked& value, const RerunLimits& limits);
  void Prefetch(Tracked& value);
  // The value's storage, ready to be read on the compute stream.
  c10::Storage Obtain(const TrackedPtr& value);
  // For a reader that will not write: the value that a dropped one repeats, or else itself.
  TrackedPtr StandIn(const TrackedPtr& value) const;

  // --- Accounts ---

  // In the order that they came to the device, less weights.
  const std::list<Tracked*>& held() const { return held_; }
  // What plain PyTorch would have allocated now, less what is.
  int64_t SavingBytes() const;
  bool has_armed_values() const { return armed_values_ > 0; }
  int64_t swapped_bytes() const { return swapped_bytes_; }
  int64_t recomputed_bytes() const { return recomputed_bytes_; }

  c10::Stream compute() const { return compute_; }
  void set_compute(c10::Stream stream) { compute_ = stream; }
  // SavingBytes holds only while no two values share their bytes.
  void set_shares_repeats(bool shares) { shares_repeats_ = shares; }

 private:
  void Bind(Tracked& value, const c10::Storage& storage);
  void Unbind(Tracked& value);
  void Keep(Tracked& value);
  void Account(Tracked& value);
  void Sweep();
  TrackedPtr Succeed(const TrackedPtr& value);

  // The values that must be armed, and those that must be held, for `value` to be recomputable.
  struct Closure {
    std::vector<Tracked*> arm;
    std::vector<Tracked*> hold;
  };
  bool Survey(Tracked& value, const RerunLimits& limits, Closure& closure);
  void Disarm(Tracked& value);
  void Settle(Tracked& value);

  c10::Storage Fetch(Tracked& value);
  void Recompute(Tracked& value);
  void Rerun(Recipe& recipe);
  c10::Storage Clone(const c10::Storage& storage);

  c10::Device device_;
  Backend& backend_;
  Client& client_;
  c10::Stream compute_;
  bool shares_repeats_ = true;

  // A value's weak reference keeps its key from being reused.
  absl::flat_hash_map<const c10::StorageImpl*, TrackedPtr> values_;
  size_t sweep_at_ = 0;
  std::vector<std::weak_ptr<Tracked>> exposed_;
  std::list<Tracked*> held_;
  absl::flat_hash_set<Tracked*> held_unsaved_;
  int64_t away_bytes_ = 0;
  int64_t armed_values_ = 0;
  int64_t swapped_bytes_ = 0;
  int64_t recomputed_bytes_ = 0;
  uint64_t surveys_ = 0;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_LEDGER_H_
