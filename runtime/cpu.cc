// The CPU backend. PyTorch does not count CPU memory, so this wraps its allocator.

#include <c10/core/CPUAllocator.h>
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <limits>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "graph/units.h"
#include "runtime/backend.h"

namespace lowtide::core {
namespace {

// What follows `prefix` on the first line of a file that starts with it.
std::string ReadField(const std::string& path, absl::string_view prefix) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (absl::StartsWith(line, prefix)) {
      return std::string(absl::StripAsciiWhitespace(absl::StripPrefix(line, prefix)));
    }
  }
  return "";
}

std::optional<int64_t> ReadNumber(const std::string& path, absl::string_view prefix = "") {
  int64_t number = 0;
  if (!absl::SimpleAtoi(absl::StripSuffix(ReadField(path, prefix), " kB"), &number)) return {};
  return number;
}

class SwapFile final : public SwapSpace {
 public:
  SwapFile(int descriptor, std::string dir) : descriptor_(descriptor), dir_(std::move(dir)) {}
  ~SwapFile() override { close(descriptor_); }

  absl::Status Write(int64_t offset, const void* from, int64_t bytes,
                     c10::Stream /*stream*/) override {
    return Transfer(pwrite, offset, static_cast<const char*>(from), bytes);
  }
  absl::Status Read(int64_t offset, void* to, int64_t bytes, c10::Stream /*stream*/) override {
    return Transfer(pread, offset, static_cast<char*>(to), bytes);
  }

 private:
  template <typename Call, typename Byte>
  absl::Status Transfer(Call call, int64_t offset, Byte* data, int64_t bytes) {
    for (int64_t done = 0; done < bytes;) {
      const ssize_t moved = call(descriptor_, data + done, bytes - done, offset + done);
      if (moved < 0 && errno == EINTR) continue;
      if (moved <= 0) {
        return absl::UnavailableError(absl::StrCat(
            "The swap file in ", dir_, " failed: ", std::strerror(moved < 0 ? errno : EIO),
            ". Free some disk space, or name another swap directory."));
      }
      done += moved;
    }
    return absl::OkStatus();
  }

  int descriptor_;
  std::string dir_;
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
    void* data = inner_->raw_allocate(bytes);
    if (data != nullptr) {
      const std::scoped_lock lock(mutex_);
      sizes_[data] = static_cast<int64_t>(bytes);
      Count(static_cast<int64_t>(bytes));
    }
    return {data, data, &Free, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &Free; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  std::string Name() override {
    const std::string field = ReadField("/proc/cpuinfo", "model name");
    return field.empty() ? "CPU" : std::string(absl::StripPrefix(field, ": "));
  }
  int64_t CapacityBytes() override { return AllocatedBytes() + AvailableHostBytes(); }

  int64_t AllocatedBytes() override {
    const std::scoped_lock lock(mutex_);
    return allocated_bytes_;
  }
  int64_t TakeHighWater() override {
    const std::scoped_lock lock(mutex_);
    return std::exchange(high_water_bytes_, allocated_bytes_);
  }
  int64_t PeakBytes() override {
    const std::scoped_lock lock(mutex_);
    return peak_bytes_;
  }
  void ResetPeak() override {
    Sweep();
    const std::scoped_lock lock(mutex_);
    peak_bytes_ = allocated_bytes_;
  }

  int64_t Adopt(const c10::Storage& storage) override {
    if (storage.data_ptr().get_deleter() == &Free) return 0;
    const auto bytes = static_cast<int64_t>(storage.nbytes());
    const std::scoped_lock lock(mutex_);
    const bool added = adopted_
                           .try_emplace(storage.unsafeGetStorageImpl(),
                                        Adopted{storage.getWeakStorageImpl(), bytes})
                           .second;
    if (!added) return 0;
    Count(bytes);
    return bytes;
  }

  void Sweep() override {
    const std::scoped_lock lock(mutex_);
    absl::erase_if(adopted_, [&](const auto& entry) {
      const bool gone = entry.second.storage.expired();
      if (gone) Count(-entry.second.bytes);
      return gone;
    });
  }

  absl::StatusOr<std::unique_ptr<SwapSpace>> MakeSwapSpace(const std::string& dir) override {
    const char* temporary = std::getenv("TMPDIR");
    std::string place = dir;
    if (place.empty()) place = temporary != nullptr && *temporary != 0 ? temporary : "/tmp";
    std::string path = place + "/lowtide-swap-XXXXXX";
    const int descriptor = mkostemp(path.data(), O_CLOEXEC);
    if (descriptor < 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("Cannot make a swap file in ", place, ": ", std::strerror(errno),
                       ". Name a swap directory that exists and is writable."));
    }
    unlink(path.c_str());  // Nothing is left behind, however the process ends.
    return std::make_unique<SwapFile>(descriptor, place);
  }

 private:
  struct Adopted {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    int64_t bytes = 0;
  };

  // Sizes are kept in a table, not in a header before the data: oneDNN also frees blocks here that
  // it allocated before this allocator was installed.
  static void Free(void* data) {
    {
      const std::scoped_lock lock(instance_->mutex_);
      if (auto entry = instance_->sizes_.extract(data)) instance_->Count(-entry.mapped());
    }
    instance_->inner_->raw_deallocate(data);
  }

  void Count(int64_t bytes) {
    allocated_bytes_ += bytes;
    high_water_bytes_ = std::max(high_water_bytes_, allocated_bytes_);
    peak_bytes_ = std::max(peak_bytes_, allocated_bytes_);
  }

  static inline CpuBackend* instance_ = nullptr;  // A deleter is a bare function.

  c10::Allocator* inner_;
  std::mutex mutex_;
  absl::flat_hash_map<void*, int64_t> sizes_;
  absl::flat_hash_map<c10::StorageImpl*, Adopted> adopted_;
  int64_t allocated_bytes_ = 0;
  int64_t high_water_bytes_ = 0;
  int64_t peak_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Backend> MakeCpuBackend() { return std::make_unique<CpuBackend>(); }

int64_t AvailableHostBytes() {
  int64_t bytes = ReadNumber("/proc/meminfo", "MemAvailable:").value_or(0) * kKiB;
  // A group's page cache is given up on demand, so only its anonymous memory counts as used.
  const auto cap_by = [&](const std::string& dir, const char* limit_file, const char* used_field) {
    if (const auto limit = ReadNumber(absl::StrCat(dir, "/", limit_file))) {
      bytes = std::min(bytes, *limit - ReadNumber(dir + "/memory.stat", used_field).value_or(0));
    }
  };
  cap_by("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss ");
  for (std::string group = ReadField("/proc/self/cgroup", "0::");;) {
    cap_by("/sys/fs/cgroup" + group, "memory.max", "anon ");
    const size_t slash = group.rfind('/');
    if (slash == std::string::npos) break;
    group.resize(slash);
  }
  return std::max<int64_t>(bytes, 0);
}

}  // namespace lowtide::core
