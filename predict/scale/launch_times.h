// The time that a step spends outside its kernels, at any batch size.

#ifndef LOWTIDE_PREDICT_SCALE_LAUNCH_TIMES_H_
#define LOWTIDE_PREDICT_SCALE_LAUNCH_TIMES_H_

#include <cstdint>
#include <span>
#include <vector>

#include "predict/scale/alignment.h"
#include "predict/scale/growth.h"

namespace lowtide::core {

// The host launches ops more slowly while Lowtide follows them.
enum class Pace : uint8_t { kPlain, kFollowed };

// Launching an op takes the same time at any size. Small batches on a GPU are bound by it, so the
// probes' whole steps give its total.
class LaunchTimes {
 public:
  explicit LaunchTimes(std::span<const AlignedProbe> probes);

  // Sets Op::host_seconds.
  void Scale(int64_t batch, Pace pace, Graph& graph) const;

  // As when the step loads data, or launches kernels that are not ops.
  bool grows() const { return total_.degree() > 0; }

 private:
  void FitToSteps(std::span<const AlignedProbe> probes);

  std::vector<double> shares_;  // Of the total, for each op.
  Growth total_;
  double following_seconds_ = 0;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_PREDICT_SCALE_LAUNCH_TIMES_H_
