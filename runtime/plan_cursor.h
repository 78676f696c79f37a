// Finds a running step's place in a plan.
//
// Ops are matched by what they are. When the step leaves the plan (another branch, a dropped layer,
// an expert with no tokens), the cursor waits, and takes up the plan again at the nearest place
// where the last three ops agree.

#ifndef LOWTIDE_RUNTIME_PLAN_CURSOR_H_
#define LOWTIDE_RUNTIME_PLAN_CURSOR_H_

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "graph/plan.h"

namespace lowtide::core {

class PlanCursor {
 public:
  explicit PlanCursor(std::shared_ptr<const Plan> plan);

  const Plan& plan() const { return *plan_; }

  void Rewind();

  // The planned op that the step is about to run, or none.
  OpId Match(uint64_t signature);

  // The actions up to the op expected next, or up to `op`, that have not been handed out yet.
  std::span<const Action> TakeDue() { return TakeUpTo(next_); }
  std::span<const Action> TakeUpTo(OpId op);

  // What a planned op was like when it was last tracked.
  struct Habit {
    uint64_t sizes = 0;
    int64_t need_bytes = 0;
    bool named = false;  // The plan names an output of it.
    bool rerun = false;  // The plan may rerun it, or an op that reads an output of it.
  };
  // Null after the last op.
  const Habit* NextHabit() const {
    return next_.index < std::ssize(habits_) ? &habits_[next_.index] : nullptr;
  }
  void Learn(OpId op, uint64_t sizes, int64_t need_bytes);
  void MarkAsRerun(OpId op);

  // Whether the last step went just as planned, so that the habits are all known.
  bool rehearsed() const { return rehearsed_; }
  void set_rehearsed(bool rehearsed) { rehearsed_ = rehearsed; }

  // Whether only releases are still to come.
  bool finished() const;

  // Places in plan().values. Both are negative if the plan has no such value.
  int PlaceOf(ValueId id) const;
  int PlaceOf(OpId producer, int output) const;

 private:
  Habit* HabitOf(OpId op);

  std::shared_ptr<const Plan> plan_;
  absl::flat_hash_map<uint64_t, std::vector<OpId>> ops_by_trail_;
  absl::flat_hash_map<std::pair<OpId, int>, int> places_;
  std::vector<Habit> habits_;
  bool rehearsed_ = false;

  OpId next_{0};
  size_t next_action_ = 0;
  std::array<uint64_t, 3> trail_{};
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_PLAN_CURSOR_H_
