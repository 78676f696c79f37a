// The CUDA backend: with cuda_forwarder.h, all that needs CUDA's headers.

#ifdef LOWTIDE_CUDA

#include <ATen/cuda/Sleep.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda_runtime_api.h>
#include <nvtx3/nvToolsExt.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <optional>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/units.h"
#include "runtime/memory/backend.h"
#include "runtime/memory/cuda_forwarder.h"

// Of PyTorch's stable interface. Its header declares it only for a build of PyTorch with CUDA.
extern "C" int32_t torch_get_current_cuda_blas_handle(void** handle);

namespace lowtide::core {
namespace {

constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which glibc has only from 2.35 on.

namespace caching = c10::cuda::CUDACachingAllocator;
namespace settings = c10::CachingAllocator;
using c10::cuda::CUDAStream;

// Takes the place of PyTorch's allocator, for all GPUs. Most have no front.
class Switchboard final : public forwarding::Forwarder {
 public:
  static Switchboard& Get() {
    static auto& installed = *new Switchboard;
    return installed;
  }

  void SetFront(c10::DeviceIndex index, Front& front) { fronts_[index] = &front; }

  c10::DataPtr allocate(size_t bytes) override {
    Front* front = fronts_[c10::cuda::current_device()];
    return front != nullptr ? front->Allocate(static_cast<int64_t>(bytes)) : inner->allocate(bytes);
  }
  void* raw_alloc(size_t bytes) override { return allocate(bytes).release_context(); }
  void raw_delete(void* address) override {
    for (Front* front : fronts_) {
      if (front != nullptr && front->FreeSpilled(address)) return;
    }
    inner->raw_delete(address);
  }

  // PyTorch's own ignores a pointer that has another's deleter.
  void recordStream(const c10::DataPtr& data, CUDAStream stream) override {
    Front* front = data.device().is_cuda() ? fronts_[data.device().index()].load() : nullptr;
    if (front != nullptr && data.get_deleter() != inner->raw_deleter()) {
      front->RecordStream(data.get(), stream);
    }
    inner->recordStream(data, stream);
  }

  void beginAllocateToPool(c10::DeviceIndex index, c10::MempoolId_t pool,
                           std::function<bool(cudaStream_t)> filter) override {
    if (Front* front = fronts_[index]) front->OnPrivatePool(true);
    inner->beginAllocateToPool(index, pool, std::move(filter));
  }
  void endAllocateToPool(c10::DeviceIndex index, c10::MempoolId_t pool) override {
    inner->endAllocateToPool(index, pool);
    if (Front* front = fronts_[index]) front->OnPrivatePool(false);
  }

  // The program may reset PyTorch's count.
  int64_t Flushes(c10::DeviceIndex index) {
    return earlier_flushes_[index] + inner->getDeviceStats(index).num_alloc_retries;
  }
  void resetAccumulatedStats(c10::DeviceIndex index) override {
    earlier_flushes_[index] = Flushes(index);
    inner->resetAccumulatedStats(index);
  }

 private:
  Switchboard() {
    caching::allocator = this;
    c10::SetAllocator(c10::kCUDA, this, /*priority=*/1);
  }

  std::array<std::atomic<Front*>, C10_COMPILE_TIME_MAX_GPUS> fronts_{};
  std::array<std::atomic<int64_t>, C10_COMPILE_TIME_MAX_GPUS> earlier_flushes_{};
};

class PinnedSlab final : public Slab {
 public:
  // Pinning takes a seventh of the time with huge pages.
  explicit PinnedSlab(int64_t bytes)
      : bytes_(bytes),
        data_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (data_ == MAP_FAILED) return;
    madvise(data_, bytes, MADV_HUGEPAGE);
    madvise(data_, bytes, MADV_DONTFORK);  // A forked data loader would copy pinned pages.
  }

  ~PinnedSlab() override {
    Unpin();
    if (data_ != MAP_FAILED) munmap(data_, bytes_);
  }

  cudaError_t Pin() {
    if (data_ == MAP_FAILED) return cudaErrorMemoryAllocation;
    Populate();
    cudaError_t error = cudaHostRegister(data_, bytes_, cudaHostRegisterMapped);
    if (error != cudaSuccess) return error;
    pinned_[0] = bytes_;
    void* on_device = nullptr;
    error = cudaHostGetDevicePointer(&on_device, data_, 0);
    return error == cudaSuccess && on_device != data_ ? cudaErrorNotSupported : error;
  }

  char* data() const override { return static_cast<char*>(data_); }

  // CUDA unpins only whole ranges.
  bool Release(std::span<const Range> gaps) override {
    Unpin();
    for (const Range gap : gaps) {
      auto& [begin, end] = *std::prev(pinned_.upper_bound(gap.begin));
      pinned_[gap.end] = std::exchange(end, gap.begin);
      madvise(data() + gap.begin, gap.end - gap.begin, MADV_DONTNEED);
    }
    std::erase_if(pinned_, [](const auto& range) { return range.first == range.second; });
    for (const auto& [begin, end] : pinned_) {
      C10_CUDA_CHECK(cudaHostRegister(data() + begin, end - begin, cudaHostRegisterMapped));
    }
    return true;
  }

