#include "runtime/plan_cursor.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string_view>

namespace lowtide::core {
namespace {

using ::testing::ElementsAre;

// Each letter is an op. Gives the planned op that each of `step` is matched to, or -1.
std::vector<int> Matches(std::string_view planned, std::string_view step) {
  auto plan = std::make_shared<Plan>();
  for (const char op : planned) plan->ops.push_back({.signature = static_cast<uint64_t>(op)});
  PlanCursor cursor(plan);
  std::vector<int> matches;
  for (const uint8_t op : step) matches.push_back(cursor.Match({.hash = op}).index);
  return matches;
}

TEST(PlanCursorTest, RepeatedLayersMatchInOrder) {
  EXPECT_THAT(Matches("abcabc", "abcabc"), ElementsAre(0, 1, 2, 3, 4, 5));
}

TEST(PlanCursorTest, ExtraOpsMatchNothing) {
  EXPECT_THAT(Matches("abcd", "abXYcdZ"), ElementsAre(0, 1, -1, -1, 2, 3, -1));
}

TEST(PlanCursorTest, TakesUpThePlanAgainAfterADroppedLayer) {
  EXPECT_THAT(Matches("abcabcwxyz", "abcwxyz"), ElementsAre(0, 1, 2, 6, 7, 8, 9));
}

TEST(PlanCursorTest, TakesUpThePlanAgainAfterAnotherBranch) {
  EXPECT_THAT(Matches("abPQwxyz", "abRwxyz"), ElementsAre(0, 1, -1, -1, -1, 6, 7));
}

}  // namespace
}  // namespace lowtide::core
