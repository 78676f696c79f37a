// What Lowtide registers for one operator.

#ifndef LOWTIDE_RUNTIME_HOOKS_KERNEL_H_
#define LOWTIDE_RUNTIME_HOOKS_KERNEL_H_

#include <ATen/core/boxing/KernelFunction.h>

#include <utility>

#include "runtime/hooks/dispatcher.h"

namespace lowtide::core {

// The one key that every thread has on and that autograd does not switch off. PyTorch has kernels
// for it only where no tensor tells the device, as for factories.
inline constexpr c10::DispatchKey kInterceptionKey = c10::DispatchKey::BackendSelect;
inline constexpr c10::DispatchKeySet kBelowInterception(c10::DispatchKeySet::FULL_AFTER,
                                                        kInterceptionKey);

class Kernel final : public c10::OperatorKernel {
 public:
  explicit Kernel(OpTraits traits) : traits_(std::move(traits)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack);

  const OpTraits& traits() const { return traits_; }
  // Who gets this thread's call, if anyone.
  Interceptor* Listener() const;

 private:
  OpTraits traits_;
};

// Boxing a call takes longer than most of what Lowtide does with it, so the commonest operators get
// a typed way into their Kernel too. Others are left as they are.
void AddUnboxedEntry(const c10::OperatorName& name, c10::KernelFunction& kernel);

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_HOOKS_KERNEL_H_
