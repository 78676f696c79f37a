// Where Lowtide enters autograd: in its saving of tensors.

#ifndef LOWTIDE_RUNTIME_HOOKS_AUTOGRAD_H_
#define LOWTIDE_RUNTIME_HOOKS_AUTOGRAD_H_

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

namespace torch::autograd {
class SavedVariable;
}  // namespace torch::autograd

namespace lowtide::core {

// Hooks that yield to those which the program puts on one saved tensor.
struct RemovableHooks : torch::autograd::SavedVariableHooks {
  // The very tensor that autograd would have kept, if there is one and it is still alive.
  virtual at::Tensor Original() = 0;
};

// Any thread may call these.
class Saver {
 public:
  virtual ~Saver() = default;

  // Who keeps the tensor that autograd is about to save; null leaves it to autograd. Not asked
  // while the program's own saved-tensor hooks are active.
  virtual std::unique_ptr<RemovableHooks> OnSave() = 0;

  // `tensor.data = other` is about to give it another storage.
  virtual void BeforeSetData(const at::Tensor& tensor) = 0;
};

// `saver` is never destroyed. Call it again whenever Python's autograd may have been loaded since.
void InstallSaver(Saver& saver);

// Gives a saved tensor back to autograd, if it has removable hooks. With any hooks, backward gets a
// new tensor in place of the one that was saved.
enum class Unhooking : uint8_t { kAlways, kIfOriginalLives };
void Unhook(torch::autograd::SavedVariable& saved, Unhooking when);

// Calls back each time that a leaf's gradient has been added to, until it is destroyed. It keeps
// neither the leaf nor its graph alive.
class GradientWatch {
 public:
  GradientWatch(const at::TensorBase& leaf, std::function<void(const at::Tensor& leaf)> call);
  GradientWatch(const GradientWatch&) = delete;
  GradientWatch& operator=(const GradientWatch&) = delete;
  ~GradientWatch();

  // It ends with the last graph that has the leaf.
  bool ended() const { return hook_.expired(); }

 private:
  std::weak_ptr<std::function<void()>> hook_;  // Takes it off its node.
};

// Tells one backward pass from another; negative outside them.
int CurrentBackwardPass();

// The sequence number of the autograd node that is running, and of the one created last.
std::optional<uint64_t> RunningNodeNumber();
uint64_t LastNodeNumber();

// Whether the running autograd node is one of PyTorch's own, which only read what they saved.
bool InBuiltInNode();

// Whether the tensor comes from the node that was created last, and whether from a custom function.
bool IsNewestOutput(const at::TensorBase& tensor);
bool IsCustomOutput(const at::TensorBase& tensor);

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_HOOKS_AUTOGRAD_H_
