#include "govern/ceiling.h"

#include <algorithm>
#include <utility>

namespace lowtide::core {
namespace {

// One flush may come of a new plan, or of an evaluation between steps.
constexpr int kFlushesToBeSure = 2;
// What a flush adds to a step: the device runs dry, and memory is unmapped and mapped again.
constexpr double kFlushSeconds = 0.02;
// Shares of the cap.
constexpr double kMostShare = 0.95;  // The rest is for gaps, even when they are joined.
constexpr double kLeastShare = 0.75;
constexpr double kStride = 0.96;

int64_t Share(double share, int64_t bytes) {
  return static_cast<int64_t>(share * static_cast<double>(bytes));
}

}  // namespace

void Ceiling::Expect(int64_t budget_bytes) {
  if (std::exchange(expected_bytes_, budget_bytes) == budget_bytes || !backend_.Caches()) return;
  const int64_t cap_bytes = backend_.CapacityBytes();
  if (budget_bytes < Share(kLeastShare, cap_bytes)) return;
  backend_.MakeExpandable();
  bytes_ = std::min(bytes_, Share(kMostShare, cap_bytes));
}

void Ceiling::BeginStep() {
  const int64_t flushes = backend_.Flushes();
  if (std::exchange(flushes_before_, flushes) < flushes) backend_.MakeExpandable();
}

void Ceiling::EndStep(const StepStats& step, SecondsAt seconds_at) {
  const int64_t flushes = backend_.Flushes() - flushes_before_;
  if (flushes > 0 && backend_.MakeExpandable()) return;
  if (step.out_of_memory_bytes > 0) bytes_ = std::min(bytes_, step.out_of_memory_bytes);
  flushing_steps_ = flushes > 0 ? flushing_steps_ + 1 : 0;
  const bool sure =
      flushes * flushing_steps_ >= kFlushesToBeSure && flushes > 2 * accepted_flushes_;
  // With fixed segments, the next plan might leave no gap for its largest tensor.
  if (!sure || !backend_.Expandable()) return;

  const int64_t cap_bytes = backend_.CapacityBytes();
  const int64_t lower_bytes = Share(kStride, step.peak_bytes);
  const std::optional<double> then =
      lower_bytes >= Share(kLeastShare, cap_bytes) ? seconds_at(lower_bytes) : std::nullopt;
  const std::optional<double> now = then ? seconds_at(step.peak_bytes) : std::nullopt;
  if (now && *then - *now < kFlushSeconds * static_cast<double>(flushes)) {
    bytes_ = std::min(bytes_, lower_bytes);
    flushing_steps_ = 0;
  } else {
    accepted_flushes_ = flushes;
  }
}

}  // namespace lowtide::core
