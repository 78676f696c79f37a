// What one limit learns of the steps on one device: it measures a step when it has to, plans, and
// has the runtime follow.

#ifndef LOWTIDE_GOVERN_ROUTINE_H_
#define LOWTIDE_GOVERN_ROUTINE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "govern/ceiling.h"
#include "govern/limit.h"
#include "govern/rhythm.h"
#include "profiler/recorder.h"
#include "runtime/follower.h"

namespace lowtide::core {

class Routine {
 public:
  Routine(Subject subject, LimitOptions options, c10::Device device);

  c10::Device device() const { return follower_.device(); }

  // The budgets of the other limits that are in force. They hold until the step after the next.
  void Share(const LimitOptions& other);
  // What the runtime is to be engaged with.
  Regime RegimeFor(Guide* guide);

  // `size` is any measure of the step's inputs, or 0. A step that is larger than all before it is
  // measured, so that the plan is made for the largest.
  void BeginStep(int64_t size);
  // Whether another pass would belong to the open step.
  bool GoesOn() const;
  void BeginPass();
  // Fails if the limit is strict and was not met.
  absl::Status EndStep();

  bool measuring() const { return recorder_ != nullptr; }
  bool has_trained() const { return trained_.has_value(); }
  const StepStats& last_step() const { return last_step_; }
  // Reading the loss may begin a step that never gets further.
  const StepStats& last_training_step() const { return trained_ ? *trained_ : last_step_; }
  std::shared_ptr<const Profile> profile() const { return profile_; }
  std::shared_ptr<const Plan> plan();

 private:
  int64_t BudgetBytes() const;
  int64_t AimBytes() const;
  int64_t LimitBytes() const;
  bool ShouldMeasure() const;
  Observer* observer() const;
  void Learn(std::unique_ptr<Recorder> recorder);
  void Repartition(Partitioner& partitioner);
  void Calibrate(const PhaseTimer& timer);
  PlanOptions PlanningOptions() const;
  std::optional<double> SecondsAt(int64_t bytes) const;
  void Replan();
  void Adopt(std::shared_ptr<const Plan> plan);
  absl::Status Judge();

  const Subject subject_;
  const LimitOptions options_;
  Follower& follower_;
  const std::shared_ptr<const HostOptions> host_;
  int64_t capacity_bytes_;
  Ceiling ceiling_;
  Rhythm rhythm_;
  std::vector<BudgetSpec> shared_, shared_before_;

  std::shared_ptr<const Profile> profile_;
  Recorder::Lasting lasting_;
  // Of the profiled step: its peak with PyTorch's own partitions, and those that it had.
  int64_t profile_peak_bytes_ = 0;
  std::vector<PlannedPartition> partitions_;
  std::shared_ptr<const Plan> plan_;
  std::shared_ptr<Policy> policy_;
  std::optional<std::pair<int64_t, int64_t>> planned_for_;  // Budget and host limit.
  int64_t unplanned_peak_bytes_ = 0;

  bool in_step_ = false;
  std::unique_ptr<Recorder> recorder_;
  std::unique_ptr<PhaseTimer> timer_;
  int64_t steps_on_profile_ = 0;
  int64_t steps_ = 0;
  int64_t size_ = 0;
  int64_t start_bytes_ = 0;  // As plain PyTorch would have had them.
  int64_t limit_bytes_ = kNoLimit;
  int measurements_ = 0;
  int64_t measured_size_ = 0;
  int64_t measured_start_bytes_ = 0;
  bool outgrown_ = false;
  int64_t next_remeasure_step_ = 0;

  StepStats last_step_;
  std::optional<StepStats> trained_;  // The last step that had a backward pass.
  bool warned_ = false;
  bool warned_of_planner_ = false;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_GOVERN_ROUTINE_H_
