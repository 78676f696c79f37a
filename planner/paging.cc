// PagingProblem: finds the gaps. paging_solver.cc chooses among them.

#include "planner/paging.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace lowtide::core {

struct PagingProblem::Use {
  int32_t moment = 0;
  ValueId value;  // From then on.
  bool changes = false;
};

PagingProblem::PagingProblem(const Step& step, std::vector<Action> reruns, const Demands& demands,
                             Paging least)
    : step_(step), reruns_(std::move(reruns)), seconds_(demands.seconds) {
  using What = Demands::Event::What;
  std::vector<int32_t> merged;
  AddMoments(demands, merged);
  const auto count = static_cast<int32_t>(moments_.size());

  // For each value that is on the device: its buffer's uses so far.
  IdVector<ValueId, std::vector<Use>> uses(step.values.size());
  IdVector<ValueId, uint8_t> ended(step.values.size());
  for (const auto [what, id, traced] : demands.events) {
    const int32_t moment = merged[traced];
    const StepValue& value = step.values[id];
    if (what == What::kWritten) {
      uses[id] = std::exchange(uses[value.overwrites], {});
      ended[value.overwrites] = 1;  // If a rerun needs it, it lives on in a copy, which stays.
    }
    if (what == What::kMade) ended[id] = 0;
    if (ended[id] != 0) continue;
    if (what != What::kFreed && what != What::kDropped) {
      uses[id].push_back({moment, id, what == What::kMade || what == What::kWritten});
      continue;
    }
    if (value.unused) uses[id].push_back({-1, id});
    AddGaps(std::exchange(uses[id], {}), moment, /*freed=*/what == What::kFreed, least);
    ended[id] = 1;
  }
  for (ValueId id(0); id < step.values.end_id(); ++id.index) {
    if (step.values[id].unused && ended[id] == 0) uses[id].push_back({-1, id});
    AddGaps(uses[id], count, /*freed=*/true, least);
  }

  std::vector<int64_t> away(2 * moments_.size() + 1);
  for (const Gap& gap : gaps_) {
    away[gap.begin] += gap.bytes;
    away[gap.end] -= gap.bytes;
  }
  std::partial_sum(away.begin(), away.end(), away.begin());
  for (int32_t moment = 0; moment < count; ++moment) {
    floors_.push_back(moments_[moment].bytes - away[moment] - away[moment + count]);
  }
}

// Nothing may move just before a quiet op, so that is one moment with what comes before it.
void PagingProblem::AddMoments(const Demands& demands, std::vector<int32_t>& merged) {
  for (const Demands::Moment& moment : demands.moments) {
    if (moment.quiet && !moments_.empty()) {
      moments_.back().bytes = std::max(moments_.back().bytes, moment.bytes);
    } else {
      moments_.push_back(moment);
    }
    merged.push_back(static_cast<int32_t>(moments_.size()) - 1);
  }
}

// For one buffer, which is gone at `end`: freed, or else dropped, which it must be there for.
void PagingProblem::AddGaps(std::span<const Use> uses, int32_t end, bool freed, Paging least) {
  if (uses.empty()) return;
  const auto count = static_cast<int32_t>(moments_.size());
  const StepValue& last = step_.values[uses.back().value];
  const bool wraps = end == count && last.becomes && !last.unused;
  const size_t first_gap = gaps_.size();
  bool changed = false;
  for (size_t i = 0; i < uses.size(); ++i) {
    const StepValue& value = step_.values[uses[i].value];
    changed |= uses[i].changes || !value.keeps_home;
    const bool is_last = i + 1 == uses.size();
    if (is_last && !freed) break;
    Gap gap{.value = uses[i].value,
            .next_value = is_last && wraps ? last.becomes : uses[i].value,
            .bytes = value.bytes,
            .begin = uses[i].moment + 1,
            .end = !is_last ? uses[i + 1].moment
                   : wraps  ? uses[0].moment + count
                            : end,
            .returns = !is_last || wraps,
            .changed = changed,
            .unused = value.unused,
            .before = gaps_.size() > first_gap ? static_cast<int32_t>(gaps_.size()) - 1 : -1};
    // A saved value that cannot be paged may still leave once the program has let go of it.
    for (const Range busy : value.busy) {
      while (value.paging < least && gap.begin < std::min(gap.end, count) &&
             busy.contains(OpSlot(moments_[gap.begin].op))) {
        ++gap.begin;
      }
    }
    if (gap.begin >= gap.end || !MayLeave(gap, least)) continue;
    gaps_.push_back(gap);
    changed = false;
  }
  if (wraps && gaps_.size() > first_gap) {
    gaps_[first_gap].before = static_cast<int32_t>(gaps_.size()) - 1;
    gaps_[first_gap].changed |= changed;
  }
}

bool PagingProblem::MayLeave(const Gap& gap, Paging least) const {
  const StepValue& value = step_.values[gap.value];
  if (value.paging >= least) return true;
  if (!value.swappable || gap.end > std::ssize(moments_)) return false;
  const Range slots{OpSlot(moments_[gap.begin].op), OpSlot(moments_[gap.end - 1].op) + 1};
  return std::ranges::none_of(
      value.busy, [&](Range busy) { return busy.begin < slots.end - 1 && slots.begin < busy.end; });
}

}  // namespace lowtide::core
