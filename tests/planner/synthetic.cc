#include "tests/planner/synthetic.h"

#include <algorithm>
#include <map>
#include <random>

#include "base/units.h"

namespace lowtide::core {

StepBuilder::StepBuilder(const std::string& device_type) {
  const double speed = device_type == "cpu" ? 2e9 : 50.0 * kGiB;
  profile_.model.name = "synthetic";
  profile_.device = {.type = device_type,
                     .name = "synthetic",
                     .capacity_bytes = 80 * kGiB,
                     .host_limit_bytes = 64 * kGiB,
                     .link = {speed, speed, 1e-5}};
}

ValueId StepBuilder::NewValue(Kind kind, int64_t bytes, OpId producer) {
  const ValueId id(std::ssize(profile_.graph.values));
  Value& value = profile_.graph.values.emplace_back();
  value.kind = kind;
  value.bytes = bytes;
  value.producer = producer;
  value.recomputable = kind == Kind::kActivation;
  if (producer) profile_.graph[producer].outputs.push_back(id);
  return id;
}

OpId StepBuilder::NewOp(const std::string& name, Phase phase, double seconds,
                        std::vector<ValueId> inputs) {
  const OpId id = profile_.graph.end();
  std::ranges::sort(inputs);
  inputs.erase(std::unique(inputs.begin(), inputs.end()), inputs.end());
  Op& op = profile_.graph.ops.emplace_back();
  op.name = name;
  op.phase = phase;
  op.signature = name.size();
  op.inputs = std::move(inputs);
  op.device_seconds = seconds;
  op.host_seconds = 1e-5;
  return id;
}

ValueId StepBuilder::Input(int64_t bytes) { return NewValue(Kind::kInput, bytes, OpId()); }
ValueId StepBuilder::Parameter(int64_t bytes) { return NewValue(Kind::kParameter, bytes, OpId()); }

ValueId StepBuilder::Add(const Call& call) {
  const OpId op = NewOp(call.name, Phase::kForward, call.seconds, call.inputs);
  for (const int64_t bytes : call.output_bytes) NewValue(Kind::kActivation, bytes, op);
  const ValueId first = profile_.graph[op].outputs.front();
  if (call.in_place) profile_.graph[first].overwrites = call.inputs.front();
  calls_.push_back(call);
  return first;
}

void StepBuilder::AddBackward() {
  Graph& graph = profile_.graph;
  std::map<ValueId, ValueId> gradients;
  for (OpId forward(std::ssize(calls_) - 1); forward; --forward.index) {
    const Call& call = calls_[forward.index];
    std::vector<ValueId> saved = call.saved_inputs;
    for (const int output : call.saved_outputs) saved.push_back(graph[forward].outputs[output]);
    std::vector<ValueId> inputs = saved;
    if (const ValueId incoming = gradients[graph[forward].outputs[0]]) inputs.push_back(incoming);
    for (const ValueId input : graph[forward].inputs) {
      if (gradients[input]) inputs.push_back(gradients[input]);
    }
    const OpId op = NewOp(call.name + "_backward", Phase::kBackward, 2 * call.seconds, inputs);
    graph[op].forward_op = forward;
    for (const ValueId id : saved) {
      graph[id].saved = true;
      graph[id].unpacked.push_back({op, graph.end()});
    }
    for (const ValueId input : graph[forward].inputs) {
      if (graph[input].kind == Kind::kInput) continue;
      const ValueId gradient = gradients[input] = NewValue(Kind::kGradient, graph[input].bytes, op);
      if (graph[input].kind == Kind::kParameter) graph[gradient].name = "weight";
    }
  }
}

void StepBuilder::AddUpdate() {
  Graph& graph = profile_.graph;
  const ValueId end(std::ssize(graph.values));
  ValueId gradient = end;
  for (ValueId weight(0); weight < end; ++weight.index) {
    if (graph[weight].kind != Kind::kParameter) continue;
    do --gradient.index;
    while (graph[gradient].name.empty());
    const ValueId state = NewValue(Kind::kOptimizerState, 2 * graph[weight].bytes, OpId());
    const OpId op = NewOp("update", Phase::kOptimizer, 1e-5, {weight, gradient, state});
    for (const ValueId old : {weight, state}) {
      Value& updated = graph[NewValue(graph[old].kind, graph[old].bytes, op)];
      updated.overwrites = old;
      updated.name = "updated";
    }
  }
  for (Value& value : graph.values) value.paging = Paging::kFreely;
}

void StepBuilder::SetLifetimes(OpId turn) {
  Graph& graph = profile_.graph;
  for (Value& value : graph.values) {
    value.released =
        value.producer && value.name.empty() ? OpId(value.producer.index + 1) : graph.end();
  }
  for (OpId op(0); op < graph.end(); ++op.index) {
    for (const ValueId id : graph[op].inputs) {
      Value& value = graph[id];
      if (op < turn || !value.saved) value.released = std::max(value.released, OpId(op.index + 1));
    }
  }
  for (const Value& value : graph.values) {
    if (value.overwrites) graph[value.overwrites].released = OpId(value.producer.index + 1);
  }
  for (const ValueId id : cached_) graph[id].released = turn;
  for (Value& value : graph.values) {
    value.freed = value.released;
    for (const Span& span : value.unpacked) value.freed = std::max(value.freed, span.end);
  }
}

void StepBuilder::SetMemory() {
  Graph& graph = profile_.graph;
  std::vector<int64_t> freed(graph.ops.size() + 1);
  int64_t bytes = 0;
  for (const Value& value : graph.values) {
    freed[value.freed.index] += value.bytes;
    if (value.overwrites) freed[value.producer.index + 1] -= value.bytes;
    if (!value.producer) bytes += value.bytes;
  }
  for (OpId id(0); id < graph.end(); ++id.index) {
    Op& op = graph[id];
    op.start_bytes = bytes -= freed[id.index];
    for (const ValueId output : op.outputs)
      bytes += graph[output].overwrites ? 0 : graph[output].bytes;
    op.end_bytes = bytes;
    op.peak_bytes = bytes + (IsForward(op.phase) ? calls_[id.index].workspace_bytes : 0);
  }
}

Profile StepBuilder::Finish(bool updates) {
  const OpId turn = profile_.graph.end();
  AddBackward();
  if (updates) AddUpdate();
  SetLifetimes(turn);
  SetMemory();
  return std::move(profile_);
}

namespace {

// Ops that take the time of their memory traffic or their arithmetic.
class Layers : public StepBuilder {
 public:
  using StepBuilder::StepBuilder;

