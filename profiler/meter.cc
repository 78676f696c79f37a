#include "profiler/meter.h"

#include <algorithm>

#include "base/status.h"
#include "base/units.h"
#include "profiler/timers.h"
#include "runtime/memory/device.h"

namespace lowtide::core {

namespace {

using Clock = std::chrono::steady_clock;

constexpr int kPlainSteps = 5;
constexpr int64_t kFullSpeedBytes = 32 * kMiB;

double SecondsUntilDone(c10::Device device, Clock::time_point start) {
  Synchronize(device);
  return std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace

absl::StatusOr<Profile> ProfileProbe(const std::function<void()>& step, const Subject& subject,
                                     ProfileOptions options, std::optional<int64_t> budget_bytes) {
  LOWTIDE_ASSIGN_OR_RETURN(const c10::Device device, ChooseDevice(subject));
  // The budget may be that of a larger device than this.
  const int64_t device_bytes = BudgetSpec().Resolve(0, CapacityBytes(device));
  options.ceiling_bytes = std::min(device_bytes, budget_bytes.value_or(device_bytes));
  options.timed_steps = 1;
  // The step's own values say little about a larger batch's.
  if (*options.ceiling_bytes >= 8 * kMiB) {
    options.link_probe_bytes = std::min(kFullSpeedBytes, *options.ceiling_bytes / 8);
  }
  LOWTIDE_ASSIGN_OR_RETURN(Profile profile, ProfileStep(step, subject, options));
  if (profile.steps.empty()) return profile;
  profile.steps.resize(kPlainSteps);
  Synchronize(device);
  for (StepTime& plain : profile.steps) {
    const Clock::time_point start = Clock::now();
    step();
    plain = {.forward_seconds = SecondsUntilDone(device, start)};
  }
  return profile;
}

absl::Status Meter::StartIteration(c10::Device device, int64_t batch) {
  LOWTIDE_RETURN_IF_ERROR(CheckBatch(batch));
  Synchronize(device);
  ResetAllocatorPeak(device);
  open_ = {device, batch, Clock::now()};
  return absl::OkStatus();
}

absl::Status Meter::FinishIteration() {
  if (!open_) {
    return absl::InvalidArgumentError("No iteration is open. Start one before finishing it.");
  }
  const double seconds = SecondsUntilDone(open_->device, open_->start);
  iterations_[open_->batch].push_back({AllocatorPeakBytes(open_->device), seconds});
  open_.reset();
  return absl::OkStatus();
}

MeasuredMethod Meter::Result() const {
  MeasuredMethod method{.name = name_, .steps = {}};
  for (auto [batch, costs] : iterations_) {
    if (costs.size() > 1) costs.erase(costs.begin());
    std::ranges::sort(costs, {}, &StepCost::seconds);
    method.steps[batch] = {std::ranges::max(costs, {}, &StepCost::peak_bytes).peak_bytes,
                           costs[(costs.size() - 1) / 2].seconds};
  }
  return method;
}

}  // namespace lowtide::core
