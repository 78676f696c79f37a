#include "profiler/layer_bench.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/randn_like.h>

#include <algorithm>
#include <functional>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "profiler/op_bench.h"

namespace lowtide::core {
namespace {

// Far beyond any real layer, and low enough that products of two cannot overflow.
constexpr int64_t kMaxSetting = int64_t{1} << 24;

absl::Status CheckLayer(const at::Tensor& input, std::initializer_list<int64_t> settings) {
  if (!input.is_floating_point() || input.dim() == 0 || input.numel() == 0) {
    return absl::InvalidArgumentError("A layer's input is a floating-point tensor with elements.");
  }
  if (std::ranges::min(settings) < 1 || std::ranges::max(settings) > kMaxSetting) {
    return absl::InvalidArgumentError(
        absl::StrFormat("A layer's sizes go from 1 to %d.", kMaxSetting));
  }
  return absl::OkStatus();
}

LayerTimes TimeLayer(const at::Tensor& weight, const std::function<at::Tensor()>& forward,
                     const std::function<void(const at::Tensor&)>& backward) {
  const at::Tensor gradient = at::randn_like(forward());
  const int64_t products_per_output = weight.numel() / weight.size(0);
  return {.output_shape = gradient.sizes().vec(),
          .forward_seconds = TimeAlone(weight.device(), forward),
          .backward_seconds = TimeAlone(weight.device(), [&] { backward(gradient); }),
          .forward_flops =
              2 * static_cast<double>(gradient.numel()) * static_cast<double>(products_per_output)};
}

}  // namespace

absl::StatusOr<LayerTimes> TimeConvolution(const at::TensorBase& input, const Convolution& layer) {
  const at::Tensor x(input);
  LOWTIDE_RETURN_IF_ERROR(
      CheckLayer(x, {layer.out_channels, layer.kernel, layer.stride, layer.dilation, layer.groups,
                     std::min(layer.padding, kMaxSetting) + 1}));
  if (x.dim() < 3 || x.dim() > 5) {
    return absl::InvalidArgumentError(
        "A convolution's input is a batch, channels and one to three sizes, as in 32x64x56x56.");
  }
  if (x.size(1) % layer.groups != 0 || layer.out_channels % layer.groups != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%d groups do not divide both %d input and %d output channels.",
                        layer.groups, x.size(1), layer.out_channels));
  }
  const int64_t reach = (layer.dilation * (layer.kernel - 1)) + 1;
  if (reach > std::ranges::min(x.sizes().slice(2)) + (2 * layer.padding)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "The kernel spans %d elements, more than the padded input. Make it smaller, or pad more.",
        reach));
  }

  const auto each = [&x](int64_t setting) { return std::vector<int64_t>(x.dim() - 2, setting); };
  std::vector<int64_t> shape = each(layer.kernel);
  shape.insert(shape.begin(), {layer.out_channels, x.size(1) / layer.groups});
  const at::Tensor weight = at::randn(shape, x.options()).contiguous(x.suggest_memory_format());
  const at::Tensor bias = at::randn({layer.out_channels}, x.options());
  const auto stride = each(layer.stride);
  const auto padding = each(layer.padding);
  const auto dilation = each(layer.dilation);
  const auto output_padding = each(0);
  return TimeLayer(
      weight,
      [&] {
        return at::convolution(x, weight, bias, stride, padding, dilation, /*transposed=*/false,
                               output_padding, layer.groups);
      },
      [&](const at::Tensor& gradient) {
        at::convolution_backward(gradient, x, weight, bias.sizes(), stride, padding, dilation,
                                 /*transposed=*/false, output_padding, layer.groups,
                                 {true, true, true});
      });
}

absl::StatusOr<LayerTimes> TimeLinear(const at::TensorBase& input, int64_t out_features) {
  const at::Tensor x(input);
  LOWTIDE_RETURN_IF_ERROR(CheckLayer(x, {out_features}));
  const at::Tensor weight = at::randn({out_features, x.size(-1)}, x.options());
  const at::Tensor bias = at::randn({out_features}, x.options());
  return TimeLayer(
      weight, [&] { return at::linear(x, weight, bias); },
      [&](const at::Tensor& gradient) {
        const at::Tensor rows = gradient.reshape({-1, out_features});
        rows.mm(weight);
        rows.t().mm(x.reshape({-1, x.size(-1)}));
        rows.sum(0);
      });
}

}  // namespace lowtide::core
