#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>
#include <string>
#include <vector>

#include "planner/planner.h"
#include "report/choices.h"
#include "report/course.h"
#include "report/diff.h"
#include "report/holders.h"
#include "report/memory.h"
#include "report/modules.h"
#include "report/times.h"
#include "tests/report/example.h"

namespace lowtide::core {
namespace {

using ::testing::DoubleEq;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr auto kActivation = static_cast<size_t>(Kind::kActivation);

std::vector<std::string> Paths(const ModuleTree& tree) {
  std::vector<std::string> paths;
  paths.reserve(tree.modules.size());
  for (const Module& module : tree.modules) paths.push_back(module.path);
  return paths;
}

Span Ops(int begin, int end) { return {OpId(begin), OpId(end)}; }

TEST(Times, SummarizesSamples) {
  EXPECT_THAT(Summarize(std::vector<double>{9, 1, 3, 1, 1, 3}),
              FieldsAre(3, 2, DoubleEq(3.0983866769659336)));
  EXPECT_THAT(Summarize(std::vector<double>{5}), FieldsAre(5, 5, 0));
  EXPECT_THAT(Summarize({}), FieldsAre(0, 0, 0));
}

TEST(Times, ListsOnlyThePhasesThatRan) {
  Profile profile = ExampleProfile();
  profile.steps = {{.forward_seconds = 1, .backward_seconds = 4},
                   {.forward_seconds = 3, .backward_seconds = 4}};
  const std::vector<PhaseTime> phases = PhaseTimes(profile);
  ASSERT_EQ(phases.size(), 3);
  EXPECT_THAT(phases[1], FieldsAre("backward", FieldsAre(4, 4, 0), DoubleEq(8e-3), 4));
  EXPECT_EQ(phases[2].name, "step");
  EXPECT_EQ(phases[2].seconds.median, 6);
}

TEST(Modules, BackwardOpsCountForTheModuleThatCausedThem) {
  const ModuleTree tree = RollUp(ExampleProfile().graph);
  ASSERT_THAT(Paths(tree), ElementsAre("", "net", "net.0", "net.1", "net.2", "net.3"));
  EXPECT_THAT(tree.modules[2].own, FieldsAre(2, 1e-3, 2e-3, kMiB, 10 * kMiB, 11 * kMiB, 0));
  EXPECT_EQ(tree.modules[1].own.ops, 0);
  EXPECT_THAT(tree.modules[1].total, FieldsAre(8, DoubleEq(4e-3), DoubleEq(8e-3), 4 * kMiB,
                                               40 * kMiB, 45 * kMiB, 10 * kMiB));
}

TEST(Modules, AModuleThatRunsAgainLaterKeepsItsChildrenTogether) {
  Graph graph = ExampleProfile(3).graph;
  graph.values.clear();
  graph.ops[0].module = "a.x";
  graph.ops[1].module = "b";
  graph.ops[2].module = "a.y";
  const ModuleTree tree = RollUp(graph);
  EXPECT_THAT(Paths(tree), ElementsAre("", "a", "a.x", "a.y", "b"));
  EXPECT_THAT(tree.of_op, ElementsAre(2, 4, 3, 3, 4, 2));
  EXPECT_EQ(tree.modules[3].parent, 1);
}

TEST(Modules, OnlyBlocksThatRunTheSameOpsAreFolded) {
  Graph graph = ExampleProfile(5).graph;
  graph.ops[3].name = "aten::relu";
  const ModuleTree tree = RollUpFolded(graph);
  ASSERT_THAT(Paths(tree), ElementsAre("", "net", "net.[0-2,4]", "net.3"));
  EXPECT_EQ(tree.modules[2].total.saved_bytes, 40 * kMiB);
}

// With a block in each of `modules`, whose values have no names.
std::vector<std::string> HoldersOf(const std::vector<std::string>& modules) {
  Graph graph = ExampleProfile(static_cast<int>(modules.size())).graph;
  for (Value& value : graph.values) value.name.clear();
  for (size_t i = 0; i < modules.size(); ++i) graph.ops[i].module = modules[i];
  const ModuleTree tree = RollUpFolded(graph);
  std::vector<std::string> holders;
  for (const Holder& holder : PeakHolders(tree, PeakTensors(graph, tree))) {
    holders.push_back(absl::StrCat(holder.label, " ", holder.bytes / kMiB));
  }
  return holders;
}

TEST(Holders, OnlyALargeOneIsSplit) {
  EXPECT_THAT(HoldersOf({"a.x", "a.y", "b.x", "b.y", "b.y", "b"}),
              ElementsAre("a 20", "b.y 20", "b 11", "b.x 10", "parameter u8[1048576] 6"));
}

TEST(Holders, ThePartsOfARepeatedBlockAreRankedWhole) {
  EXPECT_THAT(HoldersOf({"h.0.attn.q", "h.0.mlp.up", "h.0.mlp.down", "h.1.attn.q", "h.1.mlp.up",
                         "h.1.mlp.down", ""}),
              ElementsAre("h.[0-1].mlp 40", "h.[0-1].attn 20", "aten::mm u8[10485760] 10",
                          "parameter u8[1048576] 7", "gradient u8[1048576] 1"));
}

TEST(Modules, DepthIsLimited) {
  Graph graph = ExampleProfile(1).graph;
  graph.values.clear();
  graph.ops[0].module = std::string(1'000'000, '.');
  EXPECT_EQ(RollUp(graph).modules.back().depth, kMaxModuleDepth);
}

TEST(Memory, ThePeakIsSplitByKind) {
  const Peak peak = DescribePeak(ExampleProfile().graph);
  EXPECT_EQ(peak.op, OpId(4));
  EXPECT_EQ(peak.bytes, 48 * kMiB);
  EXPECT_THAT(peak.by_kind, ElementsAre(4 * kMiB, 0, 0, 40 * kMiB, kMiB, 0, 0, 3 * kMiB));
  EXPECT_EQ(peak.evictable_bytes, 30 * kMiB);
}

TEST(Memory, VersionsOfOneStorageCountOnce) {
  Graph graph = ExampleProfile(2).graph;
  graph.values[1].released = graph.values[1].freed = OpId(2);
  graph.values[4].overwrites = ValueId(1);
  EXPECT_EQ(MemoryByKind(graph)[1][kActivation], 10 * kMiB);
  EXPECT_EQ(MemoryByKind(graph)[2][kActivation], 10 * kMiB);
}

TEST(Memory, FindsTheIntervalOverABudget) {
  const Graph graph = ExampleProfile().graph;
  EXPECT_EQ(OverBudget(graph, 34 * kMiB), Ops(3, 6));
  EXPECT_EQ(OverBudget(graph, 48 * kMiB), std::nullopt);
}

TEST(Memory, ResidenceFollowsThePlan) {
  Graph graph = ExampleProfile().graph;
  graph.values[4].saved = graph.values[7].saved = false;
  graph.values[4].freed = OpId(3);
  graph.values[7].freed = OpId(4);
  const auto residence = Residence(graph, std::vector<Action>{
                                              {OpId(2), Verb::kOffload, ValueId(1)},
                                              {OpId(2), Verb::kHold, ValueId(4)},
                                              {OpId(3), Verb::kDrop, ValueId(1)},
                                              {OpId(5), Verb::kRecompute, ValueId(7)},
                                              {OpId(5), Verb::kRelease, ValueId(4)},
                                              {OpId(6), Verb::kRelease, ValueId(7)},
                                              {OpId(6), Verb::kPrefetch, ValueId(1)},
                                          });
  EXPECT_THAT(residence[1], ElementsAre(Ops(0, 3), Ops(6, 8)));
  EXPECT_THAT(residence[4], ElementsAre(Ops(1, 5)));
  EXPECT_THAT(residence[7], ElementsAre(Ops(2, 4), Ops(5, 6)));
  EXPECT_THAT(residence[10], ElementsAre(Ops(3, 5)));
}

TEST(Course, KindsAddUpToThePlansPeak) {
  const Profile profile = ExampleProfile(12);
  const auto plan = MakePlan(profile, {.budget_bytes = 70 * kMiB});
  ASSERT_TRUE(plan.ok()) << plan.status();
  const auto course = LayOut(profile, &*plan);
  ASSERT_TRUE(course.ok()) << course.status();
  int64_t peak = 0;
  for (const KindBytes& memory : course->memory) {
    peak = std::max(peak, std::accumulate(memory.begin(), memory.end(), int64_t{0}));
  }
  EXPECT_EQ(peak, plan->peak_bytes);
  EXPECT_TRUE(std::ranges::is_sorted(course->moment_seconds));
  EXPECT_NEAR(course->moment_seconds.back(), plan->step_seconds, 1e-9);
}

TEST(Choices, APlanFromAnotherProfileIsRefused) {
  const Profile profile = ExampleProfile(8);
  const auto plan = MakePlan(profile, {.budget_bytes = 60 * kMiB});
  ASSERT_TRUE(plan.ok()) << plan.status();
  EXPECT_TRUE(CheckPlanIsFor(profile, *plan).ok());

  const auto refusal = [&](const Profile& other) {
    return std::string(CheckPlanIsFor(other, *plan).message());
  };
  EXPECT_THAT(refusal(ExampleProfile(4)), HasSubstr("16 ops, not 8"));
  Profile other = profile;
  other.graph.ops[3].signature = 9;
  EXPECT_THAT(refusal(other), HasSubstr("ops are different"));
  other = profile;
  for (Value& value : other.graph.values) value.bytes *= 2;
  EXPECT_THAT(refusal(other), HasSubstr("sizes are different"));
}

TEST(Diff, PutsTheLargestChangeFirst) {
  Profile after = ExampleProfile(5);
  after.graph.ops[1].device_seconds = 0.1;
  const ProfileDiff diff = Diff(ExampleProfile(), after);
  EXPECT_THAT(diff.op_seconds[0], FieldsAre("forward aten::mm", DoubleEq(4e-3), DoubleEq(0.104)));
  EXPECT_EQ(diff.module_seconds[0].name, "net.1");
  EXPECT_THAT(diff.peak_bytes[0], FieldsAre("peak", 48 * kMiB, 59 * kMiB));
  EXPECT_THAT(diff.peak_bytes[1], FieldsAre("activation", 40 * kMiB, 50 * kMiB));
  EXPECT_THAT(diff.module_saved_bytes[0], FieldsAre("net.4", 0, 10 * kMiB));
}

TEST(Diff, ComparesOnlyWhatBothProfilesMeasured) {
  Profile timed = ExampleProfile();
  timed.steps = {{.forward_seconds = 7}};
  for (Op& op : timed.graph.ops) op.start_bytes = op.peak_bytes = op.end_bytes = 0;
  const ProfileDiff diff = Diff(ExampleProfile(), timed);
  EXPECT_THAT(diff.peak_bytes, IsEmpty());
  EXPECT_THAT(diff.phase_seconds[0], FieldsAre("forward", DoubleEq(4e-3), DoubleEq(4e-3)));
}

}  // namespace
}  // namespace lowtide::core
