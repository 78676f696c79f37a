// The mock's host. Pinned memory is never used, so it need not be there: this counts it, and tells
// what is left in place of the kernel.

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "tests/mock_gpu/device.h"

namespace mock_gpu {
namespace {

struct Host {
  static Host& Get() {
    static auto& host = *new Host;  // Memory is unpinned at exit too.
    return host;
  }

  int64_t AvailableBytes() {
    const std::scoped_lock lock(mutex);
    int64_t left_bytes = bytes;
    for (const auto& [address, size] : pinned) left_bytes -= size;
    return left_bytes;
  }

  std::mutex mutex;
  int64_t bytes = int64_t{123} << 30;
  std::map<void*, int64_t> pinned;
};

FILE* FileOf(std::string_view text) {
  FILE* const file = fdopen(memfd_create("mock", MFD_CLOEXEC), "r+");
  if (file == nullptr) return nullptr;
  std::fwrite(text.data(), 1, text.size(), file);
  std::fseek(file, 0, SEEK_SET);
  return file;
}

}  // namespace

MOCK mockSetHostBytes(int64_t bytes) {
  const std::scoped_lock lock(Host::Get().mutex);
  return Host::Get().bytes = bytes, 0;
}

MOCK cudaHostRegister(void* address, int64_t bytes) {
  const std::scoped_lock lock(Host::Get().mutex);
  return Host::Get().pinned[address] = bytes, 0;
}

MOCK cudaHostUnregister(void* address) {
  const std::scoped_lock lock(Host::Get().mutex);
  return Host::Get().pinned.erase(address), 0;
}

MOCK madvise(void* address, size_t bytes, int advice) noexcept {
  if (advice == MADV_POPULATE_WRITE) return 0;
  return static_cast<int>(syscall(SYS_madvise, address, bytes, advice));
}

// C++'s streams open their files with this, or from GCC 14 on with `fopen`.
extern "C" FILE* fopen64(const char* filename, const char* modes) {
  static auto* const real = reinterpret_cast<decltype(&fopen64)>(dlsym(RTLD_NEXT, "fopen64"));
  const std::string_view name = filename;
  if (name == "/proc/self/cgroup" || name == "/sys/fs/cgroup/memory.max" ||
      name == "/sys/fs/cgroup/memory/memory.limit_in_bytes") {
    return FileOf("");
  }
  if (name != "/proc/meminfo") return real(filename, modes);
  return FileOf("MemAvailable: " + std::to_string(Host::Get().AvailableBytes() >> 10) + " kB\n");
}

extern "C" FILE* fopen(const char* filename, const char* modes) { return fopen64(filename, modes); }

}  // namespace mock_gpu
