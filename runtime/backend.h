// The few things that differ between a CPU and a GPU.

#ifndef LOWTIDE_RUNTIME_BACKEND_H_
#define LOWTIDE_RUNTIME_BACKEND_H_

#include <c10/core/Device.h>
#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace lowtide::core {

// Bytes off the device, addressed from 0: pinned memory for a GPU, a file for a CPU.
class SwapSpace {
 public:
  virtual ~SwapSpace() = default;

  // On a GPU both only queue the copy on `stream`. Write grows the space as needed.
  virtual absl::Status Write(int64_t offset, const void* from, int64_t bytes,
                             c10::Stream stream) = 0;
  virtual absl::Status Read(int64_t offset, void* to, int64_t bytes, c10::Stream stream) = 0;
};

class Backend {
 public:
  // One for each device, for the life of the process, like the allocator that it watches.
  static Backend& For(c10::Device device);

  virtual ~Backend() = default;

  virtual std::string Name() = 0;
  virtual int64_t CapacityBytes() = 0;

  virtual int64_t AllocatedBytes() = 0;
  // The highest count since the last call. It leaves the allocator's own peak, which the user's
  // program may be reading, alone.
  virtual int64_t TakeHighWater() = 0;
  virtual int64_t PeakBytes() = 0;
  virtual void ResetPeak() = 0;
  // What the allocator takes for a request.
  virtual int64_t RoundedBytes(int64_t bytes) const { return bytes; }
  // How much more than usual an op that needs `bytes` may be given.
  virtual int64_t JitterBytes(int64_t /*bytes*/) const { return 0; }

  // What a matmul library allocates for itself when a thread first calls it.
  virtual int64_t LibraryBytes() const { return 0; }

  // What a compiled kernel's first run takes beside its arguments, to try its configurations.
  virtual int64_t TuningBytes() const { return 0; }

  // The most that a library is expected to take as a workspace, for operands of this size.
  virtual int64_t WorkspaceBytes(int64_t /*operand_bytes*/) const { return 0; }

  // Runs `work` with the allocator unable to take more than `bytes` besides what it has handed out.
  // Returns false if that was too little.
  virtual bool TryWithin(int64_t /*bytes*/, absl::FunctionRef<void()> /*work*/) { return false; }

  // How often the allocator has reached its cap and given back its cache, outside TryWithin.
  virtual int64_t Flushes() { return 0; }
  // Whether it maps memory page by page, so that gaps of any size can serve a large request.
  virtual bool Expandable() { return false; }
  // Returns false if it already is, or may not be.
  virtual bool MakeExpandable() { return false; }

  // Starts counting a storage that the count lacks, and returns the bytes added.
  virtual int64_t Adopt(const c10::Storage& /*storage*/) { return 0; }
  // Stops counting adopted storages that are gone.
  virtual void Sweep() {}

  virtual absl::StatusOr<std::unique_ptr<SwapSpace>> MakeSwapSpace(const std::string& dir) = 0;

  // For benchmarks: in swap spaces made from now on, each byte crosses the link this many times.
  virtual void SlowLink(double /*times*/) {}

  // Queues work that does nothing for about this long.
  virtual void Spin(double /*seconds*/) {}

  // A named range in the vendor's profiler. It may end on another thread.
  virtual uint64_t BeginRange(const char* /*name*/) { return 0; }
  virtual void EndRange(uint64_t /*range*/) {}
};

// A named range for the length of a scope.
class ScopedRange {
 public:
  ScopedRange(Backend& backend, const char* name)
      : backend_(backend), range_(backend.BeginRange(name)) {}
  ScopedRange(const ScopedRange&) = delete;
  ScopedRange& operator=(const ScopedRange&) = delete;
  ~ScopedRange() { backend_.EndRange(range_); }

 private:
  Backend& backend_;
  uint64_t range_;
};

std::unique_ptr<Backend> MakeCpuBackend();

// What the host has free, within this process's control group.
int64_t AvailableHostBytes();

#ifdef LOWTIDE_CUDA
std::unique_ptr<Backend> MakeCudaBackend(c10::DeviceIndex index);
int CudaDeviceCount();
c10::DeviceIndex CurrentCudaDevice();
#endif

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_BACKEND_H_
