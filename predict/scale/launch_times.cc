#include "predict/scale/launch_times.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <utility>

namespace lowtide::core {
namespace {

// A share of a step that is more than noise.
constexpr double kClearShare = 0.1;

double Total(const Graph& graph, double Op::* seconds) {
  double total = 0;
  for (const Op& op : graph.ops) total += op.*seconds;
  return total;
}

// Whether a step took clearly longer than its kernels.
bool Waits(const Profile& profile) {
  return StepSeconds(profile) > (1 + kClearShare) * Total(profile.graph, &Op::device_seconds);
}

// The host's total that makes a GPU's ops add up to the measured step.
double HostSeconds(Profile profile) {
  const double measured = Total(profile.graph, &Op::host_seconds);
  const double step = StepSeconds(profile);
  if (measured <= 0 || !Waits(profile)) return std::min(measured, step);

  constexpr int kHalvings = 16;
  double low = 0;
  double high = step;
  double total = measured;
  for (int i = 0; i < kHalvings; ++i) {
    const double middle = (low + high) / 2;
    for (Op& op : profile.graph.ops) op.host_seconds *= middle / total;
    total = middle;
    (CumulativeSeconds(profile).back() > step ? high : low) = middle;
  }
  return total;
}

// A CPU's host is also held up by other programs, but at other ops in each probe. So only the rise
// that an op shows between every two probes counts.
double SteadySlope(std::span<const AlignedProbe> probes) {
  double total = 0;
  for (OpId id(0); id < probes.back().profile->graph.end(); ++id.index) {
    double least = std::numeric_limits<double>::infinity();
    for (size_t i = 1; i < probes.size(); ++i) {
      const Op* before = probes[i - 1].Find(id);
      const Op* after = probes[i].Find(id);
      const bool both = before != nullptr && after != nullptr;
      const double rise = both ? after->host_seconds - before->host_seconds : 0;
      least = std::min(least, rise / (probes[i].batch - probes[i - 1].batch));
    }
    total += std::max(least, 0.0);
  }
  return total;
}

}  // namespace

LaunchTimes::LaunchTimes(std::span<const AlignedProbe> probes) {
  const Profile& largest = *probes.back().profile;
  for (OpId id(0); id < largest.graph.end(); ++id.index) {
    std::vector<double> times;
    for (const AlignedProbe& probe : probes) {
      if (const Op* op = probe.Find(id)) times.push_back(op->host_seconds);
    }
    shares_.push_back(Median(std::move(times)));
  }
  const double sum = std::reduce(shares_.begin(), shares_.end());
  for (double& share : shares_) share = sum > 0 ? share / sum : 0;
  total_ = {.terms = {sum}};
  if (largest.device.asynchronous()) {
    FitToSteps(probes);
    return;
  }
  const double slope = SteadySlope(probes);
  if (probes.size() > 2 && slope * probes.back().batch > kClearShare * StepSeconds(largest)) {
    const Sample middle{probes[probes.size() / 2].batch, sum};
    total_ = {.terms = {sum - slope * middle.size, slope}, .least = middle};
  }
}

void LaunchTimes::FitToSteps(std::span<const AlignedProbe> probes) {
  std::vector<Sample> samples;
  std::vector<double> plain;
  std::vector<double> followed;
  bool rises = true;
  for (const AlignedProbe& probe : probes) {
    if (probe.profile->steps.empty()) continue;
    const double seconds = HostSeconds(*probe.profile);
    const double clearly = kClearShare * StepSeconds(*probe.profile);
    rises = rises && Waits(*probe.profile) && (plain.empty() || seconds > plain.back() + clearly);
    samples.push_back({probe.batch, seconds});
    plain.push_back(seconds);
    followed.push_back(Total(probe.profile->graph, &Op::host_seconds));
  }
  if (samples.empty()) return;
  total_ = {.terms = {Median(plain)}};
  if (rises && samples.size() > 2) total_ = FitTail(std::array{samples.front(), samples.back()}, 1);
  following_seconds_ = std::max(Median(followed) - Median(plain), 0.0);
}

void LaunchTimes::Scale(int64_t batch, Pace pace, Graph& graph) const {
  const double total =
      total_.At(static_cast<double>(batch)) + (pace == Pace::kFollowed ? following_seconds_ : 0);
  for (size_t i = 0; i < shares_.size(); ++i) graph.ops[i].host_seconds = shares_[i] * total;
}

}  // namespace lowtide::core
