#include "predict/scale/kernel_times.h"

#include <algorithm>
#include <cmath>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "base/units.h"
#include "predict/cost/recognize.h"

namespace lowtide::core {
namespace {

// More than a data-centre GPU's caches hold.
constexpr double kUncachedBytes = 128 * kMiB;
// An event cannot time less.
constexpr double kLeastSeconds = 1e-7;
// A sum over the batch, as for a weight's gradient, has little to do in parallel while the batch is
// small, and libraries take other kernels as it grows. Its distance from the roofline shrinks to
// about this power of what the probes show.
constexpr double kReductionPower = 0.6;

cost::Workload WorkloadOf(const Graph& graph, const Op& op) {
  const std::optional<cost::OpShape> shape = cost::Recognize(graph, op);
  return shape ? cost::WorkloadOf(*shape).value_or(cost::Workload()) : cost::Workload();
}

bool HasFixedOutput(std::span<const AlignedProbe> probes, const Op& op) {
  return std::ranges::any_of(op.outputs, [&](ValueId id) {
    const Value* small = probes.front().Find(id);
    return small != nullptr && !small->shape.empty() &&
           small->shape == probes.back().Find(id)->shape;
  });
}

}  // namespace

KernelTimes::KernelTimes(std::span<const AlignedProbe> probes) {
  const Profile& largest = *probes.back().profile;
  using Key =
      std::tuple<std::string_view, std::vector<TensorType>, std::vector<TensorType>, int64_t>;
  absl::flat_hash_map<Key, size_t> numbers;
  for (OpId id(0); id < largest.graph.end(); ++id.index) {
    const Op& op = largest.graph[id];
    // Sizes may be equal by chance, as when a weight has as many rows as the largest batch.
    const Op* small = probes.front().Find(id);
    int64_t output_bytes = 0;
    for (const ValueId output : op.outputs) output_bytes += largest.graph[output].bytes;
    const Key key(op.name, op.arguments, (small != nullptr ? *small : op).arguments, output_bytes);
    const auto [number, is_new] = numbers.try_emplace(key, groups_.size());
    if (is_new) groups_.emplace_back();
    groups_[number->second].ops.push_back(id);
  }
  for (const AlignedProbe& probe : probes) {
    for (Group& group : groups_) {
      std::vector<double> times;
      const Op* member = nullptr;
      for (const OpId id : group.ops) {
        if (probe.Find(id) != nullptr) times.push_back((member = probe.Find(id))->device_seconds);
      }
      if (member == nullptr) continue;
      group.timings.push_back(
          {WorkloadOf(probe.profile->graph, *member), Median(std::move(times))});
    }
  }
  for (Group& group : groups_) DropStalls(group.timings);
  FindSpeeds();
  for (Group& group : groups_) {
    Fit(group,
        largest.device.asynchronous() && HasFixedOutput(probes, largest.graph[group.ops.front()]));
  }
}

// An op that has no like has no median to hide that it was interrupted in one of the probes.
void KernelTimes::DropStalls(std::vector<Timing>& timings) {
  constexpr double kStalled = 4;
  constexpr double kLeastTrustedSeconds = 2e-6;
  const auto growth = [](const cost::Workload& from, const cost::Workload& to) {
    return std::max(
        {1.0, to.flops / std::max(from.flops, 1.0), to.bytes / std::max(from.bytes, 1.0)});
  };
  for (Timing& timing : timings) {
    for (const Timing& other : timings) {
      const double expected = other.seconds * growth(other.work, timing.work);
      if (other.seconds < kLeastTrustedSeconds || timing.seconds <= kStalled * expected) continue;
      timing.seconds = expected / growth(timing.work, other.work);
    }
  }
}

void KernelTimes::FindSpeeds() {
  constexpr double kClearlyLonger = 1.5;
  double most_bytes = 0;
  for (const Group& group : groups_) {
    most_bytes = std::max(most_bytes, group.timings.back().work.bytes);
  }
  for (const Group& group : groups_) {
    const auto& [work, seconds] = group.timings.back();
    if (seconds < kLeastSeconds) continue;
    if (work.bytes >= std::min(kUncachedBytes, most_bytes / 2)) {
      bytes_per_second_ = std::max(bytes_per_second_, work.bytes / seconds);
    }
    // Attention's count is twice too high if it is causal, which a profile does not say.
    if (work.flops == 0 || work.family() == cost::Family::kAttention) continue;
    double& speed = flops_per_second_[static_cast<size_t>(work.precision)];
    speed = std::max(speed, work.flops / seconds);
    // The speed of the added work is free of the time that any kernel takes to start.
    const Timing& first = group.timings.front();
    if (seconds > kClearlyLonger * first.seconds) {
      speed = std::max(speed, (work.flops - first.work.flops) / (seconds - first.seconds));
    }
  }
}

double KernelTimes::Work(const cost::Workload& work) const {
  const double speed = flops_per_second_[static_cast<size_t>(work.precision)];
  return std::max(work.bytes / bytes_per_second_, speed > 0 ? work.flops / speed : 0);
}

void KernelTimes::Fit(Group& group, bool underused) const {
  const auto sample = [&](const Timing& timing) {
    return Sample{Work(timing.work), timing.seconds};
  };
  const Sample first = group.first = sample(group.timings.front());
  const Sample last = group.last = sample(group.timings.back());
  const double proportional = last.size > 0 ? last.amount / last.size : 0;
  if (last.size <= first.size) {
    std::vector<double> times;
    times.reserve(group.timings.size());
    for (const Timing& timing : group.timings) times.push_back(timing.seconds);
    group.first = group.last = {last.size, Median(std::move(times))};
    group.slope = proportional;
    return;
  }
  // Small ops run from the cache, and their few microseconds are noisy. But added work goes no
  // faster than the roofline, and no slower than the op's work so far.
  group.slope = std::min(std::max((last.amount - first.amount) / (last.size - first.size), 1.0),
                         proportional);
  if (underused && group.slope > 1) group.slope = std::pow(group.slope, kReductionPower);
}

void KernelTimes::Scale(Graph& graph) const {
  for (const Group& group : groups_) {
    const auto& [first, last] = std::pair(group.first, group.last);
    const double work = Work(WorkloadOf(graph, graph[group.ops.front()]));
    double seconds = last.amount + group.slope * (work - last.size);
    if (work < last.size && first.size < last.size) {
      seconds =
          std::lerp(first.amount, last.amount, (work - first.size) / (last.size - first.size));
      seconds = std::max(seconds, last.amount * work / last.size);
    }
    for (const OpId id : group.ops) {
      graph[id].device_seconds = std::max(seconds, 0.0);
      graph[id].alone_seconds = 0;
    }
  }
}

}  // namespace lowtide::core
