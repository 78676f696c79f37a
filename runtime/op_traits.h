// What the runtime needs to know about an operator, worked out once from its schema and name.

#ifndef LOWTIDE_RUNTIME_OP_TRAITS_H_
#define LOWTIDE_RUNTIME_OP_TRAITS_H_

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <vector>

namespace lowtide::core {

struct OpTraits {
  enum class Role : uint8_t {
    kView,      // Neither reads nor writes data.
    kRestride,  // Changes a tensor's shape in place, and with it the version, but not the data.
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
  // How its outputs can outgrow its inputs.
  enum class Growth : uint8_t {
    kBroadcast,
    kMatmul,
    kConvolution,
    kLookup,
    kTable,  // A lookup's gradient.
    kRepeat,
    kResample,
    kSelection,  // By the input's contents, so that equal sizes do not mean equal needs.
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
  uint64_t name_hash = 0;
  Role role = Role::kKernel;
  Growth growth = Growth::kBroadcast;
  Region region = Region::kNone;
  std::vector<Access> access;  // For each argument.
  size_t returns = 0;
  int training_argument = -1;
  int generator_argument = -1;
  int device_argument = -1;
  int dtype_argument = -1;
  int size_argument = -1;

  bool skimmable = false;  // Its sizes decide what it allocates, and its schema what it writes.
  bool writes = false;     // To some argument, at least in training.
  bool rerunnable = false;
  bool racy = false;       // Gives the same bits twice only with deterministic algorithms on.
  bool random = false;     // Draws from a generator.
  bool allocates = false;  // Its output is uninitialized.
  bool fills = false;      // Writes every element of its first argument without reading it.
  bool convolves = false;  // In either pass. With cudnn.benchmark on, it first tries every kernel.
  bool casts = false;
  bool batch_norm = false;  // PyTorch's own kernel, not a library's.
  bool copies = false;      // The kind of op with which sharded training refills a weight.
};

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
