// A made-up model whose true profile is known at every batch size.

#ifndef LOWTIDE_TESTS_ADVICE_EXAMPLE_H_
#define LOWTIDE_TESTS_ADVICE_EXAMPLE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/units.h"
#include "predict/advice/probes.h"
#include "tests/planner/synthetic.h"

namespace lowtide::core {

struct Example {
  std::string device = "cpu";
  int layers = 8;
  int64_t weight_bytes = 4 * kMiB;
  int64_t sample_bytes = kMiB;
  int64_t pair_bytes = 0;    // For each pair of samples, like attention's scores.
  double fixed_seconds = 0;  // Of one op that does not grow.
  double host_seconds = 0;   // Of each op.
  int64_t copies_above = 0;  // At larger batch sizes each layer has one more op.

  Profile operator()(int64_t batch) const {
    StepBuilder step(device);
    const int64_t bytes = batch * sample_bytes;
    const auto run = [&](const char* name, const std::vector<ValueId>& inputs,
                         int64_t output_bytes) {
      return step.Add({.name = name,
                       .inputs = inputs,
                       .output_bytes = {output_bytes},
                       .saved_inputs = inputs,
                       .workspace_bytes = 2 * output_bytes});
    };
    ValueId x = step.Input(bytes);
    for (int layer = 0; layer < layers; ++layer) {
      x = run("linear", {x, step.Parameter(weight_bytes)}, bytes);
      if (copies_above > 0 && batch > copies_above) x = run("clone", {x}, bytes);
      if (pair_bytes > 0) x = run("mix", {run("scores", {x}, batch * batch * pair_bytes)}, bytes);
      x = run("act", {x}, bytes);
    }
    run("fixed", {step.Parameter(kKiB)}, kKiB);
    return Describe(step.Finish());
  }

  std::vector<Probe> Probes(const std::vector<int64_t>& batches = {4, 8, 12}) const {
    std::vector<Probe> probes;
    probes.reserve(batches.size());
    for (const int64_t batch : batches) probes.push_back({batch, (*this)(batch)});
    return probes;
  }

 private:
  Profile Describe(Profile profile) const {
    for (Value& value : profile.graph.values) {
      value.dtype = ParseDtype("u8");
      value.shape = {value.bytes};
      if (value.kind != Kind::kGradient) continue;
      if (value.name.empty()) {
        value.kind = Kind::kTemporary;
      } else {
        profile.gradients.push_back({value.name, value.bytes, OpId(value.producer.index + 1)});
      }
    }
    for (Op& op : profile.graph.ops) {
      // Ops take the time of their memory traffic, and activations twice that.
      constexpr double kBytesPerSecond = 2e11;
      int64_t moved = 0;
      for (const ValueId id : op.inputs) moved += profile.graph[id].bytes;
      for (const ValueId id : op.outputs) moved += profile.graph[id].bytes;
      op.device_seconds = static_cast<double>(moved) / kBytesPerSecond;
      if (op.name.starts_with("act")) op.device_seconds *= 2;
      if (op.name == "fixed_backward") op.device_seconds += fixed_seconds;
      op.host_seconds = host_seconds;
      for (const ValueId input : op.inputs) {
        op.arguments.push_back({ParseDtype("u8"), {profile.graph[input].bytes}});
      }
    }
    profile.steps = {{.forward_seconds = StepSeconds(profile)}};
    return profile;
  }
};

}  // namespace lowtide::core

#endif  // LOWTIDE_TESTS_ADVICE_EXAMPLE_H_
