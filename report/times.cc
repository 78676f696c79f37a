#include "report/times.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "graph/names.h"

namespace lowtide::core {
namespace {

// Of `phase`, or of the whole step.
template <typename WallTime>
PhaseTime TimeOf(const Profile& profile, std::optional<Phase> phase, WallTime wall_time) {
  std::vector<double> samples;
  samples.reserve(profile.steps.size());
  for (const StepTime& step : profile.steps) samples.push_back(std::invoke(wall_time, step));
  PhaseTime time{.name = phase ? Name(*phase) : "step", .seconds = Summarize(samples)};
  for (const Op& op : profile.graph.ops) {
    if (phase && op.phase != *phase) continue;
    time.op_seconds += op.device_seconds;
    ++time.ops;
  }
  return time;
}

}  // namespace

Spread Summarize(std::span<const double> samples) {
  if (samples.empty()) return {};
  std::vector<double> sorted(samples.begin(), samples.end());
  std::ranges::sort(sorted);
  const size_t size = sorted.size();
  Spread spread;
  spread.mean = std::accumulate(sorted.begin(), sorted.end(), 0.0) / static_cast<double>(size);
  spread.median = std::midpoint(sorted[(size - 1) / 2], sorted[size / 2]);
  double squares = 0;
  for (const double sample : sorted) squares += (sample - spread.mean) * (sample - spread.mean);
  if (size > 1) spread.deviation = std::sqrt(squares / static_cast<double>(size - 1));
  return spread;
}

std::vector<PhaseTime> PhaseTimes(const Profile& profile) {
  constexpr std::array kPhases = {
      std::pair{Phase::kForward, &StepTime::forward_seconds},
      std::pair{Phase::kLoss, &StepTime::loss_seconds},
      std::pair{Phase::kBackward, &StepTime::backward_seconds},
      std::pair{Phase::kOptimizer, &StepTime::optimizer_seconds},
  };
  std::vector<PhaseTime> times;
  for (const auto& [phase, wall_time] : kPhases) {
    PhaseTime time = TimeOf(profile, phase, wall_time);
    if (time.ops > 0 || time.seconds.mean > 0) times.push_back(std::move(time));
  }
  times.push_back(TimeOf(profile, std::nullopt, &StepTime::total_seconds));
  return times;
}

std::vector<OpGroup> GroupOps(const Graph& graph) {
  absl::flat_hash_map<std::tuple<std::string_view, Phase, std::vector<TensorType>>, size_t> places;
  std::vector<OpGroup> groups;
  for (OpId id(0); id < graph.end(); ++id.index) {
    const Op& op = graph[id];
    const auto [place, is_new] =
        places.try_emplace({op.name, op.phase, op.arguments}, groups.size());
    if (is_new) groups.push_back({.first = id});
    OpGroup& group = groups[place->second];
    ++group.calls;
    group.seconds += op.device_seconds;
    group.alone_seconds += op.alone_seconds;
  }
  std::ranges::stable_sort(groups, std::greater(), &OpGroup::seconds);
  return groups;
}

double OpSeconds(const Graph& graph) {
  double seconds = 0;
  for (const Op& op : graph.ops) seconds += op.device_seconds;
  return seconds;
}

}  // namespace lowtide::core
