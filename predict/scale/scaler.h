// Predicts the profile of a step at any batch size from profiles at a few small ones.
//
// Lines through small steps mislead: on a GPU those are bound by the host, and their peak may be in
// the optimizer. So the largest probe's graph is scaled, op by op.

#ifndef LOWTIDE_PREDICT_SCALE_SCALER_H_
#define LOWTIDE_PREDICT_SCALE_SCALER_H_

#include <cstdint>
#include <span>

#include "predict/scale/graph_scaler.h"
#include "predict/scale/kernel_times.h"
#include "predict/scale/launch_times.h"

namespace lowtide::core {

// "Batch" is the word for whatever grows, also where that is a length or a patch size.
struct Probe {
  int64_t batch = 0;
  Profile profile;
};

class Scaler {
 public:
  // Takes two or more probes, in order, whose profiles pass CheckProfile.
  explicit Scaler(std::span<const Probe> probes);

  // The largest probe's ops with other shapes, bytes and times. It can be planned for.
  Profile At(int64_t batch, Pace pace = Pace::kPlain) const;

  const GraphScaler& graph() const { return graph_; }
  const KernelTimes& kernels() const { return kernels_; }
  const LaunchTimes& launches() const { return launches_; }

 private:
  Scaler(const Probe& largest, const std::vector<AlignedProbe>& aligned);

  Probe largest_;
  GraphScaler graph_;
  KernelTimes kernels_;
  LaunchTimes launches_;
  double correction_ = 1;
};

// The step that the ops add up to, with the device's waits for the host, times `factor`.
StepTime Replay(const Profile& profile, double factor = 1);

// Whether there are more ops in each probe than in the one before, as when a loop in Python goes
// over a sequence. No scaling of one probe's ops stands for such a step.
bool OpsMultiply(std::span<const Probe> probes);

}  // namespace lowtide::core

#endif  // LOWTIDE_PREDICT_SCALE_SCALER_H_
