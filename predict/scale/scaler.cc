#include "predict/scale/scaler.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

namespace lowtide::core {
namespace {

std::vector<AlignedProbe> AlignAll(std::span<const Probe> probes) {
  std::vector<AlignedProbe> aligned;
  for (const Probe& probe : probes) {
    aligned.push_back({static_cast<double>(probe.batch), &probe.profile,
                       Align(probes.back().profile.graph, probe.profile.graph)});
  }
  // Also those of its own values that no op reads.
  std::vector<ValueId>& own = aligned.back().alignment.values;
  for (size_t i = 0; i < own.size(); ++i) own[i] = ValueId(static_cast<int64_t>(i));
  return aligned;
}

}  // namespace

StepTime Replay(const Profile& profile, double factor) {
  const std::vector<double> done = CumulativeSeconds(profile);
  std::array<double, 4> seconds{};
  for (size_t i = 0; i < done.size(); ++i) {
    seconds[static_cast<size_t>(profile.graph.ops[i].phase)] +=
        factor * (done[i] - (i > 0 ? done[i - 1] : 0));
  }
  return {seconds[0], seconds[1], seconds[2], seconds[3]};
}

Scaler::Scaler(std::span<const Probe> probes) : Scaler(probes.back(), AlignAll(probes)) {
  if (largest_.profile.device.asynchronous()) return;
  // On a CPU the ops add up to the step, which was timed more often and with less in its way.
  std::vector<double> ratios;
  for (const auto& [batch, profile] : probes) {
    const double replayed = StepSeconds(At(batch));
    if (!profile.steps.empty() && replayed > 0) ratios.push_back(StepSeconds(profile) / replayed);
  }
  if (!ratios.empty()) correction_ = Median(std::move(ratios));
}

Scaler::Scaler(const Probe& largest, const std::vector<AlignedProbe>& aligned)
    : largest_(largest), graph_(aligned), kernels_(aligned), launches_(aligned) {}

Profile Scaler::At(int64_t batch, Pace pace) const {
  Profile profile = largest_.profile;
  graph_.Scale(batch, profile.graph);
  kernels_.Scale(profile.graph);
  launches_.Scale(batch, pace, profile.graph);
  for (Op& op : profile.graph.ops) {
    op.device_seconds *= correction_;
    op.host_seconds *= correction_;
  }
  profile.steps = {Replay(profile)};
  profile.prediction = {
      .measured_on = profile.device.name,
      .batch_ratio = static_cast<double>(batch) / static_cast<double>(largest_.batch),
      .caveats = {}};
  return profile;
}

bool OpsMultiply(std::span<const Probe> probes) {
  constexpr double kClearlyMore = 1.02;
  return std::ranges::adjacent_find(probes, [](const Probe& smaller, const Probe& larger) {
           return static_cast<double>(larger.profile.graph.ops.size()) <=
                  kClearlyMore * static_cast<double>(smaller.profile.graph.ops.size());
         }) == probes.end();
}

}  // namespace lowtide::core
