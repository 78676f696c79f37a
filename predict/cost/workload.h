// The ops that the cost model knows, and how much work each is at a given shape.

#ifndef LOWTIDE_PREDICT_COST_WORKLOAD_H_
#define LOWTIDE_PREDICT_COST_WORKLOAD_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace lowtide::core::cost {

enum class Family : uint8_t { kMatmul, kConvolution, kAttention, kPointwise, kRowwise, kOther };
inline constexpr int kFamilies = 6;

// Which of a card's rates applies. It says nothing of an op that multiplies no matrices.
enum class Precision : uint8_t { kFloat32, kTf32, kFloat16, kBfloat16 };

struct OpType {
  std::string_view name;
  Family family = Family::kOther;
  std::string_view sizes;  // What its shape lists; those in brackets may be left out.
  double passes = 0;       // For an op on rows: how many tensors of that shape it reads or writes.
};

// A model's inputs follow this order, so a change needs a new format version of its file.
std::span<const OpType> OpTypes();

// An op as a row of a data set has it.
struct OpShape {
  std::string op;     // One of OpTypes().
  std::string dtype;  // "float32", "tf32", "float16", "bfloat16", "int64", ...
  std::vector<int64_t> sizes;
  double bytes = 0;  // Read and written, if that does not follow from the rest.

  auto operator<=>(const OpShape&) const = default;
};

struct Workload {
  int type = 0;  // An index into OpTypes().
  Precision precision = Precision::kFloat32;
  int element_bytes = 4;
  double flops = 0;  // Of matrix products only.
  double bytes = 0;  // If each tensor is read or written once.

  // The op seen as `count` results of `rows` x `columns`, with `depth` products summed for each.
  double count = 1;
  double rows = 1;
  double columns = 1;
  double depth = 1;

  // Of a convolution.
  double side = 1;
  double kernel = 1;
  double stride = 1;

  bool causal = false;

  Family family() const { return OpTypes()[type].family; }
};

// Fails for an unknown op or dtype, or sizes that do not suit the op.
absl::StatusOr<Workload> WorkloadOf(const OpShape& shape);

}  // namespace lowtide::core::cost

#endif  // LOWTIDE_PREDICT_COST_WORKLOAD_H_
