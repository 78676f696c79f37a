// lowtide bench-op

#include <iostream>
#include <memory>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/numbers.h"
#include "base/status.h"
#include "base/units.h"
#include "cli/command.h"
#include "models/inputs.h"
#include "profiler/layer_bench.h"
#include "report/text.h"
#include "runtime/memory/device.h"

namespace lowtide::core {
namespace {

struct BenchFlags {
  std::string layer;
  std::string input;
  std::string device;
  Convolution convolution;
};

void PrintTimes(const LayerTimes& times, const std::string& device, const Context& context) {
  const std::string shape = absl::StrJoin(times.output_shape, "x");
  if (context.json) {
    OrderedJson json;
    json["device"] = device;
    json["output_shape"] = shape;
    json["forward_seconds"] = times.forward_seconds;
    json["backward_seconds"] = times.backward_seconds;
    json["forward_flops"] = times.forward_flops;
    PrintJson(json);
    return;
  }
  Table table({Left(""), Right("time"), Right("GFLOP/s")});
  const auto add = [&](const char* name, double seconds, double passes) {
    table.Add({name, FormatSeconds(seconds),
               absl::StrFormat("%.1f", passes * times.forward_flops / seconds / 1e9)});
  };
  add("forward", times.forward_seconds, 1);
  add("backward", times.backward_seconds, 2);
  add("both", times.forward_seconds + times.backward_seconds, 3);
  std::cout << "Output " << shape << " on " << Printable(device) << '\n' << table.Text();
}

absl::Status RunBench(const BenchFlags& flags, const Context& context) {
  const std::string layer = Tidy(flags.layer);
  const bool linear = layer == "linear";
  if ((!linear && layer != "conv") || flags.input.empty() || flags.convolution.out_channels == 0) {
    return absl::InvalidArgumentError(
        "Name a layer, its input and its output width, as in `conv --input 32x64x56x56 --out 128` "
        "or `linear --input 4096x1024:bf16 --out 4096`.");
  }
  if (linear && flags.convolution != Convolution{.out_channels = flags.convolution.out_channels}) {
    return absl::InvalidArgumentError(
        "A linear layer has no kernel, stride, padding, dilation or groups.");
  }
  LOWTIDE_ASSIGN_OR_RETURN(const InputSpec spec, ParseInputSpec(flags.input));
  if (!std::holds_alternative<RandomTensor>(spec)) {
    return absl::InvalidArgumentError("--input takes a shape here, such as 32x64x56x56:bf16.");
  }
  LOWTIDE_ASSIGN_OR_RETURN(const c10::Device device, OpenDevice(flags.device));
  LOWTIDE_ASSIGN_OR_RETURN(const std::vector<c10::IValue> inputs,
                           MakeInputs({spec}, /*batch=*/0, device));
  const at::TensorBase& input = inputs[0].toTensor();
  LOWTIDE_ASSIGN_OR_RETURN(const LayerTimes times,
                           linear ? TimeLinear(input, flags.convolution.out_channels)
                                  : TimeConvolution(input, flags.convolution));
  PrintTimes(times, DeviceName(device), context);
  return absl::OkStatus();
}

}  // namespace

Work DefineBenchOp(CLI::App& app) {
  auto given = std::make_shared<BenchFlags>();
  Convolution& convolution = given->convolution;
  app.add_option("LAYER", given->layer, "conv or linear")->required();
  app.add_option("--input", given->input, "The input's shape and dtype, such as 32x64x56x56:bf16");
  AddInteger(app, "--out", convolution.out_channels, 1, "Output channels or features");
  AddInteger(app, "--kernel", convolution.kernel, 1, "The kernel's size in each dimension");
  AddInteger(app, "--stride", convolution.stride, 1, "As in torch.nn.Conv2d, like the next three");
  AddInteger(app, "--padding", convolution.padding, 0, "");
  AddInteger(app, "--dilation", convolution.dilation, 1, "");
  AddInteger(app, "--groups", convolution.groups, 1, "");
  app.add_option("--device", given->device,
                 "cpu, cuda or cuda:N; by default the GPU if there is one");
  return [given](const Context& context) { return RunBench(*given, context); };
}

}  // namespace lowtide::core
