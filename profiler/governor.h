// Keeps a training run inside a budget: measures a step when it has to, plans, and follows.

#ifndef LOWTIDE_PROFILER_GOVERNOR_H_
#define LOWTIDE_PROFILER_GOVERNOR_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "graph/plan.h"
#include "graph/profile.h"
#include "graph/units.h"
#include "profiler/subject.h"

namespace lowtide::core {

struct GovernorOptions {
  std::optional<BudgetSpec> budget = std::nullopt;  // By default, the plan's.
  std::shared_ptr<const Plan> plan = nullptr;       // Skips the measuring.
  // Whether to measure and plan again when steps outgrow the plan. If not, they are kept inside the
  // budget on demand: with no plan, a tiny budget and Strategy::kSwap, that swaps everything.
  bool replan = true;
  Strategy strategy = Strategy::kBest;
  std::optional<int64_t> host_limit_bytes = std::nullopt;
  std::string swap_dir = {};
  // A budget that cannot be met is an error from EndStep, not one warning.
  bool strict = false;
  std::function<void(const std::string&)> warn = nullptr;
};

// What the runtime did in one step.
struct StepStats {
  int64_t peak_bytes = 0;
  int64_t swapped_bytes = 0;
  int64_t recomputed_bytes = 0;
  int64_t unplanned_evictions = 0;  // Made on demand, to stay inside the budget.
  int64_t unmatched_ops = 0;        // Not found in the plan.
};

class Governor {
 public:
  // Fails if the plan was made for another model or kind of device.
  static absl::StatusOr<std::unique_ptr<Governor>> Create(Subject subject, GovernorOptions options);
  virtual ~Governor() = default;

  // Follows this thread, and the backward passes that it starts, until EndStep. EndStep is also
  // what cleans up after a step that threw.
  virtual absl::Status BeginStep() = 0;
  virtual absl::Status EndStep() = 0;

  virtual const StepStats& last_step() const = 0;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_PROFILER_GOVERNOR_H_
