// Whatever the plan says, the results are those of plain PyTorch.

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "govern/limit.h"
#include "graph/check.h"
#include "planner/planner.h"
#include "profiler/profiler.h"
#include "runtime/memory/device.h"
#include "tests/runtime/random_model.h"
#include "tests/runtime/support.h"

namespace lowtide::core {
namespace {

constexpr uint32_t kSeeds = 150;
constexpr int kSteps = 2;

Profile ProfileOf(uint32_t seed, uint32_t variant) {
  RandomModel model(seed, variant, TestDevice());
  return ProfileStep([&] { model.Step(); }, OnTestDevice(), {.warmup_steps = 1, .timed_steps = 0})
      .value();
}

// Any verb on any value at any op, most of which makes no sense.
Plan RandomPlan(const Profile& profile, uint32_t seed) {
  std::mt19937 random(seed);
  const Graph& graph = profile.graph;
  Plan plan;
  plan.device_type = profile.device.type;
  plan.budget_bytes = int64_t{1} << 40;
  for (const Op& op : graph.ops) plan.ops.push_back({op.signature, 0});
  for (ValueId id(0); id.index < std::ssize(graph.values); ++id.index) {
    const Value& value = graph[id];
    // Half of the plans leave most values alone, whose ops may then be skimmed.
    if (!value.producer || (seed % 2 == 1 && random() % 3 != 0)) continue;
    const std::vector<ValueId>& outputs = graph[value.producer].outputs;
    const auto output = static_cast<int32_t>(std::ranges::find(outputs, id) - outputs.begin());
    plan.values.push_back(
        {id, value.producer, output, std::nullopt, value.bytes, static_cast<Method>(random() % 3)});
    if (random() % 4 == 0)
      plan.actions.push_back({OpId(value.producer.index + 1), Verb::kHold, id});
    if (random() % 4 == 0) plan.actions.push_back({value.released, Verb::kOffload, id});
    if (random() % 4 != 0) plan.actions.push_back({value.released, Verb::kDrop, id});
    for (int extra = 0; extra < 3; ++extra) {
      const auto later =
          static_cast<int64_t>(random() % (graph.end().index - value.producer.index));
      plan.actions.push_back(
          {OpId(value.producer.index + later), static_cast<Verb>(random() % 6), id});
    }
  }
  std::ranges::stable_sort(plan.actions, {}, &Action::op);
  return plan;
}

// Adds what was evicted to `total`, so that a test can tell that it tested something.
void ExpectPlainResults(uint32_t seed, uint32_t variant, LimitOptions options, StepStats& total) {
  SCOPED_TRACE(testing::Message() << "seed " << seed << ", variant " << variant);
  std::vector<std::string> expected;
  {
    RandomModel plain(seed, variant, TestDevice());
    for (int step = 0; step < kSteps; ++step) plain.Step();
    expected = plain.State();
  }
  const int64_t allocated_before = AllocatedBytes(TestDevice());
  {
    const LateCopies late;
    RandomModel model(seed, variant, TestDevice());
    options.replan = false;
    const auto limit = Limit::Create(OnTestDevice(), std::move(options)).value();
    for (int step = 0; step < kSteps; ++step) {
      ASSERT_TRUE(limit->BeginStep().ok());
      EXPECT_NO_THROW(model.Step(CheckPager));
      ASSERT_TRUE(limit->EndStep().ok());
      total.swapped_bytes += limit->last_step().swapped_bytes;
      total.recomputed_bytes += limit->last_step().recomputed_bytes;
      total.unmatched_ops += limit->last_step().unmatched_ops;
      total.skimmed_ops += limit->last_step().skimmed_ops;
    }
    EXPECT_TRUE(model.State() == expected);
  }
  // A GPU's libraries keep a workspace for each thread that has called them.
  if (TestDevice().is_cpu()) {
    EXPECT_EQ(AllocatedBytes(TestDevice()), allocated_before);
  }
}

TEST(PropertyTest, RandomPlansChangeNothing) {
  StepStats total;
  for (uint32_t seed = 0; seed < kSeeds; ++seed) {
    const auto plan = std::make_shared<Plan>(RandomPlan(ProfileOf(seed, 0), seed));
    ExpectPlainResults(seed, 0, {.plan = plan}, total);
  }
  EXPECT_GT(total.swapped_bytes, 0);
  EXPECT_GT(total.recomputed_bytes, 0);
  EXPECT_GT(total.skimmed_ops, 0);
}

TEST(PropertyTest, StalePlansChangeNothing) {
  StepStats total;
  for (uint32_t seed = 0; seed < kSeeds; ++seed) {
    // For a model that has been edited since, or for another altogether.
    const Profile stale = ProfileOf(seed % 5 == 0 ? seed + kSeeds : seed, 0);
    ExpectPlainResults(seed, 1 + seed % 4,
                       {.plan = std::make_shared<Plan>(RandomPlan(stale, seed))}, total);
  }
  EXPECT_GT(total.swapped_bytes, 0);
  EXPECT_GT(total.recomputed_bytes, 0);
  EXPECT_GT(total.unmatched_ops, 0);
}

TEST(PropertyTest, EvictingOnDemandChangesNothing) {
  StepStats total;
  for (uint32_t seed = 0; seed < kSeeds; ++seed) {
    const int64_t budget_bytes = AllocatedBytes(TestDevice()) + 20 * kKiB * (seed % 10);
    ExpectPlainResults(
        seed, 0,
        {.budget = BudgetSpec{.form = BudgetSpec::Form::kBytes, .bytes = budget_bytes},
         .host_limit_bytes = 40 * kKiB * (seed % 3)},
        total);
  }
  EXPECT_GT(total.swapped_bytes, 0);
  EXPECT_GT(total.recomputed_bytes, 0);
}

// Here the runtime must also do just what the simulator said.
TEST(PropertyTest, PlannedStepsPeakAsPredicted) {
  for (uint32_t seed = 0; seed < kSeeds / 3; ++seed) {
    SCOPED_TRACE(seed);
    const Profile profile = ProfileOf(seed, 0);
    ASSERT_EQ(CheckProfile(profile), absl::OkStatus());
    const int64_t start_bytes = profile.graph.ops[0].start_bytes;
    const auto plan = std::make_shared<Plan>(
        MakePlan(profile, {.budget_bytes = start_bytes +
                                           (PeakBytes(profile) - start_bytes) * (2 + seed % 7) / 10,
                           .strategy = static_cast<Strategy>(seed % 4),
                           .effort = 0.1,
                           .settle = true})
            .value());
    plan->budget_bytes = int64_t{1} << 40;  // So that the guard cannot make up for a fault.
    StepStats total;
    ExpectPlainResults(seed, 0, {.plan = plan}, total);
    EXPECT_GT(total.swapped_bytes + total.recomputed_bytes, 0);
    EXPECT_EQ(total.unmatched_ops, 0);

    RandomModel model(seed, 0, TestDevice());
    const auto limit = Limit::Create(OnTestDevice(), {.plan = plan, .replan = false}).value();
    int64_t allocated_bytes = 0;
    for (int step = 0; step < kSteps; ++step) {
      ASSERT_TRUE(limit->BeginStep().ok());
      allocated_bytes = AllocatedBytes(TestDevice());
      model.Step();
      ASSERT_TRUE(limit->EndStep().ok());
    }
    constexpr int64_t kGeneratorStateBytes = 5056;  // Passes through a tensor around a rerun.
    EXPECT_LE(limit->last_step().peak_bytes - allocated_bytes,
              plan->peak_bytes - start_bytes + kGeneratorStateBytes);
  }
}

}  // namespace
}  // namespace lowtide::core
