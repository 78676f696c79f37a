#include "predict/cost/workload.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "graph/tensor_type.h"

namespace lowtide::core::cost {
namespace {

using enum Family;

constexpr std::string_view kConvolutionSizes =
    "batch, in channels, out channels, image side, kernel side, stride, padding";
constexpr std::string_view kAttentionSizes = "batch, heads, queries, keys, head width, [causal]";
constexpr std::string_view kRows = "rows, columns";

constexpr auto kOpTypes = std::to_array<OpType>({
    {"linear", kMatmul, "rows, inputs, outputs"},
    {"bmm", kMatmul, "B, M, N, K"},
    {"conv2d", kConvolution, kConvolutionSizes},
    {"conv2d_backward", kConvolution, kConvolutionSizes},
    {"attention", kAttention, kAttentionSizes},
    {"attention_backward", kAttention, kAttentionSizes},
    {"add", kPointwise, kRows, 3},
    {"mul", kPointwise, kRows, 3},
    {"div", kPointwise, kRows, 3},
    {"pow", kPointwise, kRows, 3},
    {"add_scalar", kPointwise, kRows, 2},
    {"mul_scalar", kPointwise, kRows, 2},
    {"div_scalar", kPointwise, kRows, 2},
    {"pow_scalar", kPointwise, kRows, 2},
    {"broadcast", kPointwise, kRows, 2},
    {"relu", kPointwise, kRows, 2},
    {"gelu", kPointwise, kRows, 2},
    {"tanh", kPointwise, kRows, 2},
    {"silu", kPointwise, kRows, 2},
    {"gelu_backward", kPointwise, kRows, 3},
    {"dropout", kPointwise, kRows, 2},
    {"cast", kPointwise, kRows, 2},
    {"copy", kPointwise, kRows, 2},
    {"fill", kPointwise, kRows, 1},
    {"sum", kRowwise, kRows, 1},
    {"softmax", kRowwise, kRows, 2},
    {"softmax_backward", kRowwise, kRows, 3},
    {"layer_norm", kRowwise, kRows, 2},
    // These read their inputs twice: a column is too long to stay on the chip while it is summed.
    {"layer_norm_backward", kRowwise, kRows, 5},
    {"batch_norm", kRowwise, kRows, 3},
    {"batch_norm_backward", kRowwise, kRows, 5},
    {"other", kOther, kRows, 2},
});

absl::Status SetDtype(const std::string& dtype, Workload& work) {
  work.element_bytes = dtype == "tf32" ? 4 : ParseDtype(dtype).bytes;
  if (dtype == "tf32") {
    work.precision = Precision::kTf32;
  } else if (dtype == "float16") {
    work.precision = Precision::kFloat16;
  } else if (dtype == "bfloat16") {
    work.precision = Precision::kBfloat16;
  } else if (work.element_bytes == 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "'", dtype, "' is not a dtype such as float32, tf32, float16, bfloat16 or int64"));
  }
  return absl::OkStatus();
}

bool SizesSuit(const OpType& type, const std::vector<int64_t>& sizes) {
  constexpr double kMostElements = 1e30;
  const auto most = std::ranges::count(type.sizes, ',') + 1;
  if (std::ssize(sizes) > most || std::ssize(sizes) < most - std::ranges::count(type.sizes, '[')) {
    return false;
  }
  // Padding and the causal flag come last, and may be 0.
  const bool flagged = type.family == kConvolution || type.family == kAttention;
  const std::span positive(sizes.data(), flagged ? most - 1 : most);
  return std::ranges::min(sizes) >= 0 && std::ranges::min(positive) > 0 &&
         Product(positive) < kMostElements;
}

// Each of these sets the geometry and the flops, and gives the number of elements moved.

double Multiply(const std::vector<double>& size, Workload& work) {
  const size_t first = size.size() - 3;
  work.count = first == 0 ? 1 : size[0];
  work.rows = size[first];
  work.depth = size[first + 1];
  work.columns = size[first + 2];
  work.flops = 2 * work.count * work.rows * work.depth * work.columns;
  return work.count * (work.depth * (work.rows + work.columns) + work.rows * work.columns);
}

double Convolve(const std::vector<double>& size, bool backward, Workload& work) {
  const double batch = size[0];
  const double channels = size[1];
  const double padding = size[6];
  work.side = size[3];
  work.kernel = size[4];
  work.stride = size[5];
  const double out_side =
      std::floor(std::max(work.side + 2 * padding - work.kernel, 0.0) / work.stride) + 1;
  work.rows = batch * out_side * out_side;
  work.columns = size[2];
  work.depth = channels * work.kernel * work.kernel;
  const double products = backward ? 2 : 1;  // One for each gradient.
  work.flops = products * 2 * work.rows * work.depth * work.columns;
  // cuDNN takes float32 as TF32 unless PyTorch is told otherwise.
  if (work.precision == Precision::kFloat32) work.precision = Precision::kTf32;
  return products *
         (batch * channels * work.side * work.side + work.columns * (work.depth + work.rows));
}

double Attend(const std::vector<double>& size, bool backward, Workload& work) {
  work.count = size[0] * size[1];
  work.rows = size[2];
  work.columns = size[3];
  work.depth = size[4];
  work.causal = size.size() > 5 && size[5] != 0;
  const double products = backward ? 5 : 2;  // Backward works the scores out again.
  work.flops =
      products * (work.causal ? 1 : 2) * work.count * work.rows * work.columns * work.depth;
  return (backward ? 4 : 2) * work.count * (work.rows + work.columns) * work.depth;
}

}  // namespace

std::span<const OpType> OpTypes() { return kOpTypes; }

absl::StatusOr<Workload> WorkloadOf(const OpShape& shape) {
  const auto* const type = std::ranges::find(kOpTypes, shape.op, &OpType::name);
  if (type == kOpTypes.end()) {
    const auto name = [](std::string* text, const OpType& known) { text->append(known.name); };
    return absl::InvalidArgumentError(absl::StrCat("'", shape.op, "' is not one of the ops ",
                                                   absl::StrJoin(kOpTypes, ", ", name)));
  }
  if (!SizesSuit(*type, shape.sizes)) {
    return absl::InvalidArgumentError(absl::StrCat("the shape of ", shape.op, " lists ",
                                                   std::string(type->sizes), ", which ",
                                                   absl::StrJoin(shape.sizes, "x"), " does not"));
  }
  Workload work{.type = static_cast<int>(type - kOpTypes.begin())};
  if (absl::Status status = SetDtype(shape.dtype, work); !status.ok()) return status;

  const std::vector<double> size(shape.sizes.begin(), shape.sizes.end());
  const bool backward = shape.op.ends_with("_backward");
  double elements = 0;
  if (type->family == kMatmul) {
    elements = Multiply(size, work);
  } else if (type->family == kConvolution) {
    elements = Convolve(size, backward, work);
  } else if (type->family == kAttention) {
    elements = Attend(size, backward, work);
  } else {
    work.rows = size[0];
    work.columns = size[1];
    elements = type->passes * work.rows * work.columns;
  }
  work.bytes = elements * work.element_bytes;
  if (shape.op == "dropout") work.bytes += work.rows * work.columns;  // The mask.
  if (shape.op == "cast") work.bytes = (4 + 2) * work.rows * work.columns;
  if (shape.bytes > 0) work.bytes = shape.bytes;
  return work;
}

}  // namespace lowtide::core::cost
