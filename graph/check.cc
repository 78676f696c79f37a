#include "graph/check.h"

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "absl/strings/str_cat.h"

namespace lowtide::core {
namespace {

// Far above any real step, and low enough that sums cannot overflow.
constexpr int64_t kMostBytes = int64_t{1} << 56;
constexpr double kMostSeconds = 1e9;

constexpr const char* kBadSize = " has a size that is negative or too large";
constexpr const char* kBadTime = " has a time that is negative or too large";

bool AreSizes(std::initializer_list<int64_t> sizes) {
  return std::ranges::all_of(sizes, [](int64_t size) { return size >= 0 && size <= kMostBytes; });
}

bool AreTimes(std::initializer_list<double> times) {
  return std::ranges::all_of(times, [](double time) { return time >= 0 && time <= kMostSeconds; });
}

bool IsSpeed(double bytes_per_second) { return bytes_per_second == 0 || bytes_per_second >= 1; }

template <typename Tag>
bool IsBelow(Id<Tag> id, size_t count) {
  return id && std::cmp_less(id.index, count);
}

// Runs `fault` on each index of a list. It returns what is wrong there, or null.
template <typename Function>
absl::Status CheckEach(const char* list, size_t count, Function fault) {
  for (size_t i = 0; i < count; ++i) {
    if (const char* words = fault(i)) {
      return absl::InvalidArgumentError(absl::StrCat(list, "[", i, "]", words));
    }
  }
  return absl::OkStatus();
}

class GraphChecker {
 public:
  explicit GraphChecker(const Graph& graph)
      : graph_(graph),
        last_read_(graph.values.size()),
        overwritten_(graph.values.size()),
        listed_(graph.values.size()) {}

  const char* OpFault(OpId id) {
    const Op& op = graph_[id];
    if (!AreSizes({op.start_bytes, op.peak_bytes, op.end_bytes})) return kBadSize;
    if (!AreTimes({op.device_seconds, op.host_seconds, op.alone_seconds})) return kBadTime;
    for (const TensorType& type : op.arguments) {
      if (std::ranges::any_of(type.shape, [](int64_t size) { return size < 0; })) {
        return ".tensors has a negative size";
      }
    }
    if (op.forward_op >= graph_.end()) return ".forward_op names no op";
    for (const ValueId input : op.inputs) {
      if (!IsBelow(input, graph_.values.size())) return ".inputs names no value";
      if (graph_[input].producer >= id) return ".inputs names a value that is made later";
      if (std::exchange(last_read_[input.index], id) == id) return ".inputs has a repeat";
    }
    if (op.shortcut && !IsSound(*op.shortcut, id)) return ".shortcut is out of range";
    for (const ValueId output : op.outputs) {
      if (!IsBelow(output, graph_.values.size())) return ".outputs names no value";
      if (graph_[output].producer != id) return ".outputs names a value of another producer";
      if (listed_[output.index]) return ".outputs has a repeat";
      listed_[output.index] = true;
    }
    return nullptr;
  }

  // Only after every op has passed.
  const char* ValueFault(ValueId id) {
    const Value& value = graph_[id];
    if (!AreSizes({value.bytes})) return kBadSize;
    total_bytes_ += value.bytes;
    if (total_bytes_ > kMostBytes) return kBadSize;
    if (!AreTimes({value.swap_seconds})) return kBadTime;
    if (value.producer && !listed_[id.index]) return " is not an output of its producer";
    if (value.overwrites) {
      if (!IsBelow(value.overwrites, graph_.values.size())) return ".overwrites names no value";
      if (graph_[value.overwrites].producer >= value.producer) {
        return ".overwrites names a value that is made later";
      }
      if (overwritten_[value.overwrites.index]) return ".overwrites a value a second time";
      overwritten_[value.overwrites.index] = true;
    }
    return LifetimeFault(value);
  }

 private:
  bool IsSound(const Shortcut& shortcut, OpId op) const {
    std::vector<ValueId> inputs = shortcut.inputs;
    std::ranges::sort(inputs);
    return shortcut.time_share >= 0 && shortcut.time_share <= 1 &&
           std::ranges::adjacent_find(inputs) == inputs.end() &&
           std::ranges::all_of(inputs, [&](ValueId input) {
             return IsBelow(input, graph_.values.size()) && graph_[input].producer < op;
           });
  }

  const char* LifetimeFault(const Value& value) const {
    if (value.released > graph_.end() || value.freed > graph_.end()) {
      return " is released or freed after the step's end";
    }
    const OpId released = value.released ? value.released : graph_.end();
    if (released <= value.producer) return " is released before it is made";
    if (value.freed && value.freed < released) return " is freed before it is released";
    OpId earliest(value.producer.index + 1);
    for (const Span& span : value.unpacked) {
      if (span.begin < earliest || span.end < span.begin || span.end > graph_.end()) {
        return ".unpacked is out of order";
      }
      earliest = span.begin;
    }
    return nullptr;
  }

