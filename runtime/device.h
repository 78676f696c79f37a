// What Lowtide asks of a device outside a step.

#ifndef LOWTIDE_RUNTIME_DEVICE_H_
#define LOWTIDE_RUNTIME_DEVICE_H_

#include <c10/core/Device.h>

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace lowtide::core {

// "cpu", "cuda", "cuda:1", or "" for the GPU if there is one. The result has its index filled in
// and is ready for use. On a CPU, memory is counted from this call on.
absl::StatusOr<c10::Device> OpenDevice(const std::string& name);

std::string DeviceName(c10::Device device);

// The most that PyTorch can allocate on the device, its memory cap included.
int64_t CapacityBytes(c10::Device device);

// Half of the host's available memory, divided among this machine's ranks.
int64_t DefaultHostLimitBytes();

// Waits for the work queued on the current stream.
void Synchronize(c10::Device device);

// The allocator's own counters. On a GPU these are torch.cuda.memory_allocated,
// max_memory_allocated and reset_peak_memory_stats; Lowtide's runtime never resets them.
int64_t AllocatedBytes(c10::Device device);
int64_t AllocatorPeakBytes(c10::Device device);
void ResetAllocatorPeak(c10::Device device);

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_DEVICE_H_
