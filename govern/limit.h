// A memory budget on a device, for the steps that a program marks or for the whole process.

#ifndef LOWTIDE_GOVERN_LIMIT_H_
#define LOWTIDE_GOVERN_LIMIT_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "base/units.h"
#include "graph/plan.h"
#include "graph/profile.h"
#include "profiler/subject.h"
#include "runtime/step_stats.h"

namespace lowtide::core {

struct LimitOptions {
  std::optional<BudgetSpec> budget = std::nullopt;  // By default, the plan's.
  std::shared_ptr<const Plan> plan = nullptr;       // Skips the measuring.
  // Whether to measure and plan again when steps outgrow the plan. If not, they are kept inside the
  // budget on demand: with no plan, a percentage and Strategy::kSwap, that swaps all that is saved.
  bool replan = true;
  Strategy strategy = Strategy::kBest;
  std::optional<int64_t> host_limit_bytes = std::nullopt;
  std::string swap_dir = {};
  // A budget that cannot be met is an error after each step, not one warning.
  bool strict = false;
  std::function<void(const std::string&)> warn = nullptr;
  // Throws that error, for a step that no call of EndStep ends.
  std::function<void(const absl::Status&)> fail = nullptr;
};

class Routine;

// While several are in force, the lowest budget holds, and they share one profile and plan.
class Limit : public std::enable_shared_from_this<Limit> {
 public:
  // Fails if the plan was made for another model.
  static absl::StatusOr<std::shared_ptr<Limit>> Create(Subject subject, LimitOptions options);
  Limit(Subject subject, LimitOptions options);
  ~Limit();

  // In force from now until Remove. A step lasts from a forward pass to the first after the weights
  // have been updated.
  absl::Status Impose();
  // Any thread may call this at any moment. With `recall`, the program gets back on the device what
  // was paged out, as far as that fits.
  void Remove(bool recall = true);

  // In force from one until the other, which is one step. EndStep is also what cleans up after a
  // step that threw. Inside another limit's step, this one joins that.
  absl::Status BeginStep();
  absl::Status EndStep();

  bool measuring() const;
  // The highest peak of any step so far. Any thread may ask.
  int64_t peak_bytes() const;
  // These first end a step that only waits for the next to begin.
  StepStats last_step();
  // Of the largest step measured. Each is null until there is one.
  std::shared_ptr<const Profile> profile();
  std::shared_ptr<const Plan> plan();

 private:
  friend class Governor;

  const Subject subject_;
  const LimitOptions options_;
  std::shared_ptr<Routine> own_;   // Made once the device is known.
  std::shared_ptr<Routine> last_;  // That of the last step in which it was in force.
  std::atomic<bool> in_step_ = false;
  std::atomic<int64_t> peak_bytes_ = 0;
  std::atomic<bool> removed_ = false;
};

// An optimizer has just taken its step. A strict limit judges the step now, not as the next begins.
void AfterOptimizer();

// No limit is in force for the life of this, so that a step can be profiled or timed.
class LimitsPaused {
 public:
  LimitsPaused();
  LimitsPaused(const LimitsPaused&) = delete;
  LimitsPaused& operator=(const LimitsPaused&) = delete;
  ~LimitsPaused();
};

}  // namespace lowtide::core

#endif  // LOWTIDE_GOVERN_LIMIT_H_
