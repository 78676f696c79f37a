// Small random models, as programs that can be run any number of times.

#ifndef LOWTIDE_TESTS_RUNTIME_RANDOM_MODEL_H_
#define LOWTIDE_TESTS_RUNTIME_RANDOM_MODEL_H_

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace lowtide::core {

class RandomModel {
 public:
  // What takes most of its memory. With kWeights, a step may have several passes, and the update
  // keeps state.
  enum class Bulk : uint8_t { kActivations, kWeights };

  // The same seed gives the same model. `variant` changes a few of its ops and its batch size.
  RandomModel(uint32_t seed, uint32_t variant, c10::Device device, Bulk bulk = Bulk::kActivations);
  ~RandomModel();

  // Forward, backward and an update. `pause` is called after each layer, both ways.
  void Step(const std::function<void()>& pause = nullptr);

  int64_t WeightBytes() const;

  // The bytes of every loss so far, and of the gradients, weights, buffers and random state.
  std::vector<std::string> State() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_TESTS_RUNTIME_RANDOM_MODEL_H_
