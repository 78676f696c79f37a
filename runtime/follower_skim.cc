// Follower: the cheap way through a step that repeats the last one size for size.
//
// Tracking is most of the host's time for an op, and a plan has a use for few ops. The others are
// only counted and guarded. Their outputs get no recipes, and stay out of the ledger even when they
// are saved, unless the step takes another turn.

#include <utility>

#include "runtime/follower.h"
#include "runtime/follower_state.h"

namespace lowtide::core {
namespace {

// Whether nothing that Lowtide has or knows depends on the value's bytes.
bool IsIdle(const Tracked& value) {
  return !value.claimed() && !value.read && !value.recipe && value.place < 0 && !value.refilled &&
         !value.uninitialized;
}

}  // namespace

// What skimmed ops made cannot be recomputed, so the swap tier must have room for all of it.
bool Follower::MaySkim(const StepOptions& options) {
  if (options.plan == nullptr || options.tier == nullptr || options.audits) return false;
  const Plan& plan = options.plan->plan();
  // Memory that was pinned once is there again, but a file may fail to take even the plan's swaps.
  if (plan.host_bytes > 0 && options.tier->device().is_cpu()) return false;
  return options.plan->rehearsed() &&
         options.tier->limit_bytes() >= plan.host_bytes + plan.peak_bytes - plan.start_bytes;
}

bool Follower::Skim(const Call& call, PendingOp& op) {
  if (!step_ || !step_->skims) return false;
  const PlanCursor::Habit* habit = step_->options.plan->NextHabit();
  if (habit == nullptr || habit->sizes != op.call.id.sizes) {
    StopSkimming();
    return false;
  }
  op.needs_recipe = habit->rerun;
  if (habit->named || habit->rerun || !call.op.skimmable || !op.all_plain || op.other_stream ||
      (IsForward(step_->phase) && !Records(call)) || (call.op.writes && !SkimWrites(call, op))) {
    return false;
  }
  ++step_->stats.ops;
  ++step_->stats.skimmed_ops;
  step_->plan->BeforeOp(op.call.id.signature);
  MakeRoom(habit->need_bytes);
  return true;
}

bool Follower::SkimWrites(const Call& call, PendingOp& op) {
  const c10::ArrayRef<c10::IValue> arguments = call.arguments();
  bool idle = true;
  bool writes = false;
  absl::InlinedVector<TrackedPtr, 4> known;
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (!call.op.Writes(index, arguments)) continue;
    ForEachTensor(arguments[index], [&](const at::Tensor& tensor) {
      writes = true;
      TrackedPtr value = tensor.has_storage() ? ledger_.Lookup(tensor) : nullptr;
      if (!value) return;
      idle = idle && IsIdle(*value);
      known.push_back(std::move(value));
    });
  }
  if (!idle) return false;
  for (const TrackedPtr& value : known) value->version_counter = {};  // It moves on, and rightly.
  op.overwrites = writes;
  return true;
}

void Follower::StopSkimming() {
  step_->skims = false;
  for (Slot* slot : std::exchange(step_->deferred, {})) {
    if (slot == nullptr) continue;
    slot->place = -1;
    Claim(*slot);
  }
}

void Follower::Defer(Slot& slot, const at::Tensor& tensor) {
  slot.storage = tensor.storage();
  slot.version_counter = tensor.unsafeGetTensorImpl()->version_counter();
  slot.place = static_cast<int>(step_->deferred.size());
  step_->deferred.push_back(&slot);
}

void Follower::Undefer(Slot& slot) {
  if (slot.place >= 0) step_->deferred[std::exchange(slot.place, -1)] = nullptr;
}

// A storage that has been emptied meanwhile, or declared a weight, stays with its slot.
void Follower::Claim(Slot& slot) {
  Undefer(slot);
  const View bytes(c10::kByte, 0, static_cast<int64_t>(slot.storage.nbytes()));
  const at::Tensor tensor = bytes.Over(slot.storage, slot.version_counter);
  if (ledger_.Tracks(tensor) && Save(slot, tensor)) slot.storage = {};
}

}  // namespace lowtide::core
