// A model with its inputs, loss and optimizer: an ordinary training loop, one step at a time.

#ifndef LOWTIDE_MODELS_TRAINER_H_
#define LOWTIDE_MODELS_TRAINER_H_

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/input_spec.h"
#include "models/listing.h"
#include "models/opener.h"
#include "models/optimizer.h"
#include "profiler/subject.h"

namespace lowtide::core {

struct TrainerOptions {
  std::string path;
  std::string method;
  c10::Device device = c10::kCPU;
  ModelOpener open_python_model;

  std::vector<InputSpec> inputs;
  std::optional<InputSpec> target;
  std::string loss;  // See MakeLoss.
  OptimizerKind optimizer = OptimizerKind::kSgd;
  double learning_rate = 0;
  std::optional<c10::ScalarType> autocast;
  std::optional<int64_t> steps;  // The length of a run, if it goes through the batches.
  uint64_t seed = 0;
  bool deterministic = false;  // Holds for the rest of the process.
  bool forward_only = false;   // A step is one forward pass without gradients.
  std::function<void(const std::string&)> warn;
  // Is told of what stands in for real training, such as "random inputs", before it changes any
  // weight. Its error is that of Create or Step.
  std::function<absl::Status(const std::string&)> on_stand_in;
  bool rewinds = false;  // Whether LoadBatch keeps what Rewind needs.
};

// Stands for the bits of one result of a step.
struct Digest {
  std::string what;  // "the gradient of fc.weight"
  uint64_t hash = 0;

  bool operator==(const Digest&) const = default;
};

// Its methods may also throw what LibTorch throws; see models/errors.h.
class Trainer {
 public:
  static absl::StatusOr<std::unique_ptr<Trainer>> Create(TrainerOptions options);
  virtual ~Trainer() = default;

  // Refers to this trainer.
  virtual Subject subject() const = 0;
  virtual std::string Signature() const = 0;

  // The model's IR. With `measure`, its nodes are run on the first batch.
  virtual absl::StatusOr<Listing> List(bool measure) = 0;

  // Lets each later Start begin from the model as it is now.
  virtual void Remember() = 0;

  // Begins a run, as torch.manual_seed(seed) and a new optimizer would.
  virtual absl::Status Start() = 0;

  // Puts these in place of the options' own, from the next Start on. They must name the same files.
  virtual void SetInputs(std::vector<InputSpec> inputs, std::optional<InputSpec> target) = 0;

  // The batch that a plan should be made for: the one with the largest files.
  virtual int64_t LargestBatch() const = 0;

  // Takes the batch for the steps that follow. Folders are gone through in a cycle.
  virtual absl::Status LoadBatch(int64_t index) = 0;

  // Clears the gradients, then runs forward, the loss, backward and the optimizer.
  virtual void Step() = 0;

  // Undoes what a Step that failed has changed in the model, and gives the number of whole steps
  // since Start. With none, the model is of no use. Needs a LoadBatch before each Step.
  virtual absl::StatusOr<int64_t> Rewind() = 0;

  // Of the last step.
  virtual double LastLoss() const = 0;
  // The loss, the gradients, the weights, the buffers and the random state after the last step.
  virtual std::vector<Digest> Digests() const = 0;

  virtual absl::Status Save(const std::string& path) const = 0;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_MODELS_TRAINER_H_
