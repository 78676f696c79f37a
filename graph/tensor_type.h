// A tensor's dtype and shape, and the ways in which they are spelled.

#ifndef LOWTIDE_GRAPH_TENSOR_TYPE_H_
#define LOWTIDE_GRAPH_TENSOR_TYPE_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lowtide::core {

struct Dtype {
  std::string name;  // As in `torch.bfloat16`.
  int bytes = 0;     // 0 if this release of Lowtide does not know the type.

  bool operator==(const Dtype&) const = default;
};

// Takes "bf16", "torch.bfloat16", "c10::BFloat16" and the like. An unknown type keeps its name.
Dtype ParseDtype(std::string_view text);

// "bf16", as in files and reports.
std::string ShortName(const Dtype& dtype);

// As a double, which no shape overflows.
double Product(std::span<const int64_t> sizes);

struct TensorType {
  Dtype dtype;
  std::vector<int64_t> shape;

  double elements() const { return Product(shape); }
  double bytes() const { return elements() * dtype.bytes; }
  bool operator==(const TensorType&) const = default;

  template <typename H>
  friend H AbslHashValue(H state, const TensorType& type) {
    return H::combine(std::move(state), type.dtype.name, type.shape);
  }
};

// "bf16[8,512]"
std::string TypeText(const TensorType& type);

// For files that have only such text. What follows the brackets is passed over.
std::optional<TensorType> ParseTensorType(std::string_view text);

}  // namespace lowtide::core

#endif  // LOWTIDE_GRAPH_TENSOR_TYPE_H_
