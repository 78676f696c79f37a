// A small multilayer perceptron, with its gradient and its optimizer.
//
// Boosted trees, for which there are libraries, could not feed the terms of a formula, and their
// steps would turn into noise in the ratio between two cards.

#ifndef LOWTIDE_PREDICT_COST_NETWORK_H_
#define LOWTIDE_PREDICT_COST_NETWORK_H_

#include <cstdint>
#include <random>
#include <span>
#include <vector>

namespace lowtide::core::cost {

struct Layer {
  int32_t inputs = 0;
  int32_t outputs = 0;
  std::vector<float> weights;  // A row of `outputs` for each input, and a last one of biases.

  static Layer Zero(int32_t inputs, int32_t outputs);
  static Layer Random(int32_t inputs, int32_t outputs, std::mt19937_64& random);
  Layer ZeroLike() const { return Zero(inputs, outputs); }
};

// Two or more layers, with a ReLU between each two.
using Network = std::vector<Layer>;

// What one device adds to a network that all share. All zero, it changes nothing.
struct Adapter {
  Layer first;  // Beside the network's first layer.
  Layer last;   // Beside its last.

  static Adapter Zero(const Network& network) {
    return {network.front().ZeroLike(), network.back().ZeroLike()};
  }
};

// One sample's way through a network, and back. Any adapter or gradient may be null.
class Pass {
 public:
  std::span<const float> Forward(const Network& network, const Adapter* adapter,
                                 std::span<const float> inputs);

  // After Forward with the same weights. Adds to the gradients, given those of the outputs.
  void Backward(const Network& network, const Adapter* adapter, std::span<const float> slopes,
                Network* network_gradient, Adapter* adapter_gradient);

 private:
  // Most inputs and about half of the ReLUs are zero, and are left out.
  struct Entry {
    int32_t row = 0;
    float value = 0;
  };
  std::vector<std::vector<Entry>> inputs_;  // Of each layer.
  std::vector<float> sums_;
  std::vector<float> slopes_;
};

// Adam with decoupled weight decay, for one layer.
class Adam {
 public:
  explicit Adam(const Layer& layer) : mean_(layer.weights.size()), square_(layer.weights.size()) {}

  // Also clears `gradient`.
  void Step(Layer& layer, Layer& gradient, float rate, float decay);

 private:
  std::vector<float> mean_;
  std::vector<float> square_;
  int steps_ = 0;
};

// In [0, 1). The standard's distributions may differ between libraries; its engines do not.
inline double Uniform(std::mt19937_64& random) {
  return static_cast<double>(random() >> 11U) * 0x1p-53;
}

}  // namespace lowtide::core::cost

#endif  // LOWTIDE_PREDICT_COST_NETWORK_H_
