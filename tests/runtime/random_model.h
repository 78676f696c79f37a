// Small random models, as programs that can be run any number of times.

#ifndef LOWTIDE_TESTS_RUNTIME_RANDOM_MODEL_H_
#define LOWTIDE_TESTS_RUNTIME_RANDOM_MODEL_H_

#include <c10/core/Device.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace lowtide::core {

class RandomModel {
 public:
  // The same seed gives the same model. `variant` changes a few of its ops and its batch size.
  RandomModel(uint32_t seed, uint32_t variant, c10::Device device);
  ~RandomModel();

  // Forward, backward and an update.
  void Step();

  // The bytes of every loss so far, and of the gradients, weights, buffers and random state.
  std::vector<std::string> State() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_TESTS_RUNTIME_RANDOM_MODEL_H_
