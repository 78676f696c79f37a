// An op's call, recorded so that it can be run again with the same result.

#ifndef LOWTIDE_RUNTIME_RECIPE_H_
#define LOWTIDE_RUNTIME_RECIPE_H_

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/Storage.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "runtime/draw.h"
#include "runtime/op_traits.h"

namespace lowtide::core {

struct Tracked;
using TrackedPtr = std::shared_ptr<Tracked>;

// Whether the tensor is nothing but a window on a storage. Others (sparse, quantized, nested,
// subclasses, lazily conjugated) are left alone.
bool IsPlain(const at::TensorBase& tensor);

// The leaf that requires grad which `tensor` is, or is a view of; or null.
const at::TensorBase* TrainedLeaf(const at::TensorBase& tensor);

// How a plain tensor looks at its storage.
struct View {
  View() = default;
  explicit View(const at::TensorBase& tensor);
  // `count` elements in a row, from element `first`.
  View(c10::ScalarType type, int64_t first, int64_t count)
      : sizes{count}, strides{1}, offset(first), dtype(c10::scalarTypeToTypeMeta(type)) {}

  at::Tensor Over(c10::Storage storage) const;
  at::Tensor Over(c10::Storage storage, const c10::VariableVersion& version_counter) const;
  bool operator==(const View&) const = default;

  c10::DimVector sizes;
  c10::DimVector strides;
  int64_t offset = 0;
  caffe2::TypeMeta dtype;
};

// The process-wide settings that choose between matmul and convolution kernels. A `with` block in
// the model may have changed them for this op alone.
struct KernelSettings {
  static KernelSettings Current();
  void Apply() const;
  bool operator==(const KernelSettings&) const = default;

  bool cudnn = false;
  bool cudnn_benchmark = false;
  bool cudnn_deterministic = false;
  bool mkldnn = false;
  std::array<at::Float32Precision, 4> precisions{};
};

// A recipe keeps no memory alive: the ledger sees to its inputs once a value depends on it.
class Recipe {
 public:
  using Find = absl::FunctionRef<TrackedPtr(const at::Tensor&)>;

  // To be called before the op runs. `find` gives the value behind a tensor on the device. Null if
  // some argument cannot be recorded.
  static std::shared_ptr<Recipe> Record(const OpTraits& op, c10::ArrayRef<c10::IValue> arguments,
                                        c10::Device device, Find find);

  Recipe(const OpTraits& op, c10::Device device) : op_(op), device_(device) {}
  Recipe(const Recipe&) = delete;
  Recipe& operator=(const Recipe&) = delete;
  ~Recipe();

  // Runs the op on storages that hold `inputs`, and gives those of `outputs`.
  absl::InlinedVector<c10::Storage, 4> Run(std::span<const c10::Storage> storages) const;

  bool casts() const { return op_.casts; }
  bool is_region() const { return op_.region != OpTraits::Region::kNone; }
  // Whether the two make the same call on the same values. For ops that draw nothing.
  bool Equals(const Recipe& other) const;

  // Set if this stands in for the op that ran: see shortcuts.h.
  struct Shortcut {
    double time_share = 1;
    bool repeats = false;  // Its output has the very bytes of its input.
    at::Tensor (*run)(const at::Tensor& first_argument) = nullptr;  // In place of the op.
  };
  std::optional<Shortcut> shortcut;

  struct Output {
    std::weak_ptr<Tracked> value = {};
    int overwritten_input = -1;  // In place; otherwise it is tensor number `result` of the results.
    int result = -1;
    size_t bytes = 0;
    c10::DimVector strides = {};
  };

  absl::InlinedVector<TrackedPtr, 3> inputs;
  absl::InlinedVector<Output, 1> outputs;
  int64_t sequence = 0;    // Rises with the order in which ops ran.
  int64_t need_bytes = 0;  // Outputs and workspace.

  // The ledger's bookkeeping.
  int dependents = 0;  // Outputs that rely on this recipe now.
  int reruns = 0;      // In backward pass `reruns_pass`.
  int reruns_pass = -1;
  uint64_t survey = 0;

 private:
  // Where a tensor goes among the arguments.
  struct Operand {
    int argument = 0;
    int element = -1;  // In a list.
    int input = -1;    // None for a scratch tensor, which stands in for running statistics.
    bool requires_grad = false;
    View view;

    bool operator==(const Operand&) const = default;
  };

  bool RecordArgument(int index, c10::ArrayRef<c10::IValue> arguments, Find find);
  std::optional<c10::IValue> RecordTensor(const at::Tensor& tensor, Operand operand, Find find);
  torch::jit::Stack Arguments(std::span<const c10::Storage> storages) const;

  const OpTraits& op_;
  c10::Device device_;
  std::vector<c10::IValue> constants_;  // The arguments, less the operands.
  absl::InlinedVector<Operand, 2> operands_;
  bool grad_mode_ = false;
  std::optional<KernelSettings> settings_;
  std::optional<Draw> draw_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_RECIPE_H_
