#include "base/files.h"

#include <csignal>
#include <filesystem>

#include "base/signals.h"
#include "gmock/gmock.h"
#include "tests/base/scratch.h"

namespace lowtide::core {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;
using Files = ScratchTest;

TEST_F(Files, ReadsUpToTheLimit) {
  ASSERT_TRUE(WriteFile(Path("a"), "12345").ok());
  EXPECT_EQ(ReadFile(Path("a"), 5).value(), "12345");
  EXPECT_THAT(ReadFile(Path("a"), 4).status().message(), HasSubstr("limit of 4 B"));
  EXPECT_THAT(ReadFile(Path(""), 4).status().message(), HasSubstr("folder"));
  EXPECT_TRUE(absl::IsNotFound(ReadFile(Path("b"), 4).status()));
}

TEST_F(Files, AFailedWriteLeavesTheOldFileAndNothingElse) {
  ASSERT_TRUE(WriteFile(Path("a"), "old").ok());
  const absl::Status status = ReplaceFile(Path("a"), [](const Sink& sink) {
    sink("half");
    return absl::UnavailableError("full");
  });
  EXPECT_EQ(status.message(), "full");
  EXPECT_EQ(ReadFile(Path("a"), 10).value(), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(Path("")), {}), 1);
}

TEST_F(Files, AFullDeviceIsAnErrorThatTheWriterDoesNotSee) {
  bool finished = false;
  const absl::Status status = ReplaceFile("/dev/full", [&](const Sink& sink) {
    sink("one");
    sink("two");
    finished = true;
    return absl::OkStatus();
  });
  EXPECT_TRUE(finished);
  EXPECT_TRUE(absl::IsUnavailable(status));
  EXPECT_THAT(status.message(), HasSubstr("No space left"));
}

TEST_F(Files, ASignalDuringAWriteLeavesOneWholeFile) {
  const std::string path = Path("a");
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGKILL}) {
    ASSERT_TRUE(WriteFile(path, "old").ok());
    const auto write = [number](const Sink& sink) {
      sink("ne");
      std::raise(number);
      sink("w");
      return absl::OkStatus();
    };
    EXPECT_EXIT((std::signal(number, SIG_DFL), ReplaceFile(path, write).IgnoreError()),
                ::testing::KilledBySignal(number), "");
    EXPECT_EQ(ReadFile(path, 10).value(), number == SIGKILL ? "old" : "new");
    EXPECT_EQ(std::distance(fs::directory_iterator(Path("")), {}), 1);
  }
}

TEST(SignalHold, LeavesAloneWhatTheProgramIgnores) {
  const auto before = std::signal(SIGHUP, SIG_IGN);
  {
    const SignalHold hold;
    std::raise(SIGHUP);
    EXPECT_TRUE(SignalHold::Check().ok());
  }
  EXPECT_EQ(std::signal(SIGHUP, before), SIG_IGN);
}

TEST(SignalHold, DoesNotShieldAForkedChild) {
  const SignalHold hold;
  EXPECT_EXIT(std::raise(SIGTERM), ::testing::KilledBySignal(SIGTERM), "");
}

TEST_F(Files, ReplacingKeepsLinksAndPermissions) {
  ASSERT_TRUE(WriteFile(Path("a"), "old").ok());
  const fs::perms mine = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(Path("a"), mine);
  fs::create_symlink("a", Path("link"));
  ASSERT_TRUE(WriteFile(Path("link"), "new").ok());
  EXPECT_EQ(ReadFile(Path("a"), 10).value(), "new");
  EXPECT_EQ(fs::status(Path("a")).permissions(), mine);
}

TEST_F(Files, SaysBeforehandWhatCannotBeWritten) {
  EXPECT_TRUE(CheckWritable(Path("new")).ok());
  EXPECT_THAT(CheckWritable(Path("no/new")).message(), HasSubstr("there is no folder"));
  EXPECT_THAT(CheckWritable(Path("")).message(), HasSubstr("is a folder"));
  EXPECT_THAT(CheckWritable("").message(), HasSubstr("empty"));
}

}  // namespace
}  // namespace lowtide::core
