// A profile small enough to work out by hand.

#ifndef LOWTIDE_TESTS_REPORT_EXAMPLE_H_
#define LOWTIDE_TESTS_REPORT_EXAMPLE_H_

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "base/units.h"
#include "graph/profile.h"

namespace lowtide::core {

// Blocks "net.0", "net.1", ... in a row. Each has a weight of 1 MiB and one op, of 1 ms forward and
// 2 ms backward, and saves its output of 10 MiB. Each backward op has a workspace of 3 MiB.
//
// Block i has values 3i (weight), 3i + 1 (output) and 3i + 2 (the weight's gradient).
inline Profile ExampleProfile(int blocks = 4) {
  Profile profile;
  profile.model.name = "example";
  profile.device = {.type = "cuda",
                    .name = "Test GPU",
                    .capacity_bytes = kGiB,
                    .host_limit_bytes = kGiB,
                    .link = {.out_bytes_per_second = 2e10, .in_bytes_per_second = 2e10}};
  Graph& graph = profile.graph;
  graph.ops.resize(2 * static_cast<size_t>(blocks));
  for (int i = 0; i < blocks; ++i) {
    const std::string module = absl::StrCat("net.", i);
    const OpId forward(i);
    const OpId backward((2 * blocks) - 1 - i);
    const auto add = [&](Kind kind, int64_t mib, OpId producer) -> Value& {
      Value& value = graph.values.emplace_back();
      value.kind = kind;
      if (kind != Kind::kActivation) value.name = module + ".weight";
      value.dtype = ParseDtype("u8");
      value.shape = {mib * kMiB};
      value.bytes = mib * kMiB;
      value.producer = producer;
      value.released = value.freed = graph.end();
      if (producer) graph[producer].outputs = {ValueId(std::ssize(graph.values) - 1)};
      return value;
    };
    add(Kind::kParameter, 1, OpId());
    Value& output = add(Kind::kActivation, 10, forward);
    output.released = OpId(std::min(i + 2, blocks));
    output.freed = OpId(backward.index + 1);
    output.unpacked = {{backward, output.freed}};
    output.saved = output.recomputable = true;
    add(Kind::kGradient, 1, backward);

    Op& op = graph[forward];
    op.name = "aten::mm";
    op.module = module;
    op.signature = 1;
    op.inputs = {ValueId(int64_t{3} * i)};
    if (i > 0) op.inputs.push_back(graph[OpId(i - 1)].outputs[0]);
    op.device_seconds = 1e-3;
    op.start_bytes = (blocks + (10 * i)) * kMiB;
    op.peak_bytes = op.end_bytes = op.start_bytes + (10 * kMiB);

    Op& derivative = graph[backward];
    derivative.name = "aten::mm_backward";
    derivative.phase = Phase::kBackward;
    derivative.forward_op = forward;
    derivative.signature = 2;
    derivative.inputs = {ValueId((3 * i) + 1)};
    derivative.device_seconds = 2e-3;
    derivative.start_bytes = op.end_bytes + ((blocks - 1 - i) * kMiB);
    derivative.end_bytes = derivative.start_bytes + kMiB;
    derivative.peak_bytes = derivative.end_bytes + (3 * kMiB);
    profile.gradients.insert(
        profile.gradients.begin(),
        {.name = module + ".weight", .bytes = kMiB, .op = OpId(backward.index + 1)});
  }
  return profile;
}

}  // namespace lowtide::core

#endif  // LOWTIDE_TESTS_REPORT_EXAMPLE_H_
