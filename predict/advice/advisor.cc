#include "predict/advice/advisor.h"

#include <algorithm>
#include <future>
#include <limits>
#include <set>
#include <span>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/units.h"
#include "predict/advice/batch_sizes.h"
#include "predict/advice/papaya.h"

namespace lowtide::core {
namespace {

using Forecasts = std::vector<std::shared_ptr<const Forecast>>;

// Some thirty plans are made, and only their costs are kept.
constexpr double kPlanningEffort = 0.2;
constexpr double kLargestPlannedTolerance = 0.02;
// A larger batch, or a method later in the list, has to be faster by this much to be preferred.
constexpr double kFaster = 1.005;
// A method has to beat none by this much. Following a step alone can take 1% of its time.
constexpr double kClearlyFaster = 1.02;
// Of the ways to make up a global batch that need a plan, the smallest few are tried. Where
// weights are paged, each batch moves them all, so it is the largest few.
constexpr int kMostPlannedDivisors = 4;

Advice Describe(std::span<const Probe> probes, const AdviceOptions& options) {
  const Profile& profile = probes.back().profile;
  Advice advice;
  advice.model = profile.model.name;
  advice.device = profile.device.name;
  advice.machine = options.machine.empty() ? advice.device : options.machine;
  advice.torch_version = profile.torch_version;
  for (const Probe& probe : probes) advice.measured_batches.push_back(probe.batch);
  advice.global_batch = options.global_batch;

  AdviceOptions resolved = options;
  if (!options.memory_bytes) {
    constexpr int64_t kWhole = 1'000'000;
    const double spare = static_cast<double>(kWhole - BudgetSpec().Resolve(0, kWhole)) / kWhole;
    resolved.memory_bytes = profile.device.capacity_bytes;
    resolved.fragmentation = options.fragmentation.value_or(spare);
  }
  advice.memory_bytes = resolved.memory_bytes.value_or(0);
  advice.fragmentation = resolved.fragmentation.value_or(0);
  advice.budget_bytes = resolved.BudgetBytes().value_or(0);
  return advice;
}

void AddNotes(std::span<const Probe> probes, const AdviceOptions& options, const Scaler& scaler,
              Advice& advice) {
  constexpr double kMostInexactShare = 0.02;
  if (!std::ranges::is_permutation(options.batches, advice.measured_batches)) {
    advice.notes.push_back(absl::StrCat("Not all of the batch sizes asked for fit, so it measured ",
                                        absl::StrJoin(advice.measured_batches, ", "), "."));
  }
  if (OpsMultiply(probes)) {
    advice.notes.emplace_back(
        "The step runs more ops at each larger size, so these are curves through whole steps, "
        "which are rougher than scaled ops.");
  } else if (scaler.graph().inexact_share() > kMostInexactShare) {
    advice.notes.emplace_back(
        "Some shapes follow no exact law. If the model pads or strides what grows, measure sizes "
        "that are multiples of its stride; if they depend on the data, leave room to spare.");
  }
  if (scaler.launches().grows() && !OpsMultiply(probes)) {
    advice.notes.emplace_back(
        "Time outside PyTorch's ops grows too, as with loading data or custom kernels. That part "
        "is taken to be a straight line.");
  }
  const auto timed = [](const Probe& probe) { return !probe.profile.steps.empty(); };
  if (std::ranges::none_of(probes, timed)) {
    advice.notes.emplace_back(
        "Every probe needed evictions, so no plain step was timed and the times are less sure.");
  }
}

// Names the advice's methods, and gives a forecast for each.
absl::StatusOr<Forecasts> MakeForecasts(std::span<const Probe> probes, const AdviceOptions& options,
                                        const std::shared_ptr<const Scaler>& scaler,
                                        Advice& advice) {
  Forecasts forecasts;
  const auto add = [&](const char* name, const std::optional<PlanOptions>& plan) -> absl::Status {
    advice.methods.emplace_back().name = name;
    if (OpsMultiply(probes)) {
      LOWTIDE_ASSIGN_OR_RETURN(forecasts.emplace_back(), LoopForecast(probes, plan));
    } else {
      forecasts.push_back(plan ? PlannedForecast(scaler, *plan) : PlainForecast(scaler));
    }
    return absl::OkStatus();
  };
  LOWTIDE_RETURN_IF_ERROR(add(kNoMethod, std::nullopt));
  for (const auto& [name, strategy] : kPlannedMethods) {
    LOWTIDE_RETURN_IF_ERROR(add(name, PlanOptions{.budget_bytes = advice.budget_bytes,
                                                  .strategy = strategy,
                                                  .effort = kPlanningEffort,
                                                  .settle = true}));
  }
  for (const MeasuredMethod& measured : options.measured) {
    MethodAdvice& method = advice.methods.emplace_back();
    method.name = measured.name;
    method.user_measured = true;
    forecasts.push_back(MeasuredForecast(measured, *forecasts.front(), scaler->graph(),
                                         probes.back().profile, advice.notes));
  }
  return forecasts;
}

absl::StatusOr<Estimate> EstimateAt(const Advice& advice, const Forecast& forecast, int64_t batch,
                                    int64_t steps = 1) {
  LOWTIDE_ASSIGN_OR_RETURN(const StepCost cost, forecast.At(batch, steps));
  return MakeEstimate(advice, batch, cost.peak_bytes, cost.seconds, steps);
}

std::optional<Estimate> Best(std::span<const Estimate> estimates, int64_t largest_batch) {
  const auto usable = [&](const Estimate& one) { return one.fits && one.batch <= largest_batch; };
  double highest = 0;
  for (const Estimate& one : estimates) {
    if (usable(one)) highest = std::max(highest, one.throughput);
  }
  for (const Estimate& one : estimates) {
    if (usable(one) && one.throughput * kFaster >= highest) return one;
  }
  return std::nullopt;
}

// Fills in one method. `plain` is none's result if the method is a plan, and otherwise null.
absl::Status Survey(const Advice& advice, const Forecast& forecast, const BatchSizes& sizes,
                    std::span<const int64_t> also_at, const MethodAdvice* plain,
                    MethodAdvice& method) {
  const int64_t unaided = plain != nullptr ? plain->largest_batch : 0;
  LOWTIDE_ASSIGN_OR_RETURN(method.largest_batch,
                           sizes.Largest(forecast, advice.budget_bytes, unaided,
                                         plain != nullptr ? kLargestPlannedTolerance : 0));
  std::set<int64_t> batches(also_at.begin(), also_at.end());
  batches.insert(advice.measured_batches.begin(), advice.measured_batches.end());
  batches.insert({std::max(unaided, sizes.first()), std::max(method.largest_batch, sizes.first())});
  for (const int64_t batch : sizes.Round(plain != nullptr ? unaided : method.largest_batch)) {
    batches.insert(batch);
  }
  if (plain != nullptr) {
    for (const int64_t batch : sizes.Between(unaided, method.largest_batch)) batches.insert(batch);
  }
  for (const int64_t batch : batches) {
    LOWTIDE_ASSIGN_OR_RETURN(method.estimates.emplace_back(), EstimateAt(advice, forecast, batch));
  }
  // Sizes below the probes' are advised only if nothing larger fits.
  const auto least = std::ranges::find(
      method.estimates, std::min(advice.measured_batches.front(), method.largest_batch),
      &Estimate::batch);
  method.best = Best({least, method.estimates.end()}, method.largest_batch);
  if (!advice.global_batch) return absl::OkStatus();

  std::vector<Estimate> ways;
  int planned = 0;
  std::vector<int64_t> divisors = Divisors(*advice.global_batch);
  std::erase_if(divisors, [&](int64_t batch) { return batch > method.largest_batch; });
  if (plain != nullptr && unaided == 0) std::ranges::reverse(divisors);
  for (const int64_t batch : divisors) {
    if (plain != nullptr && batch > unaided && ++planned > kMostPlannedDivisors) break;
    LOWTIDE_ASSIGN_OR_RETURN(ways.emplace_back(),
                             EstimateAt(advice, forecast, batch, *advice.global_batch / batch));
  }
  std::ranges::sort(ways, {}, &Estimate::batch);
  method.accumulated = Best(ways, method.largest_batch);
  return absl::OkStatus();
}

absl::Status SurveyAll(const Forecasts& forecasts, const BatchSizes& sizes,
                       std::span<const int64_t> also_at, Advice& advice) {
  MethodAdvice& plain = advice.methods.front();
  LOWTIDE_RETURN_IF_ERROR(Survey(advice, *forecasts.front(), sizes, also_at, nullptr, plain));
  std::vector<std::future<absl::Status>> surveys;
  for (size_t i = 1; i < forecasts.size(); ++i) {
    surveys.push_back(std::async([&, i] {
      MethodAdvice& method = advice.methods[i];
      return Survey(advice, *forecasts[i], sizes, also_at, method.user_measured ? nullptr : &plain,
                    method);
    }));
  }
  absl::Status status;
  for (std::future<absl::Status>& survey : surveys) status.Update(survey.get());
  return status;
}

absl::Status Recommend(Advice& advice) {
  double to_beat = 0;
  for (const MethodAdvice& method : advice.methods) {
    const std::optional<Estimate>& best = advice.global_batch ? method.accumulated : method.best;
    if (!best || best->throughput <= to_beat) continue;
    advice.best_method = method.name;
    advice.best = *best;
    to_beat = best->throughput * (method.name == kNoMethod ? kClearlyFaster : kFaster);
  }
  if (to_beat > 0) return absl::OkStatus();

  const Estimate* lowest = &advice.methods.front().estimates.front();
  for (const MethodAdvice& method : advice.methods) {
    const Estimate& first = method.estimates.front();
    if (first.peak_bytes < lowest->peak_bytes) lowest = &first;
  }
  if (lowest->fits) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "No batch fits in ", FormatBytes(advice.budget_bytes), " while gradients are being ",
        "accumulated. Raise the budget, or leave out the global batch."));
  }
  return absl::ResourceExhaustedError(absl::StrCat(
      "No batch fits in ", FormatBytes(advice.budget_bytes), ": the lowest reachable peak is ",
      FormatBytes(lowest->peak_bytes), ", at a batch of ", lowest->batch,
      ". Raise the budget, or use a smaller model or optimizer."));
}

}  // namespace

