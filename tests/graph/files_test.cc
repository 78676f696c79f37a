#include "graph/files.h"

#include <filesystem>

#include "gmock/gmock.h"
#include "tests/graph/scratch.h"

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
  const absl::Status status = ReplaceFile(Path("a"), [](const std::string& temporary) {
    EXPECT_TRUE(WriteFile(temporary, "half").ok());
    return absl::UnavailableError("full");
  });
  EXPECT_EQ(status.message(), "full");
  EXPECT_EQ(ReadFile(Path("a"), 10).value(), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(Path("")), {}), 1);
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
