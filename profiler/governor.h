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
#include "runtime/step_stats.h"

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

class Governor {
 public:
  // Fails if the plan was made for another model or kind of device.
  static absl::StatusOr<std::unique_ptr<Governor>> Create(Subject subject, GovernorOptions options);
  virtual ~Governor() = default;

  // Follows this thread, and the backward passes that it starts, until EndStep. EndStep is also
  // what cleans up after a step that threw. If another governor has a step open, this one joins it
  // until its own EndStep, and the lower budget holds.
  //
  // `size` is any measure of the step's inputs, or 0. A step that is larger than all before it is
  // measured, so that the plan is made for the largest.
  virtual absl::Status BeginStep(int64_t size) = 0;
  absl::Status BeginStep() { return BeginStep(0); }
  virtual absl::Status EndStep() = 0;

  // Whether the open step is this governor's own, and whether it is being measured.
  virtual bool leads() const = 0;
  virtual bool measuring() const = 0;

  virtual const StepStats& last_step() const = 0;
  // The highest peak of any step so far.
  virtual int64_t peak_bytes() const = 0;
  // Of the largest step measured. Each is null until there is one.
  virtual std::shared_ptr<const Profile> profile() const = 0;
  virtual std::shared_ptr<const Plan> plan() = 0;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_PROFILER_GOVERNOR_H_
