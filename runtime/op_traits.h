// What the runtime needs to know about an operator, worked out once from its schema and name.

#ifndef LOWTIDE_RUNTIME_OP_TRAITS_H_
#define LOWTIDE_RUNTIME_OP_TRAITS_H_

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lowtide::core {

struct OpTraits {
  enum class Role : uint8_t {
    kView,      // Neither reads nor writes data.
    kMetadata,  // Changes a tensor in place, but not its data.
    kKernel,    // One of PyTorch's own.
    kForeign,   // A custom op or a collective: it may write to any argument, now or later.
  };
  enum class Access : uint8_t {
    kRead,
    kWrite,
    // Batch norm's running statistics: written in training, whatever the schema says, and read
    // only otherwise.
    kStatistics,
  };
  // For the operators that stand for compiled regions; see region.h.
  enum class Region : uint8_t { kNone, kForward, kBackward, kInference };

  explicit OpTraits(const c10::OperatorHandle& op);

  // Whether this call writes the argument at `index`.
  bool Writes(size_t index, c10::ArrayRef<c10::IValue> arguments) const {
    if (access[index] != Access::kStatistics) return access[index] == Access::kWrite;
    return training_argument < 0 || arguments[training_argument].toBool();
  }

  c10::OperatorHandle handle;
  // PyTorch's own kernel in Lowtide's place, which a factory has in order to find its device.
  std::optional<c10::KernelFunction> selects_backend;
  uint64_t name_hash = 0;
  Role role = Role::kKernel;
  Region region = Region::kNone;
  std::vector<Access> access;  // For each argument.
  size_t returns = 0;
  int training_argument = -1;
  int generator_argument = -1;
  int device_argument = -1;

  // Whether a second run gives the same bits.
  enum class Repeats : uint8_t { kNever, kIfDeterministic, kAlways };
  Repeats repeats = Repeats::kNever;

  // Where a kernel that reads its operands many times has rows that may not depend on one another.
  enum class Rows : uint8_t {
    kNone,
    kFirst,    // In the first dimension.
    kLeading,  // In the first that is longer than 1.
  };
  Rows rows = Rows::kNone;

  bool writes = false;     // To some argument, at least in training.
  bool random = false;     // Draws from a generator.
  bool draws = false;      // Itself, and not through other ops.
  bool allocates = false;  // Its output is uninitialized. Raw code calls these between its steps.
  bool reads_shapes = false;  // Of its arguments, and nothing else.
  bool gathers = false;       // Takes rows of its first argument, by the indices in its second.
  bool fills = false;         // Writes every element of its first argument without reading it.
  bool pointwise = false;
  bool multiplies = false;  // It may call the matmul library.
  bool convolves = false;   // In either pass. With cudnn.benchmark on, it first tries every kernel.
  bool casts = false;
  bool batch_norm = false;  // PyTorch's own kernel, not a library's.
  bool copies = false;      // The kind of op with which sharded training refills a weight.
  bool collective = false;  // It goes on using its arguments after it has returned.
  bool shares = false;      // Its result comes to own its argument's memory too.
  bool lists = false;       // It does the same to each place of its lists, one apart from another.
};

// Whether that op of `aten`, such as "addmm", is known to give the same bits twice.
bool AlwaysRepeats(const std::string& name, const std::string& overload);

// Calls `visit` on each defined tensor in an argument or a result.
template <typename Visit>
void ForEachTensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) {
      if (!element.isTensor() && !element.isNone() && !element.isList()) return;
      ForEachTensor(element, visit);
    }
  }
}

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_OP_TRAITS_H_
