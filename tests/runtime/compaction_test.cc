#include "runtime/memory/compaction.h"

#include <gtest/gtest.h>

#include <string_view>
#include <vector>

namespace lowtide::core {
namespace {

// A character for each byte: '.' is free, '#' fixed and ' ' not mapped. A small letter is a block
// that can move, and a capital one that is being copied. Returns the part that is to be cleared.
std::string_view Clearing(std::string_view memory, int64_t bytes) {
  using State = Extent::State;
  std::vector<Extent> extents;
  for (size_t begin = 0, end = 0; begin < memory.size(); begin = end) {
    const char kind = memory[begin];
    end = std::min(memory.find_first_not_of(kind, begin), memory.size());
    const State state = kind == '.'   ? State::kFree
                        : kind == '#' ? State::kFixed
                        : kind >= 'a' ? State::kMovable
                                      : State::kCopying;
    if (kind != ' ') extents.push_back({&memory[begin], static_cast<int64_t>(end - begin), state});
  }
  const std::span<const Extent> chosen = ChooseClearing(extents, bytes);
  return chosen.empty() ? "" : std::string_view(chosen.front().begin, chosen.back().end());
}

TEST(CompactionTest, TheLeastIsMoved) { EXPECT_EQ(Clearing("..aaa..b..#...", 5), "..b.."); }

TEST(CompactionTest, NothingFixedOrUnmappedIsInIt) {
  EXPECT_EQ(Clearing("...#... ...", 4), "");
  EXPECT_EQ(Clearing("..#.. .aa.#..", 4), ".aa.");
}

TEST(CompactionTest, WaitingForACopyComesAfterMovingMore) {
  EXPECT_EQ(Clearing("..A..#.bbb.#...", 5), ".bbb.");
}

TEST(CompactionTest, BlocksThatFitElsewhereComeBeforeOneThatMustLeave) {
  EXPECT_EQ(Clearing(".aaa.#.bbccd#..#..#.", 5), ".bbcc");
  EXPECT_EQ(Clearing(".aaa.#.", 5), ".aaa.");
}

}  // namespace
}  // namespace lowtide::core
