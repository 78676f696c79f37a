// The few things that differ between a CPU and a GPU.

#ifndef LOWTIDE_RUNTIME_MEMORY_BACKEND_H_
#define LOWTIDE_RUNTIME_MEMORY_BACKEND_H_

#include <c10/core/Device.h>
#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/memory/compaction.h"
#include "runtime/memory/link.h"

namespace lowtide::core {

// Memory off the device that its kernels can address: pinned for a GPU, a mapped file for a CPU.
class Slab {
 public:
  struct Range {
    int64_t begin = 0;
    int64_t end = 0;
  };

  virtual ~Slab() = default;
  virtual char* data() const = 0;
  // Keeps what a process writes from now on out of the sight of its forks. Returns true if such
  // writes then take the memory that the slab is there to save.
  virtual bool Unshare() { return false; }
  // Gives those whole pages back to the host for good, if it can. The rest keeps its addresses and
  // its bytes, but the device must not use it meanwhile.
  virtual bool Release(std::span<const Range> /*gaps*/) { return false; }
};

// Who is asked in place of PyTorch's allocator for the device.
class Front {
 public:
  virtual ~Front() = default;
  // The result may lie off the device.
  virtual c10::DataPtr Allocate(int64_t bytes) = 0;
  // For memory that a library frees by its address alone. Returns false if it is on the device.
  virtual bool FreeSpilled(void* address) = 0;
  // The program says that `stream` uses a pointer that PyTorch's allocator does not know.
  virtual void RecordStream(const void* address, c10::Stream stream) = 0;
  // Allocations go to a private pool, as a CUDA graph's do while it is captured, or cease to.
  virtual void OnPrivatePool(bool in_use) = 0;
};

class Backend {
 public:
  // One for each device, for the life of the process, like the allocator that it stands before.
  static Backend& For(c10::Device device);

  virtual ~Backend() = default;

  virtual std::string Name() = 0;
  virtual int64_t CapacityBytes() = 0;

  // --- PyTorch's allocator ---

  virtual void SetFront(Front& front) = 0;
  // What a storage must have as its allocator for its `resize_` to reach the front.
  virtual c10::Allocator* allocator() = 0;
  // From PyTorch's own, on the current stream.
  virtual c10::DataPtr AllocateBlock(int64_t bytes) = 0;
  // Whether AllocateBlock could have made it. Other memory belongs to NumPy, a file or a peer.
  virtual bool IsBlock(const c10::DataPtr& data) const = 0;
  // Keeps a block, once freed, from being reused until `stream` is done with it.
  virtual void RecordStream(const c10::DataPtr& /*block*/, c10::Stream /*stream*/) {}

  virtual int64_t AllocatedBytes() = 0;
  virtual int64_t PeakBytes() = 0;
  virtual void ResetPeak() = 0;
  // The least and the most that it takes for a request.
  virtual int64_t RoundedBytes(int64_t bytes) const { return bytes; }
  virtual int64_t MostBytes(int64_t bytes) const { return bytes; }
  // A smaller block is not worth a copy.
  virtual int64_t LeastPagedBytes() const = 0;

  // Whether it keeps what is freed, and so has gaps.
  virtual bool Caches() const { return false; }
  // How often it has reached its cap and given back its cache.
  virtual int64_t Flushes() { return 0; }
  // Whether it maps memory page by page, so that gaps of any size can serve a large request.
  virtual bool Expandable() { return false; }
  // Returns false if it already is, or may not be.
  virtual bool MakeExpandable() { return false; }
  // Whether no gap holds the request, and more memory would pass the cap.
  virtual bool WouldFlush(int64_t /*bytes*/, int64_t /*cap_bytes*/) { return false; }
  // The memory that serves the current stream's large requests, in address order.
  virtual std::vector<Extent> Extents() { return {}; }
  // Whether a CUDA graph, which knows its operands by address, may exist.
  virtual bool HasPrivatePools() { return false; }

  // Starts counting a storage that the count lacks, and returns the bytes added.
  virtual int64_t Count(const c10::Storage& /*storage*/) { return 0; }
  // Stops counting those that are gone.
  virtual void Sweep() {}

  // --- The host ---

  // `dir` is where a CPU's file goes; if it is empty, the default.
  virtual absl::StatusOr<std::unique_ptr<Slab>> MapSlab(int64_t bytes, const std::string& dir) = 0;
  virtual std::unique_ptr<Link> MakeLink() = 0;
  // On the current stream. Either end may be in a slab.
  virtual void Copy(void* to, const void* from, int64_t bytes) = 0;

  // --- Kernels ---

  // Has the matmul library take the workspace that it keeps for this thread and stream.
  virtual void PrepareMatmuls() {}
  // What a compiled kernel's first run takes beside its arguments, to try its configurations.
  virtual int64_t TuningBytes() const { return 0; }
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

#ifdef LOWTIDE_CUDA
std::unique_ptr<Backend> MakeCudaBackend(c10::DeviceIndex index);
int CudaDeviceCount();
c10::DeviceIndex CurrentCudaDevice();
#endif

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_MEMORY_BACKEND_H_
