#include "runtime/memory/device.h"

#include <ATen/Context.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <mutex>
#include <unordered_map>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "runtime/memory/backend.h"

namespace lowtide::core {
namespace {

#ifndef LOWTIDE_CUDA
int CudaDeviceCount() { return 0; }
c10::DeviceIndex CurrentCudaDevice() { return 0; }
std::unique_ptr<Backend> MakeCudaBackend(c10::DeviceIndex /*index*/) { return nullptr; }
constexpr const char* kNoGpu =
    "This Lowtide was built without CUDA. Build it again with a CUDA build of torch, or use the "
    "device cpu.";
#else
constexpr const char* kNoGpu =
    "No GPU was found. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the device cpu.";
#endif

absl::StatusOr<c10::Device> ParseDevice(const std::string& name) {
  std::string word = absl::AsciiStrToLower(absl::StripAsciiWhitespace(name));
  if (word.empty()) word = CudaDeviceCount() > 0 ? "cuda" : "cpu";
  if (word == "cpu" || word == "cpu:0") return c10::Device(c10::kCPU);

  absl::string_view rest = word;
  int index = 0;
  const bool gpu = absl::ConsumePrefix(&rest, "cuda") || absl::ConsumePrefix(&rest, "gpu");
  if (!gpu || (!rest.empty() && !absl::SimpleAtoi(absl::StripPrefix(rest, ":"), &index))) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", name, "' is not a device that Lowtide knows. Use cpu, cuda or cuda:N."));
  }
  const int count = CudaDeviceCount();
  if (count == 0) return absl::InvalidArgumentError(kNoGpu);
  if (index < 0 || index >= count) {
    return absl::InvalidArgumentError(
        absl::StrCat("There is no ", word, ". Use cuda:0 to cuda:", count - 1, "."));
  }
  return c10::Device(c10::kCUDA,
                     rest.empty() ? CurrentCudaDevice() : static_cast<c10::DeviceIndex>(index));
}

}  // namespace

Backend& Backend::For(c10::Device device) {
  static std::mutex mutex;
  // Never destroyed: tensors are still freed while the process exits.
  static auto& backends = *new std::unordered_map<c10::Device, std::unique_ptr<Backend>>;
  const std::scoped_lock lock(mutex);
  std::unique_ptr<Backend>& backend = backends[device.is_cpu() ? c10::Device(c10::kCPU) : device];
  if (!backend) {
    at::globalContext().lazyInitDevice(device.type());
    backend = device.is_cpu() ? MakeCpuBackend() : MakeCudaBackend(device.index());
  }
  return *backend;
}

absl::StatusOr<c10::Device> OpenDevice(const std::string& name) {
  absl::StatusOr<c10::Device> device = ParseDevice(name);
  if (device.ok()) Backend::For(*device);
  return device;
}

std::string DeviceName(c10::Device device) { return Backend::For(device).Name(); }

int64_t CapacityBytes(c10::Device device) { return Backend::For(device).CapacityBytes(); }

bool HasGpu() { return CudaDeviceCount() > 0; }

c10::Stream CurrentStream(c10::Device device) {
  if (device.is_cpu()) return c10::Stream(c10::Stream::DEFAULT, device);
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
}

void Order(c10::Stream first, c10::Stream then) {
  if (first == then) return;
  c10::Event reached(first.device_type());
  reached.record(first);
  reached.block(then);
}

void Synchronize(c10::Device device) {
  if (!device.is_cpu()) CurrentStream(device).synchronize();
}

int64_t AllocatedBytes(c10::Device device) { return Backend::For(device).AllocatedBytes(); }

int64_t AllocatorPeakBytes(c10::Device device) { return Backend::For(device).PeakBytes(); }

void ResetAllocatorPeak(c10::Device device) { Backend::For(device).ResetPeak(); }

}  // namespace lowtide::core
