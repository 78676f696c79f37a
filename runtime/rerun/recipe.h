// An op's call, recorded so that it can be run again with the same result.

#ifndef LOWTIDE_RUNTIME_RERUN_RECIPE_H_
#define LOWTIDE_RUNTIME_RERUN_RECIPE_H_

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/Storage.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "runtime/op_traits.h"
#include "runtime/rerun/draw.h"
#include "runtime/rerun/settings.h"
#include "runtime/view.h"

namespace lowtide::core {

struct Tracked;
using TrackedPtr = std::shared_ptr<Tracked>;

// Whether cuDNN picks its kernels by timing them. Each thread then has its own picks, so backward's
// would not be forward's.
bool SearchesConvolutions();

// A recipe keeps no memory alive: the lineage sees to its inputs once a value depends on it.
class Recipe {
 public:
  using Find = absl::FunctionRef<TrackedPtr(const at::Tensor&)>;

  // A tensor that is no source is copied into the recipe if it is this small.
  static constexpr int64_t kMostCopiedBytes = 4096;

  // To be called before the op runs. `find` gives the value behind a tensor, if that can be a
  // source. Null if the call cannot be recorded, or might give other bits.
  static std::shared_ptr<Recipe> Record(const OpTraits& op, c10::ArrayRef<c10::IValue> arguments,
                                        c10::Device device, Find find);

  Recipe(const OpTraits& op, c10::Device device, Settings settings)
      : op_(op), device_(device), settings_(settings) {}
  Recipe(const Recipe&) = delete;
  Recipe& operator=(const Recipe&) = delete;
  ~Recipe();

  // Runs the op on storages that hold `inputs`, and gives those of `outputs`.
  absl::InlinedVector<c10::Storage, 4> Run(std::span<const c10::Storage> storages) const;

  const Settings& settings() const { return settings_; }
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
  int64_t sequence = 0;  // Rises with the order in which ops ran.

  // The lineage's bookkeeping.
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
  Settings settings_;
  std::vector<c10::IValue> constants_;  // The arguments, less the operands.
  absl::InlinedVector<Operand, 2> operands_;
  bool grad_mode_ = false;
  std::optional<Draw> draw_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_RERUN_RECIPE_H_
