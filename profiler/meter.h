// Measuring for advice: probes, and the whole iterations of a user's own loop.

#ifndef LOWTIDE_PROFILER_METER_H_
#define LOWTIDE_PROFILER_METER_H_

#include <c10/core/Device.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "predict/advice/whole_steps.h"
#include "profiler/profiler.h"

namespace lowtide::core {

// Profiles a step, evicting to stay inside the budget and the device. If it fits without that, the
// profile's steps are ones that Lowtide did not follow at all: a small batch is bound by the host,
// which even marking the phases slows by a tenth. Each has all of its time under forward.
absl::StatusOr<Profile> ProfileProbe(const std::function<void()>& step, const Subject& subject,
                                     ProfileOptions options, std::optional<int64_t> budget_bytes);

// Reads the clock and the allocator's peak, which it resets, and does not follow the step.
class Meter {
 public:
  explicit Meter(std::string name) : name_(std::move(name)) {}

  // Drops an iteration that was started and never finished, as after running out of memory.
  absl::Status StartIteration(c10::Device device, int64_t batch);
  absl::Status FinishIteration();

  // For each batch size the highest peak and the median time, without its first iteration if there
  // are more.
  MeasuredMethod Result() const;

 private:
  struct Open {
    c10::Device device;
    int64_t batch = 0;
    std::chrono::steady_clock::time_point start;
  };

  std::string name_;
  std::optional<Open> open_;
  std::map<int64_t, std::vector<StepCost>> iterations_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_PROFILER_METER_H_
