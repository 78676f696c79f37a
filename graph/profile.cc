#include "graph/profile.h"

#include <algorithm>

namespace lowtide::core {

int64_t PeakBytes(const Profile& profile) {
  int64_t peak = 0;
  for (const Op& op : profile.graph.ops) {
    peak = std::max({peak, op.start_bytes, op.peak_bytes, op.end_bytes});
  }
  return peak;
}

double StepSeconds(const Profile& profile) {
  if (profile.steps.empty()) {
    return profile.graph.ops.empty() ? 0 : CumulativeSeconds(profile).back();
  }
  std::vector<double> totals;
  totals.reserve(profile.steps.size());
  for (const StepTime& step : profile.steps) totals.push_back(step.total_seconds());
  std::sort(totals.begin(), totals.end());
  return (totals[(totals.size() - 1) / 2] + totals[totals.size() / 2]) / 2;
}

std::vector<double> CumulativeSeconds(const Profile& profile) {
  const bool asynchronous = profile.device.asynchronous();
  std::vector<double> done;
  done.reserve(profile.graph.ops.size());
  double host = 0;
  double device = 0;
  for (const Op& op : profile.graph.ops) {
    host += op.host_seconds;
    device = std::max(device, host) + op.device_seconds;
    if (!asynchronous) host = device;
    done.push_back(device);
  }
  return done;
}

}  // namespace lowtide::core
