#include "cli/run.h"

#include <algorithm>
#include <chrono>
#include <memory>

#include "absl/strings/str_cat.h"
#include "base/signals.h"
#include "base/status.h"
#include "models/errors.h"
#include "report/progress.h"
#include "runtime/memory/device.h"

namespace lowtide::core {
namespace {

constexpr int64_t kWarmupSteps = 2;

double MedianAfterWarmup(std::vector<double> seconds) {
  seconds.erase(seconds.begin(), seconds.begin() + std::min(kWarmupSteps, std::ssize(seconds) - 1));
  std::ranges::sort(seconds);
  return (seconds[(seconds.size() - 1) / 2] + seconds[seconds.size() / 2]) / 2;
}

absl::Status Step(Trainer& trainer, c10::Device device, Limit* governor) {
  if (governor != nullptr) LOWTIDE_RETURN_IF_ERROR(governor->BeginStep());
  ResetAllocatorPeak(device);  // For each step, so that the digests in between do not count.
  absl::Status status = Catching([&] {
    trainer.Step();
    return absl::OkStatus();
  });
  if (governor != nullptr) status.Update(governor->EndStep());
  return status;
}

}  // namespace

absl::StatusOr<Run> RunSteps(Trainer& trainer, const RunOptions& options) {
  LOWTIDE_RETURN_IF_ERROR(trainer.Start());
  const Subject subject = trainer.subject();
  const c10::Device device = subject.device.value_or(c10::kCPU);
  std::shared_ptr<Limit> governor;
  if (options.governor) {
    LOWTIDE_ASSIGN_OR_RETURN(governor, Limit::Create(subject, *options.governor));
  }

  Run run;
  std::vector<double> seconds;
  ProgressBar bar(options.label);
  for (int64_t step = 0; step < options.steps; ++step) {
    bar.Update(step, options.steps);
    LOWTIDE_RETURN_IF_ERROR(SignalHold::Check());
    LOWTIDE_RETURN_IF_ERROR(trainer.LoadBatch(step));
    Synchronize(device);
    const auto start = std::chrono::steady_clock::now();
    LOWTIDE_RETURN_IF_ERROR(Step(trainer, device, governor.get()));
    Synchronize(device);
    seconds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    run.peak_bytes = std::max(run.peak_bytes, AllocatorPeakBytes(device));
    run.losses.push_back(trainer.LastLoss());
    if (options.digest) run.digests.push_back(trainer.Digests());
  }
  run.step_seconds = MedianAfterWarmup(seconds);
  if (governor) run.last_step = governor->last_step();
  return run;
}

std::optional<std::string> FirstDifference(const Run& a, const Run& b) {
  for (size_t step = 0; step < std::min(a.digests.size(), b.digests.size()); ++step) {
    const auto [in_a, in_b] = std::ranges::mismatch(a.digests[step], b.digests[step]);
    if (in_a == a.digests[step].end() && in_b == b.digests[step].end()) continue;
    return absl::StrCat((in_a != a.digests[step].end() ? in_a : in_b)->what, " in step ", step + 1);
  }
  return std::nullopt;
}

}  // namespace lowtide::core
