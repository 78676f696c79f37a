#include "profiler/op_cache.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

namespace lowtide::core {
namespace {

class OpCacheTest : public testing::Test {
 protected:
  // LibTorch exports a remove_all of its own, which crashes.
  void TearDown() override {
    for (const std::string& path : {path_, folder_ + "/new", folder_}) std::remove(path.c_str());
  }

  static OpKey Key(int number) {
    return {"aten::mm", std::to_string(number), "threads=1", "cpu", "2.11.0"};
  }
  // The time on record, or else `seconds`.
  static double Ask(OpCache& cache, const OpKey& key, double seconds) {
    return cache.Seconds(key, [seconds] { return seconds; });
  }

  const std::string folder_ = testing::TempDir() + "op-cache-" + std::to_string(getpid());
  const std::string path_ = folder_ + "/new/ops.jsonl";
};

TEST_F(OpCacheTest, ALaterRunFindsTheTimesAndCountsEachOpOnce) {
  OpCache first(path_);
  EXPECT_EQ(Ask(first, Key(1), 0.1), 0.1);
  EXPECT_EQ(Ask(first, Key(1), 9), 0.1);
  EXPECT_EQ(first.stats().hit_rate(), 0);

  OpCache second(path_);
  EXPECT_EQ(Ask(second, Key(1), 9), 0.1);
  EXPECT_EQ(Ask(second, Key(1), 9), 0.1);
  EXPECT_EQ(Ask(second, Key(2), 9), 9);
  EXPECT_EQ(second.stats().hit_rate(), 0.5);
  EXPECT_TRUE(second.status().ok());
}

TEST_F(OpCacheTest, EveryPartOfTheKeyCounts) {
  OpCache first(path_);
  Ask(first, Key(1), 1);
  OpCache second(path_);
  for (const auto field :
       {&OpKey::op, &OpKey::arguments, &OpKey::settings, &OpKey::device, &OpKey::torch_version}) {
    OpKey key = Key(1);
    key.*field += "\n\"";
    EXPECT_EQ(Ask(second, key, 2), 2);
  }
}

TEST_F(OpCacheTest, ReadsVersionOneAndPassesOverOtherLines) {
  std::filesystem::create_directories(folder_ + "/new");
  const std::string rest =
      R"("op":"aten::mm","settings":"threads=1","device":"cpu","torch_version":"2.11.0"})";
  std::ofstream(path_) << R"({"format_version":1,"seconds":0.25,"new":[],"arguments":"1",)" << rest
                       << "\r\n"
                       << R"({"format_version":2,"seconds":0.25,"arguments":"2",)" << rest << "\n"
                       << R"({"format_version":1,"seconds":-1,"arguments":"3",)" << rest << "\n"
                       << std::string(100'000, '[') << "\n\xff\n7\n";
  OpCache cache(path_);
  EXPECT_EQ(Ask(cache, Key(1), 9), 0.25);
  EXPECT_EQ(Ask(cache, Key(2), 9), 9);
  EXPECT_EQ(Ask(cache, Key(3), 9), 9);
}

TEST_F(OpCacheTest, AWriteCutAtAnyByteLosesOnlyItself) {
  OpCache first(path_);
  Ask(first, Key(1), 1);
  const uintmax_t intact = std::filesystem::file_size(path_);
  Ask(first, Key(2), 22.5);
  for (uintmax_t size = std::filesystem::file_size(path_); size-- > intact;) {
    std::filesystem::resize_file(path_, size);
    OpCache writer(path_);
    Ask(writer, Key(3), 3);
    OpCache reader(path_);
    ASSERT_EQ(Ask(reader, Key(1), 9), 1);
    ASSERT_EQ(Ask(reader, Key(2), 9), 9);
    ASSERT_EQ(Ask(reader, Key(3), 9), 3);
  }
}

TEST_F(OpCacheTest, WritersThatRunAtOnceAndAreKilledLoseNothing) {
  constexpr int kWriters = 4;
  constexpr int kEach = 300;
  std::vector<pid_t> writers;
  for (int writer = 0; writer < kWriters; ++writer) {
    writers.push_back(fork());
    ASSERT_GE(writers.back(), 0);
    if (writers.back() != 0) continue;
    OpCache cache(path_);
    for (int i = writer * kEach; i < (writer + 1) * kEach; ++i) Ask(cache, Key(i), i);
    _exit(raise(SIGKILL));
  }
  for (const pid_t writer : writers) {
    int status = 0;
    ASSERT_EQ(waitpid(writer, &status, 0), writer);
    EXPECT_TRUE(WIFSIGNALED(status));
  }
  OpCache cache(path_);
  for (int i = 0; i < kWriters * kEach; ++i) ASSERT_EQ(Ask(cache, Key(i), -1), i);
}

TEST_F(OpCacheTest, WorksInMemoryWhereItCannotWrite) {
  std::ofstream(folder_) << "a file, not a folder";
  OpCache cache(path_);
  EXPECT_EQ(Ask(cache, Key(1), 1), 1);
  EXPECT_EQ(Ask(cache, Key(1), 9), 1);
  EXPECT_NE(cache.status().message().find("LOWTIDE_CACHE_DIR"), std::string::npos);
}

}  // namespace
}  // namespace lowtide::core