 private:
  void Unpin() const {
    for (const auto& [begin, end] : pinned_) cudaHostUnregister(data() + begin);
  }

  // Most of the time of pinning goes to the kernel's zeroing of pages, which threads can share.
  void Populate() const {
    constexpr int64_t kHugePageBytes = 2 * kMiB;
    constexpr int64_t kLeastPages = 8;
    constexpr int64_t kThreads = 12;
    const int64_t share_bytes =
        kHugePageBytes * std::max(bytes_ / kHugePageBytes / kThreads + 1, kLeastPages);
    std::vector<std::jthread> threads;
    for (int64_t begin = 0; share_bytes < bytes_ && begin < bytes_; begin += share_bytes) {
      threads.emplace_back(madvise, data() + begin, std::min(share_bytes, bytes_ - begin),
                           kPopulateWrite);
    }
  }

  int64_t bytes_;
  void* data_;
  std::map<int64_t, int64_t> pinned_;  // From where each range begins to where it ends.
};

class CudaLink final : public Link {
 public:
  explicit CudaLink(c10::DeviceIndex index)
      : index_(index), queues_{Queue(index), Queue(index)}, reached_(c10::kCUDA) {}

  void Follow(Way way, std::span<const c10::Stream> streams) override {
    for (const c10::Stream stream : streams) {
      reached_.record(stream);
      reached_.block(Of(way).stream);
    }
  }

  Ticket Copy(Way way, void* to, const void* from, int64_t bytes) override {
    const c10::cuda::CUDAGuard guard(index_);
    Queue& queue = Of(way);
    C10_CUDA_CHECK(cudaMemcpyAsync(
        to, from, bytes, way == Way::kOut ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice,
        queue.stream));
    queue.Done(++queue.copies).record(queue.stream);
    return {way, queue.copies};
  }

  void Await(Ticket ticket, c10::Stream stream) override {
    Queue& queue = Of(ticket.way);
    if (ticket.number <= queue.finished) return;
    int64_t& awaited = queue.awaited[stream.id()];
    if (ticket.number > awaited) queue.Done(awaited = ticket.number).block(stream);
  }

  void Finish() override {
    const c10::cuda::CUDAGuard guard(index_);
    C10_CUDA_CHECK(cudaDeviceSynchronize());
    for (Queue& queue : queues_) queue.finished = queue.copies;
  }

 private:
  struct Queue {
    static constexpr int64_t kEvents = 4096;

    explicit Queue(c10::DeviceIndex index) : stream(NewStream(index)) {}

    // Events are used in turn. Waiting for a later copy than was meant does no harm.
    c10::Event& Done(int64_t number) {
      while (std::ssize(events) <= number % kEvents) events.emplace_back(c10::kCUDA);
      return events[number % kEvents];
    }

    CUDAStream stream;
    std::vector<c10::Event> events;
    int64_t copies = 0;
    int64_t finished = 0;
    absl::flat_hash_map<c10::StreamId, int64_t> awaited;
  };

  // From PyTorch's pool, so that a program can delay it, and its profiler name it.
  static CUDAStream NewStream(c10::DeviceIndex index) {
    return c10::cuda::getStreamFromPool(/*isHighPriority=*/false, index);
  }

  Queue& Of(Way way) { return queues_[static_cast<size_t>(way)]; }

