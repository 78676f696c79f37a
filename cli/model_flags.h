// The flags of the commands that run a model.

#ifndef LOWTIDE_CLI_MODEL_FLAGS_H_
#define LOWTIDE_CLI_MODEL_FLAGS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/command.h"
#include "models/trainer.h"
#include "profiler/profiler.h"

namespace lowtide::core {

struct ModelFlags {
  std::string path;
  std::vector<std::string> inputs;
  std::string device;
  std::string autocast;
  std::string optimizer = "sgd";
  std::optional<double> learning_rate;
  std::string loss;
  std::string target;
  std::string method = "forward";
  std::vector<std::string> libraries;
  std::string host_limit;
  std::string swap_dir;
  int64_t seed = 0;
  bool deterministic = false;
};

void AddModelFlags(CLI::App& app, ModelFlags* model);

// The paths of all that the flags may name: the model or its source, batches, the loss and
// libraries.
std::vector<std::string> FilesRead(const ModelFlags& flags);

struct ModelSetup {
  TrainerOptions trainer;
  ProfileOptions profile;  // With the swap tier's settings.
};

// Checks the flags, opens the device and loads the libraries.
absl::StatusOr<ModelSetup> SetUp(const ModelFlags& flags, const Context& context);

// What of the model does not fit `budget_bytes`, or by default the device, is left on the host.
absl::StatusOr<std::unique_ptr<Trainer>> OpenTrainer(const ModelSetup& setup,
                                                     std::optional<int64_t> budget_bytes = {});

// Starts a run and profiles its largest batch, with a progress bar. The steps change the model.
absl::StatusOr<Profile> ProfileTrainer(Trainer& trainer, ProfileOptions options);

}  // namespace lowtide::core

#endif  // LOWTIDE_CLI_MODEL_FLAGS_H_