  const Graph& graph_;
  std::vector<OpId> last_read_;
  std::vector<bool> overwritten_;
  std::vector<bool> listed_;
  int64_t total_bytes_ = 0;
};

}  // namespace

absl::Status CheckProfile(const Profile& profile) {
  const DeviceInfo& device = profile.device;
  if (device.capacity_bytes < 0 || device.host_limit_bytes < 0 ||
      !AreSizes({device.host_capacity_bytes.value_or(0)}) ||
      !AreTimes({device.link.latency_seconds}) || !IsSpeed(device.link.out_bytes_per_second) ||
      !IsSpeed(device.link.in_bytes_per_second)) {
    return absl::InvalidArgumentError("device has a size, time or speed that is out of range");
  }
  const Graph& graph = profile.graph;
  GraphChecker checker(graph);
  absl::Status status = CheckEach("ops", graph.ops.size(), [&](size_t i) {
    return checker.OpFault(OpId(static_cast<int64_t>(i)));
  });
  if (!status.ok()) return status;
  status = CheckEach("values", graph.values.size(), [&](size_t i) {
    return checker.ValueFault(ValueId(static_cast<int64_t>(i)));
  });
  status.Update(CheckEach("steps", profile.steps.size(), [&](size_t i) {
    const StepTime& step = profile.steps[i];
    const bool fine = AreTimes(
        {step.forward_seconds, step.loss_seconds, step.backward_seconds, step.optimizer_seconds});
    return fine ? nullptr : kBadTime;
  }));
  int64_t total_bytes = 0;
  status.Update(CheckEach("gradients", profile.gradients.size(), [&](size_t i) -> const char* {
    const GradientReady& gradient = profile.gradients[i];
    if (!AreSizes({gradient.bytes, total_bytes})) return kBadSize;
    total_bytes += gradient.bytes;
    if (!IsBelow(gradient.op, graph.ops.size() + 1)) return ".op names no op";
    if (i > 0 && gradient.op < profile.gradients[i - 1].op) return " is out of order";
    return nullptr;
  }));
  return status;
}

absl::Status CheckPlan(const Plan& plan) {
  if (plan.budget_bytes < 0 ||
      !AreSizes({plan.peak_bytes, plan.host_bytes, plan.unplanned_peak_bytes, plan.start_bytes})) {
    return absl::InvalidArgumentError(absl::StrCat("it", kBadSize));
  }
  if (!AreTimes({plan.step_seconds, plan.lower_bound_seconds, plan.unplanned_step_seconds})) {
    return absl::InvalidArgumentError(absl::StrCat("it", kBadTime));
  }
  absl::Status status = CheckEach("ops", plan.ops.size(), [&](size_t i) {
    return AreSizes({plan.ops[i].need_bytes}) ? nullptr : kBadSize;
  });
  int64_t total_bytes = 0;
  status.Update(CheckEach("values", plan.values.size(), [&](size_t i) -> const char* {
    const PlannedValue& value = plan.values[i];
    if (!value.id || (i > 0 && value.id <= plan.values[i - 1].id)) return ".id is out of order";
    if (!IsBelow(value.producer, plan.ops.size()) && (value.producer || plan.pages != true)) {
      return ".producer names no op";
    }
    if (value.reader && (!IsBelow(value.reader->op, plan.ops.size()) || value.reader->input < 0)) {
      return ".reader names no input";
    }
    if (value.output < 0) return ".output is negative";
    if (!AreSizes({value.bytes, total_bytes})) return kBadSize;
    total_bytes += value.bytes;
    return AreTimes({value.cost_seconds}) ? nullptr : kBadTime;
  }));
  status.Update(CheckEach("passes", plan.passes ? plan.passes->size() : 0, [&](size_t i) {
    return IsBelow((*plan.passes)[i], plan.ops.size()) ? nullptr : " names no op";
  }));
  if (!status.ok()) return status;
  return CheckEach("actions", plan.actions.size(), [&](size_t i) -> const char* {
    const Action& action = plan.actions[i];
    if (!IsBelow(action.op, plan.ops.size() + 1)) return ".op names no op";
    if (i > 0 && action.op < plan.actions[i - 1].op) return " is out of order";
    const auto value = std::ranges::lower_bound(plan.values, action.value, {}, &PlannedValue::id);
    if (value == plan.values.end() || value->id != action.value) return ".value names no value";
    if (action.op <= value->producer) return " comes before its value is made";
    return nullptr;
  });
}

}  // namespace lowtide::core
