// A measured run of training steps, and how two of them compare.

#ifndef LOWTIDE_CLI_RUN_H_
#define LOWTIDE_CLI_RUN_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "govern/limit.h"
#include "models/trainer.h"

namespace lowtide::core {

struct RunOptions {
  std::string label;  // For the progress bar.
  int64_t steps = 0;
  std::optional<LimitOptions> governor = std::nullopt;  // Without one, PyTorch runs alone.
  bool digest = false;
};

struct Run {
  int64_t peak_bytes = 0;   // Over all steps, by the allocator's own counter.
  double step_seconds = 0;  // The median after warm-up.
  StepStats last_step;
  std::vector<double> losses;
  std::vector<std::vector<Digest>> digests;  // For each step, if asked for.
};

// Starts the trainer anew. A signal that is being held stops it between two steps.
absl::StatusOr<Run> RunSteps(Trainer& trainer, const RunOptions& options);

// "the gradient of fc.weight in step 2"; nothing if the runs' digests are the same.
std::optional<std::string> FirstDifference(const Run& a, const Run& b);

}  // namespace lowtide::core

#endif  // LOWTIDE_CLI_RUN_H_
