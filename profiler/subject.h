// What a front end knows about the model whose steps are followed. All of it is optional.

#ifndef LOWTIDE_PROFILER_SUBJECT_H_
#define LOWTIDE_PROFILER_SUBJECT_H_

#include <ATen/core/TensorBase.h>
#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/graph.h"
#include "graph/plan.h"
#include "planner/planner.h"

namespace lowtide::core {

struct NamedTensor {
  std::string name;
  Kind kind = Kind::kParameter;
  at::TensorBase tensor;
};

struct Location {
  std::string module;
  std::string source;
  bool in_model = true;
};

// Decides what the subject's compiled regions save.
class Partitioner {
 public:
  virtual ~Partitioner() = default;

  // The budget is 0 while it is a share of a peak that is not known.
  virtual void BeginStep(int64_t budget_bytes, int64_t start_bytes, bool measuring) = 0;

  // These two are given the step that has just been measured.
  // The peak that it would have had with PyTorch's own partitions.
  virtual int64_t UnplannedPeakBytes(const Profile& profile) = 0;
  // Whether the steps to come will differ from it, so that its profile and plan are of no use.
  virtual bool Revise(const Profile& profile, const PlanOptions& options) = 0;
  // Whether it ran the compiler, so that its times are of no use.
  virtual bool Compiled() = 0;
  // For a plan to keep.
  virtual std::vector<PlannedPartition> Partitions() = 0;
};

struct Subject {
  std::string name;
  // By default, the device of the parameters; without any, the GPU if the process is using one.
  std::optional<c10::Device> device;
  // The parameters and buffers, and inputs or optimizer state if they are known.
  std::function<std::vector<NamedTensor>()> tensors;
  // Whether `tensors` has every weight from the start, not just those found on the way.
  bool complete = true;
  // Where the program is now. Called for each op outside backward, while measuring only.
  std::function<Location()> locate;
  bool script_as_written = false;  // As in ModelInfo.
  std::shared_ptr<Partitioner> partitioner = nullptr;
  // Around each step under a limit.
  std::function<void(bool measuring)> before_step = nullptr;
  std::function<void()> after_step = nullptr;
};

// The subject's ModelInfo::fingerprint.
uint64_t Fingerprint(const Subject& subject);

// Fails if the plan is known to be for another model.
absl::Status CheckPlanIsFor(const Plan& plan, const Subject& subject);

// The device that the subject's steps use.
absl::StatusOr<c10::Device> ChooseDevice(const Subject& subject);

// Tells the runtime which tensors are the subject's.
void Declare(const Subject& subject);

// Says that the running step enters `phase`. Backward is recognized without it. Does nothing if no
// step is being followed or timed.
void MarkPhase(Phase phase);

}  // namespace lowtide::core

#endif  // LOWTIDE_PROFILER_SUBJECT_H_
