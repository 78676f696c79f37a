#include "predict/cost/network.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace lowtide::core::cost {
namespace {

void AddScaled(std::span<float> to, float factor, const float* __restrict from) {
  float* __restrict const sums = to.data();
  for (size_t i = 0; i < to.size(); ++i) sums[i] += factor * from[i];
}

// In lanes, which a compiler may vectorize without reordering the sum.
float Dot(std::span<const float> left, const float* right) {
  std::array<float, 8> lanes{};
  size_t i = 0;
  for (; i + lanes.size() <= left.size(); i += lanes.size()) {
    for (size_t lane = 0; lane < lanes.size(); ++lane)
      lanes[lane] += left[i + lane] * right[i + lane];
  }
  float sum = 0;
  for (; i < left.size(); ++i) sum += left[i] * right[i];
  for (const float lane : lanes) sum += lane;
  return sum;
}

auto Row(auto& layer, int32_t row) {
  return std::span(layer.weights).subspan(static_cast<size_t>(row) * layer.outputs, layer.outputs);
}

// The adapter's layer beside the network's at `index`, if there is one.
auto* Beside(auto* adapter, size_t index, const Network& network) {
  const bool outer = adapter != nullptr && (index == 0 || index + 1 == network.size());
  return !outer ? nullptr : index == 0 ? &adapter->first : &adapter->last;
}

}  // namespace

Layer Layer::Zero(int32_t inputs, int32_t outputs) {
  return {inputs, outputs, std::vector<float>(static_cast<size_t>(inputs + 1) * outputs)};
}

Layer Layer::Random(int32_t inputs, int32_t outputs, std::mt19937_64& random) {
  Layer layer = Zero(inputs, outputs);
  const double bound = std::sqrt(6.0 / inputs);  // He's, for ReLUs.
  for (float& weight : std::span(layer.weights).first(layer.weights.size() - outputs)) {
    weight = static_cast<float>((2 * Uniform(random) - 1) * bound);
  }
  return layer;
}

std::span<const float> Pass::Forward(const Network& network, const Adapter* adapter,
                                     std::span<const float> inputs) {
  inputs_.resize(network.size());
  sums_.assign(inputs.begin(), inputs.end());
  for (size_t index = 0; index < network.size(); ++index) {
    sums_.push_back(1);  // For the biases.
    std::vector<Entry>& entries = inputs_[index];
    entries.resize(sums_.size());
    size_t kept = 0;
    for (size_t row = 0; row < sums_.size(); ++row) {
      entries[kept] = {static_cast<int32_t>(row), sums_[row]};
      kept += static_cast<size_t>(index == 0 ? sums_[row] != 0 : sums_[row] > 0);
    }
    entries.resize(kept);

    sums_.assign(network[index].outputs, 0);
    for (const Layer* layer : {&network[index], Beside(adapter, index, network)}) {
      if (layer == nullptr) continue;
      for (const Entry& entry : entries)
        AddScaled(sums_, entry.value, Row(*layer, entry.row).data());
    }
  }
  return sums_;
}

void Pass::Backward(const Network& network, const Adapter* adapter, std::span<const float> slopes,
                    Network* network_gradient, Adapter* adapter_gradient) {
  slopes_.assign(slopes.begin(), slopes.end());
  for (size_t index = network.size(); index-- > 0;) {
    const std::vector<Entry>& entries = inputs_[index];
    for (Layer* gradient : {network_gradient != nullptr ? &(*network_gradient)[index] : nullptr,
                            Beside(adapter_gradient, index, network)}) {
      if (gradient == nullptr) continue;
      for (const Entry& entry : entries)
        AddScaled(Row(*gradient, entry.row), entry.value, slopes_.data());
    }
    if (index == 0) break;
    sums_.assign(network[index].inputs + 1, 0);
    for (const Layer* layer : {&network[index], Beside(adapter, index, network)}) {
      if (layer == nullptr) continue;
      for (const Entry& entry : entries)
        sums_[entry.row] += Dot(slopes_, Row(*layer, entry.row).data());
    }
    slopes_.assign(sums_.begin(), sums_.end() - 1);
  }
}

void Adam::Step(Layer& layer, Layer& gradient, float rate, float decay) {
  constexpr float kMeanKept = 0.9F;
  constexpr float kSquareKept = 0.99F;
  // Keeps the moments of an idle weight from becoming denormal, which is slow.
  constexpr float kTiny = 1e-12F;
  ++steps_;
  const auto step = static_cast<float>(rate * std::sqrt(1 - std::pow(kSquareKept, steps_)) /
                                       (1 - std::pow(kMeanKept, steps_)));
  for (size_t i = 0; i < mean_.size(); ++i) {
    const float slope = gradient.weights[i] + kTiny;
    mean_[i] = kMeanKept * mean_[i] + (1 - kMeanKept) * slope;
    square_[i] = kSquareKept * square_[i] + (1 - kSquareKept) * slope * slope;
    layer.weights[i] -=
        step * mean_[i] / (std::sqrt(square_[i]) + 1e-6F) + rate * decay * layer.weights[i];
    gradient.weights[i] = 0;
  }
}

}  // namespace lowtide::core::cost
