#include "predict/scale/graph_scaler.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "base/units.h"

namespace lowtide::core {
namespace {

constexpr int64_t kGpuBlockBytes = 512;
// A GPU's allocator hands out a block of over this size whole, unless more than this would be left.
constexpr int64_t kGpuSlackBytes = kMiB;
constexpr auto kMostValueBytes = static_cast<double>(kMostScaledBytes);

int64_t RoundUp(double bytes, int64_t block) {
  const int64_t whole = std::llround(std::clamp(bytes, 0.0, kMostValueBytes));
  return (whole + block - 1) / block * block;
}

// For each op, and for the end, the sum of `weigh` over the values that are alive as it starts.
std::vector<int64_t> Alive(const Graph& graph, const auto& weigh) {
  std::vector<int64_t> sums(graph.ops.size() + 2);
  for (const Value& value : graph.values) {
    const int32_t begin = value.producer.index + 1;
    sums[begin] += weigh(value);
    sums[std::max(begin, value.freed ? value.freed.index : graph.end().index)] -= weigh(value);
  }
  std::partial_sum(sums.begin(), sums.end(), sums.begin());
  return sums;
}

int64_t BytesOf(const Value& value) { return value.bytes; }

int64_t FreshBytes(const Graph& graph, const Op& op) {
  int64_t bytes = 0;
  for (const ValueId id : op.outputs) bytes += graph[id].overwrites ? 0 : graph[id].bytes;
  return bytes;
}

// A change of up to `noise_bytes` over the probes is the allocator's doing, and would be
// multiplied.
Growth FitBytes(std::span<const Sample> samples, int degree, int64_t noise_bytes) {
  if (std::abs(samples.back().amount - samples.front().amount) <=
      static_cast<double>(noise_bytes)) {
    return {.terms = {samples.back().amount}};
  }
  if (const std::optional<Growth> exact = FitExactly(samples); exact && exact->degree() <= degree) {
    return *exact;
  }
  return FitTail(samples, degree);
}

}  // namespace

GraphScaler::GraphScaler(std::span<const AlignedProbe> probes)
    : block_bytes_(probes.back().profile->device.asynchronous() ? kGpuBlockBytes : 1) {
  const Graph& graph = probes.back().profile->graph;
  values_.resize(graph.values.size());
  // Those that only the largest probe has come last, to borrow from the rest.
  for (const bool lone : {false, true}) {
    for (ValueId id(0); id.index < std::ssize(graph.values); ++id.index) {
      const auto has = [&](const AlignedProbe& probe) { return probe.Find(id) != nullptr; };
      if ((std::ranges::count_if(probes, has) == 1) != lone) continue;
      values_[id.index] = FitValue(probes, id);
    }
  }
  Summarize(graph);
  FitOps(probes);
}

GraphScaler::ValueLaw GraphScaler::FitValue(std::span<const AlignedProbe> probes, ValueId id) {
  ValueLaw law;
  law.element_bytes = probes.back().Find(id)->dtype.bytes;
  std::vector<ShapeLaws::Seen> shapes;
  std::vector<Sample> bytes;
  for (const AlignedProbe& probe : probes) {
    const Value* value = probe.Find(id);
    if (value == nullptr) continue;
    shapes.push_back({probe.batch, value->shape});
    bytes.push_back({probe.batch, static_cast<double>(value->bytes)});
    const double plain_bytes = Product(value->shape) * static_cast<double>(law.element_bytes);
    if (RoundUp(plain_bytes, block_bytes_) != value->bytes) law.element_bytes = 0;
  }
  law.shape = shapes_.Fit(std::move(shapes));
  if (law.element_bytes > 0) return law;
  law.bytes = FitExactly(bytes).value_or(FitTail(bytes, std::max(shapes_.Degree(law.shape), 1)));
  return law;
}

int GraphScaler::DegreeOf(ValueId id) const {
  const ValueLaw& law = values_[id.index];
  return law.element_bytes > 0 ? shapes_.Degree(law.shape) : law.bytes.degree();
}

void GraphScaler::Summarize(const Graph& graph) {
  double growing_bytes = 0;
  double inexact_bytes = 0;
  std::optional<int> first;  // Stands in for inputs that the step makes itself.
  std::optional<int> least_input;
  for (ValueId id(0); id.index < std::ssize(graph.values); ++id.index) {
    const int degree = DegreeOf(id);
    if (degree == 0) continue;
    degree_ = std::max(degree_, degree);
    first = first.value_or(degree);
    if (graph[id].kind == Kind::kInput)
      least_input = std::min(least_input.value_or(degree), degree);
    const auto bytes = static_cast<double>(graph[id].bytes);
    growing_bytes += bytes;
    if (!shapes_.IsExact(values_[id.index].shape)) inexact_bytes += bytes;
  }
  input_degree_ = least_input.value_or(first.value_or(1));
  inexact_share_ = growing_bytes > 0 ? inexact_bytes / growing_bytes : 0;
}

void GraphScaler::FitOps(std::span<const AlignedProbe> probes) {
  const Graph& graph = probes.back().profile->graph;
  const int64_t slack_bytes = block_bytes_ > 1 ? kGpuSlackBytes : 0;
  const std::vector<int64_t> slack_alive =
      Alive(graph, [&](const Value& value) { return value.bytes > slack_bytes ? slack_bytes : 0; });
  std::vector<std::vector<int64_t>> alive;
  for (const AlignedProbe& probe : probes) alive.push_back(Alive(probe.profile->graph, BytesOf));

  for (OpId id(0); id < graph.end(); ++id.index) {
    std::vector<std::vector<ShapeLaws::Seen>> arguments(graph[id].arguments.size());
    std::vector<Sample> unseen;
    std::vector<Sample> workspace;
    for (size_t i = 0; i < probes.size(); ++i) {
      const AlignedProbe& probe = probes[i];
      const Op* op = probe.Find(id);
      if (op == nullptr) continue;
      for (size_t k = 0; k < arguments.size() && op->arguments.size() == arguments.size(); ++k) {
        arguments[k].push_back({probe.batch, op->arguments[k].shape});
      }
      if (probe.batch == 0) continue;  // It was traced, not measured.
      const int64_t alive_bytes = alive[i][probe.alignment.ops[id.index].index];
      const int64_t need_bytes = std::max(op->peak_bytes, op->end_bytes) - op->start_bytes;
      unseen.push_back({probe.batch, static_cast<double>(op->start_bytes - alive_bytes)});
      workspace.push_back(
          {probe.batch, static_cast<double>(need_bytes - FreshBytes(probe.profile->graph, *op))});
    }
    OpLaw& law = ops_.emplace_back();
    int degree = 0;
    for (auto& seen : arguments) {
      degree = std::max(degree, shapes_.Degree(law.arguments.emplace_back(shapes_.Fit(seen))));
    }
    for (const ValueId output : graph[id].outputs) degree = std::max(degree, DegreeOf(output));
    // With no workspace at a batch of 0, one that only the largest probe has still gets a law.
    if (workspace.size() == 1) workspace.insert(workspace.begin(), Sample());
    law.unseen = FitBytes(unseen, input_degree_, slack_alive[id.index]);
    law.workspace = FitBytes(workspace, degree, slack_bytes * std::ssize(graph[id].outputs));
  }
}

void GraphScaler::Scale(int64_t batch, Graph& graph) const {
  const auto size = static_cast<double>(batch);
  for (size_t i = 0; i < values_.size(); ++i) {
    const ValueLaw& law = values_[i];
    Value& value = graph.values[i];
    value.shape = shapes_.At(law.shape, batch);
    value.bytes = RoundUp(law.element_bytes > 0
                              ? Product(value.shape) * static_cast<double>(law.element_bytes)
                              : law.bytes.At(size),
                          block_bytes_);
    value.swap_seconds = 0;
  }
  const std::vector<int64_t> alive = Alive(graph, BytesOf);
  const auto whole = [&](const Growth& growth) {
    return std::llround(std::clamp(growth.At(size), -kMostValueBytes, kMostValueBytes));
  };
  for (size_t i = 0; i < ops_.size(); ++i) {
    const OpLaw& law = ops_[i];
    Op& op = graph.ops[i];
    for (size_t k = 0; k < op.arguments.size(); ++k) {
      op.arguments[k].shape = shapes_.At(law.arguments[k], batch);
    }
    op.start_bytes = std::max<int64_t>(alive[i] + whole(law.unseen), 0);
    const int64_t output_bytes = FreshBytes(graph, op);
    op.peak_bytes = op.start_bytes + std::max<int64_t>(output_bytes + whole(law.workspace), 0);
    op.end_bytes = std::min(op.start_bytes + output_bytes, op.peak_bytes);
  }
}

}  // namespace lowtide::core
