#include "planner/simulator.h"

#include "base/units.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "planner/step.h"
#include "planner/validator.h"
#include "tests/planner/support.h"
#include "tests/planner/synthetic.h"

namespace lowtide::core {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Actions = std::vector<Action>;

// x -> a -> b -> c -> d, a second for each op and two for its backward, which is op 7 - i. Only b
// is saved, by the op that makes it. A copy of it takes half a second.
constexpr ValueId kA(1);
constexpr ValueId kB(2);

Profile Chain(const std::string& device, bool b_in_place = false) {
  StepBuilder net(device);
  ValueId x = net.Input(1);
  x = net.Add({.name = "a", .seconds = 1, .inputs = {x}, .output_bytes = {100}});
  x = net.Add({.name = "b",
               .seconds = 1,
               .inputs = {x},
               .output_bytes = {100},
               .saved_outputs = {0},
               .in_place = b_in_place});
  x = net.Add({.name = "c", .seconds = 1, .inputs = {x}, .output_bytes = {10}});
  net.Add(
      {.name = "d", .seconds = 1, .inputs = {x}, .output_bytes = {10}, .workspace_bytes = 1000});
  Profile profile = net.Finish();
  profile.device.link = {200, 200, 0};
  return profile;
}

Action At(int op, Verb verb, ValueId value) { return {OpId(op), verb, value}; }

Actions SwapB(int drop, int prefetch) {
  return {At(3, Verb::kOffload, kB), At(drop, Verb::kDrop, kB), At(prefetch, Verb::kPrefetch, kB)};
}

Actions RecomputeB() {
  return {At(3, Verb::kDrop, kB), At(6, Verb::kRecompute, kA), At(6, Verb::kRecompute, kB),
          At(6, Verb::kRelease, kA)};
}

std::vector<int64_t> Peaks(const Profile& profile, const Actions& actions) {
  Timeline timeline;
  const absl::StatusOr<Cost> cost = Simulate(profile, actions, &timeline);
  EXPECT_EQ(Validate(profile, PlanOf(profile, actions, cost.value())), absl::OkStatus());
  return timeline.peak_bytes;
}

TEST(Simulator, EmptyPlanPredictsTheMeasuredStep) {
  for (const char* device : {"cpu", "cuda"}) {
    Profile profile = Chain(device);
    profile.steps = {{.forward_seconds = 5, .backward_seconds = 10}};
    const Cost cost = Simulate(profile, {}).value();
    EXPECT_NEAR(cost.step_seconds, 15, 1e-9);
    EXPECT_EQ(cost.peak_bytes, 1121);
    EXPECT_EQ(cost.peak_op, OpId(3));
  }
}

TEST(Simulator, ChargesTheHostForLaunchingARegionAgain) {
  Profile profile = Chain("cuda");
  for (Op& op : profile.graph.ops) op.host_seconds = 5;
  const auto added_seconds = [&] {
    return Simulate(profile, RecomputeB())->step_seconds - Simulate(profile, {})->step_seconds;
  };
  EXPECT_NEAR(added_seconds(), 0, 1e-2);
  profile.graph.ops[0].name = kRegionForward;
  EXPECT_NEAR(added_seconds(), 5, 1e-2);
}

TEST(Simulator, TakesTimeThatMeasuringAddedOffTheHost) {
  Profile profile = Chain("cuda");
  for (Op& op : profile.graph.ops) op.host_seconds = 5;
  profile.steps = {{.forward_seconds = 12.5}};
  EXPECT_NEAR(Simulate(profile, {})->step_seconds, 12.5, 1e-9);
  EXPECT_NEAR(Simulate(profile, RecomputeB())->step_seconds, 14.5, 1e-2);
}

TEST(Simulator, CpuPaysForEveryCopy) {
  const Cost cost = Simulate(Chain("cpu"), SwapB(3, 6)).value();
  EXPECT_NEAR(cost.step_seconds, 13, 1e-3);
  EXPECT_NEAR(cost.stall_seconds, 1, 1e-3);
  EXPECT_EQ(cost.peak_bytes, 1021);
  EXPECT_EQ(cost.host_bytes, 100);
}

TEST(Simulator, GpuHidesCopiesThatHaveTime) {
  const Cost cost = Simulate(Chain("cuda"), SwapB(4, 5)).value();
  EXPECT_NEAR(cost.step_seconds, 12.02, 2e-3);
  EXPECT_EQ(cost.stall_seconds, 0);
}

TEST(Simulator, ACopyDelaysEachOpThatRunsBesideIt) {
  Profile profile = Chain("cuda");
  profile.graph.ops.resize(3000, profile.graph.ops.back());
  profile.steps = {{.forward_seconds = 0.2}};
  EXPECT_NEAR(Digest(profile).copy_interference, 3000 * 4e-6 / 0.2, 1e-9);
}

TEST(Simulator, ActionsTakeLongerOnASlowerHost) {
  const auto added_seconds = [](double op_seconds) {
    Profile profile = Chain("cuda");
    profile.steps.clear();
    profile.device.link = {1e12, 1e12};
    for (Op& op : profile.graph.ops) {
      op.name = "aten::op";
      op.device_seconds = 1e-6;
      op.host_seconds = op_seconds;
    }
    return Simulate(profile, SwapB(3, 5))->step_seconds - Simulate(profile, {})->step_seconds;
  };
  EXPECT_GT(added_seconds(20e-6), 20e-6);
  EXPECT_NEAR(added_seconds(60e-6) / added_seconds(20e-6), 3, 0.1);
}

TEST(Simulator, GpuWaitsAtAnEarlyDropAndAfterALatePrefetch) {
  EXPECT_NEAR(Simulate(Chain("cuda"), SwapB(3, 5))->step_seconds, 12 + 0.5 * kBusyLink, 0.02);
  EXPECT_NEAR(Simulate(Chain("cuda"), SwapB(4, 6))->step_seconds, 12 + 0.5 * kBusyLink, 0.02);
}

TEST(Simulator, RerunsHideInAStepThatIsBoundByTheHost) {
  Profile profile = Chain("cuda");
  EXPECT_NEAR(Simulate(profile, RecomputeB())->step_seconds, 14, 1e-3);
  for (Op& op : profile.graph.ops) op.host_seconds = 5;
  EXPECT_NEAR(Simulate(profile, RecomputeB())->step_seconds, 8 * 5 + 2, 1e-3);
}

TEST(Simulator, CountsARerunAndItsIntermediates) {
  EXPECT_THAT(Peaks(Chain("cpu"), {}), ElementsAre(101, 201, 111, 1121, 111, 211, 301, 101));
  EXPECT_THAT(Peaks(Chain("cpu"), RecomputeB()),
              ElementsAre(101, 201, 111, 1021, 11, 111, 301, 101));
}

TEST(Simulator, CopiesAHeldValueBeforeItIsOverwritten) {
  const Actions actions = {At(1, Verb::kHold, kA), At(3, Verb::kDrop, kB),
                           At(6, Verb::kRecompute, kB), At(6, Verb::kRelease, kA)};
  EXPECT_EQ(Peaks(Chain("cpu", /*b_in_place=*/true), {})[1], 101);
  EXPECT_THAT(Peaks(Chain("cpu", /*b_in_place=*/true), actions),
              ElementsAre(101, 201, 211, 1121, 111, 211, 301, 101));
}

TEST(Simulator, KeepsAFreedInputAliveForItsReruns) {
  Profile profile = Chain("cpu");
  profile.graph.values[0].released = profile.graph.values[0].freed = OpId(1);
  EXPECT_THAT(Peaks(profile, RecomputeB()), ElementsAre(101, 202, 112, 1022, 12, 112, 302, 101));
}

TEST(Simulator, RefusesActionsThatDoNotFit) {
  for (const Actions& actions :
       std::vector<Actions>{{At(3, Verb::kDrop, kB)},
                            {At(3, Verb::kDrop, kB), At(6, Verb::kRecompute, kB)},
                            {At(3, Verb::kDrop, kB), At(6, Verb::kPrefetch, kB)},
                            {At(3, Verb::kDrop, ValueId(99))},
                            {At(99, Verb::kDrop, kB)},
                            {At(0, Verb::kHold, kB)}}) {
    EXPECT_TRUE(absl::IsInvalidArgument(Simulate(Chain("cpu"), actions).status()));
  }
}

std::string Fault(const Profile& profile, const Actions& actions, Cost cost = {}) {
  return std::string(Validate(profile, PlanOf(profile, actions, cost)).message());
}

TEST(Validator, NamesWhatIsWrong) {
  Profile profile = Chain("cpu");
  EXPECT_THAT(Fault(profile, {At(2, Verb::kDrop, kB)}), HasSubstr("cannot be dropped"));
  EXPECT_THAT(Fault(profile, {At(2, Verb::kOffload, kB)}), HasSubstr("cannot be offloaded"));
  EXPECT_THAT(Fault(profile, {At(3, Verb::kDrop, kB)}), HasSubstr("not on the device"));
  EXPECT_THAT(Fault(profile, {At(3, Verb::kHold, kA)}), HasSubstr("cannot be held"));
  EXPECT_THAT(Fault(profile, {At(1, Verb::kHold, kA)}), HasSubstr("never released"));
  EXPECT_THAT(
      Fault(profile, SwapB(3, 6), {.peak_bytes = 1020, .peak_op = OpId(), .host_bytes = 100}),
      HasSubstr("takes 1021 bytes"));
  profile.graph[kA].recomputable = false;
  EXPECT_THAT(Fault(profile, RecomputeB()), HasSubstr("value 1 would have to be recomputed"));
}

}  // namespace
}  // namespace lowtide::core
