// A measured step, with what is needed to plan for it on another machine.

#ifndef LOWTIDE_GRAPH_PROFILE_H_
#define LOWTIDE_GRAPH_PROFILE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace lowtide::core {

// The way to the host.
struct HostLink {
  double out_bytes_per_second = 0;
  double in_bytes_per_second = 0;
  double latency_seconds = 0;  // Per copy.
};

struct DeviceInfo {
  std::string type;  // "cpu" or "cuda"
  std::string name;  // "NVIDIA H100 80GB HBM3"
  // The most that PyTorch could allocate there, its memory cap included.
  int64_t capacity_bytes = 0;
  // The default host limit where the profile was taken.
  int64_t host_limit_bytes = 0;
  HostLink link;
  // All that the host could spare, which paging may take. None if the limit is the user's.
  std::optional<int64_t> host_capacity_bytes = std::nullopt;

  // A GPU works through queues while the host runs ahead, and copies beside its compute. A CPU
  // does one thing at a time, copies included.
  bool asynchronous() const { return type != "cpu"; }
};

struct ModelInfo {
  std::string name;
  // A hash of the parameters' shapes, which tells one model from another; 0 if unknown.
  uint64_t fingerprint = 0;
  // It is TorchScript, and ran without the executor's optimisations, which change its ops.
  std::optional<bool> script_as_written = std::nullopt;
};

enum class ProfileMode : uint8_t {
  kTime,    // Ops and their times only. Cannot be planned for.
  kMemory,  // Also memory, values and lifetimes.
  kSwap,    // The same, measured with saved values held off the device.
};

// Wall time of the phases of one step that ran with no per-op measuring.
struct StepTime {
  double forward_seconds = 0;
  double loss_seconds = 0;
  double backward_seconds = 0;
  double optimizer_seconds = 0;

  double total_seconds() const {
    return forward_seconds + loss_seconds + backward_seconds + optimizer_seconds;
  }
};

// A parameter's gradient becoming complete.
struct GradientReady {
  std::string name;
  int64_t bytes = 0;
  OpId op;  // It is ready at this op: all ops before it have run.
};

// Marks a profile that was worked out from a measured one.
struct Prediction {
  std::string measured_on;  // The name of the device that ran the step.
  double batch_ratio = 1;   // The predicted batch size over the measured one.
  // Where it rests on more than the cost model has seen, a sentence each.
  std::vector<std::string> caveats;
};

struct Profile {
  ModelInfo model;
  DeviceInfo device;
  std::string torch_version;
  ProfileMode mode = ProfileMode::kMemory;
  Graph graph;
  std::vector<StepTime> steps;           // After warm-up. Empty if no whole step was timed.
  std::vector<GradientReady> gradients;  // In the order that they become ready.
  std::optional<Prediction> prediction = std::nullopt;
};

// The unplanned peak.
int64_t PeakBytes(const Profile& profile);

// The median of `steps`, or what the ops' times add up to if there are none.
double StepSeconds(const Profile& profile);

// For each op, the time from the start of the step until it is done.
std::vector<double> CumulativeSeconds(const Profile& profile);

}  // namespace lowtide::core

#endif  // LOWTIDE_GRAPH_PROFILE_H_
