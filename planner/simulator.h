// The only place that says what a plan costs.
//
// Op times are scaled so that a plan with no actions takes the measured step. On a GPU the host,
// compute and a copy each way run side by side; a CPU does one thing at a time.
//
// A hidden copy is not free. In traces from an H100, each kernel starts about 2.5 us later while
// one goes out, and 4 us later while one comes in.

#ifndef LOWTIDE_PLANNER_SIMULATOR_H_
#define LOWTIDE_PLANNER_SIMULATOR_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/graph.h"
#include "graph/plan.h"
#include "graph/profile.h"

namespace lowtide::core {

struct Cost {
  int64_t peak_bytes = 0;
  OpId peak_op;
  int64_t host_bytes = 0;
  double step_seconds = 0;
  double recompute_seconds = 0;  // Part of step_seconds spent in reruns.
  double stall_seconds = 0;      // Part of step_seconds spent waiting for copies.
};

// When everything happens, for reports.
struct Timeline {
  enum class Work : uint8_t { kOp, kRerun, kCopyOut, kCopyIn };
  struct Slice {
    Work work = Work::kOp;
    OpId op;        // The op that runs or is rerun; for a copy, where it is started.
    ValueId value;  // What is copied or recomputed.
    double start_seconds = 0;
    double end_seconds = 0;
  };
  std::vector<Slice> slices;
  std::vector<int64_t> peak_bytes;  // For each op, the highest during it and the actions before it.
};

// Predicts one step under `actions`. Fails if they read a value that is not there. If they move
// what is older than the step, it is the second of two in a row.
absl::StatusOr<Cost> Simulate(const Profile& profile, std::span<const Action> actions,
                              Timeline* timeline = nullptr);

// What a step needs on the device, and when. A moment is a rerun or an op.
struct Demands {
  struct Moment {
    OpId op;
    size_t action = 0;  // Those before this one come first.
    int64_t bytes = 0;
    double start_seconds = 0;
    bool quiet = false;
  };
  struct Event {
    enum class What : uint8_t {
      kMade,
      kRead,
      kHeld,     // It must stay for this moment, though it is not read.
      kWritten,  // The value takes the place of the one that it overwrites.
      kFreed,    // This and the next are before the moment.
      kDropped,
    };
    What what = What::kRead;
    ValueId value;
    int32_t moment = 0;
  };
  std::vector<Moment> moments;
  std::vector<Event> events;  // In order.
  double seconds = 0;
};

// The same, for a caller that simulates one step many times.
struct Step;
absl::StatusOr<Cost> Simulate(const Step& step, std::span<const Action> actions,
                              Timeline* timeline = nullptr);

// For actions that copy nothing.
absl::StatusOr<Demands> TraceDemands(const Step& step, std::span<const Action> actions);

}  // namespace lowtide::core

#endif  // LOWTIDE_PLANNER_SIMULATOR_H_
