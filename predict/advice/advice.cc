#include "predict/advice/advice.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"

namespace lowtide::core {

absl::StatusOr<const MethodAdvice*> FindMethod(const Advice& advice, const std::string& name) {
  const auto found = std::ranges::find(advice.methods, name, &MethodAdvice::name);
  if (found != advice.methods.end()) return &*found;
  const auto named = [](std::string* text, const MethodAdvice& method) { *text += method.name; };
  return absl::InvalidArgumentError(absl::StrCat("There is no method '", name, "'. Use one of ",
                                                 absl::StrJoin(advice.methods, ", ", named), "."));
}

Estimate MakeEstimate(const Advice& advice, int64_t batch, int64_t peak_bytes, double step_seconds,
                      int64_t accumulation_steps) {
  constexpr double kClockTick = 1e-9;
  step_seconds = std::max(step_seconds, kClockTick);
  const double items = static_cast<double>(accumulation_steps) *
                       std::pow(static_cast<double>(batch), advice.throughput_power);
  return {.batch = batch,
          .accumulation_steps = accumulation_steps,
          .peak_bytes = peak_bytes,
          .step_seconds = step_seconds,
          .throughput = items / step_seconds,
          .fits = peak_bytes <= advice.budget_bytes};
}

absl::StatusOr<Estimate> Interpolate(const Advice& advice, const std::string& method,
                                     int64_t batch) {
  LOWTIDE_ASSIGN_OR_RETURN(const MethodAdvice* found, FindMethod(advice, method));
  const std::vector<Estimate>& estimates = found->estimates;
  const auto above = std::ranges::lower_bound(estimates, batch, {}, &Estimate::batch);
  if (above != estimates.end() && above->batch == batch) return *above;
  if (above == estimates.begin() || above == estimates.end()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "Saved advice has ", method, " for batch sizes from ", estimates.front().batch, " to ",
        estimates.back().batch, " only. Measure again to ask about ", batch, "."));
  }
  const Estimate& below = above[-1];
  const double share =
      static_cast<double>(batch - below.batch) / static_cast<double>(above->batch - below.batch);
  return MakeEstimate(advice, batch,
                      std::llround(std::lerp(below.peak_bytes, above->peak_bytes, share)),
                      std::lerp(below.step_seconds, above->step_seconds, share));
}

}  // namespace lowtide::core
