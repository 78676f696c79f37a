// Fits a step into a budget by copies alone, once its reruns are settled.
//
// A buffer is needed at its uses, and not for as long as someone has it. The step is a cycle, so
// the gap after a weight's last use ends at its first use in the next step. Gaps are chosen by the
// farthest next use for their cost, and their copies are then given the room that is left.

#ifndef LOWTIDE_PLANNER_PAGING_H_
#define LOWTIDE_PLANNER_PAGING_H_

#include <cstdint>
#include <span>
#include <vector>

#include "graph/plan.h"
#include "planner/simulator.h"
#include "planner/step.h"

namespace lowtide::core {

struct PagingOptions {
  int64_t budget_bytes = 0;
  // Kept free where that can be done: for the allocator, and for copies that are under way.
  int64_t margin_bytes = 0;
  int64_t reserve_bytes = 0;
  double out_share = 0.5;  // Of the reserve, that copies in may not take.
  double out_price = 1;    // Of a byte that goes out, against one that comes in.
};

class PagingProblem {
 public:
  // `reruns` are actions that copy nothing, and `demands` what TraceDemands makes of them. Of what
  // the program has, values move whose `paging` is at least `least`.
  PagingProblem(const Step& step, std::vector<Action> reruns, const Demands& demands, Paging least);

  // The reruns, and copies between them. Where the budget cannot be met, all that can be is away.
  std::vector<Action> Solve(const PagingOptions& options) const;

 private:
  // Moments count on into the next step.
  struct Gap {
    ValueId value;       // In the gap.
    ValueId next_value;  // The same, once the next step has begun.
    int64_t bytes = 0;
    int32_t begin = 0;  // The first moment at which it is not needed.
    int32_t end = 0;    // The next at which it is, or at which it is gone.
    bool returns = true;
    bool changed = true;  // Since the buffer's gap before, or that gap's copy has been given up.
    bool unused = false;  // The buffer is never needed.
    int32_t before = -1;  // That gap, if any.
  };
  struct Use;
  class Solver;

  void AddMoments(const Demands& demands, std::vector<int32_t>& merged);
  void AddGaps(std::span<const Use> uses, int32_t end, bool freed, Paging least);
  bool MayLeave(const Gap& gap, Paging least) const;

  const Step& step_;
  std::vector<Action> reruns_;
  std::vector<Demands::Moment> moments_;
  double seconds_ = 0;
  std::vector<Gap> gaps_;
  std::vector<int64_t> floors_;  // At each moment, with everything away that can be.
};

}  // namespace lowtide::core

#endif  // LOWTIDE_PLANNER_PAGING_H_