  int64_t Bytes(ValueId value) { return (*this)[value].bytes; }

  ValueId Run(Call call, double flops = 0) {
    int64_t traffic = 0;
    for (const ValueId input : call.inputs) traffic += Bytes(input);
    for (const int64_t bytes : call.output_bytes) traffic += bytes;
    call.seconds = 3e-6 + std::max(static_cast<double>(traffic) / 2.5e12, flops / 6e14);
    return Add(call);
  }

  ValueId Cast(ValueId x, int64_t bytes) {
    return Run({.name = "to_copy", .inputs = {x}, .output_bytes = {bytes}});
  }

  ValueId CastWeight(int64_t elements) {
    const ValueId weight = Cast(Parameter(4 * elements), 2 * elements);
    Cache(weight);
    return weight;
  }

  ValueId Linear(ValueId x, int64_t rows, int64_t from, int64_t to, int64_t taps = 1) {
    if (Bytes(x) == 4 * rows * from && taps == 1) x = Cast(x, Bytes(x) / 2);
    const ValueId weight = CastWeight(from * to * taps);
    return Run({.name = "mm",
                .inputs = {x, weight},
                .output_bytes = {2 * rows * to},
                .saved_inputs = {x, weight}},
               2.0 * static_cast<double>(rows * from * to * taps));
  }

  ValueId Norm(ValueId x, int64_t statistics_bytes) {
    return Run({.name = "norm",
                .inputs = {x, Parameter(4096)},
                .output_bytes = {Bytes(x), statistics_bytes, statistics_bytes},
                .saved_inputs = {x},
                .saved_outputs = {1, 2}});
  }

  ValueId DropAndAdd(ValueId x, ValueId branch) {
    branch = Run({.name = "dropout",
                  .inputs = {branch},
                  .output_bytes = {Bytes(branch), Bytes(branch) / 2},
                  .saved_outputs = {1}});
    return Run({.name = "add", .inputs = {x, branch}, .output_bytes = {Bytes(x)}});
  }

