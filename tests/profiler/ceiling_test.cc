#include "govern/ceiling.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <memory>
#include <string>
#include <utility>

namespace lowtide::core {
namespace {

constexpr int64_t kNoCeiling = std::numeric_limits<int64_t>::max();

struct FakeBackend final : Backend {
  std::string Name() override { return "test"; }
  int64_t CapacityBytes() override { return 10000; }
  int64_t AllocatedBytes() override { return 0; }
  void SetFront(Front& /*front*/) override {}
  c10::Allocator* allocator() override { return nullptr; }
  c10::DataPtr AllocateBlock(int64_t /*bytes*/) override { return {}; }
  bool IsBlock(const c10::DataPtr& /*data*/) const override { return false; }
  int64_t LeastPagedBytes() const override { return 0; }
  std::unique_ptr<Link> MakeLink() override { return nullptr; }
  void Copy(void* /*to*/, const void* /*from*/, int64_t /*bytes*/) override {}
  int64_t PeakBytes() override { return 0; }
  void ResetPeak() override {}
  absl::StatusOr<std::unique_ptr<Slab>> MapSlab(int64_t /*bytes*/,
                                                const std::string& /*dir*/) override {
    return absl::UnimplementedError("");
  }

  bool Caches() const override { return true; }
  int64_t Flushes() override { return flushes; }
  bool Expandable() override { return expandable; }
  bool MakeExpandable() override { return may_expand && !std::exchange(expandable, true); }

  int64_t flushes = 0;
  bool expandable = false;
  bool may_expand = true;
};

// A run that peaks at its ceiling, or else at 10,000 bytes. Each 1,000 fewer add 80 ms to its time.
class CeilingTest : public testing::Test {
 protected:
  int64_t Step(int flushes, int64_t out_of_memory_bytes = 0) {
    const auto seconds_at = [](int64_t bytes) {
      return std::optional(1 + 0.08 * static_cast<double>(10000 - bytes) / 1000);
    };
    StepStats step;
    step.peak_bytes = std::min<int64_t>(ceiling_.bytes(), 10000);
    step.out_of_memory_bytes = out_of_memory_bytes;
    ceiling_.BeginStep();
    allocator_.flushes += flushes;
    ceiling_.EndStep(step, seconds_at);
    return ceiling_.bytes();
  }

  FakeBackend allocator_;
  Ceiling ceiling_{allocator_};
};

TEST_F(CeilingTest, TheFirstFlushOnlyTurnsOnExpandableSegments) {
  EXPECT_EQ(Step(0), kNoCeiling);
  EXPECT_FALSE(allocator_.expandable);
  EXPECT_EQ(Step(1, /*out_of_memory_bytes=*/7000), kNoCeiling);
  EXPECT_TRUE(allocator_.expandable);
  EXPECT_EQ(Step(1, /*out_of_memory_bytes=*/8000), 8000);
}

TEST_F(CeilingTest, OnlyABudgetNearTheCapChangesAnythingBeforehand) {
  ceiling_.Expect(5000);
  EXPECT_EQ(ceiling_.bytes(), kNoCeiling);
  EXPECT_FALSE(allocator_.expandable);
  ceiling_.Expect(10000);
  EXPECT_EQ(ceiling_.bytes(), 9500);
  EXPECT_TRUE(allocator_.expandable);
}

TEST_F(CeilingTest, AFlushNowAndThenChangesNothing) {
  allocator_.expandable = true;
  for (int step = 0; step < 8; ++step) EXPECT_EQ(Step(step % 2), kNoCeiling);
}

TEST_F(CeilingTest, FlushesLowerItOnlyIfTheyCostMoreThanThat) {
  allocator_.expandable = true;
  for (int step = 0; step < 4; ++step) EXPECT_EQ(Step(1), kNoCeiling);
  EXPECT_EQ(Step(20), 9600);
  EXPECT_EQ(Step(20), 9216);
  for (int step = 0; step < 4; ++step) EXPECT_EQ(Step(1), 9216);
}

TEST_F(CeilingTest, FlushesThatNeverEndCannotLowerItForEver) {
  allocator_.expandable = true;
  for (int step = 0; step < 20; ++step) EXPECT_GE(Step(100), 7500);
}

TEST_F(CeilingTest, WithFixedSegmentsOnlyRunningOutLowersIt) {
  allocator_.may_expand = false;
  for (int step = 0; step < 8; ++step) EXPECT_EQ(Step(1), kNoCeiling);
  EXPECT_EQ(Step(1, /*out_of_memory_bytes=*/7000), 7000);
}

}  // namespace
}  // namespace lowtide::core
