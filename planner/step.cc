#include "planner/step.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/units.h"
#include "graph/lifetime.h"
#include "graph/plan.h"

namespace lowtide::core {
namespace {

// Typical speeds are enough: such copies are rare and short.
constexpr double kGpuCloneBytesPerSecond = 1e12;
constexpr double kCpuCloneBytesPerSecond = 5e9;

// Gives the ops the profile's times, scaled. Returns the time of the step.
double SetTimes(const Profile& profile, double device_scale, double host_scale, Step& step) {
  double host = 0;
  double done = 0;
  for (OpId id(0); id < step.ops.end_id(); ++id.index) {
    StepOp& op = step.ops[id];
    op.device_seconds = profile.graph[id].device_seconds * device_scale;
    op.host_seconds = profile.graph[id].host_seconds * host_scale;
    op.start_seconds = done;
    host = (step.asynchronous ? host : done) + op.host_seconds;
    done = std::max(done, host) + op.device_seconds;
  }
  return done;
}

// Makes the ops add up to the measured step. Measuring slows a GPU's host but not its kernels, so
// any excess comes off the host's times first.
void AnchorTimes(const Profile& profile, Step& step) {
  constexpr int kHalvings = 16;
  constexpr double kMostDeviceShare = 0.995;
  step.seconds = StepSeconds(profile);
  const double raw_seconds = SetTimes(profile, 1, 1, step);
  if (raw_seconds <= step.seconds * 1e-9) {
    for (OpId id(0); id < step.ops.end_id(); ++id.index) {
      step.ops[id].device_seconds = step.seconds / static_cast<double>(step.ops.size());
      step.ops[id].start_seconds = step.ops[id].device_seconds * id.index;
    }
    return;
  }
  double host_scale = 1;
  if (step.asynchronous && raw_seconds > step.seconds) {
    const double goal = std::max(step.seconds, SetTimes(profile, 1, 0, step) / kMostDeviceShare);
    double least = 0;
    for (int i = 0; i < kHalvings; ++i) {
      const double middle = (least + host_scale) / 2;
      (SetTimes(profile, 1, middle, step) > goal ? host_scale : least) = middle;
    }
  }
  const double scale = step.seconds / SetTimes(profile, 1, host_scale, step);
  SetTimes(profile, scale, scale * host_scale, step);
}

// Hosts differ threefold in speed, and the runtime's work goes with that of PyTorch's own.
void SetRuntimeTimes(const Profile& profile, Step& step) {
  constexpr double kOpsPerAction = 0.35;  // With the recording that it needs in forward.
  constexpr double kOpsPerLaunch = 1.2;
  std::vector<double> seconds;
  for (OpId id(0); id < step.ops.end_id(); ++id.index) {
    if (profile.graph[id].name.starts_with("aten::")) seconds.push_back(step.ops[id].host_seconds);
  }
  if (seconds.empty()) return;
  const auto median = seconds.begin() + std::ssize(seconds) / 2;
  std::ranges::nth_element(seconds, median);
  step.action_seconds = std::max(kActionSeconds, kOpsPerAction * *median);
  step.launch_seconds = std::max(kLaunchSeconds, kOpsPerLaunch * *median);
}

void DoubtHost(const Profile& profile, Step& step) {
  constexpr double kMostHostShare = 0.7;
  const double device = kMostHostShare * SetTimes(profile, 1, 0, step);
  const double host = SetTimes(profile, 0, 1, step);
  step.seconds = SetTimes(profile, 1, host > device ? device / host : 1, step);
}

void DigestOps(const Profile& profile, Step& step) {
  for (OpId id(0); id < step.ops.end_id(); ++id.index) {
    const Op& from = profile.graph[id];
    StepOp& op = step.ops[id];

    op.start_bytes = from.start_bytes;
    op.peak_bytes = std::max({from.start_bytes, from.peak_bytes, from.end_bytes});
    op.rerun_seconds = op.device_seconds * (from.shortcut ? from.shortcut->time_share : 1);
    // A region's rerun launches all its kernels again, from Python.
    const bool relaunches = step.asynchronous && from.name == kRegionForward;
    op.launch_seconds = std::max(step.launch_seconds, relaunches ? op.host_seconds : 0);
    op.inputs.assign(from.rerun_inputs().begin(), from.rerun_inputs().end());
    op.reads.assign(from.inputs.begin(), from.inputs.end());
    op.quiet = from.name.starts_with("aten::empty") || from.name.starts_with("aten::new_empty");
    op.outputs.assign(from.outputs.begin(), from.outputs.end());
    int64_t fresh_bytes = 0;
    for (const ValueId output : from.outputs) {
      const Value& value = profile.graph[output];
      (value.overwrites ? op.overwritten_bytes : fresh_bytes) += value.bytes;
      if (value.overwrites) step.values[value.overwrites].overwriter = id;
    }
    op.rerun_bytes = std::max(op.peak_bytes - op.start_bytes, fresh_bytes);
    if (op.peak_bytes > step.peak_bytes) {
      step.peak_bytes = op.peak_bytes;
      step.peak_slot = OpSlot(id);
    }
  }
}

// Beside a copy, a kernel takes up to 5 microseconds longer on an H100, however the copy is cut up.
// A compiled region's kernels cannot be counted, and get the least share.
double CopyInterference(const Step& step) {
  constexpr double kDelaySeconds = 4e-6;
  constexpr double kLeast = 0.02;
  constexpr double kMost = 0.25;
  if (step.seconds <= 0) return kLeast;
  const double delays = kDelaySeconds * static_cast<double>(step.ops.size());
  return std::clamp(delays / step.seconds, kLeast, kMost);
}

// A queue with time to spare absorbs added work, and less of it as it fills up.
void SetPrices(Step& step) {
  if (step.asynchronous && step.seconds > 0) {
    double device = 0;
    double host = 0;
    for (const StepOp& op : step.ops) {
      device += op.device_seconds;
      host += op.host_seconds;
    }
    const auto weight = [&step](double busy_seconds) {
      return std::clamp((busy_seconds / step.seconds - 0.6) / 0.3, 0.05, 1.0);
    };
    // The host is timed less surely, and a dear rerun is a bad bet if the device was not idle after
    // all.
    step.device_weight = std::max(weight(device), 0.5);
    step.host_weight = weight(host);
  }
  for (StepOp& op : step.ops) {
    op.rerun_price = op.rerun_seconds * step.device_weight + op.launch_seconds * step.host_weight;
  }
}

void DigestValue(const Value& from, const DeviceInfo& device, OpId end, StepValue& value) {
  value.bytes = from.bytes;
  value.producer = from.producer;
  value.overwrites = from.overwrites;
  value.freed = from.freed ? from.freed : end;
  // Nothing can be said of a value that is on record as outliving its own storage.
  const bool sound = !value.overwriter || value.freed.index == value.overwriter.index + 1;
  value.saved = from.saved && from.producer && !value.overwriter;
  value.stable = from.stable && sound && !(from.saved && from.producer && value.overwriter);
  value.recomputable = from.recomputable && from.producer && sound && value.saved == from.saved;

  const HostLink& link = device.link;
  const double busy = device.asynchronous() ? kBusyLink : 1;
  const bool linked = link.out_bytes_per_second > 0 && link.in_bytes_per_second > 0;
  value.out_seconds = busy * (linked ? CopyOutSeconds(link, from.bytes) : from.swap_seconds / 2);
  value.in_seconds = busy * (linked ? CopyInSeconds(link, from.bytes) : from.swap_seconds / 2);
  value.swappable = from.producer && from.bytes > 0 && value.out_seconds > 0;

  const OpId released = value.saved && from.released ? from.released : value.freed;
  value.busy.push_back({OpSlot(from.producer), ActionSlot(released)});
  if (!value.saved) return;
  for (const Span& span : from.unpacked) {
    // A backward node that runs no op takes the value up between two ops, before any action.
    const OpId stop = std::min(span.end, value.freed);
    const OpId start = std::min(span.begin, OpId(stop.index - 1));
    value.busy.push_back({OpSlot(start), ActionSlot(stop)});
  }
}

void MergeBusyRanges(StepValue& value) {
  std::ranges::sort(value.busy, {}, &Range::begin);
  size_t last = 0;
  for (const Range range : value.busy) {
    if (range.begin <= value.busy[last].end) {
      value.busy[last].end = std::max(value.busy[last].end, range.end);
    } else {
      value.busy[++last] = range;
    }
  }
  value.busy.resize(last + 1);
}

// What holds for all versions of a storage.
void DigestStorages(const Graph& graph, Step& step) {
  IdVector<ValueId, uint8_t> read(step.values.size());
  for (const StepOp& op : step.ops) {
    for (const ValueId input : op.reads) read[input] = 1;
  }
  for (ValueId first(0); first < step.values.end_id(); ++first.index) {
    if (step.values[first].overwrites) continue;
    std::vector<ValueId> versions = {first};
    while (const OpId op = step.values[versions.back()].overwriter) {
      versions.push_back(*std::ranges::find(step.ops[op].outputs, versions.back(),
                                            [&](ValueId id) { return graph[id].overwrites; }));
    }
    Paging paging = step.values[first].out_seconds > 0 ? Paging::kFreely : Paging::kNever;
    for (const ValueId id : versions) {
      paging = std::min(paging, graph[id].paging.value_or(Paging::kNever));
      if (graph[id].bytes != graph[first].bytes) paging = Paging::kNever;
    }
    const OpId producer = graph[first].producer;
    for (const ValueId id : versions) {
      step.values[id].paging = paging;
      step.values[id].keeps_home = !producer || !IsForward(graph[producer].phase);
    }
    step.values[first].unused = !producer && read[first] == 0 && versions.size() == 1;
    StepValue& last = step.values[versions.back()];
    if (!producer && last.freed == graph.end()) last.becomes = first;
  }
}

void FindPasses(const Graph& graph, Step& step) {
  std::optional<OpId> begin;
  for (OpId op(0); op < graph.end(); ++op.index) {
    if (!begin && IsForward(graph[op].phase)) begin = op;
    if (begin && graph[op].phase == Phase::kBackward) {
      step.passes.push_back({*std::exchange(begin, std::nullopt), op});
    }
  }
}

bool CanFeedRerun(const StepValue& source, OpId reader) {
  if (reader >= source.freed) return false;
  if (!source.producer) return source.stable && (!source.overwriter || source.overwriter > reader);
  return source.stable || (source.recomputable && !source.saved);
}

}  // namespace

Slot Step::SlotBefore(double time) const {
  const auto later = std::ranges::upper_bound(ops, time, {}, &StepOp::start_seconds);
  return ActionSlot(OpId(later - ops.begin() - 1));
}

Slot Step::SlotAfter(double time) const {
  const auto later = std::ranges::lower_bound(ops, time, {}, &StepOp::start_seconds);
  return ActionSlot(OpId(later - ops.begin()));
}

double Step::CloneSeconds(int64_t bytes) const {
  return static_cast<double>(bytes) /
         (asynchronous ? kGpuCloneBytesPerSecond : kCpuCloneBytesPerSecond);
}

int64_t MarginBytes(const Step& step, int64_t budget_bytes) {
  constexpr int64_t kDivisor = 400;
  if (!step.asynchronous) return 0;
  int64_t need_bytes = 0;
  for (const StepOp& op : step.ops) need_bytes = std::max(need_bytes, op.rerun_bytes);
  return budget_bytes / kDivisor + std::min(need_bytes / kMiB * kMiB, kGpuJitterBytes);
}

Step Digest(const Profile& profile, HostTimes host) {
  Step step;
  step.asynchronous = profile.device.asynchronous();
  step.ops.resize(profile.graph.ops.size());
  step.values.resize(profile.graph.values.size());
  const OpId end = step.ops.end_id();
  AnchorTimes(profile, step);
  if (step.asynchronous) SetRuntimeTimes(profile, step);
  if (step.asynchronous && profile.steps.empty() && host == HostTimes::kDoubted)
    DoubtHost(profile, step);
  DigestOps(profile, step);
  SetPrices(step);
  if (step.asynchronous) step.copy_interference = CopyInterference(step);
  for (ValueId id(0); id < step.values.end_id(); ++id.index) {
    DigestValue(profile.graph[id], profile.device, end, step.values[id]);
  }
  DigestStorages(profile.graph, step);
  FindPasses(profile.graph, step);

  for (OpId id(0); id < end; ++id.index) {
    for (const ValueId input : profile.graph[id].inputs) {
      StepValue& source = step.values[input];
      if (source.saved && id < source.freed) source.busy.push_back({OpSlot(id), OpSlot(id) + 1});
    }
    const auto can_feed = [&](ValueId input) { return CanFeedRerun(step.values[input], id); };
    if (std::ranges::all_of(step.ops[id].inputs, can_feed)) continue;
    for (const ValueId output : step.ops[id].outputs) step.values[output].recomputable = false;
  }

  for (ValueId id(0); id < step.values.end_id(); ++id.index) {
    StepValue& value = step.values[id];
    MergeBusyRanges(value);
    for (size_t i = 1; i < value.busy.size(); ++i) {
      step.ops[OpAt(value.busy[i].begin)].wanted.push_back(id);
    }
    if (value.freed < end) step.ops[value.freed].freed.push_back(id);
  }
  return step;
}

}  // namespace lowtide::core
