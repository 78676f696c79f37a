// Knows which value each storage holds, and how to make a value again once it has been dropped.
//
// This is where a drop's safety is decided. Whoever asks for one, a plan or the budget, it happens
// only if the value can be had again, bit for bit.

#ifndef LOWTIDE_RUNTIME_RERUN_LINEAGE_H_
#define LOWTIDE_RUNTIME_RERUN_LINEAGE_H_

#include <ATen/core/TensorBase.h>

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "runtime/memory/pager.h"
#include "runtime/rerun/tracked.h"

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

class Lineage final : private Pager::Guardian {
 public:
  // Hears that raw code may have changed a value, whose storage `next` has now.
  using OnSpoiled = std::function<void(const TrackedPtr& next)>;

  Lineage(c10::Device device, Pager& pager, OnSpoiled on_spoiled);

  // --- Values ---

  TrackedPtr Lookup(const c10::Storage& storage) const;
  TrackedPtr Of(const Buffer& buffer) const;
  TrackedPtr Add(const c10::Storage& storage, BufferPtr buffer);
  // Ends `value`, whose storage is about to be written, and gives the version that follows it.
  TrackedPtr Overwrite(const TrackedPtr& value);
  // The same, for code that Lowtide cannot follow.
  TrackedPtr Spoil(const TrackedPtr& value);
  // Gives the value that its storage has now, in `buffer`: a new one if that was changed unseen.
  TrackedPtr Refresh(TrackedPtr value, BufferPtr buffer);
  // Ends an unclaimed value whose storage lives on as something else.
  void Forget(Tracked& value) { Unbind(value); }

  // Whether nothing has changed it but ops that Lowtide saw.
  bool Intact(const Tracked& value) const;
  // Whether, besides, nothing else can: no address of it is out.
  bool Trusted(const Tracked& value) const;

  // Forgets the recipes that no value relies on, and storages that are gone.
  void ForgetRecipes();
  void EndStep();

  // --- Claims ---

  void Save(Claim& claim, TrackedPtr value);
  void Unsave(Claim& claim);
  void Hold(const TrackedPtr& value);
  void Release(const TrackedPtr& value);
  // Claims a value as a recipe that is relied on would, if it can be a source.
  bool Pin(Tracked& value);
  void Unpin(Tracked& value);

  // --- Drops and reruns ---

  // Whether only Lowtide has it.
  static bool Idle(const Tracked& value) { return value.held && !value.InProgram(); }
  // Does nothing, and says so, if it would not be safe.
  bool Drop(Tracked& value, const RerunLimits& limits);
  // The value's storage, recomputed on the compute stream if need be.
  c10::Storage Obtain(const TrackedPtr& value);
  // For a reader that will not write: the value that a dropped one repeats, or else itself.
  TrackedPtr StandIn(const TrackedPtr& value) const;

  // --- Accounts ---

  // What plain PyTorch would have now but is dropped, less what only Lowtide has.
  int64_t SavingBytes() const;
  bool has_armed_values() const { return armed_values_ > 0; }
  int64_t recomputed_bytes() const { return recomputed_bytes_; }

  c10::Stream compute() const { return compute_; }
  void set_compute(c10::Stream stream) { compute_ = stream; }
  // SavingBytes holds only while no two values share their bytes.
  void set_shares_repeats(bool shares) { shares_repeats_ = shares; }

 private:
  void Rescue(Buffer& buffer) override;

  void Bind(Tracked& value, const c10::Storage& storage, BufferPtr buffer);
  void Unbind(Tracked& value);
  void Keep(Tracked& value);
  void Account(Tracked& value);
  void Sweep();
  TrackedPtr Succeed(const TrackedPtr& value);
  TrackedPtr End(const TrackedPtr& value, bool intact);
  bool IsSource(const Tracked& value) const;

  // The values that must be armed, and those that must be held, for `value` to be recomputable.
  struct Closure {
    std::vector<Tracked*> arm;
    std::vector<Tracked*> hold;
  };
  bool Survey(Tracked& value, const RerunLimits& limits, Closure& closure);
  void Disarm(Tracked& value);
  void Settle(Tracked& value);

  void Recompute(Tracked& value);
  void Rerun(Recipe& recipe);
  absl::InlinedVector<c10::Storage, 4> Run(const Recipe& recipe,
                                           std::span<const c10::Storage> storages);

  Backend& backend_;
  Pager& pager_;
  OnSpoiled on_spoiled_;
  c10::Stream compute_;
  bool shares_repeats_ = true;

  // A value's weak reference keeps its key from being reused.
  absl::flat_hash_map<const c10::StorageImpl*, TrackedPtr> values_;
  size_t sweep_at_ = 0;
  absl::flat_hash_set<Tracked*> held_unsaved_;
  int64_t away_bytes_ = 0;
  int64_t armed_values_ = 0;
  int64_t recomputed_bytes_ = 0;
  uint64_t surveys_ = 0;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_RERUN_LINEAGE_H_
