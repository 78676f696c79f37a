// What the host has to give, and the heap that takes it.

#include "runtime/memory/host.h"

#include <ATen/Context.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>

#include "base/units.h"
#include "runtime/memory/host_heap.h"
#include "tests/base/scratch.h"

namespace lowtide::core {
namespace {

// libtorch has a `remove_all` of its own, which crashes, so this removes what it has written.
class HostTest : public ScratchTest {
 protected:
  HostTest() { Write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:   8000 kB\n"); }

  void TearDown() override {
    std::error_code error;
    for (std::filesystem::path path : written_) {
      while (path.string().starts_with(Path("")) && std::filesystem::remove(path, error)) {
        path = path.parent_path();
      }
    }
    std::filesystem::remove(Path(""));
  }

  void Write(const std::string& name, const std::string& text) {
    written_.push_back(Path(name));
    std::filesystem::create_directories(std::filesystem::path(Path(name)).parent_path());
    std::ofstream(Path(name)) << text;
  }
  static int64_t Available() { return AvailableHostBytes(Path("")); }

 private:
  std::vector<std::string> written_;
};

TEST_F(HostTest, WithNoGroupItIsWhatTheKernelSays) { EXPECT_EQ(Available(), 8000 * kKiB); }

TEST_F(HostTest, AJobsOwnGroupCountsInVersion1WithItsSharedMemory) {
  Write("proc/self/cgroup", "5:cpu:/other\n4:hugetlb,memory:/slurm/job7\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  Write("sys/fs/cgroup/memory/slurm/job7/memory.limit_in_bytes", "5000\n");
  Write("sys/fs/cgroup/memory/slurm/job7/memory.stat",
        "rss 1\ntotal_cache 3000\ntotal_rss 1000\ntotal_shmem 500\n");
  EXPECT_EQ(Available(), 3500);
}

TEST_F(HostTest, TheTightestOfTheGroupsAroundItCountsInVersion2) {
  Write("proc/self/cgroup", "0::/pod/container\n");
  Write("sys/fs/cgroup/pod/container/memory.max", "max\n");
  Write("sys/fs/cgroup/pod/memory.max", "6000\n");
  Write("sys/fs/cgroup/pod/memory.stat", "anon 2000\nfile 3000\nshmem 100\nanon_thp 7\n");
  EXPECT_EQ(Available(), 3900);
}

TEST(LocalRanksTest, EachLauncherIsUnderstood) {
  for (const auto& [name, text] :
       {std::pair("LOCAL_WORLD_SIZE", "8"), std::pair("OMPI_COMM_WORLD_LOCAL_SIZE", "8"),
        std::pair("MPI_LOCALNRANKS", "8"), std::pair("SLURM_STEP_TASKS_PER_NODE", "4,8(x30)")}) {
    setenv(name, text, /*overwrite=*/1);
    EXPECT_EQ(LocalRanks(), 8) << name;
    unsetenv(name);
  }
  EXPECT_EQ(LocalRanks(), 1);
}

TEST(SwapDirTest, OneThatIsInMemoryIsPassedOver) {
  const char* const named = std::getenv("TMPDIR");
  const std::string before = named != nullptr ? named : "";
  setenv("TMPDIR", "/dev/shm", /*overwrite=*/1);
  EXPECT_NE(DefaultSwapDir(), "/dev/shm");
  setenv("TMPDIR", before.c_str(), /*overwrite=*/1);
}

TEST(HostHeapTest, DoesNotGrowAheadPastItsLimit) {
  constexpr int64_t kHomeBytes = 256 * kKiB;
  constexpr int64_t kLimitBytes = 101 * kHomeBytes;
  HostHeap heap(Backend::For(c10::Device(c10::kCPU)));
  heap.Configure(kLimitBytes, "");
  while (heap.Take(kHomeBytes) != nullptr) {
  }
  EXPECT_EQ(heap.usage().used_bytes, kLimitBytes);
  EXPECT_EQ(heap.usage().reserved_bytes, kLimitBytes);
}

TEST(HostHeapTest, HomesAreAlignedAndApartAndAllComesBack) {
  HostHeap heap(Backend::For(c10::Device(c10::kCPU)));
  heap.Configure(64 * kMiB, "");
  std::mt19937 random(0);
  std::map<char*, int64_t> homes;
  for (int round = 0; round < 3000; ++round) {
    if (homes.size() > 100) {
      const auto home = homes.extract(std::next(homes.begin(), static_cast<int>(random() % 100)));
      heap.Give(home.key(), home.mapped());
    }
    const auto bytes = static_cast<int64_t>(1 + random() % (100 * kKiB));
    char* const home = static_cast<char*>(heap.Take(bytes));
    ASSERT_NE(home, nullptr);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(home) % 512, 0);
    const auto next = homes.lower_bound(home);
    EXPECT_TRUE(next == homes.end() || home + bytes <= next->first);
    EXPECT_TRUE(next == homes.begin() || std::prev(next)->first + std::prev(next)->second <= home);
    homes[home] = bytes;
  }
  EXPECT_EQ(heap.Take(64 * kMiB), nullptr);
  for (const auto& [home, bytes] : homes) heap.Give(home, bytes);
  EXPECT_TRUE(heap.TakeIdleSlabs(/*at_once=*/false).empty());
  EXPECT_FALSE(heap.TakeIdleSlabs(/*at_once=*/false).empty());
  EXPECT_EQ(heap.usage().reserved_bytes, 0);
}

TEST(PinnedHeapTest, HomesKeepTheirBytesWhenTheGapsBetweenThemGoBack) {
  if (!at::hasCUDA()) GTEST_SKIP() << "ctest runs this on the mock GPU.";
  at::globalContext().lazyInitDevice(c10::kCUDA);
  HostHeap heap(Backend::For(c10::Device(c10::kCUDA, 0)));
  heap.Configure(kGiB, "");
  constexpr int64_t kSlabBytes = 256 * kMiB;
  heap.Give(heap.Take(kSlabBytes), kSlabBytes);

  std::mt19937 random(0);
  std::vector<std::span<char>> homes;
  const auto mark = [](std::span<char> home) { return static_cast<char>(1 + home.size() % 100); };
  const auto take = [&] {
    const size_t bytes = 1 + random() % (6 * kMiB);
    homes.emplace_back(static_cast<char*>(heap.Take(static_cast<int64_t>(bytes))), bytes);
    std::ranges::fill(homes.back(), mark(homes.back()));
  };
  for (int count = 0; count < 64; ++count) take();

  for (int round = 0; round < 3; ++round) {
    std::ranges::shuffle(homes, random);
    for (const size_t kept = homes.size() / 2; homes.size() > kept; homes.pop_back()) {
      heap.Give(homes.back().data(), std::ssize(homes.back()));
    }
    std::vector<HostHeap::Home> quiet(homes.size());
    std::ranges::transform(homes, quiet.begin(), [](std::span<char> home) {
      return HostHeap::Home{home.data(), std::ssize(home)};
    });
    heap.TakeIdleSlabs(/*at_once=*/true);
    const int64_t reserved_bytes = heap.usage().reserved_bytes;
    heap.ReleaseGaps({});
    EXPECT_EQ(heap.usage().reserved_bytes, reserved_bytes) << "Its homes may be in use.";
    heap.ReleaseGaps(quiet);
    EXPECT_LT(heap.usage().reserved_bytes, reserved_bytes);
    EXPECT_GE(heap.usage().reserved_bytes, heap.usage().used_bytes);
    take();
    for (const std::span<char> home : homes) {
      EXPECT_EQ(std::ranges::count(home, mark(home)), std::ssize(home));
    }
  }
}

}  // namespace
}  // namespace lowtide::core
