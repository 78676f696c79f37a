#include "predict/cost/recognize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "graph/tensor_type.h"

namespace lowtide::core::cost {
namespace {

struct Invocation {
  std::string name;  // "add" for "aten::add_.Tensor"
  std::vector<TensorType> inputs;
  std::vector<TensorType> outputs;  // Empty if they are not known.
  double bytes = 0;                 // Likewise 0.
  int64_t stride = 1;               // Of a convolution whose outputs are not known.

  bool Is(std::initializer_list<std::string_view> names) const {
    return std::ranges::find(names, name) != names.end();
  }
  bool Has(std::string_view part) const { return name.find(part) != std::string::npos; }
};

std::string BareName(std::string_view name) {
  name.remove_prefix(name.rfind(':') + 1);
  name = name.substr(0, name.find('.'));
  if (name.ends_with('_')) name.remove_suffix(1);
  if (name.starts_with('_')) name.remove_prefix(1);
  return std::string(name);
}

// To the model, a type that is not floating is only a width.
std::string DtypeName(const TensorType& tensor) {
  const Dtype& dtype = tensor.dtype;
  if (dtype.bytes > 1 && dtype.name.find("float") != std::string::npos) return dtype.name;
  return dtype.bytes > 4    ? "int64"
         : dtype.bytes == 4 ? "float32"
         : dtype.bytes == 2 ? "float16"
                            : "uint8";
}

int64_t Whole(double number) { return std::llround(std::clamp(number, 1.0, 1e18)); }

OpShape Shaped(std::string op, const TensorType& like, std::vector<int64_t> sizes) {
  return {.op = std::move(op), .dtype = DtypeName(like), .sizes = std::move(sizes)};
}

std::optional<OpShape> AsMatmul(const Invocation& call) {
  const bool bias = call.Is({"addmm", "addmm_activation", "baddbmm"});
  const size_t first = bias ? 1 : 0;
  if (!(bias || call.Is({"mm", "bmm", "scaled_mm", "int_mm"})) || call.inputs.size() < first + 2) {
    return std::nullopt;
  }
  const TensorType& left = call.inputs[first];
  const std::vector<int64_t>& right = call.inputs[first + 1].shape;
  if (right.size() < 2 || right.size() > 3 || left.shape.size() != right.size()) {
    return std::nullopt;
  }
  std::vector<int64_t> sizes = left.shape;
  sizes.push_back(right.back());
  if (sizes.size() == 3 && bias) return Shaped("linear", left, sizes);
  if (sizes.size() == 3) sizes.insert(sizes.begin(), 1);
  return Shaped("bmm", left, sizes);
}

std::optional<OpShape> AsConvolution(const Invocation& call) {
  const bool backward = call.name == "convolution_backward";
  const size_t first = backward ? 1 : 0;
  if (!call.Has("convolution") || call.inputs.size() < first + 2) return std::nullopt;
  const TensorType& input = call.inputs[first];
  const std::vector<int64_t>& image = input.shape;
  const std::vector<int64_t>& weight = call.inputs[first + 1].shape;
  if (image.size() < 3 || weight.size() != image.size() || Product(weight) == 0) {
    return std::nullopt;
  }
  const double area = Product(std::span(image).subspan(2));
  double out_area = area / std::pow(call.stride, image.size() - 2);
  if (backward || !call.outputs.empty()) {
    const std::vector<int64_t>& result = (backward ? call.inputs : call.outputs)[0].shape;
    if (result.size() == image.size()) out_area = Product(std::span(result).subspan(2));
  }
  if (image.size() == 4 && weight[2] == weight[3] && weight[1] == image[1] && out_area <= area) {
    return Shaped(backward ? "conv2d_backward" : "conv2d", input,
                  {image[0], image[1], weight[0], Whole(std::sqrt(area)), weight[2],
                   Whole(std::sqrt(area / std::max(out_area, 1.0))), (weight[2] - 1) / 2});
  }
  // Grouped, transposed or not flat: the matrix products that it amounts to.
  const int64_t groups = out_area > area ? 1 : std::max<int64_t>(image[1] / weight[1], 1);
  const double rows = (backward ? 2 : 1) * static_cast<double>(image[0]) * std::min(area, out_area);
  OpShape shape = Shaped("bmm", input,
                         {groups, Whole(rows), Whole(Product(std::span(weight).subspan(1))),
                          std::max<int64_t>(weight[0] / groups, 1)});
  shape.bytes = call.bytes;
  return shape;
}

std::optional<OpShape> AsAttention(const Invocation& call) {
  const bool backward = call.Has("backward");
  const size_t first = backward ? 1 : 0;
  if (!call.Has("scaled_dot_product") || call.inputs.size() < first + 2) return std::nullopt;
  const std::vector<int64_t>& query = call.inputs[first].shape;
  const std::vector<int64_t>& key = call.inputs[first + 1].shape;
  if (query.size() != 4 || key.size() != 4) return std::nullopt;
  return Shaped(backward ? "attention_backward" : "attention", call.inputs[first],
                {query[0], query[1], query[2], key[2], query[3]});
}

std::string RowOpName(const Invocation& call) {
  static const absl::flat_hash_map<std::string, const char*> kAlike = {
      {"relu", "relu"},
      {"gelu", "gelu"},
      {"silu", "silu"},
      {"sigmoid", "silu"},
      {"tanh", "tanh"},
      {"exp", "tanh"},
      {"neg", "mul_scalar"},
      {"gelu_backward", "gelu_backward"},
      {"silu_backward", "gelu_backward"},
      {"tanh_backward", "mul"},
      {"threshold_backward", "mul"},
      {"native_dropout", "dropout"},
      {"to_copy", "cast"},
      {"clone", "copy"},
      {"copy", "copy"},
      {"cat", "copy"},
      {"fill", "fill"},
      {"zero", "fill"},
      {"sum", "sum"},
      {"mean", "sum"},
      {"softmax", "softmax"},
      {"safe_softmax", "softmax"},
      {"log_softmax", "softmax"},
      {"softmax_backward_data", "softmax_backward"},
      {"log_softmax_backward_data", "softmax_backward"},
      {"native_layer_norm", "layer_norm"},
      {"fused_rms_norm", "layer_norm"},
      {"native_layer_norm_backward", "layer_norm_backward"},
      {"fused_rms_norm_backward", "layer_norm_backward"},
  };
  if (const auto alike = kAlike.find(call.name); alike != kAlike.end()) return alike->second;
  if (call.Has("batch_norm")) return call.Has("backward") ? "batch_norm_backward" : "batch_norm";
  if (!call.Is({"add", "sub", "mul", "div", "pow"})) return "other";
  const std::string name = call.name == "sub" ? "add" : call.name;
  const std::vector<TensorType>& in = call.inputs;
  if (in.size() < 2 || in[0].shape.empty() || in[1].shape.empty()) return name + "_scalar";
  return in[0].shape == in[1].shape ? name : "broadcast";
}

std::optional<OpShape> AsRows(const Invocation& call) {
  std::vector<TensorType> tensors = call.inputs;
  tensors.insert(tensors.end(), call.outputs.begin(), call.outputs.end());
  const std::string op = RowOpName(call);
  if (tensors.empty() || (op == "other" && call.bytes == 0)) return std::nullopt;
  const TensorType& largest = *std::ranges::max_element(tensors, {}, &TensorType::elements);
  if (largest.elements() == 0) return std::nullopt;
  const bool by_channel = op.starts_with("batch_norm") && largest.shape.size() > 1;
  const int64_t columns = largest.shape.empty() ? 1
                          : by_channel          ? largest.shape[1]
                                                : largest.shape.back();
  OpShape shape =
      Shaped(op, largest, {Whole(largest.elements() / static_cast<double>(columns)), columns});
  if (!by_channel && op != "layer_norm_backward") shape.bytes = call.bytes;
  return shape;
}

bool OnlyAllocates(const Invocation& call) { return call.Has("empty") || call.name == "resize"; }

std::optional<OpShape> Match(const Invocation& call) {
  if (OnlyAllocates(call)) return std::nullopt;
  for (const auto matcher : std::array{AsMatmul, AsConvolution, AsAttention, AsRows}) {
    if (auto shape = matcher(call); shape && WorkloadOf(*shape).ok()) return shape;
  }
  return std::nullopt;
}

double BytesMoved(const Graph& graph, const Op& op, const Invocation& call) {
  // An argument may be a part of its storage, or an expansion of it: the smaller of the two counts.
  double stored = 0;
  double viewed = 0;
  for (const ValueId id : op.inputs) stored += static_cast<double>(graph[id].bytes);
  for (const TensorType& input : call.inputs) viewed += input.bytes();
  const bool all_listed =
      !op.unlisted_arguments && !call.inputs.empty() &&
      std::ranges::all_of(call.inputs, [](const TensorType& type) { return type.dtype.bytes > 0; });
  double read = all_listed && stored > 0 ? std::min(stored, viewed) : std::max(stored, viewed);

  double written = 0;
  for (const ValueId id : op.outputs) written += static_cast<double>(graph[id].bytes);
  const bool in_place = op.name.ends_with('_') && op.outputs.size() <= 1 && !call.inputs.empty();
  if (in_place) written = call.inputs[0].bytes();

  if (in_place && call.Is({"copy", "fill", "zero", "bernoulli", "normal", "uniform"})) {
    read = viewed - written;
  } else if (call.name.ends_with("_like") || call.name.starts_with("new_") ||
             call.Has("nll_loss")) {
    read = 0;
  } else if (call.Is({"embedding", "index", "index_select", "gather"})) {
    read = std::min(read, written);
  }
  return read + written;
}

bool IsFloat32Product(const OpShape& shape) {
  return shape.dtype == "float32" && (shape.op == "linear" || shape.op == "bmm");
}

}  // namespace

std::optional<OpShape> Recognize(const Graph& graph, const Op& op) {
  Invocation call{.name = BareName(op.name), .inputs = op.arguments, .outputs = {}};
  for (const ValueId id : op.outputs) {
    const Value& value = graph[id];
    if (!value.overwrites) call.outputs.push_back({.dtype = value.dtype, .shape = value.shape});
  }
  call.bytes = BytesMoved(graph, op, call);
  return Match(call);
}

std::optional<OpShape> RecognizeCached(const OpKey& key) {
  Invocation call{.name = BareName(key.op), .inputs = key.tensors(), .outputs = {}};
  call.stride = std::max<int64_t>(key.first_listed(), 1);  // A convolution's first list.
  // What these move depends on their results, or on more than their largest tensor.
  if (call.Is({"to_copy", "cat"})) return std::nullopt;
  return Match(call);
}

bool UsesTf32(const Graph& graph, const Card& card) {
  constexpr double kLeastTrustedSeconds = 10e-6;
  return card.Has(Precision::kTf32) && std::ranges::any_of(graph.ops, [&](const Op& op) {
           const std::optional<OpShape> shape = Recognize(graph, op);
           return shape && IsFloat32Product(*shape) && op.name.ends_with("mm") &&
                  op.device_seconds > kLeastTrustedSeconds &&
                  WorkloadOf(*shape)->flops >
                      op.device_seconds * card.FlopsPerSecond(Precision::kFloat32);
         });
}

void AllowTf32(OpShape& shape) {
  if (IsFloat32Product(shape)) shape.dtype = "tf32";
}

}  // namespace lowtide::core::cost
