// The CUDA backend: the only file that needs CUDA's headers.

#ifdef LOWTIDE_CUDA

#include <ATen/cuda/Sleep.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda_runtime_api.h>
#include <nvtx3/nvToolsExt.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "graph/plan.h"
#include "graph/status.h"
#include "graph/units.h"
#include "runtime/backend.h"

namespace lowtide::core {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;
namespace settings = c10::CachingAllocator;

absl::Status Check(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Or PyTorch would report it against its next kernel.
  return absl::UnavailableError(absl::StrCat(doing, " failed: ", cudaGetErrorString(error), "."));
}

// Pinning is slow, so memory is pinned a slab at a time, when first reached, and then kept.
class PinnedSpace final : public SwapSpace {
 public:
  PinnedSpace(c10::DeviceIndex index, double crossings) : index_(index), crossings_(crossings) {}

  ~PinnedSpace() override {
    if (slabs_.empty()) return;
    // Errors are ignored: at exit the driver may be gone already.
    int current = 0;
    cudaGetDevice(&current);
    cudaSetDevice(index_);
    cudaDeviceSynchronize();
    for (char* slab : slabs_) {
      cudaHostUnregister(slab);
      munmap(slab, kSlabBytes);
    }
    cudaSetDevice(current);
  }

  absl::Status Write(int64_t offset, const void* from, int64_t bytes, c10::Stream stream) override {
    while (std::ssize(slabs_) * kSlabBytes < offset + bytes) LOWTIDE_RETURN_IF_ERROR(AddSlab());
    return EachPiece(offset, bytes, [&](char* host, int64_t done, int64_t size) {
      return cudaMemcpyAsync(host, static_cast<const char*>(from) + done, size,
                             cudaMemcpyDeviceToHost, c10::cuda::CUDAStream(stream));
    });
  }

  absl::Status Read(int64_t offset, void* to, int64_t bytes, c10::Stream stream) override {
    return EachPiece(offset, bytes, [&](char* host, int64_t done, int64_t size) {
      return cudaMemcpyAsync(static_cast<char*>(to) + done, host, size, cudaMemcpyHostToDevice,
                             c10::cuda::CUDAStream(stream));
    });
  }

 private:
  static constexpr int64_t kSlabBytes = 128 * kMiB;

  template <typename Copy>
  absl::Status EachPiece(int64_t offset, int64_t bytes, Copy copy) {
    const c10::cuda::CUDAGuard guard(index_);
    for (int64_t done = 0; done < bytes;) {
      const int64_t within = (offset + done) % kSlabBytes;
      const int64_t size = std::min(bytes - done, kSlabBytes - within);
      char* slab = slabs_[(offset + done) / kSlabBytes];
      for (auto left = static_cast<int64_t>(crossings_ * static_cast<double>(size)); left > 0;
           left -= size) {
        LOWTIDE_RETURN_IF_ERROR(
            Check(copy(slab + within, done, std::min(left, size)), "A swap copy"));
      }
      done += size;
    }
    return absl::OkStatus();
  }

  absl::Status AddSlab() {
    void* slab =
        mmap(nullptr, kSlabBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (slab == MAP_FAILED) return Check(cudaErrorMemoryAllocation, "Pinning host memory");
    madvise(slab, kSlabBytes, MADV_HUGEPAGE);  // Far fewer pages to pin.
    madvise(slab, kSlabBytes, MADV_DONTFORK);  // A forked data loader would copy pinned pages.
    const c10::cuda::CUDAGuard guard(index_);
    absl::Status pinned =
        Check(cudaHostRegister(slab, kSlabBytes, cudaHostRegisterDefault), "Pinning host memory");
    if (pinned.ok()) {
      slabs_.push_back(static_cast<char*>(slab));
    } else {
      munmap(slab, kSlabBytes);
    }
    return pinned;
  }

  c10::DeviceIndex index_;
  double crossings_;
  std::vector<char*> slabs_;
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(c10::DeviceIndex index) : index_(index), freed_bytes_(Allocated().freed) {
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties_, index));
    // cudaMallocAsync's allocator has no tracker; with it, workspaces go unseen.
    if (caching::name() == "native") {
      caching::attachAllocatorTraceTracker([this](const auto& entry) {
        if (entry.device_ == index_ && entry.action_ == entry.FREE_REQUESTED) OnFree();
      });
    }
  }

  std::string Name() override { return properties_.name; }

  int64_t CapacityBytes() override {
    const auto [free, total] = caching::get()->getMemoryInfo(index_);
    const double cap = caching::getMemoryFraction(index_) * static_cast<double>(total);
    return std::min(static_cast<int64_t>(free) + ReservedBytes(), static_cast<int64_t>(cap));
  }

