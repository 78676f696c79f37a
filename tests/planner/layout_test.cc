#include "planner/layout.h"

#include <random>

#include "gtest/gtest.h"
#include "planner/editor.h"
#include "planner/schedule.h"
#include "planner/simulator.h"
#include "planner/validator.h"
#include "tests/planner/support.h"
#include "tests/planner/synthetic.h"

namespace lowtide::core {
namespace {

constexpr Means kAllMeans{.host_limit_bytes = int64_t{1} << 50};

// Leaves the layout valid.
void MoveAtRandom(Editor& editor, std::mt19937& random) {
  Layout& layout = editor.layout();
  const ValueId value = editor.evictable()[random() % editor.evictable().size()];
  const auto gaps = layout.Gaps(value);
  if (gaps.empty()) return;
  const Slot slot = gaps[random() % gaps.size()].begin;
  const size_t checkpoint = layout.Checkpoint();
  if (random() % 4 == 0 && editor.Allows(value, Tactic::kRecompute)) {
    editor.Put(value, slot,
               Eviction{.alone = random() % 2 == 0, .lead = static_cast<int>(random() % 4)});
    layout.Settle();
  } else {
    editor.Commit({value, slot, kTactics[random() % kTactics.size()]},
                  1 + static_cast<int>(random() % 3));
  }
  if (!editor.valid()) layout.RollBack(checkpoint);
}

void CheckRandomLayouts(const std::string& device) {
  for (uint32_t seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    const Profile profile = RandomStep(seed, 14, device);
    const Step step = Digest(profile);
    Editor editor(step, kAllMeans);
    const Layout& layout = editor.layout();
    std::mt19937 random(seed);
    for (int move = 0; move < 60; ++move) {
      MoveAtRandom(editor, random);
      const std::vector<Action> actions = Schedule(layout, 0);
      const absl::StatusOr<Cost> cost = Simulate(step, actions);
      ASSERT_EQ(cost.status(), absl::OkStatus());
      ASSERT_EQ(Validate(profile, PlanOf(profile, actions, *cost)), absl::OkStatus());
      ASSERT_LE(cost->host_bytes, layout.host_bytes());
      ASSERT_LE(cost->peak_bytes, layout.device().peak());
      if (step.asynchronous) continue;
      ASSERT_EQ(cost->peak_bytes, layout.device().peak());
      ASSERT_NEAR(cost->step_seconds, step.seconds + layout.seconds(), 1e-9);
    }
  }
}

TEST(Layout, AgreesWithTheSimulatorAndTheValidatorOnACpu) { CheckRandomLayouts("cpu"); }

TEST(Layout, BoundsTheScheduledMemoryOnAGpu) { CheckRandomLayouts("cuda"); }

TEST(Layout, RollsBackToTheSameMemoryAndTime) {
  const Step step = Digest(RandomStep(1, 30, "cuda"));
  Editor editor(step, kAllMeans);
  Layout& layout = editor.layout();
  std::mt19937 random(step.ops.size());
  for (int move = 0; move < 50; ++move) MoveAtRandom(editor, random);
  const size_t checkpoint = layout.Checkpoint();
  const std::vector<int64_t> levels = layout.device().Levels();
  const double seconds = layout.seconds();
  for (int move = 0; move < 50; ++move) MoveAtRandom(editor, random);
  ASSERT_NE(layout.device().Levels(), levels);
  layout.RollBack(checkpoint);
  EXPECT_EQ(layout.device().Levels(), levels);
  EXPECT_NEAR(layout.seconds(), seconds, 1e-12);
}

TEST(Skyline, MatchesAPlainArray) {
  std::vector<int64_t> levels(37, 50);
  Skyline skyline(levels);
  std::mt19937 random(levels.size());
  const auto any_range = [&] {
    return Range{static_cast<Slot>(random() % 38), static_cast<Slot>(random() % 38)};
  };
  for (int round = 0; round < 500; ++round) {
    const Range changed = any_range();
    const int64_t bytes = static_cast<int64_t>(random() % 21) - 10;
    skyline.Add(changed, bytes);
    for (Slot slot = changed.begin; slot < changed.end; ++slot) levels[slot] += bytes;
    ASSERT_EQ(skyline.Levels(), levels);
    const Range asked = any_range();
    Excess expected;
    for (Slot slot = asked.begin; slot < asked.end; ++slot) {
      if (levels[slot] <= 55) continue;
      ++expected.slots;
      expected.byte_slots += static_cast<double>(levels[slot] - 55);
    }
    ASSERT_EQ(skyline.Above(55, asked).slots, expected.slots);
    ASSERT_EQ(skyline.Above(55, asked).byte_slots, expected.byte_slots);
  }
}

}  // namespace
}  // namespace lowtide::core
