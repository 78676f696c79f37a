// The device itself, behind the entry points of libcudart.

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "tests/mock_gpu/device.h"

namespace mock_gpu {
namespace {

constexpr double kKernelSeconds = 2e-6;
constexpr double kThreadSeconds = 1e-11;
constexpr double kLinkBytesPerSecond = 50e9;
constexpr double kMemoryBytesPerSecond = 2e12;
// The host reads zeros. Larger copies are skipped, so that the memory behind them is never touched.
constexpr size_t kMostReadBytes = size_t{1} << 16;

std::atomic<ptrdiff_t> used_bytes = 0;
std::atomic<double> all_done_at = 0;
std::atomic<double> slowness = 1;
thread_local int last_error = 0;

struct Configuration {
  dim3 grid;
  dim3 block;
  Stream* stream = nullptr;
};
thread_local Configuration configuration;

double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void WaitUntil(double time) {
  std::this_thread::sleep_for(std::chrono::duration<double>(time - Now()));
}

Stream& Of(Stream* stream) {
  static Stream default_stream;
  return reinterpret_cast<uintptr_t>(stream) <= 2 ? default_stream : *stream;
}

class Allocations {
 public:
  static Allocations& Get() {
    static auto& allocations = *new Allocations;  // PyTorch frees memory at exit.
    return allocations;
  }

  void Add(void* address, size_t bytes) {
    const std::scoped_lock lock(mutex_);
    sizes_[address] = bytes;
  }

  size_t Take(void* address) {
    const std::scoped_lock lock(mutex_);
    return std::exchange(sizes_[address], 0);
  }

 private:
  std::mutex mutex_;
  std::map<void*, size_t> sizes_;
};

}  // namespace

void Launch(Stream* stream, double seconds) {
  double& done_at = Of(stream).done_at;
  done_at = std::max(done_at, Now()) + slowness * (kKernelSeconds + seconds);
  if (done_at > all_done_at) all_done_at = done_at;
}

void LaunchThreads(Stream* stream, dim3 grid, dim3 block) {
  Launch(stream, kThreadSeconds * grid.x * grid.y * grid.z * block.x * block.y * block.z);
}

void* Reserve(size_t bytes) {
  constexpr uintptr_t kAlignment = uintptr_t{2} << 20;
  void* const start = mmap(nullptr, bytes + kAlignment, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(start) + kAlignment) & -kAlignment);
}

bool Charge(ptrdiff_t bytes) {
  const auto total = used_bytes += bytes;
  if (std::cmp_less_equal(total, kCapacityBytes)) return true;
  used_bytes -= bytes;
  return false;
}

cudaDeviceProp Properties() {
  cudaDeviceProp properties{};
  std::ranges::copy("Mock GPU", properties.name);
  properties.major = 8;
  properties.totalGlobalMem = kCapacityBytes;
  properties.multiProcessorCount = 108;
  properties.warpSize = 32;
  properties.maxThreadsPerBlock = 1024;
  properties.maxThreadsPerMultiProcessor = 2048;
  properties.maxBlocksPerMultiProcessor = 32;
  properties.regsPerBlock = properties.regsPerMultiprocessor = 1 << 16;
  properties.sharedMemPerBlock = 48 << 10;
  properties.sharedMemPerBlockOptin = properties.sharedMemPerMultiprocessor = 163 << 10;
  properties.l2CacheSize = 40 << 20;
  std::ranges::fill(properties.maxThreadsDim, 1024);
  std::ranges::fill(properties.maxGridSize, (1 << 16) - 1);
  properties.maxGridSize[0] = INT32_MAX;
  return properties;
}

// The driver numbers its attributes as the runtime does.
int Attribute(int attribute) {
  const cudaDeviceProp properties = Properties();
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return properties.major;
    case cudaDevAttrMultiProcessorCount:
      return properties.multiProcessorCount;
    case cudaDevAttrWarpSize:
      return properties.warpSize;
    case cudaDevAttrMaxGridDimX:
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate:
    case cudaDevAttrGlobalMemoryBusWidth:
      return static_cast<int>(properties.sharedMemPerBlockOptin);  // Ample for each.
    default:
      return 0;
  }
}

// Scales the time that work takes. At 0, a step takes only the host's time.
MOCK mockSetSlowness(double times) { return slowness = times, 0; }

// The device.

MOCK cudaGetDeviceCount(int* count) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return *count = visible != nullptr && *visible == '\0' ? 0 : 1, 0;
}
MOCK cudaGetDevice(int* device) { return *device = 0, 0; }
MOCK cudaGetDeviceProperties(cudaDeviceProp* properties) { return *properties = Properties(), 0; }
MOCK cudaDeviceGetAttribute(int* value, int attribute) { return *value = Attribute(attribute), 0; }
MOCK cudaDriverGetVersion(int* version) { return *version = 13000, 0; }
MOCK cudaGetLastError() { return std::exchange(last_error, 0); }
MOCK cudaPeekAtLastError() { return last_error; }
MOCK cudaDeviceSynchronize() { return WaitUntil(all_done_at), 0; }
MOCK_SUCCESS(cudaSetDevice)

