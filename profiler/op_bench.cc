#include "profiler/op_bench.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <torch/headeronly/version.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "profiler/timers.h"
#include "runtime/hooks/dispatcher.h"
#include "runtime/memory/backend.h"
#include "runtime/memory/device.h"

namespace lowtide::core {
namespace {

// A sample repeats a short op until the clock's own cost no longer counts.
constexpr double kSampleSeconds = 1e-3;
constexpr int kMaxRepeats = 100;
// Slow ops get fewer samples.
constexpr size_t kMinSamples = 3;
constexpr size_t kMaxSamples = 9;
constexpr double kEnoughSeconds = 0.1;
// More than the host takes to launch one op.
constexpr double kMostLaunchSeconds = 30e-6;

double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double TimeRepeats(c10::Device device, const std::function<void()>& work, int repeats) {
  // The host queues the work meanwhile, so that a GPU does not wait for it between repeats.
  Backend::For(device).Spin(kMostLaunchSeconds * (repeats + 10));
  const Stamp start(device);
  for (int i = 0; i < repeats; ++i) work();
  return start.SecondsUntil(Stamp(device)) / repeats;
}

// Appends what an op's time can depend on. Returns false for what cannot be copied or told apart.
bool Describe(const c10::IValue& value, std::string& text) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    if (tensor.layout() != c10::kStrided || tensor.is_nested() || tensor.is_quantized() ||
        tensor.key_set().has(c10::DispatchKey::Python)) {
      return false;
    }
    absl::StrAppend(&text, c10::toString(tensor.scalar_type()), "[",
                    absl::StrJoin(tensor.sizes(), ","), "]/[", absl::StrJoin(tensor.strides(), ","),
                    "]", tensor.is_cpu() ? "" : "@device");
  } else if (value.isList()) {
    text += "(";
    for (const c10::IValue& element : value.toListRef()) {
      if (!Describe(element, text)) return false;
    }
    text += ")";
  } else if (value.isNone() || value.isTensor() || value.isGenerator()) {
    text += "none";
  } else if (value.isDevice()) {
    text += c10::DeviceTypeName(value.toDevice().type(), /*lower_case=*/true);
  } else if (value.isInt() || value.isBool() || value.isDouble() || value.isComplexDouble() ||
             value.isString()) {
    text += c10::str(value);
  } else {
    return false;
  }
  text += " ";
  return true;
}

std::string DescribeSettings(c10::Device device) {
  const at::Context& context = at::globalContext();
  const auto precision = [&](at::Float32Backend backend, at::Float32Op op) {
    return at::precision2str(context.float32Precision(backend, op));
  };
  const at::Float32Backend backend =
      device.is_cpu() ? at::Float32Backend::MKLDNN : at::Float32Backend::CUDA;
  return absl::StrCat(
      absl::StrFormat("deterministic=%d matmul=%s conv=%s rnn=%s ",
                      context.deterministicAlgorithms(), precision(backend, at::Float32Op::MATMUL),
                      precision(backend, at::Float32Op::CONV),
                      precision(backend, at::Float32Op::RNN)),
      device.is_cpu() ? absl::StrFormat("threads=%d mkldnn=%d", at::get_num_threads(),
                                        context.userEnabledMkldnn())
                      : absl::StrFormat("cudnn=%d cudnn.benchmark=%d cudnn.deterministic=%d",
                                        context.userEnabledCuDNN(), context.benchmarkCuDNN(),
                                        context.deterministicCuDNN()));
}

c10::IValue Copy(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    return tensor.new_empty_strided(tensor.sizes(), tensor.strides()).copy_(tensor);
  }
  if (!value.isList()) return value;
  c10::impl::GenericList copies(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) copies.push_back(Copy(element));
  return copies;
}

double Measure(c10::Device device, const Call& call) {
  const OpTraits& op = call.op;
  torch::jit::Stack arguments = call.arguments().vec();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (op.Writes(i, call.arguments())) arguments[i] = Copy(arguments[i]);
  }

  std::vector<std::pair<at::Generator, at::Tensor>> states;
  const auto keep_state = [&states](at::Generator generator) {
    const std::scoped_lock lock(generator.mutex());
    states.emplace_back(generator, generator.get_state());
  };
  if (op.random) {
    keep_state(at::globalContext().defaultGenerator(c10::kCPU));
    if (!device.is_cpu()) keep_state(at::globalContext().defaultGenerator(device));
    for (const c10::IValue& argument : arguments) {
      if (argument.isGenerator()) keep_state(argument.toGenerator());
    }
  }
  const absl::Cleanup restore_states = [&states] {
    for (auto& [generator, state] : states) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(state);
    }
  };

  return TimeAlone(device, [&] {
    torch::jit::Stack stack = arguments;
    Call{.op = op, .keys = call.keys, .stack = stack}.Run();
  });
}

}  // namespace

double TimeAlone(c10::Device device, const std::function<void()>& work) {
  work();
  std::vector<double> samples = {TimeRepeats(device, work, 1)};
  const int repeats = static_cast<int>(
      std::clamp<double>(kSampleSeconds / std::max(samples[0], 1e-9), 1, kMaxRepeats));
  if (repeats > 1) samples.clear();
  const double start = Now();
  while (samples.size() < kMinSamples ||
         (samples.size() < kMaxSamples && Now() - start < kEnoughSeconds)) {
    samples.push_back(TimeRepeats(device, work, repeats));
  }
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

void OpBench::Start(c10::Device device) {
  const double start = Now();
  device_ = device;
  device_name_ = DeviceName(device);
  if (!cache_) cache_.emplace();
  ops_.clear();
  spent_seconds_ += Now() - start;
}

void OpBench::Fill(Graph& graph) const {
  for (size_t i = 0; i < std::min(ops_.size(), graph.ops.size()); ++i) {
    if (ops_[i].signature != graph.ops[i].signature) return;
    graph.ops[i].alone_seconds = ops_[i].seconds;
  }
}

void OpBench::BeforeKernel(const Call& call) {
  const absl::Cleanup add_time = [this, start = Now()] { spent_seconds_ += Now() - start; };
  seconds_ = 0;
  if (call.op.role != OpTraits::Role::kKernel) return;
  std::string arguments;
  for (const c10::IValue& argument : call.arguments()) {
    if (!Describe(argument, arguments)) return;
  }
  const OpKey key{.op = c10::toString(call.op.handle.operator_name()),
                  .arguments = arguments,
                  .settings = DescribeSettings(device_),
                  .device = device_name_,
                  .torch_version = absl::StrCat(TORCH_VERSION_MAJOR, ".", TORCH_VERSION_MINOR, ".",
                                                TORCH_VERSION_PATCH)};
  try {
    seconds_ = cache_->Seconds(key, [&] { return Measure(device_, call); });
  } catch (const c10::Error&) {
    seconds_ = 0;  // If the fault is the op's, the call itself is about to say so.
  }
}

}  // namespace lowtide::core