  c10::DeviceIndex index_;
  std::array<Queue, 2> queues_;
  c10::Event reached_;
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(c10::DeviceIndex index) : index_(index), inner_(*Switchboard::Get().inner) {
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties_, index));
  }

  std::string Name() override { return properties_.name; }

  int64_t CapacityBytes() override {
    const auto [free, total] = inner_.getMemoryInfo(index_);
    const double cap = inner_.getMemoryFraction(index_) * static_cast<double>(total);
    return std::min(static_cast<int64_t>(free) + Stats().reserved_bytes[0].current,
                    static_cast<int64_t>(cap));
  }

  void SetFront(Front& front) override { Switchboard::Get().SetFront(index_, front); }
  c10::Allocator* allocator() override { return &Switchboard::Get(); }

  c10::DataPtr AllocateBlock(int64_t bytes) override {
    if (c10::cuda::current_device() == index_) return inner_.allocate(bytes);
    const c10::cuda::CUDAGuard guard(index_);
    return inner_.allocate(bytes);
  }
  bool IsBlock(const c10::DataPtr& data) const override {
    return data.get_deleter() == inner_.raw_deleter();
  }
  void RecordStream(const c10::DataPtr& block, c10::Stream stream) override {
    inner_.recordStream(block, CUDAStream(stream));
  }

  int64_t AllocatedBytes() override { return Stats().allocated_bytes[0].current; }
  int64_t PeakBytes() override { return Stats().allocated_bytes[0].peak; }
  void ResetPeak() override { inner_.resetPeakStats(index_); }

  int64_t RoundedBytes(int64_t bytes) const override {
    return (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
  }
  // A large block is handed out whole unless over 1 MiB of it would be left.
  int64_t MostBytes(int64_t bytes) const override {
    return RoundedBytes(bytes) + (bytes > kMiB ? kMiB : 0);
  }
  int64_t LeastPagedBytes() const override { return 16 * kKiB; }

  bool Caches() const override { return true; }
  int64_t Flushes() override { return Switchboard::Get().Flushes(index_); }

  bool Expandable() override {
    return settings::AcceleratorAllocatorConfig::use_expandable_segments();
  }

  bool MakeExpandable() override {
    const std::string given = settings::getAllocatorSettings();
    if (Expandable() || inner_.name() != "native" ||
        absl::StrContains(given, "expandable_segments")) {
      return false;
    }
    // Whatever a new setting leaves out is reset.
    settings::setAllocatorSettings(
        absl::StrCat("expandable_segments:True", given.empty() ? "" : ",", given));
    inner_.emptyCache();  // Or the fixed segments would go on serving.
    return true;
  }

  bool WouldFlush(int64_t bytes, int64_t cap_bytes) override {
    // Small requests have a pool of their own, which must be able to grow too.
    constexpr int64_t kPageBytes = 20 * kMiB;
    if (bytes <= kMiB || inner_.name() != "native") return false;
    size_t largest_gap = 1;  // With 0, it would ask the driver.
    inner_.cacheInfo(index_, &largest_gap);
    return std::cmp_less(largest_gap, RoundedBytes(bytes)) &&
           Stats().reserved_bytes[0].current + bytes + kPageBytes > cap_bytes / 100 * 99;
  }

  std::vector<Extent> Extents() override {
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream(index_);
    std::vector<Extent> extents;
    for (const auto& segment : inner_.snapshot({0, 0}, /*include_traces=*/false).segments) {
      if (segment.device != index_ || segment.stream != stream || !segment.is_large ||
          segment.owner_private_pool_id != c10::MempoolId_t(0, 0)) {
        continue;
      }
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      const auto* begin = reinterpret_cast<const char*>(segment.address);
      for (const auto& block : segment.blocks) {
        extents.push_back({begin, static_cast<int64_t>(block.size),
                           block.active ? Extent::State::kFixed : Extent::State::kFree});
        begin = extents.back().end();
      }
    }
    return extents;
  }

  bool HasPrivatePools() override {
    return inner_.name() == "native" &&
           std::ranges::any_of(inner_.snapshot().segments, [](const auto& segment) {
             return segment.owner_private_pool_id != c10::MempoolId_t(0, 0);
           });
  }

  absl::StatusOr<std::unique_ptr<Slab>> MapSlab(int64_t bytes,
                                                const std::string& /*dir*/) override {
    const c10::cuda::CUDAGuard guard(index_);
    auto slab = std::make_unique<PinnedSlab>(bytes);
    const cudaError_t error = slab->Pin();
    if (error == cudaSuccess) return slab;
    cudaGetLastError();  // Or PyTorch would report it against its next kernel.
    return absl::UnavailableError(
        absl::StrCat("Pinning host memory failed: ", cudaGetErrorString(error), "."));
  }

  std::unique_ptr<Link> MakeLink() override { return std::make_unique<CudaLink>(index_); }

  void Copy(void* to, const void* from, int64_t bytes) override {
    const c10::cuda::CUDAGuard guard(index_);
    C10_CUDA_CHECK(
        cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, c10::cuda::getCurrentCUDAStream()));
  }

  void PrepareMatmuls() override {
    thread_local std::optional<CUDAStream> prepared;
    const CUDAStream stream = c10::cuda::getCurrentCUDAStream(index_);
    if (std::exchange(prepared, stream) == stream) return;
    const c10::cuda::CUDAGuard guard(index_);
    void* handle = nullptr;
    torch_get_current_cuda_blas_handle(&handle);  // If this fails, so will the matmul.
  }

  // Inductor clears the cache before each try, by filling a buffer of its size.
  int64_t TuningBytes() const override { return properties_.l2CacheSize; }

  void Spin(double seconds) override {
    constexpr double kTypicalCyclesPerSecond = 1.7e9;
    const c10::cuda::CUDAGuard guard(index_);
    at::cuda::sleep(static_cast<int64_t>(seconds * kTypicalCyclesPerSecond));
  }

  uint64_t BeginRange(const char* name) override { return nvtxRangeStartA(name); }
  void EndRange(uint64_t range) override { nvtxRangeEnd(range); }

 private:
  static constexpr int64_t kBlockBytes = 512;

  c10::CachingDeviceAllocator::DeviceStats Stats() const { return inner_.getDeviceStats(index_); }

  c10::DeviceIndex index_;
  caching::CUDAAllocator& inner_;
  cudaDeviceProp properties_{};
};

}  // namespace

std::unique_ptr<Backend> MakeCudaBackend(c10::DeviceIndex index) {
  return std::make_unique<CudaBackend>(index);
}

int CudaDeviceCount() { return c10::cuda::device_count(); }

c10::DeviceIndex CurrentCudaDevice() { return c10::cuda::current_device(); }

}  // namespace lowtide::core

#endif  // LOWTIDE_CUDA
