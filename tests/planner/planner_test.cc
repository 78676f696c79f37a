#include "planner/planner.h"

#include <algorithm>
#include <map>
#include <random>

#include "base/units.h"
#include "gmock/gmock.h"
#include "graph/check.h"
#include "gtest/gtest.h"
#include "planner/search.h"
#include "planner/simulator.h"
#include "report/shortfall.h"
#include "tests/planner/synthetic.h"

namespace lowtide::core {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr std::array kStrategies = {Strategy::kBest, Strategy::kMsps, Strategy::kRecompute,
                                    Strategy::kSwap};

int64_t Count(const Plan& plan, Verb verb) {
  return std::ranges::count(plan.actions, verb, &Action::verb);
}

PlanOptions Share(const Profile& profile, int percent, Strategy strategy = Strategy::kBest) {
  return {.budget_bytes = PeakBytes(profile) * percent / 100, .strategy = strategy};
}

// Each op saves its input, of a mebibyte.
Profile Chain(int length) {
  StepBuilder net("cpu");
  ValueId x = net.Input(0);
  for (int i = 0; i < length; ++i) {
    x = net.Add({.name = "op",
                 .seconds = 1e-3,
                 .inputs = {x},
                 .output_bytes = {kMiB},
                 .saved_inputs = {x}});
  }
  return net.Finish();
}

TEST(Planner, LeavesAStepThatFitsAlone) {
  const Profile profile = Transformer(2, /*language_model=*/false);
  const Plan plan = MakePlan(profile, Share(profile, 100)).value();
  EXPECT_TRUE(plan.actions.empty());
  EXPECT_EQ(plan.peak_bytes, PeakBytes(profile));
  EXPECT_DOUBLE_EQ(plan.step_seconds, StepSeconds(profile));
  EXPECT_EQ(plan.ops.size(), profile.graph.ops.size());
}

TEST(Planner, EveryStrategyHalvesThePeakAndBestIsFastest) {
  for (const Profile& profile : {Transformer(8, false), Transformer(8, false, "cpu"), ResNet(2)}) {
    std::map<Strategy, Plan> plans;
    for (const Strategy strategy : kStrategies) {
      const Plan& plan = plans[strategy] = MakePlan(profile, Share(profile, 50, strategy)).value();
      EXPECT_LE(plan.peak_bytes, PeakBytes(profile) / 2);
      EXPECT_EQ(plan.step_seconds, Simulate(profile, plan.actions)->step_seconds);
      EXPECT_LE(plans[Strategy::kBest].step_seconds, plan.step_seconds);
      EXPECT_LE(plan.lower_bound_seconds, plan.step_seconds);
    }
    EXPECT_EQ(Count(plans[Strategy::kRecompute], Verb::kOffload), 0);
    EXPECT_EQ(Count(plans[Strategy::kSwap], Verb::kRecompute), 0);
  }
}

TEST(Planner, ComesCloseToItsBoundOnRepeatedBlocks) {
  for (const Profile& profile : {Transformer(24, false), Transformer(24, true), ResNet(4)}) {
    const Plan plan = MakePlan(profile, Share(profile, 50)).value();
    EXPECT_LE(plan.step_seconds, 1.015 * plan.lower_bound_seconds);
    EXPECT_LE(plan.peak_bytes, plan.budget_bytes - plan.budget_bytes / 400 - kGpuJitterBytes);
  }
}

TEST(Planner, NeverLosesToRecomputeOnASlowLink) {
  Profile profile = Transformer(6, /*language_model=*/false);
  profile.device.link = {12.0 * kGiB, 12.0 * kGiB, 1e-5};
  for (const int percent : {90, 60, 40}) {
    EXPECT_LE(MakePlan(profile, Share(profile, percent))->step_seconds,
              MakePlan(profile, Share(profile, percent, Strategy::kRecompute))->step_seconds);
  }
}

TEST(Planner, DoesNotBetOnIdleTimeThatNoTimedStepConfirms) {
  const Profile real = Transformer(8, /*language_model=*/false);
  Profile inflated = real;
  for (Op& op : inflated.graph.ops) op.host_seconds *= 40;
  const Plan plan = MakePlan(inflated, Share(real, 50)).value();
  EXPECT_LE(Simulate(real, plan.actions)->step_seconds,
            1.02 * MakePlan(real, Share(real, 50))->step_seconds);
}

TEST(Planner, ReachesTheFloorOfALongChain) {
  EXPECT_EQ(MakePlan(Chain(1500), {.effort = 0.1, .settle = true})->peak_bytes, 3 * kMiB);
}

TEST(Planner, StaysUnderTheHostLimit) {
  const Profile profile = Transformer(8, /*language_model=*/false);
  PlanOptions options = Share(profile, 50);
  ASSERT_GT(MakePlan(profile, options)->host_bytes, 200 * kMiB);
  options.host_limit_bytes = 200 * kMiB;
  EXPECT_LE(MakePlan(profile, options)->host_bytes, 200 * kMiB);
  options.strategy = Strategy::kSwap;
  EXPECT_THAT(
      PlanOrExplain(profile, options).status().message(),
      AllOf(HasSubstr("use the strategy best"), HasSubstr("raise the host limit from 200 MiB")));
}

TEST(Planner, GivesTheSamePlanEveryTime) {
  const Profile profile = ResNet(2);
  EXPECT_EQ(MakePlan(profile, Share(profile, 45))->actions,
            MakePlan(profile, Share(profile, 45))->actions);
}

// With each of 36 values recomputed at most once, 8 of them and two gradients are there at a time.
TEST(Planner, RecomputesMoreThanOnceForTheLowestBudgets) {
  const absl::StatusOr<Plan> plan =
      MakePlan(Chain(36), {.budget_bytes = 6 * kMiB, .strategy = Strategy::kRecompute});
  ASSERT_EQ(plan.status(), absl::OkStatus());
  EXPECT_GT(Count(*plan, Verb::kRecompute), 36);
}

TEST(Planner, SharesTheAddedTimeAmongTheValues) {
  const Profile profile = Transformer(4, /*language_model=*/false, "cpu");
  const Plan plan = MakePlan(profile, Share(profile, 60)).value();
  double seconds = 0;
  for (const PlannedValue& value : plan.values) seconds += value.cost_seconds;
  const double added = plan.step_seconds - plan.unplanned_step_seconds;
  EXPECT_NEAR(seconds, added, 0.1 * added);
}

TEST(Planner, NamesALowestPeakThatThenWorksAsABudget) {
  const Profile profile = Transformer(3, /*language_model=*/true);
  for (const Strategy strategy : kStrategies) {
    const absl::Status status = PlanOrExplain(profile, Share(profile, 1, strategy)).status();
    ASSERT_TRUE(absl::IsResourceExhausted(status)) << status;
    const std::string text(status.message());
    EXPECT_THAT(text, AllOf(HasSubstr("is weights"), HasSubstr("smaller batch")));
    const size_t from = text.find("peak, ") + 6;
    const int64_t lowest = ParseBytes(text.substr(from, text.find(". At") - from)).value();
    EXPECT_EQ(MakePlan(profile, {.budget_bytes = lowest, .strategy = strategy}).status(),
              absl::OkStatus());
    EXPECT_LE(MakePlan(profile, {.strategy = strategy, .settle = true})->peak_bytes, lowest);
  }
}

TEST(Planner, SaysHowFarShortABudgetIsThatReadsLikeTheLowestPeak) {
  const Profile profile = Transformer(3, /*language_model=*/true);
  const int64_t lowest = MakePlan(profile, {.budget_bytes = 1, .settle = true})->peak_bytes;
  EXPECT_THAT(
      std::string(PlanOrExplain(profile, {.budget_bytes = lowest - 512}).status().message()),
      HasSubstr("is 512 B below the lowest reachable peak"));
}

TEST(Planner, AtTheFloorKeepsItsMarginWhereThereIsRoomForIt) {
  for (const Profile& profile : {Transformer(8, false), ResNet(2)}) {
    const Step step = Digest(profile);
    const auto floors = FloorAtEachOp(step, {.host_limit_bytes = profile.device.host_limit_bytes});
    const int64_t budget_bytes = MakePlan(profile, {.budget_bytes = 1, .settle = true})->peak_bytes;
    Timeline timeline;
    const Plan plan = MakePlan(profile, {.budget_bytes = budget_bytes}).value();
    ASSERT_TRUE(Simulate(profile, plan.actions, &timeline).ok());
    const int64_t roomy_bytes = budget_bytes - MarginBytes(step, budget_bytes);
    for (OpId op(0); op < floors.end_id(); ++op.index) {
      ASSERT_LE(timeline.peak_bytes[op.index], std::max(roomy_bytes, floors[op])) << op.index;
    }
  }
}

TEST(Planner, RefusesWhatCannotBePlannedFor) {
  Profile profile = Chain(3);
  EXPECT_THAT(MakePlan(profile, {.effort = 0}).status().message(), HasSubstr("effort"));
  EXPECT_THAT(MakePlan(profile, {.budget_bytes = -1}).status().message(), HasSubstr("negative"));
  EXPECT_THAT(MakePlan({}, {}).status().message(), HasSubstr("no ops"));
  profile.graph.ops[1].inputs = {ValueId(1000)};
  EXPECT_THAT(MakePlan(profile, {}).status().message(), HasSubstr("ops[1].inputs"));
  profile.mode = ProfileMode::kTime;
  EXPECT_THAT(MakePlan(profile, {}).status().message(), HasSubstr("memory mode"));
}

// Lifetimes that pass the file's checks need not be ones that autograd would make.
TEST(Planner, PlansForAnyProfileThatLoads) {
  int planned = 0;
  for (uint32_t seed = 0; seed < 600; ++seed) {
    Profile profile = RandomStep(seed, 8, seed % 2 == 0 ? "cpu" : "cuda");
    std::mt19937 random(seed);
    const auto any_op = [&] {
      return OpId(static_cast<int64_t>(random() % (profile.graph.ops.size() + 2)) - 1);
    };
    for (int change = 0; change < 12; ++change) {
      Value& value = profile.graph.values[random() % (profile.graph.values.size() / 2)];
      const Value before = value;
      const uint32_t kind = random() % 7;
      if (kind == 0) value.released = any_op();
      if (kind == 1) value.freed = any_op();
      if (kind == 2) value.unpacked.push_back({any_op(), any_op()});
      if (kind == 3) value.saved = !value.saved;
      if (kind == 4) value.recomputable = true;
      if (kind == 5) value.overwrites = ValueId(any_op().index);
      if (kind == 6) value.unpacked.clear();
      if (!CheckProfile(profile).ok()) value = before;
    }
    const absl::StatusOr<Plan> plan = MakePlan(profile, {.budget_bytes = PeakBytes(profile) * 3 / 4,
                                                         .strategy = kStrategies[seed / 2 % 4],
                                                         .effort = 0.02,
                                                         .settle = true});
    ASSERT_EQ(plan.status(), absl::OkStatus()) << seed;
    EXPECT_LE(plan->lower_bound_seconds, plan->step_seconds * (1 + 1e-9)) << seed;
    planned += plan->actions.empty() ? 0 : 1;
  }
  EXPECT_GT(planned, 300);
}

TEST(BudgetCurve, FallsFromTheLowestPeakToTheUnplannedStep) {
  const Profile profile = ResNet(1);
  for (const Strategy strategy : kStrategies) {
    const std::vector<CurvePoint> curve = BudgetCurve(profile, {.strategy = strategy}, 8).value();
    ASSERT_GE(curve.size(), 4);
    EXPECT_LE(curve.size(), 8);
    EXPECT_LE(curve.front().peak_bytes,
              MakePlan(profile, {.strategy = strategy, .settle = true})->peak_bytes * 1.02);
    EXPECT_EQ(curve.back().peak_bytes, PeakBytes(profile));
    EXPECT_DOUBLE_EQ(curve.back().step_seconds, StepSeconds(profile));
    for (size_t i = 1; i < curve.size(); ++i) {
      EXPECT_GT(curve[i].peak_bytes, curve[i - 1].peak_bytes);
      EXPECT_LE(curve[i].step_seconds, curve[i - 1].step_seconds);
    }
  }
}

}  // namespace
}  // namespace lowtide::core
