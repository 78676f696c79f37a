// Programs whose weights do not fit have plain PyTorch's results, inside the budget.

#include <gtest/gtest.h>

#include "govern/limit.h"
#include "runtime/memory/backend.h"
#include "runtime/memory/device.h"
#include "tests/runtime/random_model.h"
#include "tests/runtime/support.h"

namespace lowtide::core {
namespace {

constexpr uint32_t kPagedSeeds = 24;
constexpr int kPagedSteps = 6;
constexpr auto kHeavy = RandomModel::Bulk::kWeights;

struct Outcome {
  std::vector<std::string> state;
  int64_t over_bytes = 0;  // By how much its peak passed the budget.
  StepStats last_step;
  bool paged_by_plan = false;
};

std::vector<std::string> PlainState(uint32_t seed) {
  RandomModel model(seed, 0, TestDevice(), kHeavy);
  for (int step = 0; step < kPagedSteps; ++step) model.Step();
  return model.State();
}

// The limit comes before the model, and the steps are left for it to find.
Outcome Train(uint32_t seed, double share_of_weights) {
  const auto weight_bytes = RandomModel(seed, 0, TestDevice(), kHeavy).WeightBytes();
  const int64_t budget_bytes =
      AllocatedBytes(TestDevice()) +
      static_cast<int64_t>(share_of_weights * static_cast<double>(weight_bytes));
  const LateCopies late;
  const auto limit =
      Limit::Create(OnTestDevice(),
                    {.budget = BudgetSpec{.form = BudgetSpec::Form::kBytes, .bytes = budget_bytes}})
          .value();
  EXPECT_EQ(limit->Impose(), absl::OkStatus());
  Backend::For(TestDevice()).ResetPeak();
  RandomModel model(seed, 0, TestDevice(), kHeavy);
  for (int step = 0; step < kPagedSteps; ++step) model.Step(step % 3 == 1 ? CheckPager : nullptr);
  Outcome outcome{.state = model.State(),
                  .over_bytes = Backend::For(TestDevice()).PeakBytes() - budget_bytes,
                  .last_step = limit->last_step(),
                  .paged_by_plan = limit->plan() && limit->plan()->pages.value_or(false)};
  limit->Remove();
  EXPECT_TRUE(model.State() == outcome.state) << "Removing the limit changed a tensor.";
  return outcome;
}

TEST(PagingTest, RandomProgramsUnderRandomBudgetsChangeNothing) {
  uint32_t planned = 0;
  for (uint32_t seed = 0; seed < kPagedSeeds; ++seed) {
    SCOPED_TRACE(seed);
    const std::vector<std::string> expected = PlainState(seed);
    const Outcome outcome = Train(seed, 0.1 + 0.03 * (seed % 8) * (seed % 8));
    EXPECT_TRUE(outcome.state == expected);
    EXPECT_LE(outcome.over_bytes, 0);
    EXPECT_GT(outcome.last_step.fetched_bytes, 0);
    planned += outcome.paged_by_plan ? 1 : 0;
  }
  EXPECT_EQ(planned, kPagedSeeds);
}

TEST(PagingTest, ACopyThatIsNotWaitedForShows) {
  if (!TestDevice().is_cpu()) GTEST_SKIP() << "A GPU has its own link.";
  const std::vector<std::string> expected = PlainState(0);
  LateCopies::forgetful = true;
  EXPECT_FALSE(Train(0, 0.5).state == expected);
  LateCopies::forgetful = false;
}

}  // namespace
}  // namespace lowtide::core
