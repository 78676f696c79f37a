// What the runtime tells a profiler about the step that it follows.

#ifndef LOWTIDE_RUNTIME_OBSERVER_H_
#define LOWTIDE_RUNTIME_OBSERVER_H_

#include <ATen/core/TensorBase.h>

#include <cstdint>
#include <span>
#include <string>

#include "graph/graph.h"
#include "runtime/hooks/dispatcher.h"
#include "runtime/memory/pager.h"
#include "runtime/rerun/tracked.h"

namespace lowtide::core {

// One op as the runtime saw it.
struct SeenOp {
  struct Output {
    TrackedPtr value;
    TrackedPtr overwrites;
    const at::TensorBase* tensor = nullptr;
  };

  const Call& call;
  uint64_t signature = 0;
  std::span<const TrackedPtr> inputs;
  std::span<const Output> outputs;
  // As plain PyTorch would have had them.
  int64_t start_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t end_bytes = 0;
};

// All of these are called under the runtime's lock.
class Observer {
 public:
  virtual ~Observer() = default;

  // If not, ops may be skimmed and values may share their bytes, as in any step.
  virtual bool watches_ops() const { return true; }

  // The line of the program that made it, if that is known.
  virtual std::string SourceOf(const BufferPtr& /*buffer*/) const { return {}; }

  virtual void OnPhase(Phase /*phase*/) {}
  virtual void OnStepEnd(Pager& /*pager*/) {}

  // The host passes from the program to Lowtide, and back.
  virtual void OnEnter() {}
  virtual void OnLeave() {}

  // Before anything is evicted or overwritten for it.
  virtual void BeforeOp(const Call& /*call*/) {}
  virtual void OnInput(const TrackedPtr& /*value*/, const at::TensorBase& /*tensor*/) {}
  virtual void BeforeKernel(const Call& /*call*/) {}
  virtual void AfterKernel() {}
  // Around an eviction that the kernel's allocation calls for.
  virtual void OnInterrupted() {}
  virtual void OnResumed() {}
  virtual void AfterOp(const SeenOp& /*op*/) {}

  // Memory that had been there all along is only now counted.
  virtual void OnAdopted(int64_t /*bytes*/) {}
  virtual void OnSaved(const TrackedPtr& /*value*/) {}
  virtual void OnUnpacked(const TrackedPtr& /*value*/) {}
  virtual void OnUnsaved(const Tracked& /*value*/) {}
  // Raw code may have changed what came before this value in its storage.
  virtual void OnSpoiled(const TrackedPtr& /*value*/) {}
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_OBSERVER_H_
