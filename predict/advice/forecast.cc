#include "predict/advice/forecast.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "base/status.h"

namespace lowtide::core {
namespace {

// No plan brings a step of this size onto a device, and its sums would overflow.
constexpr int64_t kMostPlannedBytes = int64_t{1} << 50;

// The step as it runs when the gradients of earlier batches are there already: each takes its room
// from the start, and is added to.
void Accumulate(Profile& profile, double bytes_per_second) {
  Graph& graph = profile.graph;
  std::vector<int64_t> made(graph.ops.size());
  std::vector<Value> earlier;
  for (const Value& value : graph.values) {
    if (value.kind != Kind::kGradient || !value.producer || value.overwrites) continue;
    made[value.producer.index] += value.bytes;
    // So that a plan can page it, though it then counts no time for the copies.
    Value& waiting = earlier.emplace_back(value);
    waiting.producer = {};
    waiting.released = waiting.freed = OpId(value.producer.index + 1);
    waiting.unpacked.clear();
    waiting.saved = waiting.recomputable = false;
  }
  graph.values.insert(graph.values.end(), earlier.begin(), earlier.end());
  int64_t waiting_bytes = 0;
  for (size_t i = graph.ops.size(); i-- > 0;) {
    Op& op = graph.ops[i];
    waiting_bytes += made[i];
    op.start_bytes += waiting_bytes;
    op.peak_bytes += waiting_bytes;
    op.end_bytes += waiting_bytes;
    constexpr double kPasses = 3;  // Two reads and a write.
    op.device_seconds += kPasses * static_cast<double>(made[i]) / bytes_per_second;
  }
  profile.steps = {Replay(profile)};
}

class ScaledForecast final : public Forecast {
 public:
  ScaledForecast(std::shared_ptr<const Scaler> scaler, const std::optional<PlanOptions>& options)
      : scaler_(std::move(scaler)), options_(options) {}

  absl::StatusOr<StepCost> At(int64_t batch, int64_t steps) const override {
    const Profile profile = Scaled(batch, steps, Pace::kPlain);
    StepCost cost{PeakBytes(profile), StepSeconds(profile)};
    const bool hopeless = cost.peak_bytes > kMostPlannedBytes;
    if (options_ && cost.peak_bytes > options_->budget_bytes && !hopeless) {
      LOWTIDE_ASSIGN_OR_RETURN(const Plan plan,
                               MakePlan(Scaled(batch, steps, Pace::kFollowed), *options_));
      cost = {plan.peak_bytes, std::max(plan.step_seconds, cost.seconds)};
    }
    const double batch_seconds = cost.seconds - profile.steps.front().optimizer_seconds;
    cost.seconds += static_cast<double>(steps - 1) * batch_seconds;
    return cost;
  }

  absl::StatusOr<int64_t> LowestPeak(int64_t batch) const override {
    const Profile profile = Scaled(batch, 1, Pace::kFollowed);
    if (!options_ || PeakBytes(profile) > kMostPlannedBytes) return PeakBytes(profile);
    LOWTIDE_ASSIGN_OR_RETURN(const auto curve, BudgetCurve(profile, *options_, 2));
    return curve.front().peak_bytes;
  }

 private:
  Profile Scaled(int64_t batch, int64_t steps, Pace pace) const {
    Profile profile = scaler_->At(batch, pace);
    if (steps > 1) Accumulate(profile, scaler_->kernels().bytes_per_second());
    return profile;
  }

  std::shared_ptr<const Scaler> scaler_;
  std::optional<PlanOptions> options_;
};

}  // namespace

absl::StatusOr<int64_t> Forecast::LowestPeak(int64_t batch) const {
  LOWTIDE_ASSIGN_OR_RETURN(const StepCost cost, At(batch, 1));
  return cost.peak_bytes;
}

std::unique_ptr<Forecast> PlainForecast(std::shared_ptr<const Scaler> scaler) {
  return std::make_unique<ScaledForecast>(std::move(scaler), std::nullopt);
}

std::unique_ptr<Forecast> PlannedForecast(std::shared_ptr<const Scaler> scaler,
                                          const PlanOptions& options) {
  return std::make_unique<ScaledForecast>(std::move(scaler), options);
}

}  // namespace lowtide::core
