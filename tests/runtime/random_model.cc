#include "tests/runtime/random_model.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_lerp.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/arange.h>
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
#include <ATen/ops/zeros_like.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>

#include <cmath>
#include <random>

#include "runtime/memory/backend.h"

namespace lowtide::core {
namespace {

constexpr int kLiveTensors = 4;
constexpr uint32_t kLayerKinds = 24;

std::string Bytes(const at::Tensor& tensor) {
  if (!tensor.defined()) return "";
  const at::Tensor plain = tensor.detach().cpu().contiguous();
  return {static_cast<const char*>(plain.const_data_ptr()), plain.nbytes()};
}

// As a hand-written kernel would, with no op to announce it.
void WriteRaw(const at::Tensor& to, const at::Tensor& from) {
  Backend::For(to.device()).Copy(to.data_ptr(), from.data_ptr(), static_cast<int64_t>(to.nbytes()));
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
        return at::layer_norm(x, {width}, bias, bias);
      case 8:
        return at::batch_norm(x, bias, bias, mean, variance, /*training=*/true, 0.1, 1e-5,
                              /*cudnn_enabled=*/true);
      case 9:
        return at::cat({x.narrow(1, 1, 5).cos(), y.narrow(1, 2, width - 5)}, 1);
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
      case 17: {  // From the second step on, a raw write comes between an op and its reader.
        const at::Tensor written = (x * 2).contiguous();
        const at::Tensor other = y.detach().cos().contiguous();
        if (steps > 0) WriteRaw(written, other);
        return written.sin();
      }
      case 18: {  // A source gets a raw write after its reader has been saved.
        const at::Tensor source = y.detach().tanh().contiguous();
        const at::Tensor result = (x + source).sin();
        const at::Tensor other = x.detach().sin().contiguous();
        if (steps > 0) WriteRaw(source, other);
        return result + source;
      }
      case 19:  // A loader refills this before backward.
        return (x + loaded).sin();
      case 20: {  // A saved tensor, and a buffer, are given other data.
        const at::Tensor saved = x + shift;
        const at::Tensor result = saved.sin();
        saved.set_data(saved.detach().round());
        shift.set_data(shift * 0.5);
        return result;
      }
      case 21: {  // Under a setting that has ended by backward.
        c10::set_default_dtype(caffe2::TypeMeta::Make<double>());
        const at::Tensor wave = (at::arange(x.numel(), x.device()) / 7).sin().to(at::kFloat);
        c10::set_default_dtype(caffe2::TypeMeta::Make<float>());
        return (x * wave.view(x.sizes())).tanh();
      }
      case 22:  // A weight gets a raw write, as from a fused optimizer of someone's own.
        to_rewrite = weight;
        return x.matmul(weight).sin();
      default: {  // A saved tensor changes behind autograd's back, which backward then sees.
        const at::Tensor saved = x * 3;
        const at::Tensor result = saved.sin();
        saved.variable_data().mul_(0.5);
        return result;
      }
    }
  }

  void Pass(const std::function<void()>& pause) {
    const at::Tensor input = at::randn({batch, width}, options);
    std::vector<at::Tensor> live(kLiveTensors, input.matmul(weights[0]));
    for (const Layer& layer : layers) {
      at::Tensor& result = live[layer.result];
      // Adding to what was there keeps every layer in the loss.
      result = Apply(layer, live[layer.first], live[layer.second]) + result.tanh();
      if (bulk == Bulk::kWeights) result = result.matmul(weights[layer.weight]).tanh();
      if (!pause) continue;
      pause();
      result.register_hook([&pause](const at::Tensor& /*gradient*/) { pause(); });
    }
    const at::Tensor loss = at::cat(live).square().mean();
    live.clear();
    WriteRaw(loaded, input.cos());
    loss.backward();
    losses.push_back(Bytes(loss));
  }

