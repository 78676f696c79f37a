#include "profiler/subject.h"

#include <ATen/detail/CUDAHooksInterface.h>

#include <utility>

#include "runtime/follower.h"
#include "runtime/hash.h"
#include "runtime/memory/device.h"

namespace lowtide::core {

uint64_t Fingerprint(const Subject& subject) {
  uint64_t hash = 0;
  if (!subject.tensors) return hash;
  std::optional<std::string> last_name;
  for (const NamedTensor& named : subject.tensors()) {
    // A sharded parameter is followed by this rank's part of it, under the same name.
    if (named.kind != Kind::kParameter || std::exchange(last_name, named.name) == named.name)
      continue;
    for (const int64_t size : named.tensor.sizes()) hash = Mix(hash, size);
    hash = Mix(hash, named.tensor.dim());
  }
  return hash;
}

absl::StatusOr<c10::Device> ChooseDevice(const Subject& subject) {
  std::optional<c10::Device> device = subject.device;
  if (!device && subject.tensors) {
    // If some layers are kept on the CPU, it is still the GPU that is short of memory.
    for (const NamedTensor& named : subject.tensors()) {
      if (!device || (device->is_cpu() && named.tensor.is_cuda())) device = named.tensor.device();
    }
  }
  if (device) return OpenDevice(device->str());
  const at::CUDAHooksInterface& cuda = at::detail::getCUDAHooks();
  return OpenDevice(cuda.hasCUDA() && cuda.hasPrimaryContext(cuda.getCurrentDevice()) ? "cuda"
                                                                                      : "cpu");
}

absl::Status CheckPlanIsFor(const Plan& plan, const Subject& subject) {
  const uint64_t fingerprint = Fingerprint(subject);
  if (plan.model.fingerprint == 0 || fingerprint == 0 || plan.model.fingerprint == fingerprint) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      "The plan was made for another model (" + plan.model.name +
      "): its parameters have other shapes. Profile this model and plan again, or give a budget "
      "in place of the plan.");
}

void Declare(const Subject& subject) {
  Follower* follower = Follower::Engaged();
  if (follower == nullptr || !subject.tensors) return;
  for (const NamedTensor& named : subject.tensors()) {
    follower->Declare(named.tensor, named.kind);
  }
}

void MarkPhase(Phase phase) {
  if (Follower* follower = Follower::Engaged()) follower->MarkPhase(phase);
}

}  // namespace lowtide::core
