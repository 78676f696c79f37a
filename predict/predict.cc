#include "predict/predict.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "base/units.h"
#include "graph/check.h"
#include "planner/step.h"
#include "predict/cost/caveats.h"
#include "predict/cost/recognize.h"
#include "predict/scale/scaler.h"
#include "predict/scale/tracing.h"

namespace lowtide::core::cost {
namespace {

// The share of a link's rated speed that pinned copies reach, and their delay.
constexpr double kReachedLink = 0.8;
constexpr double kLinkLatencySeconds = 10e-6;

std::optional<Workload> WorkloadAt(const Graph& graph, OpId id, bool tf32 = false) {
  std::optional<OpShape> shape = Recognize(graph, graph[id]);
  if (!shape) return std::nullopt;
  if (tf32) AllowTf32(*shape);
  return *WorkloadOf(*shape);
}

double WorkRatio(const Workload& before, const Workload& after) {
  return before.flops > 0 ? after.flops / before.flops : after.bytes / before.bytes;
}

double AtOtherSize(double seconds, const Workload& before, const Workload& after, const Card& card,
                   const Model& model) {
  const Adapter* adapter = model.AdapterFor(after, card);
  const Terms was = model.Estimate(before, card, Timing::kDevice, adapter);
  const Terms is = model.Estimate(after, card, Timing::kDevice, adapter);
  if (seconds <= was.Total()) return seconds * is.Total() / was.Total();
  // Time that the model does not explain goes with the work, but gains nothing from the cache.
  const double ratio = is.Total() / was.Total();
  const double work_ratio = WorkRatio(before, after);
  return is.Total() + (seconds - was.Total()) *
                          std::clamp(ratio, std::min(work_ratio, 1.0), std::max(work_ratio, 1.0));
}

double OnOtherCard(double seconds, const Workload& work, const Card& from, const Card& to,
                   const Model& model) {
  // One card's quirks must not pass for a difference between the two.
  const Adapter* here = model.AdapterFor(work, from);
  const Adapter* there = model.AdapterFor(work, to);
  if (here == nullptr || there == nullptr) here = there = nullptr;
  Terms before = model.Estimate(work, from, Timing::kDevice, here);
  Terms after = model.Estimate(work, to, Timing::kDevice, there);

  // Samples of one card cannot tell a slow chip from more traffic. Only a matrix product's traffic
  // is in doubt: any other op spends about as long on memory as its bytes take.
  constexpr double kSlack = 1.1;
  const double most = kSlack * NominalTerms(work, from, Timing::kDevice).memory();
  if (work.flops == 0 && before.memory() > most) {
    after.seconds[Terms::kMemory] *= most / before.memory();
    before.seconds[Terms::kMemory] = most;
  }
  return Transfer(seconds, before, after);
}

// Gives the ops of `graph` their times on `to`. With no card `from`, the measured times say nothing
// of `to`, and the model's own are taken.
void SetDeviceTimes(const Graph& measured, const std::optional<Card>& from, const Card& to,
                    const Model& model, Graph& graph, Caveats& caveats) {
  const bool tf32 = from && UsesTf32(measured, *from);
  for (OpId id(0); id < graph.end(); ++id.index) {
    const std::optional<Workload> before = WorkloadAt(measured, id, tf32);
    const std::optional<Workload> after = WorkloadAt(graph, id, tf32);
    double& seconds = graph[id].device_seconds;
    if (!before || !after) {
      if (!from) seconds = 0;
      continue;
    }
    if (from) {
      seconds = OnOtherCard(AtOtherSize(seconds, *before, *after, *from, model), *after, *from, to,
                            model);
    } else {
      seconds = model.Seconds(*after, to, Timing::kDevice);
    }
    caveats.Add(*after, seconds);
  }
}

// For a device with no description: in proportion to the work.
void ScaleDeviceTimes(const Graph& measured, Graph& graph) {
  for (OpId id(0); id < graph.end(); ++id.index) {
    const std::optional<Workload> before = WorkloadAt(measured, id);
    const std::optional<Workload> after = WorkloadAt(graph, id);
    if (before && after) graph[id].device_seconds *= WorkRatio(*before, *after);
  }
}

void MoveTo(const Card& to, const std::optional<Card>& from, Profile& profile) {
  DeviceInfo& device = profile.device;
  HostLink& link = device.link;
  if (from && from->link_bytes_per_second > 0 && to.link_bytes_per_second > 0) {
    link.out_bytes_per_second *= to.link_bytes_per_second / from->link_bytes_per_second;
    link.in_bytes_per_second *= to.link_bytes_per_second / from->link_bytes_per_second;
  } else if (to.link_bytes_per_second > 0 || !device.asynchronous()) {
    const double speed = kReachedLink * to.link_bytes_per_second;
    link = {speed, speed, kLinkLatencySeconds};
  }
  // A CPU's host times leave the calls out, which on a GPU are the launches.
  if (!device.asynchronous()) {
    for (Op& op : profile.graph.ops) op.host_seconds += kLaunchSeconds;
  }
  for (Value& value : profile.graph.values) value.swap_seconds = 0;
  device.type = "cuda";
  device.name = to.name;
  device.capacity_bytes = to.capacity_bytes;
}

void NoteLimits(const Profile& profile, std::vector<std::string>& caveats) {
  constexpr double kNearlyAll = 0.8;
  double host_seconds = 0;
  for (const Op& op : profile.graph.ops) host_seconds += op.host_seconds;
  if (const double share = host_seconds / StepSeconds(profile);
      profile.device.asynchronous() && share > kNearlyAll) {
    caveats.push_back(absl::StrFormat(
        "The host takes %.0f%% of the step to launch its ops, so a slower host would show.",
        100 * share));
  }
  if (const int64_t capacity = profile.device.capacity_bytes;
      capacity > 0 && PeakBytes(profile) > capacity) {
    caveats.push_back(absl::StrCat("The peak is over the device's ", FormatBytes(capacity),
                                   ": the step needs a plan to run there."));
  }
}

}  // namespace

absl::StatusOr<Profile> Predict(const Profile& measured, const Target& target, const Model& model,
                                const Cards& cards) {
  if (measured.prediction) {
    return absl::InvalidArgumentError(
        "This profile is itself a prediction. Predict from the one that was measured.");
  }
  if (measured.graph.ops.empty()) return absl::InvalidArgumentError("The profile has no ops.");
  const DeviceInfo& origin = measured.device;
  std::optional<Card> from;
  if (const auto found = cards.Find(origin.name); found.ok() && origin.asynchronous())
    from = *found;
  std::optional<Card> to = from;
  if (!target.device.empty() && target.device != origin.name) {
    LOWTIDE_ASSIGN_OR_RETURN(to, cards.Find(target.device));
  }

  Profile profile = measured;
  Prediction mark{.measured_on = origin.name.empty() ? origin.type : origin.name, .caveats = {}};
  if (target.batch > 0) {
    LOWTIDE_ASSIGN_OR_RETURN(const int64_t batch, target.from_batch > 0
                                                      ? target.from_batch
                                                      : GuessBatch(measured.graph));
    LOWTIDE_ASSIGN_OR_RETURN(profile.graph, Rebatch(measured, batch, target.batch));
    mark.batch_ratio = static_cast<double>(target.batch) / static_cast<double>(batch);
  }

  if (to) {
    Caveats caveats(model, *to);
    SetDeviceTimes(measured.graph, from, *to, model, profile.graph, caveats);
    if (!from || from->name != to->name) MoveTo(*to, from, profile);
    mark.caveats = caveats.Sentences();
  } else {
    ScaleDeviceTimes(measured.graph, profile.graph);
  }
  if (!from) {
    mark.caveats.push_back(absl::StrCat(
        "There is no description of ", mark.measured_on, ", so ",
        to ? "the ops' times are the model's alone." : "times grow in proportion to the work."));
  }
  if (origin.type != profile.device.type) {
    mark.caveats.emplace_back(
        "On a GPU PyTorch picks other ops than on a CPU, so memory will differ, and a plan made "
        "from this profile is an estimate and not one to train with.");
  }

  for (Op& op : profile.graph.ops) {
    op.host_seconds /= target.host_speed;
    op.alone_seconds = 0;
  }
  if (!CheckProfile(profile).ok()) {
    return absl::InvalidArgumentError("The predicted times or sizes are out of range.");
  }
  // What a replay misses of the measured step, it would miss of this one too.
  const double replayed = Replay(measured).total_seconds();
  const bool comparable = (from || !to) && replayed > 0;
  profile.steps = {Replay(profile, comparable ? StepSeconds(measured) / replayed : 1)};
  NoteLimits(profile, mark.caveats);
  profile.prediction = std::move(mark);
  return profile;
}

}  // namespace lowtide::core::cost
