// What Lowtide asks of a device outside a step.

#ifndef LOWTIDE_RUNTIME_MEMORY_DEVICE_H_
#define LOWTIDE_RUNTIME_MEMORY_DEVICE_H_

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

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

bool HasGpu();

c10::Stream CurrentStream(c10::Device device);

// What `then` is given from now on starts after all that `first` has been given.
void Order(c10::Stream first, c10::Stream then);

// Waits for the work queued on the current stream.
void Synchronize(c10::Device device);

// The allocator's own counters. On a GPU these are torch.cuda.memory_allocated,
// max_memory_allocated and reset_peak_memory_stats; Lowtide's runtime never resets them.
int64_t AllocatedBytes(c10::Device device);
int64_t AllocatorPeakBytes(c10::Device device);
void ResetAllocatorPeak(c10::Device device);

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_MEMORY_DEVICE_H_
