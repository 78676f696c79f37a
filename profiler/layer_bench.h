// Times one convolution or linear layer, with a bias, on synthetic weights.

#ifndef LOWTIDE_PROFILER_LAYER_BENCH_H_
#define LOWTIDE_PROFILER_LAYER_BENCH_H_

#include <ATen/core/TensorBase.h>

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"

namespace lowtide::core {

// Square kernels, in as many dimensions as the input has after its batch and channels.
struct Convolution {
  int64_t out_channels = 0;
  int64_t kernel = 3;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
  int64_t groups = 1;

  bool operator==(const Convolution&) const = default;
};

struct LayerTimes {
  std::vector<int64_t> output_shape;
  double forward_seconds = 0;
  double backward_seconds = 0;  // The gradients of the input, the weight and the bias.
  double forward_flops = 0;     // Backward takes twice as many.
};

// The layer gets the device, dtype and memory format of `input`. Both fail if the layer does not
// fit the input, and throw what PyTorch throws.
absl::StatusOr<LayerTimes> TimeConvolution(const at::TensorBase& input, const Convolution& layer);
absl::StatusOr<LayerTimes> TimeLinear(const at::TensorBase& input, int64_t out_features);

}  // namespace lowtide::core

#endif  // LOWTIDE_PROFILER_LAYER_BENCH_H_
