#include "govern/rhythm.h"

#include <algorithm>
#include <utility>

namespace lowtide::core {
namespace {

constexpr int kProfiledPasses = 4;

}  // namespace

bool Rhythm::GoesOn(const StepStats& step) const {
  if (step.updated || step.passes == in_step_) return false;  // Or the last pass was given up.
  // A gradient penalty's first backward leaves its graph for the second.
  if (expected_ == 0) return step.graph_lives && step.passes < kProfiledPasses;
  // A scaler skips an update now and then.
  return before_step_ + step.passes < std::max(2 * expected_, kProfiledPasses);
}

Rhythm::Pass Rhythm::BeginPass(const StepStats& step, int planned_passes) {
  in_step_ = step.passes;
  const int index = before_step_ + step.passes;
  if (index >= expected_) return {};
  if (index == expected_ - 1) return {.planned = planned_passes - 1};
  return {.profiled = index < kProfiledPasses - 1,
          .planned = std::min(index, std::max(planned_passes - 2, 0))};
}

bool Rhythm::EndStep(const StepStats& step) {
  const int before = std::max(expected_, 1);
  in_step_ = 0;
  before_step_ += step.passes;
  if (step.updated && before_step_ > 0) {
    const int counted = std::exchange(before_step_, 0);
    if (std::exchange(last_counted_, counted) == counted || expected_ == 0) expected_ = counted;
  } else if (expected_ > 0 && before_step_ >= std::max(2 * expected_, kProfiledPasses)) {
    expected_ = 0;
  }
  return std::max(expected_, 1) != before;
}

}  // namespace lowtide::core
