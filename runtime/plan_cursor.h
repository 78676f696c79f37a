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
#include "absl/container/inlined_vector.h"
#include "graph/plan.h"
#include "runtime/signature.h"

namespace lowtide::core {

class PlanCursor {
 public:
  explicit PlanCursor(std::shared_ptr<const Plan> plan);

  const Plan& plan() const { return *plan_; }

  // Goes to that op, before its actions.
  void Rewind(OpId op = OpId(0));

  // The planned op that the step is about to run, or none.
  OpId Match(const Signature& signature);
  // Goes past the op that is expected next, if this is it and the plan wants nothing there.
  bool Skim(const Signature& signature);

  // How far the op that is expected next raises the allocator's count; 0 if there is none.
  int64_t NextNeedBytes() const {
    return next_.index < std::ssize(plan_->ops) ? plan_->ops[next_.index].need_bytes : 0;
  }

  // The actions up to the op expected next, or up to `op`, that have not been handed out yet.
  std::span<const Action> TakeDue() { return TakeUpTo(next_); }
  std::span<const Action> TakeUpTo(OpId op);

  // What the plan wants of one of its ops.
  struct Role {
    bool named = false;  // The plan names an output of it, or a later version of one.
    bool rerun = false;  // The plan may rerun it, or an op that reads an output of it.
    // Those of its inputs that the plan knows by it, each with its place in plan().values.
    absl::InlinedVector<std::pair<int, int>, 1> inputs;
    // The ops that made what autograd saves just before it. None stands for an older tensor.
    absl::InlinedVector<OpId, 4> saved;
    int64_t most_elements = 0;  // That its arguments have had.
  };
  const Role& RoleOf(OpId op) const { return roles_[op.index]; }
  void MarkAsNamed(OpId op) { roles_[op.index].named = true; }
  void MarkAsRerun(OpId op);

  // Autograd is saving what that op made.
  void NoteSave(OpId origin);
  // Whether the plan has no use for what is saved here, in a pass that has not yet left the plan or
  // been larger than all before.
  bool IgnoresSave() const;

  // Whether the last step went just as planned, so that the roles are all known.
  bool rehearsed() const { return rehearsed_; }
  void set_rehearsed(bool rehearsed) { rehearsed_ = rehearsed; }

  // Whether only releases are still to come.
  bool finished() const;

  // Places in plan().values. Both are negative if the plan has no such value.
  int PlaceOf(ValueId id) const;
  int PlaceOf(OpId producer, int output) const;

 private:
  bool Expects(const Signature& signature) const;
  void Pass(OpId op, const Signature& signature);

  std::shared_ptr<const Plan> plan_;
  absl::flat_hash_map<uint64_t, std::vector<OpId>> ops_by_trail_;
  absl::flat_hash_map<std::pair<OpId, int>, int> places_;
  std::vector<Role> roles_;
  bool rehearsed_ = false;

  OpId next_{0};
  bool familiar_ = true;
  size_t next_action_ = 0;
  std::array<uint64_t, 3> trail_{};
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_PLAN_CURSOR_H_
