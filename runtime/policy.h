// Passes a plan's actions on to the pager and the lineage as a step reaches them. Either may
// decline any, so nothing here can change a result.

#ifndef LOWTIDE_RUNTIME_POLICY_H_
#define LOWTIDE_RUNTIME_POLICY_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "graph/plan.h"
#include "runtime/memory/pager.h"
#include "runtime/on_demand.h"
#include "runtime/operands.h"
#include "runtime/plan_cursor.h"
#include "runtime/rerun/lineage.h"

namespace lowtide::core {

// What the thread's allocations may evict, for the length of a scope.
class ReachScope {
 public:
  explicit ReachScope(Reach reach) : outer_(std::exchange(current_, reach)) {}
  ReachScope(const ReachScope&) = delete;
  ReachScope& operator=(const ReachScope&) = delete;
  ~ReachScope() { current_ = outer_; }

  static Reach current() { return current_; }

 private:
  static inline thread_local Reach current_ = Reach::kUnseen;
  Reach outer_;
};

// One for each plan. It keeps from step to step which buffers are the plan's lasting values.
class Policy {
 public:
  Policy(std::shared_ptr<const Plan> plan, Pager& pager, Lineage& lineage);
  Policy(const Policy&) = delete;
  Policy& operator=(const Policy&) = delete;

  const Plan& plan() const { return cursor_.plan(); }
  bool pages() const { return plan().pages.value_or(false); }
  PlanCursor& cursor() { return cursor_; }

  // Takes up the plan at that op, with no value of the pass before.
  void Rewind(OpId op);
  // Lets go of all that is held as a source for reruns.
  void ReleaseHolds();

  // Does what is due before the next op. A node unpacks its tensors before its first op shows.
  void CatchUp();
  // Does the same, and gives the planned op that this one is, if any.
  OpId BeforeOp(const Signature& signature);
  // Goes past that op, if it is the one expected and nothing is to be done for it.
  bool Skim(const Signature& signature) {
    return postponed_.empty() && wanted_.empty() && cursor_.Skim(signature);
  }

  void BindInputs(OpId op, std::span<const Operand> operands);
  void BindOutput(OpId op, int output, const TrackedPtr& value);
  void BindLasting(ValueId id, const BufferPtr& buffer);
  // To the plan, a value is still the same after raw code may have changed it.
  void Rebind(const TrackedPtr& value);

 private:
  struct Binding {
    std::weak_ptr<Tracked> value;
    std::weak_ptr<Buffer> buffer;
  };

  void MarkSources(const Recipe& last);
  void Run(std::span<const Action> actions);
  void Evict(const Action& action, const TrackedPtr& value, const BufferPtr& buffer);
  void Prefetch();
  TrackedPtr Find(ValueId id) const;
  bool EvictedEnough() const;

  PlanCursor cursor_;
  Pager& pager_;
  Lineage& lineage_;
  std::vector<Binding> bindings_;  // By place in the plan.
  std::vector<TrackedPtr> holds_;
  std::vector<Action> postponed_;             // Evictions that were not safe yet.
  std::deque<std::weak_ptr<Buffer>> wanted_;  // Prefetches for which there was no room yet.
  int64_t planned_bytes_ = 0;                 // Of the values met so far.
  int64_t actual_bytes_ = 0;
  int64_t dropped_bytes_ = 0;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_POLICY_H_