  void Update() {
    const c10::NoGradGuard no_grad;
    std::vector<at::Tensor> trained;
    std::vector<at::Tensor> gradients;
    for (const at::Tensor& weight : weights) {
      if (!weight.grad().defined()) continue;
      trained.push_back(weight);
      gradients.push_back(weight.grad());
      if (bulk == Bulk::kActivations) weight.sub_(weight.grad().clamp(-1, 1), 0.01);
      if (bulk == Bulk::kWeights && steps == 0) momenta.push_back(at::zeros_like(weight));
    }
    if (bulk == Bulk::kWeights) {
      at::_foreach_lerp_(momenta, gradients, 0.1);
      at::_foreach_add_(trained, at::_foreach_mul(momenta, -0.01));
    }
    if (to_rewrite.defined()) WriteRaw(to_rewrite, to_rewrite * 0.99);
  }

  Bulk bulk = Bulk::kActivations;
  at::Generator generator;
  at::TensorOptions options;
  int64_t width = 0;
  int64_t batch = 0;
  uint32_t passes = 1;
  int steps = 0;
  std::vector<Layer> layers;
  std::vector<at::Tensor> weights, momenta;
  at::Tensor bias, mean, variance, shift, loaded, to_rewrite;
  std::vector<std::string> losses;
};

RandomModel::RandomModel(uint32_t seed, uint32_t variant, c10::Device device, Bulk bulk)
    : parts_(std::make_unique<Parts>()) {
  Parts& parts = *parts_;
  std::mt19937 random(seed);
  const auto pick = [&](uint32_t count) { return static_cast<uint32_t>(random() % count); };
  const bool heavy = bulk == Bulk::kWeights;
  const uint32_t weights = heavy ? 48 : 3;  // Layers pick among them, so some are tied.
  parts.layers.resize((heavy ? 30 : 10) + pick(30));
  for (Parts::Layer& layer : parts.layers) {
    layer = {pick(kLayerKinds), pick(kLiveTensors), pick(kLiveTensors), pick(kLiveTensors),
             pick(weights)};
  }
  for (uint32_t change = 0; change < variant; ++change) {
    parts.layers[pick(parts.layers.size())].kind = pick(kLayerKinds);
    parts.layers[pick(parts.layers.size())].first = pick(kLiveTensors);
  }
  const int64_t width = parts.width = heavy ? 128 : 16;
  parts.batch = heavy ? 4 + variant % 3 : 64 + 24 * (variant % 3);
  parts.passes = heavy ? 1 + pick(3) : 1;
  parts.bulk = bulk;

  parts.options = at::TensorOptions(device);
  parts.generator = at::globalContext().defaultGenerator(device);
  parts.generator.set_current_seed(seed);
  for (uint32_t i = 0; i < weights; ++i) {
    parts.weights.push_back(
        at::randn({width, width}, parts.options).div(std::sqrt(width)).requires_grad_());
  }
  parts.bias = at::randn({width}, parts.options).requires_grad_();
  parts.weights.push_back(parts.bias);
  parts.mean = at::zeros({width}, parts.options);
  parts.variance = at::ones({width}, parts.options);
  parts.shift = at::zeros({width}, parts.options);
  parts.loaded = at::randn({parts.batch, width}, parts.options);
}

RandomModel::~RandomModel() = default;

void RandomModel::Step(const std::function<void()>& pause) {
  Parts& parts = *parts_;
  for (at::Tensor& weight : parts.weights) weight.mutable_grad().reset();
  for (uint32_t pass = 0; pass < parts.passes; ++pass) parts.Pass(pause);
  parts.Update();
  ++parts.steps;
}

int64_t RandomModel::WeightBytes() const {
  int64_t bytes = 0;
  for (const at::Tensor& weight : parts_->weights) bytes += static_cast<int64_t>(weight.nbytes());
  return bytes;
}

std::vector<std::string> RandomModel::State() const {
  std::vector<std::string> state = parts_->losses;
  for (const at::Tensor& weight : parts_->weights) {
    state.push_back(Bytes(weight));
    state.push_back(Bytes(weight.grad()));
  }
  for (const at::Tensor& momentum : parts_->momenta) state.push_back(Bytes(momentum));
  for (const at::Tensor& tensor :
       {parts_->mean, parts_->variance, parts_->shift, parts_->generator.get_state()}) {
    state.push_back(Bytes(tensor));
  }
  return state;
}

}  // namespace lowtide::core
