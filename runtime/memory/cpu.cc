// The CPU backend. PyTorch does not count CPU memory, so this does.

#include <c10/core/CPUAllocator.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "base/units.h"
#include "runtime/memory/backend.h"
#include "runtime/memory/host.h"

namespace lowtide::core {
namespace {

class FileSlab final : public Slab {
 public:
  FileSlab(int descriptor, int64_t bytes) : descriptor_(descriptor), bytes_(bytes) {}
  ~FileSlab() override {
    SetShared(false);
    if (data_ != MAP_FAILED) munmap(data_, bytes_);
    close(descriptor_);
  }

  // Returns an error's number, or 0. The space is taken now: a full disk would later be a signal.
  int Map() {
    if (const int error = posix_fallocate(descriptor_, 0, bytes_)) return error;
    data_ = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
    if (data_ == MAP_FAILED) return errno;
    SetShared(true);
    return 0;
  }

  char* data() const override { return static_cast<char*>(data_); }

  bool Unshare() override {
    if (SetShared(false)) {
      data_ = mmap(data_, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
                   descriptor_, 0);
    }
    return true;
  }

  // Takes those pages out of the process's resident memory, if the file has their bytes.
  static void Leave(const void* home, int64_t bytes) {
    static const int64_t kPage = sysconf(_SC_PAGESIZE);
    const std::scoped_lock lock(Shared().mutex);
    for (const FileSlab* slab : Shared().slabs) {
      const int64_t offset = static_cast<const char*>(home) - slab->data();
      if (offset < 0 || offset + bytes > slab->bytes_) continue;
      madvise(slab->data() + offset / kPage * kPage, offset % kPage + bytes, MADV_DONTNEED);
    }
  }

 private:
  struct Registry {
    std::mutex mutex;
    std::vector<const FileSlab*> slabs;
  };

  static Registry& Shared() {
    static Registry& registry = *new Registry;
    return registry;
  }

  // Returns whether it was.
  bool SetShared(bool shared) const {
    const std::scoped_lock lock(Shared().mutex);
    const bool was = std::erase(Shared().slabs, this) > 0;
    if (shared) Shared().slabs.push_back(this);
    return was;
  }

  int descriptor_;
  int64_t bytes_;
  void* data_ = MAP_FAILED;
};

// A CPU does one thing at a time.
class DirectLink final : public Link {
 public:
  void Follow(Way /*way*/, std::span<const c10::Stream> /*streams*/) override {}
  Ticket Copy(Way way, void* to, const void* from, int64_t bytes) override {
    std::memcpy(to, from, bytes);
    FileSlab::Leave(way == Way::kOut ? to : from, bytes);
    return {};
  }
  void Await(Ticket /*ticket*/, c10::Stream /*stream*/) override {}
  void Finish() override {}
};

class CpuBackend final : public Backend, public c10::Allocator {
 public:
  CpuBackend() : inner_(c10::GetCPUAllocator()) {
    instance_ = this;
    // A data loader forks its workers while other threads may be allocating.
    pthread_atfork([] { instance_->mutex_.lock(); }, [] { instance_->mutex_.unlock(); },
                   [] { instance_->mutex_.unlock(); });
    c10::SetCPUAllocator(this, /*priority=*/1);
  }

