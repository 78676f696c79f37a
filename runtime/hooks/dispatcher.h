// Where Lowtide enters PyTorch's dispatcher: below autograd and autocast, for each op.

#ifndef LOWTIDE_RUNTIME_HOOKS_DISPATCHER_H_
#define LOWTIDE_RUNTIME_HOOKS_DISPATCHER_H_

#include <ATen/core/stack.h>
#include <c10/core/DispatchKeySet.h>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "runtime/op_traits.h"

namespace lowtide::core {

// A call on its way to its kernel. The arguments are on top of the stack, and then the results.
struct Call {
  const OpTraits& op;
  c10::DispatchKeySet keys;
  torch::jit::Stack& stack;
  // A tensor subclass, a dispatch mode or a function transform gets it before any kernel does.
  bool wrapped = false;

  c10::ArrayRef<c10::IValue> arguments() const { return torch::jit::last(stack, op.access.size()); }
  c10::ArrayRef<c10::IValue> results() const { return torch::jit::last(stack, op.returns); }
  void Run() const { op.handle.redispatchBoxed(keys, &stack); }
};

class Interceptor {
 public:
  virtual ~Interceptor() = default;

  // Must run the call. Nothing is intercepted meanwhile, so the ops inside a kernel go unseen.
  virtual void OnCall(const Call& call) = 0;

  // Must run `draw`, a kernel that takes random numbers. This comes from every thread, and from
  // inside other kernels too.
  virtual void OnDraw(c10::DeviceType /*type*/, absl::FunctionRef<void()> draw) { draw(); }
};

// Hooks into PyTorch the first time, and into the operators defined since on later calls. Fails if
// this PyTorch does not behave as expected.
absl::Status InstallInterception();

// Sends the calls of this thread, and of the backward passes that it starts, to `interceptor`,
// which must outlive them. Null ends that on all threads: the others find out at their next op.
void Intercept(Interceptor* interceptor);

// The same for another thread. Returns false if there is no interceptor, or this is inside a call.
bool JoinInterception();
void LeaveInterception();
// Sends this thread's calls to every interceptor from now on, though there may be none yet.
void EnlistThread();

// Whether this thread's calls go to an interceptor.
bool Intercepting();

// Whether a dispatch mode, a function transform or a tracer sees this thread's calls too.
bool AnyoneElseWatches();

// Runs a call that did not come through the dispatcher as if it had.
void Announce(const Call& call);

// Lowtide's own ops must not be seen.
class Unintercepted {
 public:
  Unintercepted();
  Unintercepted(const Unintercepted&) = delete;
  Unintercepted& operator=(const Unintercepted&) = delete;
  ~Unintercepted();

 private:
  bool was_intercepted_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_HOOKS_DISPATCHER_H_
