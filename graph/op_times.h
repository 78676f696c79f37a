// The lines of the op cache's file; see profiler/op_cache.h.

#ifndef LOWTIDE_GRAPH_OP_TIMES_H_
#define LOWTIDE_GRAPH_OP_TIMES_H_

#include <compare>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "graph/tensor_type.h"

namespace lowtide::core {

// All that an op's time depends on.
struct OpKey {
  std::string op;         // "aten::add.Tensor"
  std::string arguments;  // Tensors' dtypes, shapes and strides, and the other arguments' values.
  std::string settings;   // PyTorch's switches that choose among kernels.
  std::string device;
  std::string torch_version;

  std::vector<TensorType> tensors() const;
  int64_t first_listed() const;  // The first number in a list among its arguments, or 0.

  auto operator<=>(const OpKey&) const = default;
};

// Each op with its seconds. Passes over lines that are damaged, or of another version.
std::vector<std::pair<OpKey, double>> ParseOpTimes(std::string_view text);

std::string FormatOpTime(const OpKey& key, double seconds);

}  // namespace lowtide::core

#endif  // LOWTIDE_GRAPH_OP_TIMES_H_
