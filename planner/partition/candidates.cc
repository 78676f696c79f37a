#include "planner/partition/candidates.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <set>
#include <utility>

#include "planner/flow.h"

namespace lowtide::core {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
constexpr double kForbiddenSeconds = 1e6;

// Memory is this much dearer at forward's start than at its end. Repeated blocks would otherwise
// all change at one price; so they change one by one, the longest idle first.
constexpr double kTilt = 0.2;

// A value that saving would round counts as this much larger: more than any tilt, so that it loses
// to another of its size, and less than two, so that it is still saved in place of several.
constexpr double kRoundingWeight = 1.25;

// Prices are tried until neighbours are this close, in the share of bytes saved or in price.
constexpr double kBytesResolution = 0.02;
constexpr double kPriceResolution = 1.005;

// Prices in the time that it takes to read a byte. The dearest op takes a few hundred per byte.
constexpr double kCheapestPrice = 0.05;
constexpr double kDearestPrice = 2000;

constexpr int kMostSegments = 256;

// What fused kernels make from nothing, such as an arange. It is never saved, however small: each
// load more brings the compiler closer to writing a kernel's intermediate results out.
IdVector<ValueId, uint8_t> Constants(const Joint& joint) {
  IdVector<ValueId, uint8_t> constant(joint.graph.values.size());
  for (OpId id(0); id < joint.graph.end(); ++id.index) {
    const Op& op = joint.graph[id];
    if (joint.fusion[id] != Fusion::kPointwise) continue;
    if (!std::ranges::all_of(op.inputs, [&](ValueId input) { return constant[input]; })) continue;
    for (const ValueId output : op.outputs)
      constant[output] = joint.graph[output].recomputable ? 1 : 0;
  }
  return constant;
}

class PartitionSearch {
 public:
  explicit PartitionSearch(const Joint& joint)
      : joint_(joint),
        graph_(joint.graph),
        costs_(joint),
        forward_ops_(costs_.first_backward_op().index),
        found_{costs_.PyTorchPartition()},
        seen_{found_[0].saved},
        constant_(Constants(joint)) {}

  std::vector<Partition> Run() && {
    const auto kernels =
        std::count(joint_.fusion.begin(), joint_.fusion.begin() + forward_ops_, Fusion::kNone);
    for (int segments = 1; segments <= std::min<int64_t>(kernels, kMostSegments); segments *= 2) {
      Split(segments);
      Sweep(kCheapestPrice, Solve(kCheapestPrice), kDearestPrice, Solve(kDearestPrice));
    }
    return std::move(found_);
  }

 private:
  // A cut is blind to what reruns bring back, so it may chain them through the whole graph. No
  // chain passes the values that are alive at the narrowest place of each segment.
  void Split(int segments) {
    IdVector<ValueId, int> last_read(graph_.values.size(), -1);
    for (OpId id(0); id.index < forward_ops_; ++id.index) {
      for (const ValueId input : graph_[id].inputs) last_read[input] = id.index;
    }
    std::vector<int64_t> alive_bytes(forward_ops_ + 1);  // Before each op.
    for (ValueId id(0); id < last_read.end_id(); ++id.index) {
      if (!graph_[id].producer || last_read[id] < 0) continue;
      alive_bytes[graph_[id].producer.index + 1] += graph_[id].bytes;
      alive_bytes[last_read[id] + 1] -= graph_[id].bytes;
    }
    std::partial_sum(alive_bytes.begin(), alive_bytes.end(), alive_bytes.begin());

    std::set<int64_t> borders;
    const auto at = [&](int halves) { return int64_t{forward_ops_} * halves / (2L * segments); };
    for (int border = 1; border < segments; ++border) {
      borders.insert(std::min_element(alive_bytes.begin() + at(2 * border - 1),
                                      alive_bytes.begin() + at(2 * border + 1)) -
                     alive_bytes.begin());
    }
    recomputable_.assign(graph_.values.size(), 0);
    for (ValueId id(0); id < last_read.end_id(); ++id.index) {
      const auto border = borders.upper_bound(graph_[id].producer.index);
      const bool crosses = border != borders.end() && *border <= last_read[id];
      recomputable_[id] = graph_[id].recomputable && !(crosses && graph_[id].stable) ? 1 : 0;
    }
  }

