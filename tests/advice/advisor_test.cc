#include "predict/advice/advisor.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "report/advice_text.h"
#include "tests/advice/example.h"

namespace lowtide::core {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

Advice AdviceFor(const Prober& model, const AdviceOptions& options) {
  return Advisor::Create(model, options).value().advice();
}

const MethodAdvice& Of(const Advice& advice, const std::string& name) {
  return *FindMethod(advice, name).value();
}

std::string ErrorOf(const Prober& model, const AdviceOptions& options) {
  return std::string(Advisor::Create(model, options).status().message());
}

MeasuredMethod Measured(const std::function<StepCost(int64_t)>& cost) {
  return {"own", {{4, cost(4)}, {8, cost(8)}, {12, cost(12)}}};
}

TEST(Advisor, NamesExactlyTheLargestBatchThatFits) {
  for (const Example& model : {Example(), Example{.pair_bytes = 64 * kKiB}}) {
    const Advice advice = AdviceFor(model, {.memory_bytes = 4 * kGiB, .fragmentation = 0.25});
    EXPECT_EQ(advice.budget_bytes, 3 * kGiB);
    const int64_t largest = Of(advice, "none").largest_batch;
    EXPECT_LE(PeakBytes(model(largest)), 3 * kGiB);
    EXPECT_GT(PeakBytes(model(largest + 1)), 3 * kGiB);
  }
}

TEST(Advisor, LeavesOfTheDeviceWhatTheBudgetAutoDoes) {
  EXPECT_NEAR(AdviceFor(Example(), {}).budget_bytes, BudgetSpec().Resolve(0, 80 * kGiB), 2);
}

TEST(Advisor, ThePlannerReachesEachMethodsLargestBatchAndNotFarMore) {
  const Example model;
  const Advice advice = AdviceFor(model, {.memory_bytes = kGiB});
  for (const auto& [name, strategy] : kPlannedMethods) {
    const int64_t largest = Of(advice, name).largest_batch;
    const PlanOptions options{.budget_bytes = kGiB, .strategy = strategy};
    EXPECT_TRUE(MakePlan(model(largest), options).ok()) << name;
    EXPECT_FALSE(MakePlan(model(largest + largest / 10), options).ok()) << name;
  }
}

TEST(Advisor, SaysThatSavingMemoryDoesNotPayWithLittleFixedTime) {
  const Advice advice = AdviceFor(Example{.fixed_seconds = 1e-3}, {.memory_bytes = kGiB});
  EXPECT_EQ(advice.best_method, "none");
  EXPECT_THAT(AdviceText(advice), HasSubstr("Saving memory will not make this model faster."));
  EXPECT_FALSE(Of(advice, "recompute").above_papaya_point);
}

TEST(Advisor, RecommendsASettingThatASweepCannotBeat) {
  const Example model{.fixed_seconds = 0.05};
  const Advice advice = AdviceFor(model, {.memory_bytes = kGiB});
  const auto throughput = [&](int64_t batch) {
    const auto plan = MakePlan(model(batch), {.budget_bytes = kGiB, .effort = 0.3});
    return plan.ok() ? static_cast<double>(batch) / plan->step_seconds : 0;
  };
  EXPECT_GT(advice.best.batch, Of(advice, "none").largest_batch);
  EXPECT_TRUE(Of(advice, advice.best_method).above_papaya_point);
  const double advised = throughput(advice.best.batch);
  for (int64_t batch = 16; batch < 256; batch += 16) {
    EXPECT_GT(advised, 0.97 * throughput(batch)) << batch;
  }
}

TEST(Advisor, GivesPapayasFiguresForStraightLines) {
  const Example model{.fixed_seconds = 0.05};
  const double alpha = static_cast<double>(PeakBytes(model(201)) - PeakBytes(model(200)));
  const double beta = static_cast<double>(PeakBytes(model(200))) - 200 * alpha;
  const double gamma = StepSeconds(model(201)) - StepSeconds(model(200));
  const double delta = StepSeconds(model(200)) - 200 * gamma;
  const double point = (8.0 * kGiB - beta) / delta;
  for (const double score : {point / 2, point * 2}) {
    const MeasuredMethod own = Measured([&](int64_t batch) {
      const auto x = static_cast<double>(batch);
      return StepCost{std::llround(alpha / 4 * x + beta),
                      (gamma + 0.75 * alpha / score) * x + delta};
    });
    const Advice advice = AdviceFor(model, {.memory_bytes = 8 * kGiB, .measured = {own}});
    const MethodAdvice& method = Of(advice, "own");
    EXPECT_NEAR(advice.papaya_point.value() / point, 1, 0.01);
    EXPECT_NEAR(method.papaya_score.value() / score, 1, 0.01);
    EXPECT_EQ(method.above_papaya_point, score > point);
    EXPECT_EQ(method.best->throughput > Of(advice, "none").best->throughput, score > point);
  }
}

TEST(Advisor, DoesNotTakeAFlatTimeOrPeakAtItsWord) {
  const Example model{.device = "cuda", .host_seconds = 4e-4};
  const MeasuredMethod own =
      Measured([&](int64_t) { return StepCost{100 * kMiB, 1.5 * StepSeconds(model(12))}; });
  const Advisor advisor = Advisor::Create(model, {.measured = {own}}).value();
  EXPECT_EQ(Of(advisor.advice(), "own").largest_batch, 12);
  EXPECT_NEAR(advisor.Predict("own", 96)->step_seconds / StepSeconds(model(96)), 1.5, 0.05);
  EXPECT_THAT(advisor.advice().notes,
              ElementsAre(HasSubstr("hardly grows"), HasSubstr("fixed time")));
}

TEST(Advisor, AccumulationKeepsTheGradientsOfEarlierBatches) {
  const Example model{.weight_bytes = 16 * kMiB, .fixed_seconds = 1e-3};
  const int64_t memory_bytes = PeakBytes(model(64));
  EXPECT_EQ(Of(AdviceFor(model, {.memory_bytes = memory_bytes, .global_batch = 64}), "none")
                .accumulated->batch,
            64);
  const Advice advice = AdviceFor(model, {.memory_bytes = memory_bytes, .global_batch = 256});
  const Estimate way = Of(advice, "none").accumulated.value();
  EXPECT_EQ(way.batch, 32);
  EXPECT_EQ(way.accumulation_steps, 8);
  EXPECT_NEAR(way.peak_bytes, PeakBytes(model(32)) + 8 * model.weight_bytes, 2 * kKiB);
  EXPECT_GT(way.step_seconds, 8 * StepSeconds(model(32)));
  EXPECT_EQ(advice.best.batch * advice.best.accumulation_steps, 256);
}

// The model, with its op of a fixed time as the optimizer.
Prober WithOptimizer(const Prober& model) {
  return [model](int64_t batch) {
    Profile profile = model(batch).value();
    for (Op& op : profile.graph.ops) {
      if (op.name == "fixed_backward") op.phase = Phase::kOptimizer;
    }
    return profile;
  };
}

TEST(Advisor, AMethodThatOnlyAddsTimeIsNeverFaster) {
  const Example model{.fixed_seconds = 0.05};
  const std::vector<std::array<double, 3>> pauses = {
      {0, 0, 0}, {1e-3, 2e-3, 0.5}, {0.5, 2e-3, 1e-3}, {0, 0.5, 0}, {0.1, 0.3, 0.5}};
  for (const auto& pause : pauses) {
    const MeasuredMethod own = Measured([&](int64_t batch) {
      return StepCost{PeakBytes(model(batch)), StepSeconds(model(batch)) + pause[batch / 4 - 1]};
    });
    const Advisor advisor =
        Advisor::Create(WithOptimizer(model),
                        {.memory_bytes = kGiB, .global_batch = 64, .measured = {own}})
            .value();
    const Advice& advice = advisor.advice();
    EXPECT_NE(advice.best_method, "own");
    EXPECT_GE(Of(advice, "own").accumulated->step_seconds,
              0.99 * Of(advice, "none").accumulated->step_seconds);
    for (const int64_t batch : {1, 2, 4, 6, 8, 12}) {
      EXPECT_GE(advisor.Predict("own", batch)->step_seconds, 0.99 * StepSeconds(model(batch)));
    }
  }
}

TEST(Advisor, EveryBatchOfAMethodCostsTimeThoughNoneHasASlowerOptimizer) {
  const Example model;
  const MeasuredMethod own = Measured(
      [&](int64_t batch) { return StepCost{PeakBytes(model(batch)), StepSeconds(model(batch))}; });
  const Advice advice = AdviceFor(WithOptimizer(Example{.fixed_seconds = 1}),
                                  {.memory_bytes = kGiB, .global_batch = 1024, .measured = {own}});
  const Estimate way = Of(advice, "own").accumulated.value();
  EXPECT_NEAR(way.step_seconds / StepSeconds(model(way.batch)), way.accumulation_steps,
              0.1 * way.accumulation_steps);
}

TEST(Advisor, KeepsToWhatWasMeasuredOfAMethodAndToItsWeights) {
  const Example model{.weight_bytes = 64 * kMiB};
  const MeasuredMethod own = Measured([&](int64_t batch) {
    const int64_t leap = batch == 12 ? 4 : 1;
    return StepCost{leap * PeakBytes(model(batch)),
                    static_cast<double>(leap) * StepSeconds(model(batch))};
  });
  const Advisor advisor = Advisor::Create(model, {.measured = {own}}).value();
  for (const auto& [batch, cost] : own.steps) {
    EXPECT_EQ(advisor.Predict("own", batch)->peak_bytes, cost.peak_bytes);
    EXPECT_NEAR(advisor.Predict("own", batch)->step_seconds, cost.seconds, 1e-9);
  }
  EXPECT_NEAR(advisor.Predict("own", 1)->peak_bytes, PeakBytes(model(1)), 8 * kMiB);
  EXPECT_THAT(advisor.advice().notes, Contains(HasSubstr("faster than its work")));
}

TEST(Advisor, ALoopPaysForEachBatchAndOnceForTheOptimizer) {
  const auto loop = [](double optimizer_seconds) {
    return WithOptimizer([=](int64_t length) {
      return Example{.layers = static_cast<int>(length),
                     .weight_bytes = kKiB,
                     .fixed_seconds = optimizer_seconds}(4);
    });
  };
  const Advice advice = AdviceFor(loop(1), {.memory_bytes = kGiB, .global_batch = 4096});
  const Estimate way = Of(advice, "none").accumulated.value();
  const double truth =
      1 + static_cast<double>(way.accumulation_steps) * StepSeconds(loop(0)(way.batch).value());
  EXPECT_NEAR(way.step_seconds / truth, 1, 0.1);
}

TEST(Advisor, FollowsAStepWhoseOpsMultiply) {
  const auto loop = [](int64_t length) {
    return Example{.layers = static_cast<int>(length), .weight_bytes = kKiB}(4);
  };
  const Advisor advisor = Advisor::Create(loop, {.memory_bytes = kGiB}).value();
  EXPECT_EQ(advisor.Predict("none", 96)->peak_bytes, PeakBytes(loop(96)));
  EXPECT_NEAR(advisor.Predict("none", 96)->step_seconds / StepSeconds(loop(96)), 1, 0.05);
  EXPECT_THAT(advisor.advice().notes, Contains(HasSubstr("more ops")));
}

TEST(Advisor, ShrinksItsProbesUntilTheyFit) {
  const auto fitting = [](int64_t most) {
    return [most](int64_t batch) -> absl::StatusOr<Profile> {
      if (batch > most) return absl::ResourceExhaustedError("out of memory");
      return Example()(batch);
    };
  };
  const auto measured = [&](int64_t most, std::optional<int64_t> budget_bytes = std::nullopt) {
    std::vector<int64_t> batches;
    const auto probes = TakeProbes({12, 4, 8}, budget_bytes, fitting(most));
    for (const Probe& probe : probes.value()) batches.push_back(probe.batch);
    return batches;
  };
  EXPECT_THAT(measured(12), ElementsAre(4, 8, 12));
  EXPECT_THAT(measured(11), ElementsAre(2, 4, 6, 8));
  EXPECT_THAT(measured(3), ElementsAre(1, 2, 3));
  EXPECT_THAT(measured(12, kMiB), ElementsAre(1, 4));
  const Advisor advisor = Advisor::Create(fitting(2), {}).value();
  EXPECT_THAT(advisor.advice().notes, ElementsAre(HasSubstr("measured 1, 2")));
  EXPECT_EQ(advisor.Predict("none", 96)->peak_bytes, PeakBytes(Example()(96)));
  EXPECT_FALSE(advisor.Predict("both", kMostBatch).value().fits);
  EXPECT_THAT(ErrorOf(fitting(1), {}), HasSubstr("A batch of 2 does not fit"));
}

TEST(Advisor, SaysWhyItHasNoAdvice) {
  const auto status = Advisor::Create(Example(), {.memory_bytes = kMiB}).status();
  EXPECT_TRUE(absl::IsResourceExhausted(status));
  EXPECT_THAT(std::string(status.message()), HasSubstr("lowest reachable peak"));
  EXPECT_THAT(ErrorOf([](int64_t) { return Example()(4); }, {}), HasSubstr("no larger"));
}

TEST(Advisor, RefusesBadOptionsBeforeMeasuring) {
  const auto never = [](int64_t) { return absl::InternalError("measured"); };
  EXPECT_THAT(ErrorOf(never, {.batches = {4, 8}}), HasSubstr("Too few batch sizes: 4 and 8"));
  EXPECT_THAT(ErrorOf(never, {.batches = {8, 4, 8}}), HasSubstr("8 is given more than once"));
  EXPECT_THAT(ErrorOf(never, {.batches = {0, 4, 8}}), HasSubstr("0 is not a batch size"));
  EXPECT_THAT(ErrorOf(never, {.memory_bytes = 9999 * kGiB}), HasSubstr("below 4.00 TiB"));
  EXPECT_THAT(ErrorOf(never, {.fragmentation = 1}), HasSubstr("not a fragmentation ratio"));
  EXPECT_THAT(ErrorOf(never, {.measured = {{"swap", {}}}}), HasSubstr("another name"));
  EXPECT_THAT(ErrorOf(never, {.measured = {{"own", {{4, {}}}}}}), HasSubstr("'own' needs more"));
}

TEST(Options, AreReadAsPeopleTypeThem) {
  for (const char* text : {"4,8,128", "4, 8, 128", " 4 8 128 ", "[4, 8, 128]", "(4,8,128,)",
                           "4;8;128", "4,\u00a08,\u00a0128"}) {
    EXPECT_THAT(ParseBatches(text).value(), ElementsAre(4, 8, 128)) << text;
  }
  for (const char* text : {"4.5,8", "4x8", "-4,8", "512,1,024", "256, 512, 1,500", "1e99"}) {
    EXPECT_FALSE(ParseBatches(text).ok()) << text;
  }
  for (const char* text : {"0.08", "8%", " 8 %", "0,08"}) {
    EXPECT_DOUBLE_EQ(ParseFragmentation(text).value(), 0.08) << text;
  }
  for (const char* text : {"8", "100%", "-1%", "nan", ""}) {
    EXPECT_FALSE(ParseFragmentation(text).ok()) << text;
  }
}

}  // namespace
}  // namespace lowtide::core
