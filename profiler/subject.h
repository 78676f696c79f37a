// What a front end knows about the model whose steps are followed. All of it is optional.

#ifndef LOWTIDE_PROFILER_SUBJECT_H_
#define LOWTIDE_PROFILER_SUBJECT_H_

#include <ATen/core/TensorBase.h>
#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/graph.h"
#include "graph/plan.h"

namespace lowtide::core {

struct NamedTensor {
  std::string name;
  Kind kind = Kind::kParameter;
  at::TensorBase tensor;
};

struct Location {
  std::string module;
  std::string source;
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
};

// The subject's ModelInfo::fingerprint.
uint64_t Fingerprint(const Subject& subject);

// Fails if the plan is known to be for another model.
absl::Status CheckPlanIsFor(const Plan& plan, const Subject& subject);

// The device that the subject's steps use.
absl::StatusOr<c10::Device> ChooseDevice(const Subject& subject);

// Tells the open step which tensors are the subject's.
void Declare(const Subject& subject);

// Says that the running step enters `phase`. Backward is recognized without it. Does nothing if no
// step is being followed or timed.
void MarkPhase(Phase phase);

}  // namespace lowtide::core

#endif  // LOWTIDE_PROFILER_SUBJECT_H_