  int64_t AllocatedBytes() override { return Allocated().current; }
  int64_t TakeHighWater() override {
    return std::max(high_water_bytes_.exchange(0, std::memory_order_relaxed), AllocatedBytes());
  }
  int64_t PeakBytes() override { return Allocated().peak; }
  void ResetPeak() override { caching::resetPeakStats(index_); }

  int64_t RoundedBytes(int64_t bytes) const override {
    return (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
  }
  // A large block is handed out whole unless over 1 MiB of it would be left. Few ops take more
  // than six such blocks.
  int64_t JitterBytes(int64_t bytes) const override {
    return std::min(bytes / kMiB * kMiB, kGpuJitterBytes);
  }
  int64_t LibraryBytes() const override { return 34 * kMiB; }  // cuBLAS and cuBLASLt on Hopper.
  // Inductor clears the cache before each try, by filling a buffer of its size.
  int64_t TuningBytes() const override { return properties_.l2CacheSize; }
  // With few channels, cuDNN's can be tens of times its operands.
  int64_t WorkspaceBytes(int64_t operand_bytes) const override {
    return std::min(64 * operand_bytes, 4 * kGiB);
  }

  bool TryWithin(int64_t bytes, absl::FunctionRef<void()> work) override {
    if (caching::name() != "native") return false;
    caching::emptyCache();
    const double fraction = caching::getMemoryFraction(index_);
    const absl::Cleanup restore = [&, flushes = Flushes()] {
      caching::setMemoryFraction(fraction, index_);
      own_flushes_ += Flushes() - flushes;
    };
    // The cap is on what is reserved. Gaps between live blocks are mostly too small to matter.
    const double cap = static_cast<double>(ReservedBytes()) + static_cast<double>(bytes);
    caching::setMemoryFraction(
        std::min(fraction, cap / static_cast<double>(properties_.totalGlobalMem)), index_);
    try {
      work();
      return true;
    } catch (const c10::OutOfMemoryError&) {
      return false;
    }
  }

  int64_t Flushes() override {
    return caching::getDeviceStats(index_).num_alloc_retries - own_flushes_;
  }

  bool Expandable() override {
    return settings::AcceleratorAllocatorConfig::use_expandable_segments();
  }

  bool MakeExpandable() override {
    const std::string given = settings::getAllocatorSettings();
    if (Expandable() || caching::name() != "native" ||
        absl::StrContains(given, "expandable_segments")) {
      return false;
    }
    // Whatever a new setting leaves out is reset.
    settings::setAllocatorSettings(
        absl::StrCat("expandable_segments:True", given.empty() ? "" : ",", given));
    caching::emptyCache();  // Or the fixed segments would go on serving.
    return true;
  }

  absl::StatusOr<std::unique_ptr<SwapSpace>> MakeSwapSpace(const std::string& /*dir*/) override {
    return std::make_unique<PinnedSpace>(index_, crossings_);
  }
  void SlowLink(double times) override { crossings_ = std::max(times, 1.0); }

  void Spin(double seconds) override {
    constexpr double kTypicalCyclesPerSecond = 1.7e9;
    const c10::cuda::CUDAGuard guard(index_);
    at::cuda::sleep(static_cast<int64_t>(seconds * kTypicalCyclesPerSecond));
  }

  uint64_t BeginRange(const char* name) override { return nvtxRangeStartA(name); }
  void EndRange(uint64_t range) override { nvtxRangeEnd(range); }

 private:
  static constexpr int64_t kBlockBytes = 512;

  c10::CachingAllocator::Stat Allocated() const {
    return caching::getDeviceStats(index_).allocated_bytes[0];
  }

  int64_t ReservedBytes() const {
    return caching::getDeviceStats(index_).reserved_bytes[0].current;
  }

  // Every peak ends with a free. The allocator calls this under its own lock, with the block
  // already taken off the count, so the block is added back.
  void OnFree() {
    const c10::CachingAllocator::Stat now = Allocated();
    const int64_t block = std::max<int64_t>(now.freed - std::exchange(freed_bytes_, now.freed), 0);
    if (now.current + block > high_water_bytes_.load(std::memory_order_relaxed)) {
      high_water_bytes_.store(now.current + block, std::memory_order_relaxed);
    }
  }

  c10::DeviceIndex index_;
  cudaDeviceProp properties_{};
  double crossings_ = 1;
  int64_t own_flushes_ = 0;
  int64_t freed_bytes_;
  std::atomic<int64_t> high_water_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Backend> MakeCudaBackend(c10::DeviceIndex index) {
  return std::make_unique<CudaBackend>(index);
}

int CudaDeviceCount() { return c10::cuda::device_count(); }

c10::DeviceIndex CurrentCudaDevice() { return c10::cuda::current_device(); }

}  // namespace lowtide::core

#endif  // LOWTIDE_CUDA
