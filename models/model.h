// A model that the command can run, whatever file it came from.

#ifndef LOWTIDE_MODELS_MODEL_H_
#define LOWTIDE_MODELS_MODEL_H_

#include <ATen/core/ivalue.h>
#include <c10/core/Device.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/files.h"
#include "models/listing.h"
#include "models/opener.h"
#include "models/values.h"
#include "profiler/subject.h"

namespace lowtide::core {

struct ModelSource {
  std::string path;  // As the user typed it: "model.pt", "model.pt2" or "file.py:function".
  std::string method = "forward";
  c10::Device device = c10::kCPU;  // Where its tensors are to be put.
};

class Model {
 public:
  virtual ~Model() = default;

  // For people to read: "forward(Tensor x, int steps=4) -> Tensor".
  virtual std::string Signature() const = 0;

  // Runs the method. The result is a tensor, or tuples, lists and dicts with tensors in them.
  // Throws what the model throws.
  virtual c10::IValue Forward(std::vector<c10::IValue> arguments) = 0;

  // The parameters and buffers as they are now, in a fixed order.
  virtual std::vector<NamedTensor> Tensors() const = 0;

  // Writes the model with its present weights, and the extra files that it came with.
  virtual absl::Status Save(const Sink& sink) const = 0;

  // Turns the user's inputs into arguments for Forward, or says why they do not fit the signature.
  virtual absl::StatusOr<std::vector<c10::IValue>> Bind(std::vector<c10::IValue> inputs) const {
    return inputs;
  }

  // Switches to training mode, and gives warnings, if any. Fails if the model cannot be trained.
  virtual absl::StatusOr<std::vector<std::string>> StartTraining() {
    return std::vector<std::string>();
  }

  // Where the running Forward is now.
  virtual bool IsScript() const { return false; }
  virtual Location Locate() const { return {}; }

  // Cuts state that is kept between calls from the autograd graph of the step that just ended.
  virtual void DetachState() {}

  // Returns a function that puts the model back as it is now, any number of times, but for the
  // contents of the tensors that `skip` names. See Preserve.
  virtual std::function<void()> Snapshot(const TensorTest& skip) = 0;

  // The model's IR. Given `arguments` from Bind, it also runs and measures each node.
  virtual absl::StatusOr<Listing> List(const std::vector<c10::IValue>* /*arguments*/) {
    return absl::InvalidArgumentError(
        "Only a TorchScript file has an IR to list. `lowtide profile` shows the ops of any model.");
  }
};

}  // namespace lowtide::core

#endif  // LOWTIDE_MODELS_MODEL_H_
