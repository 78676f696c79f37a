// The planning problem at the unplanned peak alone, with memory bought at a price.
//
// A value that backward needs is either there at the peak, which costs the price of its bytes, or
// its producer is rerun, which costs time and makes that op's inputs needed. The cheapest choice
// for all values at once is a minimum cut. The price at which it just fits gives both a strong
// first plan and, as a Lagrangian relaxation, a lower bound.

#ifndef LOWTIDE_PLANNER_CUT_H_
#define LOWTIDE_PLANNER_CUT_H_

#include <cstdint>
#include <vector>

#include "planner/editor.h"
#include "planner/layout.h"
#include "planner/step.h"

namespace lowtide::core {

class PeakProblem {
 public:
  struct Solution {
    IdVector<OpId, uint8_t> rerun;
    double price = 0;        // In seconds per byte.
    double seconds = 0;      // Of reruns and swaps.
    int64_t bytes = 0;       // At the peak, after swaps.
    int64_t swap_bytes = 0;  // Which values these are is left open.
  };
  // The solutions on either side of a limit, at the price where they are equally good.
  struct Bracket {
    Solution over;
    Solution under;
    double bound_seconds = 0;  // No solution inside the limit takes less.
  };

  enum class Purpose : uint8_t { kStart, kBound };
  PeakProblem(const Step& step, Means means, Purpose purpose)
      : PeakProblem(step, means, purpose, OpId(0), step.peak_slot) {}
  // At another slot than the peak, for the values that are made from `first` on.
  PeakProblem(const Step& step, Means means, Purpose purpose, OpId first, Slot slot);

  // A cut is blind to what reruns bring back after the peak, so it may chain them through the whole
  // model. This splits forward into that many segments, at narrow places, which no chain leaves.
  void Split(int segments);

  Solution Solve(double price);
  Bracket Enclose(int64_t limit_bytes);
  // Repeated blocks all change at the same price. This follows `under` for just enough of the first
  // ops, and `over` for the rest.
  Solution Blend(const Bracket& bracket, int64_t limit_bytes) const;
  Choices ToChoices(const Solution& solution) const;

  // In the units of Layout::work.
  int64_t work() const { return work_; }

 private:
  enum class Role : uint8_t {
    kFree,    // Takes no more memory at the peak for being read by a rerun.
    kIdle,    // Saved, and needed after the peak.
    kUnused,  // Saved, but not needed again.
    kGone,    // Freed before the peak, unless it is held.
  };

  double RerunSeconds(OpId op) const;
  bool CanRecompute(ValueId value) const;
  void Total(Solution& solution) const;
  void AddSwaps(Solution& solution) const;

  const Step& step_;
  Means means_;
  Purpose purpose_;
  Slot peak_slot_;
  OpId peak_op_;
  IdVector<ValueId, Role> roles_;
  IdVector<ValueId, uint8_t> pinned_;
  int64_t fixed_bytes_ = 0;  // At the peak, without idle and unused values.
  // Swaps cost the first rate, in seconds per byte, up to `hidden_bytes_`, and then the second.
  double hidden_rate_ = 0;
  double stalled_rate_ = 0;
  int64_t hidden_bytes_ = 0;
  int64_t swappable_bytes_ = 0;
  int64_t work_ = 0;
};

// No plan that stays inside the budget by these means is faster.
double LowerBoundSeconds(const Step& step, int64_t budget_bytes, Means means);

}  // namespace lowtide::core

#endif  // LOWTIDE_PLANNER_CUT_H_
