// Runs a step several times, and measures it.

#ifndef LOWTIDE_PROFILER_PROFILER_H_
#define LOWTIDE_PROFILER_PROFILER_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "graph/profile.h"
#include "profiler/subject.h"

namespace lowtide::core {

class OpBench;

struct ProfileOptions {
  ProfileMode mode = ProfileMode::kMemory;
  // In memory mode, evict on demand to stay under this. By default, under what the device allows.
  std::optional<int64_t> ceiling_bytes = std::nullopt;
  int warmup_steps = 2;
  // Steps timed by phase alone. They are left out if the step fits only with evictions.
  int timed_steps = 3;
  std::optional<int64_t> host_limit_bytes = std::nullopt;
  std::string swap_dir = {};
  std::function<void(int64_t done, int64_t total)> progress = nullptr;
  // If given, it watches one more step, and fills in Op::alone_seconds.
  OpBench* op_bench = nullptr;
  // The link is timed with a copy of this size; by default, of the step's largest value.
  int64_t link_probe_bytes = 0;
};

// Every call of `step` really happens: a caller that wants no trace of them restores its own state.
// What `step` throws passes through.
absl::StatusOr<Profile> ProfileStep(const std::function<void()>& step, const Subject& subject,
                                    const ProfileOptions& options);

}  // namespace lowtide::core

#endif  // LOWTIDE_PROFILER_PROFILER_H_
