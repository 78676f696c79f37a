// Where Lowtide enters PyTorch's dispatcher: just above the kernels, on every thread.

#ifndef LOWTIDE_RUNTIME_HOOKS_DISPATCHER_H_
#define LOWTIDE_RUNTIME_HOOKS_DISPATCHER_H_

#include <ATen/core/stack.h>
#include <c10/core/DispatchKeySet.h>

#include <optional>
#include <span>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "runtime/op_traits.h"

namespace lowtide::core {

// A call on its way to its kernel. The arguments are on top of the stack, and then the results.
struct Call {
  const OpTraits& op;
  c10::DispatchKeySet keys;
  torch::jit::Stack& stack;

  c10::ArrayRef<c10::IValue> arguments() const { return torch::jit::last(stack, op.access.size()); }
  c10::ArrayRef<c10::IValue> results() const { return torch::jit::last(stack, op.returns); }
  void Run() const;
};

// A call of a common operator, before its arguments are put on a stack.
struct UnboxedCall {
  const OpTraits& op;
  std::span<const at::Tensor*> tensors;              // The defined ones, in order.
  std::optional<c10::Device> device = std::nullopt;  // If an argument names one.
};

// Nothing is intercepted inside these, so the ops inside a kernel go unseen.
class Interceptor {
 public:
  virtual ~Interceptor() = default;

  // Must run the call.
  virtual void OnCall(const Call& call) = 0;

  // Runs `kernel` and returns true, or else the call comes again, boxed.
  virtual bool Skim(const UnboxedCall& /*call*/, absl::FunctionRef<void()> /*kernel*/) {
    return false;
  }

  // Must run `draw`, a kernel that takes random numbers. This comes from inside other kernels too.
  virtual void OnDraw(c10::DeviceType /*type*/, absl::FunctionRef<void()> draw) { draw(); }
};

// Hooks into PyTorch the first time, and into the operators defined since on later calls. Fails if
// this PyTorch does not behave as expected.
absl::Status InstallInterception();

// Sends the calls of all threads to `interceptor`, which must outlive them. Null ends that.
void Intercept(Interceptor* interceptor);

// Whether this thread's next call would go to an interceptor.
bool Intercepting();

// Whether a dispatch mode, a function transform or a tracer sees this thread's calls too.
bool AnyoneElseWatches();

// Whether this thread's calls are those of a tensor subclass's or a dispatch mode's handler.
bool InsideHandler();

// Runs a call that did not come through the dispatcher as if it had.
void Announce(const Call& call);

// Lowtide's own ops must not be seen.
class Unintercepted {
 public:
  Unintercepted() : outer_(std::exchange(active_, true)) {}
  Unintercepted(const Unintercepted&) = delete;
  Unintercepted& operator=(const Unintercepted&) = delete;
  ~Unintercepted() { active_ = outer_; }

  static bool active() { return active_; }

 private:
  static constinit thread_local bool active_;
  bool outer_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_HOOKS_DISPATCHER_H_
