#include "predict/buckets.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/status.h"
#include "base/units.h"

namespace lowtide::core {
namespace {

constexpr int64_t kDdpFirstBucketBytes = kMiB;
constexpr int64_t kDdpDefaultCapMb = 25;
// Caps are tried one by one up to twice this, and from there in steps of this share.
constexpr int64_t kCapResolution = 128;

Bucketing Evaluate(const GradientOrder& order, const AllReduceCost& cost,
                   std::vector<size_t> ends) {
  double done = 0;
  size_t next = 0;
  for (const size_t end : ends) {
    int64_t bytes = 0;
    for (; next < end; ++next) bytes += order.gradients[next].bytes;
    done = std::max(done, order.gradients[end - 1].ready_seconds) + cost.Seconds(bytes);
  }
  return {.ends = std::move(ends), .exposed_seconds = std::max(0.0, done - order.backward_seconds)};
}

// As in DistributedDataParallel, the gradient that reaches the cap is the bucket's last.
std::vector<size_t> CappedEnds(const GradientOrder& order, int64_t first_cap_bytes,
                               int64_t cap_bytes) {
  std::vector<size_t> ends;
  int64_t bytes = 0;
  for (size_t i = 0; i < order.gradients.size(); ++i) {
    bytes += order.gradients[i].bytes;
    if (bytes >= (ends.empty() ? first_cap_bytes : cap_bytes) || i + 1 == order.gradients.size()) {
      ends.push_back(i + 1);
      bytes = 0;
    }
  }
  return ends;
}

// MG-WFBP merges a gradient into the next when the wait for that one is shorter than the start-up
// cost. This weighs the same trade exactly, in linear time.
//
// done[j], the soonest that the first j gradients can be reduced, is the least over i of
// max(done[i], ready[j - 1]) + cost(i..j). While done[i] is before ready[j - 1], a later i only
// shrinks the last bucket. After that, a later i adds to done[i] at least what it takes from the
// bucket. So the best i is next to the crossing, which moves only forward.
std::vector<size_t> OptimalEnds(const GradientOrder& order, const AllReduceCost& cost) {
  const size_t count = order.gradients.size();
  std::vector<int64_t> bytes_before(count + 1, 0);
  std::vector<double> done(count + 1, 0);
  std::vector<size_t> last_start(count + 1, 0);
  size_t crossing = 0;
  for (size_t j = 1; j <= count; ++j) {
    const Gradient& last = order.gradients[j - 1];
    bytes_before[j] = bytes_before[j - 1] + last.bytes;
    while (crossing + 1 < j && done[crossing + 1] <= last.ready_seconds) ++crossing;
    const auto finish = [&](size_t i) {
      return std::max(done[i], last.ready_seconds) +
             cost.Seconds(bytes_before[j] - bytes_before[i]);
    };
    const bool later = crossing + 1 < j && finish(crossing + 1) < finish(crossing);
    last_start[j] = later ? crossing + 1 : crossing;
    done[j] = finish(last_start[j]);
  }
  std::vector<size_t> ends;
  for (size_t end = count; end > 0; end = last_start[end]) ends.push_back(end);
  std::ranges::reverse(ends);
  return ends;
}

}  // namespace

absl::StatusOr<GradientOrder> OrderGradients(const Profile& profile) {
  if (profile.gradients.empty()) {
    return absl::InvalidArgumentError(
        "The profile has no parameter gradients. Profile a training step, with its backward pass.");
  }
  const std::vector<Op>& ops = profile.graph.ops;
  std::vector<double> clock = CumulativeSeconds(profile);
  clock.insert(clock.begin(), 0);  // Now indexed by moment.
  const auto first = std::ranges::find(ops, Phase::kBackward, &Op::phase);
  const double start = clock[first == ops.end() ? 0 : static_cast<size_t>(first - ops.begin())];

  GradientOrder order;
  for (const GradientReady& gradient : profile.gradients) {
    const double before = order.backward_seconds;
    const double ready = std::max(before, clock[static_cast<size_t>(gradient.op.index)] - start);
    order.gradients.push_back({.name = gradient.name,
                               .bytes = gradient.bytes,
                               .ready_seconds = ready,
                               .layer_seconds = ready - before});
    order.backward_seconds = ready;
  }
  for (size_t i = 0; i < ops.size(); ++i) {
    if (ops[i].phase != Phase::kBackward) continue;
    order.backward_seconds = std::max(order.backward_seconds, clock[i + 1] - start);
  }
  return order;
}

absl::StatusOr<AllReduceCost> ParseAllReduceCost(const std::string& latency,
                                                 const std::string& bandwidth) {
  LOWTIDE_ASSIGN_OR_RETURN(const double seconds, ParseLatency(latency));
  LOWTIDE_ASSIGN_OR_RETURN(const double bytes_per_second, ParseBandwidth(bandwidth));
  return AllReduceCost{.startup_seconds = seconds, .seconds_per_byte = 1 / bytes_per_second};
}

absl::StatusOr<AllReduceCost> FitAllReduce(std::span<const AllReduceSample> samples) {
  const auto is_sound = [](const AllReduceSample& sample) {
    return sample.bytes >= 0 && sample.seconds > 0 && std::isfinite(sample.seconds);
  };
  const auto differs = [&](const AllReduceSample& sample) {
    return sample.bytes != samples[0].bytes;
  };
  if (!std::ranges::all_of(samples, is_sound) || std::ranges::none_of(samples, differs)) {
    return absl::InvalidArgumentError(
        "Fitting an all-reduce cost takes positive times for at least two message sizes.");
  }
  // The weighted mean of `term`.
  const auto mean = [&](auto term) {
    double sum = 0;
    double weights = 0;
    for (const AllReduceSample& sample : samples) {
      const double weight = 1 / (sample.seconds * sample.seconds);
      sum += weight * term(static_cast<double>(sample.bytes), sample.seconds);
      weights += weight;
    }
    return sum / weights;
  };
  const double mean_x = mean([](double x, double) { return x; });
  const double mean_y = mean([](double, double y) { return y; });
  const double slope = mean([&](double x, double y) { return (x - mean_x) * (y - mean_y); }) /
                       mean([&](double x, double) { return (x - mean_x) * (x - mean_x); });
  if (slope < 0) return AllReduceCost{.startup_seconds = mean_y};
  if (mean_y < slope * mean_x) {
    return AllReduceCost{.seconds_per_byte = mean([](double x, double y) { return x * y; }) /
                                             mean([](double x, double) { return x * x; })};
  }
  return AllReduceCost{.startup_seconds = mean_y - (slope * mean_x), .seconds_per_byte = slope};
}

absl::StatusOr<BucketAdvice> AdviseBuckets(const GradientOrder& order, const AllReduceCost& cost) {
  if (cost.startup_seconds < 0 || cost.seconds_per_byte < 0 || !std::isfinite(cost.Seconds(kGiB))) {
    return absl::InvalidArgumentError("An all-reduce cost must be finite and not negative.");
  }
  int64_t total_bytes = 0;
  for (const Gradient& gradient : order.gradients) total_bytes += gradient.bytes;
  const auto capped = [&](int64_t first_cap_bytes, int64_t cap_bytes) {
    return Evaluate(order, cost, CappedEnds(order, first_cap_bytes, cap_bytes));
  };

  BucketAdvice advice;
  advice.per_layer = capped(0, 0);
  advice.single = capped(total_bytes + 1, total_bytes + 1);
  advice.ddp_default = capped(kDdpFirstBucketBytes, kDdpDefaultCapMb * kMiB);
  advice.optimal = Evaluate(order, cost, OptimalEnds(order, cost));
  // A cap that is given applies to the first bucket too. Of equals, the largest sends the fewest.
  for (int64_t cap_mb = 1;; cap_mb += std::max<int64_t>(1, cap_mb / kCapResolution)) {
    Bucketing bucketing = capped(cap_mb * kMiB, cap_mb * kMiB);
    if (cap_mb == 1 || bucketing.exposed_seconds <= advice.best_cap.exposed_seconds) {
      advice.best_cap_mb = cap_mb;
      advice.best_cap = std::move(bucketing);
    }
    if (cap_mb * kMiB >= total_bytes) return advice;
  }
}

}  // namespace lowtide::core