  c10::DataPtr allocate(size_t bytes) override {
    Front* front = front_.load(std::memory_order_acquire);
    const auto size = static_cast<int64_t>(bytes);
    return front != nullptr ? front->Allocate(size) : AllocateBlock(size);
  }
  // oneDNN frees its own memory with this, wherever `allocate` put it.
  c10::DeleterFnPtr raw_deleter() const override { return &FreeRaw; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  std::string Name() override { return CpuName(); }
  int64_t CapacityBytes() override { return AllocatedBytes() + AvailableHostBytes(); }

  void SetFront(Front& front) override { front_ = &front; }
  c10::Allocator* allocator() override { return this; }

  c10::DataPtr AllocateBlock(int64_t bytes) override {
    void* data = inner_->raw_allocate(bytes);
    if (data != nullptr) Enter(data, bytes);
    return {data, data, &Free, c10::Device(c10::kCPU)};
  }
  bool IsBlock(const c10::DataPtr& data) const override { return data.get_deleter() == &Free; }

  int64_t AllocatedBytes() override { return allocated_bytes_; }
  int64_t PeakBytes() override { return peak_bytes_; }
  void ResetPeak() override {
    Sweep();
    peak_bytes_ = allocated_bytes_.load();
  }
  int64_t LeastPagedBytes() const override { return kKiB; }

  int64_t Count(const c10::Storage& storage) override {
    c10::DataPtr& data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
    if (IsBlock(data)) return 0;
    const auto bytes = static_cast<int64_t>(storage.nbytes());
    if (data.compare_exchange_deleter(inner_->raw_deleter(), &Free)) {
      Enter(data.get(), bytes);
      return bytes;
    }
    const std::scoped_lock lock(mutex_);
    if (sizes_.contains(data.get())) return 0;  // Another storage's block, as through DLPack.
    const Foreign foreign{storage.getWeakStorageImpl(), bytes};
    if (!foreign_.try_emplace(storage.unsafeGetStorageImpl(), foreign).second) return 0;
    Add(bytes);
    return bytes;
  }

  void Sweep() override {
    const std::scoped_lock lock(mutex_);
    absl::erase_if(foreign_, [&](const auto& entry) {
      const bool gone = entry.second.storage.expired();
      if (gone) Add(-entry.second.bytes);
      return gone;
    });
  }

  absl::StatusOr<std::unique_ptr<Slab>> MapSlab(int64_t bytes, const std::string& dir) override {
    const std::string place = dir.empty() ? DefaultSwapDir() : dir;
    if (place.empty()) {
      return absl::UnavailableError(
          "The temporary directories are all in memory. Name a swap directory on a disk.");
    }
    std::string path = place + "/lowtide-swap-XXXXXX";
    const int descriptor = mkostemp(path.data(), O_CLOEXEC);
    int error = errno;
    if (descriptor >= 0) {
      unlink(path.c_str());  // Nothing is left behind, however the process ends.
      auto slab = std::make_unique<FileSlab>(descriptor, bytes);
      error = slab->Map();
      if (error == 0) return slab;
    }
    return absl::UnavailableError(
        absl::StrCat("A swap file in ", place, " failed: ", std::strerror(error),
                     ". Free some disk space, or name another swap directory."));
  }

  std::unique_ptr<Link> MakeLink() override { return std::make_unique<DirectLink>(); }
  void Copy(void* to, const void* from, int64_t bytes) override { std::memcpy(to, from, bytes); }

 private:
  struct Foreign {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    int64_t bytes = 0;
  };

  // Sizes are kept in a table, not in a header before the data: older blocks are freed here too.
  void Enter(void* data, int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    sizes_[data] = bytes;
    Add(bytes);
  }

  // It counts until it is gone, or another thread could take its room too early.
  static void Free(void* data) {
    int64_t bytes = 0;
    {
      const std::scoped_lock lock(instance_->mutex_);
      if (auto entry = instance_->sizes_.extract(data)) bytes = entry.mapped();
    }
    instance_->inner_->raw_deallocate(data);
    instance_->allocated_bytes_ -= bytes;
  }

  static void FreeRaw(void* data) {
    Front* front = instance_->front_.load(std::memory_order_acquire);
    if (front == nullptr || !front->FreeSpilled(data)) Free(data);
  }

  void Add(int64_t bytes) { peak_bytes_ = std::max(peak_bytes_.load(), allocated_bytes_ += bytes); }

  static inline CpuBackend* instance_ = nullptr;  // A deleter is a bare function.

  c10::Allocator* inner_;
  std::atomic<Front*> front_ = nullptr;
  std::mutex mutex_;
  absl::flat_hash_map<void*, int64_t> sizes_;
  absl::flat_hash_map<c10::StorageImpl*, Foreign> foreign_;
  std::atomic<int64_t> allocated_bytes_ = 0;
  std::atomic<int64_t> peak_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Backend> MakeCpuBackend() { return std::make_unique<CpuBackend>(); }

}  // namespace lowtide::core
