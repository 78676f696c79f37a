#include "predict/scale/tracing.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "base/units.h"
#include "predict/scale/graph_scaler.h"

namespace lowtide::core {
namespace {

using Sizes = std::vector<int64_t>;

// Finds the values whose size is in proportion to the batch's.
class Tracer {
 public:
  Tracer(const Graph& graph, int64_t batch)
      : graph_(graph), batch_(batch), grows_(graph.values.size()), weighty_(graph.values.size()) {
    for (ValueId id(0); id.index < std::ssize(graph.values); ++id.index) {
      const Value& value = graph[id];
      if (value.producer) continue;
      weighty_[id.index] = value.kind == Kind::kParameter || value.kind == Kind::kBuffer;
      Mark(id, value.kind == Kind::kInput && std::ranges::count(value.shape, batch) > 0);
    }
    for (const Op& op : graph.ops) Trace(op);
  }

  bool Grows(ValueId id) const { return grows_[id.index]; }
  bool AnyGrows(const std::vector<ValueId>& ids) const {
    return std::ranges::any_of(ids, [this](ValueId id) { return Grows(id); });
  }

 private:
  double Elements(ValueId id) const { return Product(graph_[id].shape); }

  void Mark(ValueId id, bool grows) {
    grows_[id.index] = grows;
    if (grows) growing_counts_.insert(Elements(id));
    if (weighty_[id.index]) weight_counts_.insert(Elements(id));
  }

  void Trace(const Op& op) {
    // new_zeros and its like take only the dtype and the device from their input.
    const bool fed = AnyGrows(op.inputs) && !op.name.starts_with("aten::new_");
    const bool weighty =
        !fed && std::ranges::any_of(op.inputs, [this](ValueId id) { return weighty_[id.index]; });
    for (const ValueId id : op.outputs) {
      const Value& value = graph_[id];
      weighty_[id.index] = weighty && op.phase != Phase::kBackward;
      Mark(id, value.overwrites ? Grows(value.overwrites) : ResultGrows(op, id, fed));
    }
  }

  bool ResultGrows(const Op& op, ValueId id, bool fed) const {
    const Value& value = graph_[id];
    const auto divides = [this](int64_t size) { return size % batch_ == 0; };
    if (op.phase == Phase::kOptimizer || !value.name.empty() ||
        std::ranges::none_of(value.shape, divides)) {
      return false;
    }
    const bool leads = value.shape[0] == batch_;
    const double count = Elements(id);
    const bool like_an_input = std::ranges::any_of(
        op.inputs, [&](ValueId input) { return Grows(input) && Elements(input) == count; });

    if (IsForward(op.phase)) {
      // With no input that grows: a mask or a state of zeros, but not a copy of something fixed.
      const auto copied = [&](ValueId input) { return Elements(input) == count; };
      if (!fed) {
        return like_an_input ||
               (leads && value.shape.size() > 1 && std::ranges::none_of(op.inputs, copied));
      }
      // Batch norm's other results are statistics over the batch.
      const bool per_channel = op.name.find("batch_norm") != std::string::npos;
      return !per_channel || like_an_input;
    }
    // A product of two matrices that both grow sums over the batch: a weight's gradient.
    const auto grows = [this](ValueId input) { return Grows(input); };
    if (op.name == "aten::mm") {
      return fed && !(weight_counts_.contains(count) && std::ranges::all_of(op.inputs, grows));
    }
    // Any other gradient is as large as something that forward had. If that may be a weight, it
    // grows if it keeps the batch's rows.
    const auto gives_rows = [&](ValueId input) {
      return Grows(input) && Elements(input) == static_cast<double>(value.shape[0]);
    };
    const bool keeps_rows =
        leads || (value.shape.size() > 1 && std::ranges::any_of(op.inputs, gives_rows));
    return growing_counts_.contains(count) && (!weight_counts_.contains(count) || keeps_rows ||
                                               (like_an_input && id == op.outputs.front()));
  }

