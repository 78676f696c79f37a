// The count of a CPU's memory.

#include <c10/util/ThreadLocalDebugInfo.h>
#include <gtest/gtest.h>

#include <memory>

#include "base/units.h"
#include "runtime/memory/backend.h"

namespace lowtide::core {
namespace {

// PyTorch's allocator calls it just before it frees a block.
struct CountAtFree final : c10::MemoryReportingInfoBase {
  void reportMemoryUsage(void* /*address*/, int64_t bytes, size_t /*allocated*/,
                         size_t /*reserved*/, c10::Device device) override {
    if (bytes < 0) counted_bytes = Backend::For(device).AllocatedBytes();
  }
  bool memoryProfilingEnabled() const override { return true; }

  int64_t counted_bytes = 0;
};

TEST(CpuCountTest, ABlockCountsUntilItIsFreed) {
  Backend& backend = Backend::For(c10::Device(c10::kCPU));
  const auto count = std::make_shared<CountAtFree>();
  const c10::DebugInfoGuard guard(c10::DebugInfoKind::PROFILER_STATE, count);
  const int64_t before_bytes = backend.AllocatedBytes();
  backend.AllocateBlock(kKiB).clear();
  EXPECT_EQ(count->counted_bytes, before_bytes + kKiB);
  EXPECT_EQ(backend.AllocatedBytes(), before_bytes);
}

}  // namespace
}  // namespace lowtide::core