  void Sweep(double low, int64_t low_bytes, double high, int64_t high_bytes) {
    const double close_bytes = kBytesResolution * static_cast<double>(found_[0].saved_bytes);
    if (static_cast<double>(low_bytes - high_bytes) <= close_bytes) return;
    if (high < low * kPriceResolution) return;
    const double middle = std::sqrt(low * high);
    const int64_t middle_bytes = Solve(middle);
    Sweep(low, low_bytes, middle, middle_bytes);
    Sweep(middle, middle_bytes, high, high_bytes);
  }

  double SaveCost(ValueId id, double price) const {
    const Value& value = graph_[id];
    if (!value.stable) return kForbiddenSeconds;
    if (value.kind == Kind::kParameter) return costs_.SaveSeconds(id);
    const double earliness = 1 - std::max(value.producer.index, 0) / (1.0 + forward_ops_);
    const double weight = (1 + kTilt * earliness) * (costs_.SavingRounds(id) ? kRoundingWeight : 1);
    return costs_.SaveSeconds(id) + price * weight * joint_.TrafficSeconds(value.bytes);
  }

  // On the sink's side are the values that backward needs, and the ops that it reruns. Returns the
  // bytes saved.
  int64_t Solve(double price) {
    FlowNetwork network;
    IdVector<OpId, int> op_nodes(graph_.ops.size(), FlowNetwork::kSink);
    for (OpId id(0); id.index < forward_ops_; ++id.index) {
      op_nodes[id] = network.AddNode();
      network.AddEdge(FlowNetwork::kSource, op_nodes[id], costs_.RerunSeconds(id));
    }
    IdVector<ValueId, int> value_nodes(graph_.values.size(), -1);
    const auto origin = [&](ValueId id) {
      return recomputable_[id] != 0 ? op_nodes[graph_[id].producer] : FlowNetwork::kSource;
    };
    for (ValueId id(0); id < value_nodes.end_id(); ++id.index) {
      if (graph_[id].kind == Kind::kGradient || constant_[id] != 0) continue;
      value_nodes[id] = network.AddNode();
      network.AddEdge(origin(id), value_nodes[id], SaveCost(id, price));
    }
    for (OpId id(0); id < graph_.end(); ++id.index) {
      for (const ValueId input : graph_[id].inputs) {
        if (value_nodes[input] >= 0) network.AddEdge(value_nodes[input], op_nodes[id], kNever);
      }
    }
    network.Cut();

    std::vector<ValueId> saved;
    for (ValueId id(0); id < value_nodes.end_id(); ++id.index) {
      if (value_nodes[id] >= 0 && network.OnSourceSide(origin(id))) saved.push_back(id);
    }
    Partition partition = costs_.Weigh(saved);
    const int64_t bytes = partition.saved_bytes;
    const bool sound =
        std::ranges::all_of(partition.saved, [&](ValueId id) { return graph_[id].stable; });
    if (sound && seen_.insert(partition.saved).second) found_.push_back(std::move(partition));
    return bytes;
  }

  const Joint& joint_;
  const Graph& graph_;
  JointCosts costs_;
  int forward_ops_;
  IdVector<ValueId, uint8_t> recomputable_;
  std::vector<Partition> found_;
  std::set<std::vector<ValueId>> seen_;
  IdVector<ValueId, uint8_t> constant_;
};

}  // namespace

std::vector<Partition> Partitions(const Joint& joint) { return PartitionSearch(joint).Run(); }

Partition LeanestPartition(const Joint& joint) {
  std::vector<Partition> partitions = Partitions(joint);
  const int64_t lowest = std::ranges::min(partitions, {}, &Partition::peak_bytes).peak_bytes();
  std::erase_if(partitions,
                [&](const Partition& each) { return each.peak_bytes() > lowest + lowest / 100; });
  return std::ranges::min(partitions, {}, &Partition::seconds);
}

}  // namespace lowtide::core
