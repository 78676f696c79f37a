#include "planner/partition/joint.h"

#include <algorithm>
#include <string_view>
#include <utility>

namespace lowtide::core {
namespace {

// Arithmetic in a fused kernel, as a share of the time that writing its result would take.
constexpr double kPointwiseShare = 0.03;
constexpr double kRandomShare = 2;

// For each op in `order`, its kernel. A run of fusable ops is taken for one.
std::vector<int> Kernels(const Joint& joint, std::span<const OpId> order) {
  std::vector<int> kernels;
  int kernel = 0;
  for (const OpId op : order) {
    const int own = joint.fusion[op] == Fusion::kNone ? 1 : 0;
    kernels.push_back(kernel + own);
    kernel += 2 * own;
  }
  return kernels;
}

int64_t Bytes(const Graph& graph, std::span<const ValueId> values) {
  int64_t bytes = 0;
  for (const ValueId value : values) bytes += graph[value].bytes;
  return bytes;
}

bool IsHalf(const Dtype& dtype) { return dtype.bytes == 2 && dtype.name.ends_with("float16"); }

}  // namespace

JointCosts::JointCosts(const Joint& joint)
    : joint_(joint),
      first_backward_op_(std::ranges::find(joint.graph.ops, Phase::kBackward, &Op::phase) -
                         joint.graph.ops.begin()),
      saving_rounds_(joint.graph.values.size()),
      save_seconds_(joint.graph.values.size()),
      rerun_seconds_(joint.graph.ops.size()) {
  const Graph& graph = joint.graph;
  Flags read_whole(graph.values.size());
  for (OpId id(0); id < graph.end(); ++id.index) {
    if (joint.fusion[id] != Fusion::kNone) continue;
    for (const ValueId input : graph[id].inputs) read_whole[input] = 1;
  }

  const Flags written = InMemory(ForwardOrder({}));
  for (ValueId id(0); id < save_seconds_.end_id(); ++id.index) {
    const Value& value = graph[id];
    const bool fused =
        value.producer && joint.fusion[value.producer] == Fusion::kPointwise && read_whole[id] == 0;
    const bool rounds = fused && !value.saved && IsHalf(value.dtype);
    saving_rounds_[id] = rounds ? 1 : 0;
    const bool must_write = rounds || (value.producer && written[id] == 0);
    save_seconds_[id] = joint.TrafficSeconds(value.bytes) * (must_write ? 2 : 1);
  }

  for (OpId id(0); id < first_backward_op_; ++id.index) {
    const Op& op = graph[id];
    const double in = joint.TrafficSeconds(Bytes(graph, op.inputs));
    const double out = joint.TrafficSeconds(Bytes(graph, op.outputs));
    double& seconds = rerun_seconds_[id];
    switch (joint.fusion[id]) {
      case Fusion::kNone:
        seconds = (op.device_seconds > 0 ? op.device_seconds : in + out) + out;
        break;
      case Fusion::kReduction:
        seconds = in + 2 * out;
        break;
      case Fusion::kPointwise:
      case Fusion::kRandom:
        seconds = out * (joint.fusion[id] == Fusion::kRandom ? kRandomShare : kPointwiseShare);
        for (const ValueId output : op.outputs) seconds += read_whole[output] != 0 ? 2 * out : 0;
        break;
    }
  }
}

std::vector<OpId> JointCosts::ForwardOrder(std::span<const ValueId> saved) const {
  const Graph& graph = joint_.graph;
  Flags wanted(graph.values.size());
  for (const ValueId value : saved) wanted[value] = 1;
  std::vector<OpId> order;
  for (OpId id(first_backward_op_.index - 1); id; --id.index) {
    const Op& op = graph[id];
    const auto is_wanted = [&](ValueId output) { return wanted[output] != 0; };
    if (!op.outputs.empty() && std::ranges::none_of(op.outputs, is_wanted)) continue;
    for (const ValueId input : op.inputs) wanted[input] = 1;
    order.push_back(id);
  }
  std::ranges::reverse(order);
  return order;
}

// A fusable op's result is written out if a kernel of its own reads it, or several kernels do.
JointCosts::Flags JointCosts::InMemory(std::span<const OpId> order) const {
  const Graph& graph = joint_.graph;
  const std::vector<int> kernels = Kernels(joint_, order);
  Flags in_memory(graph.values.size());
  IdVector<ValueId, int> reader(graph.values.size(), -1);
  for (size_t i = 0; i < order.size(); ++i) {
    const Fusion fusion = joint_.fusion[order[i]];
    for (const ValueId input : graph[order[i]].inputs) {
      const int earlier = std::exchange(reader[input], kernels[i]);
      if (fusion == Fusion::kNone || (earlier >= 0 && earlier != kernels[i])) in_memory[input] = 1;
    }
    if (fusion != Fusion::kNone && fusion != Fusion::kReduction) continue;
    for (const ValueId output : graph[order[i]].outputs) in_memory[output] = 1;
  }
  return in_memory;
}

// Saved values last to the end of the pass that makes them, and from the start of the other.
int64_t JointCosts::PeakBytes(std::span<const OpId> order, std::span<const ValueId> saved) const {
  const Graph& graph = joint_.graph;
  const bool forward = order.back() < first_backward_op_;
  const std::vector<int> kernels = Kernels(joint_, order);
  Flags in_memory = InMemory(order);
  IdVector<ValueId, int> last_use(graph.values.size(), 0);
  Flags given(graph.values.size());
  for (const ValueId value : saved) {
    in_memory[value] = 1;
    given[value] = forward ? 0 : 1;
    if (forward) last_use[value] = kernels.back();
  }

  std::vector<int64_t> change(static_cast<size_t>(kernels.back()) + 2);
  const auto occupy = [&](ValueId value, int first) {
    change[first] += graph[value].bytes;
    change[std::max(first, last_use[value]) + 1] -= graph[value].bytes;
  };
  for (size_t i = order.size(); i-- > 0;) {
    int runs_until = kernels[i];  // An op that is fused into its readers runs where they do.
    for (const ValueId output : graph[order[i]].outputs) {
      if (in_memory[output] == 0) {
        runs_until = std::max(runs_until, last_use[output]);
      } else if (given[output] == 0) {
        occupy(output, kernels[i]);
      }
    }
    for (const ValueId input : graph[order[i]].inputs) {
      last_use[input] = std::max(last_use[input], runs_until);
    }
  }
  for (const ValueId value : saved) {
    if (!forward && graph[value].kind != Kind::kParameter) occupy(value, 0);
  }
  int64_t bytes = 0;
  int64_t peak_bytes = 0;
  for (const int64_t step : change) peak_bytes = std::max(peak_bytes, bytes += step);
  return peak_bytes;
}

Partition JointCosts::Weigh(std::span<const ValueId> saved) const {
  const Graph& graph = joint_.graph;
  Flags offered(graph.values.size());
  for (const ValueId value : saved) offered[value] = 1;

  // As PyTorch orders backward: each rerun comes just before the first op that needs it.
  Partition partition;
  std::vector<OpId> order;
  Flags met(graph.values.size());
  IdVector<OpId, uint8_t> rerun(graph.ops.size());
  for (OpId id = first_backward_op_; id < graph.end(); ++id.index) {
    const auto first_rerun = std::ssize(order);
    for (std::vector<ValueId> work = graph[id].inputs; !work.empty();) {
      const ValueId next = work.back();
      work.pop_back();
      const Value& value = graph[next];
      if (std::exchange(met[next], 1) != 0 || value.kind == Kind::kGradient) continue;
      if (offered[next] != 0 || !value.recomputable) {
        partition.saved.push_back(next);
        partition.seconds += save_seconds_[next];
        if (value.kind != Kind::kParameter) partition.saved_bytes += value.bytes;
      } else if (std::exchange(rerun[value.producer], 1) == 0) {
        order.push_back(value.producer);
        partition.seconds += rerun_seconds_[value.producer];
        const std::vector<ValueId>& inputs = graph[value.producer].inputs;
        work.insert(work.end(), inputs.begin(), inputs.end());
      }
    }
    std::sort(order.begin() + first_rerun, order.end());
    order.push_back(id);
  }
  std::ranges::sort(partition.saved);
  partition.forward_bytes = PeakBytes(ForwardOrder(partition.saved), partition.saved);
  partition.backward_bytes = PeakBytes(order, partition.saved);
  return partition;
}

Partition JointCosts::PyTorchPartition() const {
  std::vector<ValueId> saved;
  for (ValueId id(0); id < save_seconds_.end_id(); ++id.index) {
    if (joint_.graph[id].saved) saved.push_back(id);
  }
  return Weigh(saved);
}

}  // namespace lowtide::core
