#include "report/terminal.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <pty.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>

#include "planner/planner.h"
#include "report/diff.h"
#include "report/progress.h"
#include "report/text.h"
#include "tests/report/example.h"

namespace lowtide::core {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

TEST(Text, OnlyPrintableCharactersPass) {
  EXPECT_EQ(Printable("a\x1b[2J\n"), "a\\x1b[2J\\x0a");
  EXPECT_EQ(Printable("größe 层 🌊"), "größe 层 🌊");
  EXPECT_EQ(Printable("\xc2\x9b \xff \xe5\xb1"), "\\xc2\\x9b \\xff \\xe5\\xb1");
}

TEST(Text, TablesAlignCharactersAndLeaveOutBlankColumns) {
  Table table({Left("name"), Right("unused"), Right("n")});
  table.Add({"größe", "", "1"});
  table.Add({"a", "", "100"});
  EXPECT_EQ(table.Text(), "  name     n\n  größe    1\n  a      100\n");
}

TEST(Text, ALongCellKeepsItsEnds) {
  Table table({Left("")});
  table.Add({"start" + std::string(1000, '-') + "end"});
  EXPECT_THAT(table.Text(), ContainsRegex("^  start-{21}\\.\\.\\.-{23}end\n$"));
}

TEST(ProfileText, ShowsModulesThePeakAndTheOverBudgetInterval) {
  EXPECT_THAT(
      ProfileText(ExampleProfile(), 34 * kMiB),
      AllOf(HasSubstr("example on Test GPU: 12.0 ms a step, 48.0 MiB at the peak, 8 ops"),
            ContainsRegex("\\[0-3\\] +4.00 ms +8.00 ms +100.0% +4.00 MiB +40.0 MiB +45.0 MiB"),
            ContainsRegex("activation +40.0 MiB +83.3%"), HasSubstr("A plan can evict 30.0 MiB"),
            HasSubstr("Over 34.0 MiB from op 3 to op 5")));
}

TEST(ProfileText, NamesCannotControlTheTerminal) {
  Profile profile = ExampleProfile();
  profile.model.name = profile.device.name = "\x1b[2J";
  for (Op& op : profile.graph.ops) {
    op.name = op.module = "\x1b[2J";
    op.arguments = {{ParseDtype(op.name), {}}};
  }
  EXPECT_THAT(ProfileText(profile, 1) + DiffText(ExampleProfile(), profile),
              Not(HasSubstr("\x1b")));
}

TEST(ProfileText, AnEmptyProfileSaysNothingOfMemory) {
  EXPECT_THAT(ProfileText(Profile(), 1), AllOf(HasSubstr("0 ops"), Not(HasSubstr("peak"))));
}

TEST(PlanText, ShowsEachChoicesMsps) {
  const Profile profile = ExampleProfile(8);
  auto plan = MakePlan(profile, {.budget_bytes = 70 * kMiB, .strategy = Strategy::kRecompute});
  ASSERT_TRUE(plan.ok()) << plan.status();
  for (PlannedValue& value : plan->values) value.cost_seconds = 0.01;
  EXPECT_THAT(PlanText(profile, *plan),
              ContainsRegex("net\\.\\[0-7\\] +aten::mm +recompute .* 1000 MiB/s"));
}

// What a bar writes to `writer`, as read from `reader`. Closes both.
std::string Drawn(int reader, int writer) {
  std::FILE* stream = fdopen(writer, "w");
  {
    ProgressBar bar("Working", stream);
    for (int i = 0; i < 3; ++i) bar.Update(1, 2);
  }
  EXPECT_EQ(std::fclose(stream), 0);
  std::string text;
  std::array<char, 256> chunk{};
  for (ssize_t count = 0; (count = read(reader, chunk.data(), chunk.size())) > 0;) {
    text.append(chunk.data(), static_cast<size_t>(count));
  }
  close(reader);
  return text;
}

TEST(ProgressBar, IsQuietInAPipe) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  EXPECT_EQ(Drawn(ends[0], ends[1]), "");
}

TEST(ProgressBar, DrawsOnceOnATerminalAndThenClears) {
  setenv("TERM", "xterm", 1);
  int reader = 0;
  int writer = 0;
  ASSERT_EQ(openpty(&reader, &writer, nullptr, nullptr, nullptr), 0);
  EXPECT_EQ(Drawn(reader, writer), "\rWorking  50% [###############...............]\x1b[K\r\x1b[K");
}

}  // namespace
}  // namespace lowtide::core
