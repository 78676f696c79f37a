// Plans that move weights, gradients and optimizer state. MakePlan has each of them validated.

#include "planner/paging.h"

#include <algorithm>
#include <random>

#include "base/units.h"
#include "graph/check.h"
#include "gtest/gtest.h"
#include "planner/planner.h"
#include "tests/planner/synthetic.h"

namespace lowtide::core {
namespace {

Profile RandomTraining(uint32_t seed) {
  return RandomStep(seed, 30 + static_cast<int>(seed % 40), seed % 3 == 0 ? "cpu" : "cuda",
                    /*updates=*/true);
}

int64_t LastingBytes(const Profile& profile) { return profile.graph.ops.front().start_bytes; }

// The search passes over a trial that cannot be simulated, so such a fault would only cost speed.
TEST(Paging, WhateverItsOptionsTheSolverMeetsABudgetAboveTheFloor) {
  for (uint32_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    const Profile profile = RandomTraining(seed);
    ASSERT_EQ(CheckProfile(profile), absl::OkStatus());
    const Step step = Digest(profile);
    const PagingProblem problem(step, {}, TraceDemands(step, {}).value(), Paging::kFreely);
    const int64_t floor_bytes = Simulate(step, problem.Solve({})).value().peak_bytes;
    EXPECT_LT(floor_bytes, LastingBytes(profile) / 3);

    std::mt19937 random(seed);
    std::uniform_real_distribution<double> share;
    const auto part = [&](int64_t bytes) {
      return static_cast<int64_t>(share(random) * static_cast<double>(bytes));
    };
    const int64_t budget_bytes = floor_bytes + part(step.peak_bytes - floor_bytes);
    const auto cost = Simulate(step, problem.Solve({.budget_bytes = budget_bytes,
                                                    .reserve_bytes = part(budget_bytes / 2),
                                                    .out_share = share(random),
                                                    .out_price = 3 * share(random)}));
    ASSERT_EQ(cost.status(), absl::OkStatus());
    EXPECT_LE(cost->peak_bytes, budget_bytes);
  }
}

TEST(Paging, PlansFitBelowTheWeightsAndTheirState) {
  for (uint32_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    const Profile profile = RandomTraining(seed);
    const int64_t budget_bytes = LastingBytes(profile) * (3 + seed % 7) / 10;
    const auto plan = MakePlan(profile, {.budget_bytes = budget_bytes, .effort = 0.2});
    ASSERT_EQ(plan.status(), absl::OkStatus());
    EXPECT_EQ(plan->pages, true);
    EXPECT_LE(plan->peak_bytes, budget_bytes);
  }
}

TEST(Paging, ABudgetThatIsSuggestedCanBeMet) {
  for (uint32_t seed = 0; seed < 10; ++seed) {
    const Profile profile = RandomTraining(seed);
    const Plan lowest = MakePlan(profile, {.budget_bytes = 1, .settle = true}).value();
    EXPECT_EQ(MakePlan(profile, {.budget_bytes = lowest.peak_bytes}).status(), absl::OkStatus());
  }
}

TEST(Paging, NothingThatTheProgramHasMovesWhileEvictingIsCheap) {
  const Profile profile = Transformer(8, /*language_model=*/false, "cuda", /*updates=*/true);
  const Plan plan = MakePlan(profile, {.budget_bytes = PeakBytes(profile) * 3 / 4}).value();
  EXPECT_EQ(plan.pages, false);
  EXPECT_FALSE(plan.actions.empty());
}

TEST(Paging, AHostThatIsTooSmallIsAnError) {
  const Profile profile = RandomTraining(1);
  const int64_t bytes = LastingBytes(profile) / 3;
  EXPECT_EQ(MakePlan(profile, {.budget_bytes = bytes, .host_limit_bytes = bytes}).status().code(),
            absl::StatusCode::kResourceExhausted);
}

}  // namespace
}  // namespace lowtide::core
