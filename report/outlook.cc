#include "report/outlook.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "base/units.h"

namespace lowtide::core {
namespace {

constexpr int kCurvePoints = 12;
// A curve of plans with reruns takes too long for a longer step, so that gets swaps alone and a
// coarser curve.
constexpr int64_t kLongStepOps = 10'000;
constexpr int kLongStepCurvePoints = 5;

// The points that no other beats in both peak and time.
std::vector<CurvePoint> Frontier(std::vector<CurvePoint> points) {
  std::ranges::sort(points, {}, [](const CurvePoint& point) {
    return std::pair(point.peak_bytes, point.step_seconds);
  });
  std::vector<CurvePoint> frontier;
  for (const CurvePoint& point : points) {
    if (frontier.empty() || (point.peak_bytes > frontier.back().peak_bytes &&
                             point.step_seconds <= frontier.back().step_seconds)) {
      frontier.push_back(point);
    }
  }
  return frontier;
}

}  // namespace

absl::StatusOr<Outlook> LookAhead(const Profile& profile, const Plan* plan,
                                  const ReportProgress& progress) {
  const auto tell = [&progress](int64_t done) {
    if (progress) progress(done, 2);
  };
  Outlook outlook;
  tell(0);
  const bool is_long = std::ssize(profile.graph.ops) > kLongStepOps;
  const int64_t peak_bytes = PeakBytes(profile);
  const int64_t usable_bytes = BudgetSpec().Resolve(peak_bytes, profile.device.capacity_bytes);
  outlook.over_device = peak_bytes > usable_bytes;
  const PlanOptions options{.budget_bytes = outlook.over_device ? usable_bytes : peak_bytes / 2,
                            .strategy = is_long ? Strategy::kSwap : Strategy::kBest,
                            .settle = true};
  if (plan != nullptr && plan->budget_bytes == options.budget_bytes) {
    outlook.target = *plan;
  } else {
    LOWTIDE_ASSIGN_OR_RETURN(outlook.target, MakePlan(profile, options));
  }
  outlook.swaps_alone = is_long;
  tell(1);
  LOWTIDE_ASSIGN_OR_RETURN(
      std::vector<CurvePoint> points,
      BudgetCurve(profile, options, is_long ? kLongStepCurvePoints : kCurvePoints));
  tell(2);
  points.push_back({outlook.target.peak_bytes, outlook.target.step_seconds});
  if (plan != nullptr) points.push_back({plan->peak_bytes, plan->step_seconds});
  outlook.curve = Frontier(std::move(points));
  return outlook;
}

}  // namespace lowtide::core