  ValueId Relu(ValueId x) {
    return Run({.name = "relu_",
                .inputs = {x},
                .output_bytes = {Bytes(x)},
                .saved_outputs = {0},
                .in_place = true});
  }
};

}  // namespace

Profile Transformer(int layers, bool language_model, const std::string& device_type, bool updates) {
  constexpr int64_t kWidth = 1024;
  const int64_t tokens = language_model ? 12 * 1024 : 48 * 512;
  Layers net(device_type);
  const ValueId mask = net.Cast(net.Input(tokens), tokens * 512);
  ValueId x = net.Run({.name = "embedding",
                       .inputs = {net.Input(8 * tokens), net.Parameter(4 * kWidth * 30000)},
                       .output_bytes = {4 * tokens * kWidth}});
  // A language model normalises before each branch, and the classifier after it.
  const auto before = [&](ValueId v) { return language_model ? net.Norm(v, 4 * tokens) : v; };
  const auto after = [&](ValueId v) { return language_model ? v : net.Norm(v, 4 * tokens); };
  for (int layer = 0; layer < layers; ++layer) {
    ValueId h = before(x);
    std::vector<ValueId> heads = {mask};
    for (int i = 0; i < 3; ++i) heads.push_back(net.Linear(h, tokens, kWidth, kWidth));
    h = net.Run({.name = "attention",
                 .inputs = heads,
                 .output_bytes = {2 * tokens * kWidth, 64 * tokens},
                 .saved_inputs = heads,
                 .saved_outputs = {0, 1}},
                8192.0 * static_cast<double>(tokens * kWidth));
    x = after(net.DropAndAdd(x, net.Linear(h, tokens, kWidth, kWidth)));
    h = net.Linear(before(x), tokens, kWidth, 4 * kWidth);
    h = net.Run(
        {.name = "gelu", .inputs = {h}, .output_bytes = {net.Bytes(h)}, .saved_inputs = {h}});
    x = after(net.DropAndAdd(x, net.Linear(h, tokens, 4 * kWidth, kWidth)));
  }
  x = net.Linear(before(x), tokens, kWidth, language_model ? 25000 : 2);
  x = net.Cast(x, 2 * net.Bytes(x));
  x = net.Run(
      {.name = "log_softmax", .inputs = {x}, .output_bytes = {net.Bytes(x)}, .saved_outputs = {0}});
  net.Run({.name = "nll_loss", .inputs = {x}, .output_bytes = {512}, .saved_inputs = {x}});
  return net.Finish(updates);
}

Profile ResNet(int blocks, const std::string& device_type) {
  int64_t pixels = int64_t{512} * 56 * 56;
  int64_t channels = 64;
  Layers net(device_type);
  const auto convolve = [&](ValueId x, int64_t from, int64_t to, int64_t taps) {
    return net.Norm(net.Linear(x, pixels, from, to, taps), 4 * to);
  };
  ValueId x = net.Relu(convolve(net.Input(pixels * 96), 3, channels, 49));
  for (int64_t width = 64; width <= 512; width *= 2, pixels /= 4) {
    for (int block = 0; block < blocks; ++block) {
      ValueId h = net.Relu(convolve(x, channels, width, 1));
      h = convolve(net.Relu(convolve(h, width, width, 9)), width, 4 * width, 1);
      if (block == 0) x = convolve(x, channels, 4 * width, 1);
      channels = 4 * width;
      x = net.Relu(net.Run(
          {.name = "add_", .inputs = {h, x}, .output_bytes = {net.Bytes(h)}, .in_place = true}));
    }
  }
  net.Run({.name = "mean", .inputs = {x}, .output_bytes = {512}});
  return net.Finish();
}

Profile RandomStep(uint32_t seed, int forward_ops, const std::string& device_type, bool updates) {
  std::mt19937 random(seed);
  const auto below = [&](size_t count) { return static_cast<int64_t>(random() % count); };
  // Sized so that a copy takes about as long as an op.
  const int64_t unit = device_type == "cpu" ? 256 * kKiB : 8 * kMiB;
  StepBuilder net(device_type);
  std::vector<ValueId> live = {net.Input(unit)};
  bool last_saved = true;
  for (int i = 0; i < forward_ops; ++i) {
    StepBuilder::Call call{.name = "op", .seconds = 1e-4 * static_cast<double>(1 + below(30))};
    call.inputs = {live.back()};
    call.in_place = !last_saved && below(3) == 0;
    call.output_bytes = {call.in_place ? net[live.back()].bytes : unit * (1 + below(8))};
    if (call.in_place) live.pop_back();
    if (below(3) == 0) call.inputs.push_back(live[below(live.size())]);
    if (below(4) == 0 || updates)
      call.inputs.push_back(net.Parameter(updates ? 2 * unit : unit / 4));
    if (below(5) == 0) call.output_bytes.push_back(unit * (1 + below(3)));
    if (call.output_bytes.size() > 1) call.saved_outputs.push_back(1);
    if (!call.in_place && below(3) > 0) call.saved_inputs.push_back(call.inputs.front());
    last_saved = below(2) == 0;
    if (last_saved) call.saved_outputs.push_back(0);
    if (below(5) == 0) call.workspace_bytes = unit * below(4);
    live.push_back(net.Add(call));
    net[live.back()].recomputable = below(10) > 0;
    net[live.back()].stable = below(12) > 0;
  }
  return net.Finish(updates);
}

}  // namespace lowtide::core
