// Advice as a JSON file.

#include <algorithm>
#include <functional>

#include "absl/strings/str_cat.h"
#include "graph/records.h"
#include "predict/advice/advice.h"
#include "predict/advice/probes.h"

namespace lowtide::core {

void VisitFields(Is<Estimate> auto& estimate, auto&& visit) {
  visit("batch", estimate.batch);
  visit("accumulation_steps", estimate.accumulation_steps);
  visit("peak_bytes", estimate.peak_bytes);
  visit("step_seconds", estimate.step_seconds);
  visit("throughput", estimate.throughput);
  visit("fits", estimate.fits);
}

void VisitFields(Is<Lines> auto& lines, auto&& visit) {
  visit("alpha_bytes", lines.alpha_bytes);
  visit("beta_bytes", lines.beta_bytes);
  visit("gamma_seconds", lines.gamma_seconds);
  visit("delta_seconds", lines.delta_seconds);
}

void VisitFields(Is<MethodAdvice> auto& method, auto&& visit) {
  visit("name", method.name);
  visit("user_measured", method.user_measured);
  visit("largest_batch", method.largest_batch);
  visit("best", method.best);
  visit("accumulated", method.accumulated);
  visit("lines", method.lines);
  visit("papaya_score", method.papaya_score);
  visit("above_papaya_point", method.above_papaya_point);
  visit("estimates", method.estimates);
}

void VisitFields(Is<Advice> auto& advice, auto&& visit) {
  visit("model", advice.model);
  visit("machine", advice.machine);
  visit("device", advice.device);
  visit("torch_version", advice.torch_version);
  visit("measured_batches", advice.measured_batches);
  visit("throughput_power", advice.throughput_power);
  visit("global_batch", advice.global_batch);
  visit("memory_bytes", advice.memory_bytes);
  visit("fragmentation", advice.fragmentation);
  visit("budget_bytes", advice.budget_bytes);
  visit("best_method", advice.best_method);
  visit("best_batch", advice.best.batch);
  visit("accumulation_steps", advice.best.accumulation_steps);
  visit("peak_bytes", advice.best.peak_bytes);
  visit("step_seconds", advice.best.step_seconds);
  visit("throughput", advice.best.throughput);
  visit("papaya_point", advice.papaya_point);
  visit("notes", advice.notes);
  visit("methods", advice.methods);
}

namespace {

bool IsSound(const Estimate& estimate) {
  return CheckBatch(estimate.batch).ok() && CheckBatch(estimate.accumulation_steps).ok() &&
         estimate.peak_bytes >= 0 && estimate.step_seconds > 0 && estimate.throughput > 0;
}

bool IsSound(const MethodAdvice& method) {
  const std::vector<Estimate>& all = method.estimates;
  return !all.empty() && std::ranges::all_of(all, [](auto& one) { return IsSound(one); }) &&
         std::ranges::adjacent_find(all, std::greater_equal(), &Estimate::batch) == all.end() &&
         (!method.best || IsSound(*method.best)) &&
         (!method.accumulated || IsSound(*method.accumulated));
}

absl::Status CheckAdvice(const Advice& advice) {
  constexpr int kMostPower = 64;
  const auto fault = [](const std::string& words) { return absl::InvalidArgumentError(words); };
  if (advice.methods.empty() || advice.methods.front().name != kNoMethod) {
    return fault("methods does not start with none");
  }
  for (size_t i = 0; i < advice.methods.size(); ++i) {
    if (IsSound(advice.methods[i])) continue;
    return fault(absl::StrCat("methods[", i, "] has estimates that are out of range or order"));
  }
  if (!FindMethod(advice, advice.best_method).ok()) return fault("best_method names no method");
  if (!IsSound(advice.best) || advice.budget_bytes < 0 || advice.throughput_power < 1 ||
      advice.throughput_power > kMostPower) {
    return fault("it has a size or a time that is out of range");
  }
  return absl::OkStatus();
}

}  // namespace

std::string AdviceJson(const Advice& advice) { return RecordFileText(advice, kAdviceFormat); }

absl::StatusOr<Advice> LoadAdvice(const std::string& path) {
  LOWTIDE_ASSIGN_OR_RETURN(Advice advice, LoadRecord<Advice>(path, kAdviceFormat, CheckAdvice));
  advice.best.fits = true;
  return advice;
}

}  // namespace lowtide::core