  const Graph& graph_;
  int64_t batch_;
  std::vector<bool> grows_;
  std::vector<bool> weighty_;  // A weight, or made of weights alone.
  absl::flat_hash_set<double> growing_counts_;
  absl::flat_hash_set<double> weight_counts_;
};

// Sets the batch's own size to 0 if it is there, or else the first that holds it.
void EmptyBatch(int64_t batch, Sizes& sizes) {
  auto axis = std::ranges::find_if(sizes, [batch](int64_t size) { return size % batch == 0; });
  if (axis != sizes.begin() && std::ranges::count(sizes, batch) > 0) {
    axis = std::ranges::find(sizes, batch);
  }
  if (axis != sizes.end()) *axis = 0;
}

void EmptyArguments(const Graph& graph, const Tracer& tracer, int64_t batch, Op& op) {
  std::vector<TensorType>& tensors = op.arguments;
  if (op.name == "aten::mm" && !tracer.AnyGrows(op.outputs) && tensors.size() == 2 &&
      tensors[0].shape.size() == 2 && tensors[1].shape.size() == 2) {
    tensors[0].shape[1] = tensors[1].shape[0] = 0;  // The batch is in the side that is summed over.
    return;
  }
  // The inputs come in the arguments' order, so each is tried first for the next that it fits.
  std::vector<ValueId> inputs = op.inputs;
  for (TensorType& tensor : tensors) {
    const auto whole = std::ranges::find_if(
        inputs, [&](ValueId id) { return Product(graph[id].shape) == tensor.elements(); });
    if (whole != inputs.end()) {
      if (tracer.Grows(*whole)) EmptyBatch(batch, tensor.shape);
      std::rotate(whole, whole + 1, inputs.end());
    } else if (!tensor.shape.empty() && tensor.shape[0] % batch == 0 &&
               (tensor.shape[0] == batch || tracer.AnyGrows(op.inputs))) {
      EmptyBatch(batch, tensor.shape);  // A slice, or an expansion.
    }
  }
}

}  // namespace

absl::StatusOr<int64_t> GuessBatch(const Graph& graph) {
  const Value* largest = nullptr;
  for (const Value& value : graph.values) {
    if (value.kind != Kind::kInput || value.shape.empty()) continue;
    if (largest == nullptr || value.bytes > largest->bytes) largest = &value;
  }
  if (largest != nullptr && largest->shape[0] > 0) return largest->shape[0];
  return absl::InvalidArgumentError(
      "The profile shows no input to take the batch size from. Make the batch outside the step "
      "that is profiled, and do not use --mode time.");
}

absl::StatusOr<Graph> Rebatch(const Profile& profile, int64_t from, int64_t to) {
  if (from < 2) {
    return absl::InvalidArgumentError(
        "At batch size 1, nothing tells the batch from any other size of 1. Profile at 2 or more.");
  }
  // The step at a batch of 0 is the second probe that GraphScaler needs.
  const Graph& graph = profile.graph;
  const Tracer tracer(graph, from);
  Profile empty = profile;
  Alignment same;
  int64_t largest_bytes = 0;
  bool any = false;
  for (ValueId id(0); id.index < std::ssize(graph.values); ++id.index) {
    same.values.push_back(id);
    if (!tracer.Grows(id)) continue;
    Value& value = empty.graph[id];
    any = any || !value.producer;
    EmptyBatch(from, value.shape);
    largest_bytes = std::max(largest_bytes, std::exchange(value.bytes, 0));
  }
  if (!any) {
    return absl::InvalidArgumentError(absl::StrCat("No input of the profile has a size of ", from,
                                                   ". Name its batch size with --from-batch."));
  }
  if (largest_bytes / from > kMostScaledBytes / to) {
    return absl::InvalidArgumentError(absl::StrCat("At batch size ", to,
                                                   " a tensor would take over ",
                                                   FormatBytes(kMostScaledBytes), ". Lower it."));
  }
  for (OpId id(0); id < graph.end(); ++id.index) {
    same.ops.push_back(id);
    if (tracer.AnyGrows(graph[id].inputs) || tracer.AnyGrows(graph[id].outputs)) {
      EmptyArguments(graph, tracer, from, empty.graph[id]);
    }
  }
  const std::vector<AlignedProbe> probes = {{0, &empty, same},
                                            {static_cast<double>(from), &profile, same}};
  Graph scaled = graph;
  GraphScaler(probes).Scale(to, scaled);
  return scaled;
}

}  // namespace lowtide::core