// Memory.

MOCK cudaMalloc(void** address, size_t bytes) {
  if (!Charge(static_cast<ptrdiff_t>(bytes))) return last_error = cudaErrorMemoryAllocation;
  *address = Reserve(bytes);
  Allocations::Get().Add(*address, bytes);
  return 0;
}

MOCK cudaFree(void* address) {
  const size_t bytes = Allocations::Get().Take(address);
  munmap(address, bytes);
  Charge(-static_cast<ptrdiff_t>(bytes));
  return cudaDeviceSynchronize();
}

MOCK cudaMemGetInfo(size_t* free, size_t* total) {
  *free = kCapacityBytes - used_bytes;
  *total = kCapacityBytes;
  return 0;
}

MOCK cudaMemcpyAsync(void* to, const void* /*from*/, size_t bytes, int kind, Stream* stream) {
  if (kind == cudaMemcpyDeviceToHost && bytes <= kMostReadBytes) std::memset(to, 0, bytes);
  const bool within = kind == cudaMemcpyDeviceToDevice || kind == cudaMemcpyDefault;
  Launch(stream,
         static_cast<double>(bytes) / (within ? kMemoryBytesPerSecond : kLinkBytesPerSecond));
  return 0;
}

MOCK cudaMemcpy(void* to, const void* from, size_t bytes, int kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaDeviceSynchronize();
}

MOCK cudaMemsetAsync(void* /*to*/, int /*value*/, size_t bytes, Stream* stream) {
  return Launch(stream, static_cast<double>(bytes) / kMemoryBytesPerSecond), 0;
}

MOCK cudaHostAlloc(void** address, size_t bytes) { return *address = Reserve(bytes), 0; }
MOCK cudaPointerGetAttributes(cudaPointerAttributes* attributes) { return *attributes = {}, 0; }
MOCK cudaHostGetDevicePointer(void** on_device, void* address) { return *on_device = address, 0; }
MOCK_SUCCESS(cudaFreeHost)

// Streams and events.

MOCK cudaStreamCreateWithPriority(Stream** stream) { return *stream = new Stream, 0; }
MOCK cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -3, 0; }
MOCK cudaStreamSynchronize(Stream* stream) { return WaitUntil(Of(stream).done_at), 0; }
MOCK cudaStreamQuery(Stream* stream) { return Of(stream).done_at > Now() ? cudaErrorNotReady : 0; }
MOCK cudaStreamIsCapturing(Stream* /*stream*/, int* status) { return *status = 0, 0; }
MOCK cudaStreamGetCaptureInfo(Stream* /*stream*/, int* status) { return *status = 0, 0; }
MOCK_SUCCESS(cudaThreadExchangeStreamCaptureMode)

MOCK cudaStreamWaitEvent(Stream* stream, Event* event) {
  Of(stream).done_at = std::max(Of(stream).done_at, event->done_at);
  return 0;
}

MOCK cudaEventRecord(Event* event, Stream* stream) {
  event->done_at = std::max(Of(stream).done_at, Now());
  return 0;
}

MOCK cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  *milliseconds = static_cast<float>(1e3 * (end->done_at - start->done_at));
  return 0;
}

MOCK cudaEventCreateWithFlags(Event** event) { return *event = new Event, 0; }
MOCK cudaEventDestroy(Event* event) { return delete event, 0; }
MOCK cudaEventRecordWithFlags(Event* event, Stream* on) { return cudaEventRecord(event, on); }
MOCK cudaEventQuery(Event* event) { return cudaStreamQuery(event); }
MOCK cudaEventSynchronize(Event* event) { return cudaStreamSynchronize(event); }

// Kernels.

MOCK __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t /*shared*/, Stream* stream) {
  return configuration = {grid, block, stream}, 0;
}

MOCK __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* /*shared*/, Stream** stream) {
  return *grid = configuration.grid, *block = configuration.block, *stream = configuration.stream,
         0;
}

MOCK __cudaLaunchKernel(void* /*kernel*/, dim3 grid, dim3 block, void** /*arguments*/,
                        size_t /*shared*/, Stream* stream) {
  return LaunchThreads(stream, grid, block), 0;
}

MOCK cudaFuncGetAttributes(cudaFuncAttributes* attributes) {
  *attributes = {};
  attributes->maxThreadsPerBlock = Properties().maxThreadsPerBlock;
  attributes->ptxVersion = attributes->binaryVersion = 10 * Properties().major;
  return 0;
}

MOCK cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return *blocks = 2, 0; }
MOCK_SUCCESS(__cudaGetKernel)
MOCK_SUCCESS(cudaFuncSetAttribute)

}  // namespace mock_gpu
