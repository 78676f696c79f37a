// The file that `lowtide train -o` writes.

#ifndef LOWTIDE_CLI_TRAINED_FILE_H_
#define LOWTIDE_CLI_TRAINED_FILE_H_

#include <cstdint>
#include <set>
#include <string>

#include "absl/status/status.h"
#include "models/trainer.h"

namespace lowtide::core {

// With an empty path, it does nothing.
class TrainedFile {
 public:
  TrainedFile(std::string path, const std::string& model_path);

  // Has the trainer keep what Rescue needs, and refuse to replace the model with weights that have
  // learnt nothing real. This must outlive that trainer.
  void Watch(TrainerOptions& options);

  // Warns if the weights have learnt nothing real.
  absl::Status Save(const Trainer& trainer);

  // Saves the last whole step of a run of `steps` that `failure` ended. Returns `failure`, with
  // what became of the weights.
  absl::Status Rescue(Trainer& trainer, const absl::Status& failure, int64_t steps);

 private:
  std::string path_;
  bool replaces_model_ = false;
  std::set<std::string> stand_ins_;
  bool warned_ = false;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_CLI_TRAINED_FILE_H_
