// The device's time for each op of a step, at any batch size.

#ifndef LOWTIDE_PREDICT_SCALE_KERNEL_TIMES_H_
#define LOWTIDE_PREDICT_SCALE_KERNEL_TIMES_H_

#include <array>
#include <span>
#include <vector>

#include "predict/cost/workload.h"
#include "predict/scale/alignment.h"
#include "predict/scale/growth.h"

namespace lowtide::core {

// An op's time is fitted against its work, not against the batch size, so a cast of a weight stays
// as it is and attention grows with the square of a length. Work is in seconds on a roofline: what
// the op would take at the best speeds that any op of the probes reached.
class KernelTimes {
 public:
  explicit KernelTimes(std::span<const AlignedProbe> probes);

  // Sets Op::device_seconds in a graph that GraphScaler has scaled.
  void Scale(Graph& graph) const;

  // Of an op that is too large for the caches.
  double bytes_per_second() const { return bytes_per_second_; }

 private:
  struct Timing {
    cost::Workload work;
    double seconds = 0;
  };

  // Ops with the same name, arguments and results. Each probe gives the median of their times.
  struct Group {
    std::vector<OpId> ops;
    std::vector<Timing> timings;
    Sample first;  // Seconds against work.
    Sample last;
    double slope = 0;  // Beyond the last.
  };

  static void DropStalls(std::vector<Timing>& timings);
  void FindSpeeds();
  double Work(const cost::Workload& work) const;
  void Fit(Group& group, bool underused) const;

  std::vector<Group> groups_;
  double bytes_per_second_ = 1;
  std::array<double, 4> flops_per_second_{};  // By cost::Precision; 0 if no op shows it.
};

}  // namespace lowtide::core

#endif  // LOWTIDE_PREDICT_SCALE_KERNEL_TIMES_H_