absl::StatusOr<Advisor> Advisor::Create(const Prober& measure, const AdviceOptions& options) {
  LOWTIDE_RETURN_IF_ERROR(CheckAdviceOptions(options));
  LOWTIDE_ASSIGN_OR_RETURN(const std::vector<Probe> probes,
                           TakeProbes(options.batches, options.BudgetBytes(), measure));
  const auto scaler = std::make_shared<const Scaler>(probes);
  if (scaler->graph().degree() == 0 && !OpsMultiply(probes)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "The step's tensors are no larger at ", probes.back().batch, " than at ",
        probes.front().batch, ". Make its inputs depend on the batch size, or measure sizes that ",
        "are further apart."));
  }
  Advisor advisor(Describe(probes, options));
  Advice& advice = advisor.advice_;
  advice.throughput_power = scaler->graph().input_degree();
  AddNotes(probes, options, *scaler, advice);
  if (advice.global_batch && advice.throughput_power > 1) {
    advice.global_batch.reset();
    advice.notes.emplace_back("What grows is not a batch, so the global batch is left out.");
  }
  LOWTIDE_ASSIGN_OR_RETURN(advisor.forecasts_, MakeForecasts(probes, options, scaler, advice));
  const BatchSizes sizes(probes.back().batch, scaler->graph().stride());
  LOWTIDE_RETURN_IF_ERROR(SurveyAll(advisor.forecasts_, sizes, options.also_at, advice));
  LOWTIDE_RETURN_IF_ERROR(Recommend(advice));
  AddPapayaFigures(advice);
  return advisor;
}

absl::StatusOr<Estimate> Advisor::Predict(const std::string& method, int64_t batch) const {
  LOWTIDE_RETURN_IF_ERROR(CheckBatch(batch));
  if (forecasts_.empty()) return Interpolate(advice_, method, batch);
  LOWTIDE_ASSIGN_OR_RETURN(const MethodAdvice* found, FindMethod(advice_, method));
  return EstimateAt(advice_, *forecasts_[found - advice_.methods.data()], batch);
}

}  // namespace lowtide::core
