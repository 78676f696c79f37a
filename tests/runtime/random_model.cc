#include "tests/runtime/random_model.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/native_dropout.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand_like.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/var_mean.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <random>

namespace lowtide::core {
namespace {

constexpr int64_t kWidth = 16;
constexpr int kWeights = 3;  // Fewer than the layers that use them, so they are tied.
constexpr int kLiveTensors = 4;
constexpr uint32_t kLayerKinds = 18;

std::string Bytes(const at::Tensor& tensor) {
  if (!tensor.defined()) return "";
  const at::Tensor plain = tensor.detach().cpu().contiguous();
  return {static_cast<const char*>(plain.const_data_ptr()), plain.nbytes()};
}

}  // namespace

struct RandomModel::Parts {
  struct Layer {
    uint32_t kind, first, second, result, weight;
  };

  at::Tensor Apply(const Layer& layer, const at::Tensor& x, const at::Tensor& y) {
    const at::Tensor& weight = weights[layer.weight];
    switch (layer.kind) {
      case 0:
        return at::linear(x, weight, bias).tanh();
      case 1:
        return x.matmul(weight.t()).relu_();
      case 2:
        return x + y;
      case 3:
        return x.sigmoid() * y;
      case 4:
        return at::dropout(x, 0.3, /*train=*/true);
      case 5:
        return std::get<0>(at::native_dropout(x.sin(), 0.3, /*train=*/true));
      case 6:
        return x * at::rand_like(x);
      case 7:
        return at::layer_norm(x, {kWidth}, bias, bias);
      case 8:
        return at::batch_norm(x, bias, bias, mean, variance, /*training=*/true, 0.1, 1e-5,
                              /*cudnn_enabled=*/true);
      case 9:
        return at::cat({x.narrow(1, 1, 5).cos(), y.narrow(1, 2, kWidth - 5)}, 1);
      case 10:
        return x.t().contiguous().softmax(0).t();
      case 11: {  // In place, on a view.
        at::Tensor sum = x + y;
        sum.narrow(1, 3, 6).mul_(0.5);
        return sum.sin();
      }
      case 12: {  // A source is overwritten after it was read.
        at::Tensor source = x * 2;
        const at::Tensor saved = (source + 1).sin();
        return saved * source.add_(y).cos();
      }
      case 13: {  // Parts of one storage are saved, then the others written, as in an LSTM cell.
        std::vector<at::Tensor> gates = at::cat({x, y}, 1).unsafe_chunk(2, 1);
        const at::Tensor gate = gates[0].sigmoid_();
        return gate * gates[1].tanh_();
      }
      case 14: {
        const auto [spread, middle] = at::var_mean(x, {1}, /*unbiased=*/true, /*keepdim=*/true);
        return (x - middle) / (spread + 1) + std::get<0>(y.max(1, /*keepdim=*/true));
      }
      case 15: {  // A buffer is read, and then changed.
        const at::Tensor shifted = (x + mean).sin();
        const c10::NoGradGuard no_grad;
        shift.add_(0.25);
        return shifted;
      }
      case 16:
        return (x + shift).cos() + y.slice(0, 0, 1).expand_as(x).square();
      default: {  // A saved tensor changes behind autograd's back, which backward then sees.
        const at::Tensor saved = x * 3;
        const at::Tensor result = saved.sin();
        saved.variable_data().mul_(0.5);
        return result;
      }
    }
  }

  at::Generator generator;
  at::TensorOptions options;
  int64_t batch = 0;
  std::vector<Layer> layers;
  std::vector<at::Tensor> weights;
  at::Tensor bias, mean, variance, shift;
  std::vector<std::string> losses;
};

RandomModel::RandomModel(uint32_t seed, uint32_t variant, c10::Device device)
    : parts_(std::make_unique<Parts>()) {
  Parts& parts = *parts_;
  std::mt19937 random(seed);
  const auto pick = [&](uint32_t count) { return static_cast<uint32_t>(random() % count); };
  parts.layers.resize(10 + pick(30));
  for (Parts::Layer& layer : parts.layers) {
    layer = {pick(kLayerKinds), pick(kLiveTensors), pick(kLiveTensors), pick(kLiveTensors),
             pick(kWeights)};
  }
  for (uint32_t change = 0; change < variant; ++change) {
    parts.layers[pick(parts.layers.size())].kind = pick(kLayerKinds);
    parts.layers[pick(parts.layers.size())].first = pick(kLiveTensors);
  }
  parts.batch = 64 + 24 * (variant % 3);

  parts.options = at::TensorOptions(device);
  parts.generator = at::globalContext().defaultGenerator(device);
  parts.generator.set_current_seed(seed);
  for (int i = 0; i < kWeights; ++i) {
    parts.weights.push_back(at::randn({kWidth, kWidth}, parts.options).div(4).requires_grad_());
  }
  parts.bias = at::randn({kWidth}, parts.options).requires_grad_();
  parts.weights.push_back(parts.bias);
  parts.mean = at::zeros({kWidth}, parts.options);
  parts.variance = at::ones({kWidth}, parts.options);
  parts.shift = at::zeros({kWidth}, parts.options);
}

RandomModel::~RandomModel() = default;

void RandomModel::Step() {
  Parts& parts = *parts_;
  for (at::Tensor& weight : parts.weights) weight.mutable_grad().reset();
  const at::Tensor input = at::randn({parts.batch, kWidth}, parts.options);
  std::vector<at::Tensor> live(kLiveTensors, input.matmul(parts.weights[0]));
  for (const Parts::Layer& layer : parts.layers) {
    // Adding to what was there keeps every layer in the loss.
    live[layer.result] =
        parts.Apply(layer, live[layer.first], live[layer.second]) + live[layer.result].tanh();
  }
  const at::Tensor loss = at::cat(live).square().mean();
  live.clear();
  loss.backward();
  const c10::NoGradGuard no_grad;
  for (const at::Tensor& weight : parts.weights) {
    if (weight.grad().defined()) weight.sub_(weight.grad().clamp(-1, 1), 0.01);
  }
  parts.losses.push_back(Bytes(loss));
}

std::vector<std::string> RandomModel::State() const {
  std::vector<std::string> state = parts_->losses;
  for (const at::Tensor& weight : parts_->weights) {
    state.push_back(Bytes(weight));
    state.push_back(Bytes(weight.grad()));
  }
  for (const at::Tensor& tensor :
       {parts_->mean, parts_->variance, parts_->shift, parts_->generator.get_state()}) {
    state.push_back(Bytes(tensor));
  }
  return state;
}

}  // namespace lowtide::core
