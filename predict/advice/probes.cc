#include "predict/advice/probes.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/numbers.h"
#include "base/status.h"
#include "planner/planner.h"

namespace lowtide::core {
namespace {

constexpr size_t kLeastProbes = 3;
constexpr size_t kMostBatches = 64;

absl::StatusOr<bool> CanFit(const Profile& profile, std::optional<int64_t> budget_bytes) {
  if (!budget_bytes || PeakBytes(profile) <= *budget_bytes) return true;
  LOWTIDE_ASSIGN_OR_RETURN(const auto curve, BudgetCurve(profile, {.effort = 0.25}, 2));
  return curve.front().peak_bytes <= *budget_bytes;
}

// Halves them all, but no further than to 1, 2, 3 and so on.
void ShrinkBelow(int64_t limit, std::vector<int64_t>& batches) {
  while (!batches.empty() && batches.back() >= limit) {
    if (batches.back() == std::ssize(batches)) {
      batches.pop_back();
      continue;
    }
    int64_t previous = 0;
    for (int64_t& batch : batches) previous = batch = std::max(batch / 2, previous + 1);
  }
}

}  // namespace

absl::StatusOr<std::vector<int64_t>> ParseBatches(std::string_view text) {
  LOWTIDE_ASSIGN_OR_RETURN(std::vector<int64_t> batches, ParseIntegers(text));
  if (batches.size() > kMostBatches) {
    return RefuseText(text, "is too long a list", absl::StrCat("Give up to ", kMostBatches, "."));
  }
  for (const int64_t batch : batches) LOWTIDE_RETURN_IF_ERROR(CheckBatch(batch));
  return batches;
}

absl::Status CheckBatch(int64_t batch) {
  if (batch >= 1 && batch <= kMostBatch) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(batch, " is not a batch size. Give one from 1 to ", kMostBatch, "."));
}

absl::Status CheckProbeBatches(std::vector<int64_t> batches) {
  for (const int64_t batch : batches) LOWTIDE_RETURN_IF_ERROR(CheckBatch(batch));
  constexpr const char* kWayOut = "Give three different ones, such as 4, 8 and 12.";
  std::ranges::sort(batches);
  if (const auto repeat = std::ranges::adjacent_find(batches); repeat != batches.end()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "The batch size ", *repeat,
        " is given more than once, and equal sizes do not show how a step grows. ", kWayOut));
  }
  if (batches.size() < kLeastProbes) {
    return absl::InvalidArgumentError(absl::StrCat(
        "Too few batch sizes: ", batches.empty() ? "none" : absl::StrJoin(batches, " and "),
        ". It takes at least three to tell a line from a curve. ", kWayOut));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Probe>> TakeProbes(std::vector<int64_t> batches,
                                              std::optional<int64_t> budget_bytes,
                                              const Prober& measure) {
  LOWTIDE_RETURN_IF_ERROR(CheckProbeBatches(batches));
  std::ranges::sort(batches);
  std::map<int64_t, Profile> measured;
  const auto missing = [&](int64_t batch) { return !measured.contains(batch); };
  absl::Status out_of_memory;
  int64_t limit = kMostBatch;
  for (auto next = batches.begin(); next != batches.end();
       next = std::ranges::find_if(batches, missing)) {
    const int64_t batch = *next;
    absl::StatusOr<Profile> profile = measure(batch);
    if (absl::IsResourceExhausted(profile.status())) {
      out_of_memory = profile.status();
    } else {
      LOWTIDE_RETURN_IF_ERROR(profile.status());
      LOWTIDE_ASSIGN_OR_RETURN(const bool fits, CanFit(*profile, budget_bytes));
      measured.emplace(batch, *std::move(profile));
      if (fits) continue;
    }
    ShrinkBelow(limit = batch, batches);
  }
  if (measured.size() < 2 && !out_of_memory.ok()) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "A batch of ", limit, " does not fit on the device, even with evictions, so there are not ",
        "two sizes to predict from. Use smaller inputs or a larger device.\n  cause: ",
        out_of_memory.message()));
  }
  std::vector<Probe> probes;
  probes.reserve(measured.size());
  for (auto& [batch, profile] : measured) probes.push_back({batch, std::move(profile)});
  if (probes.size() < 2) {
    const Profile& only = probes.front().profile;
    LOWTIDE_RETURN_IF_ERROR(MakePlan(only, {.budget_bytes = budget_bytes.value_or(0)}).status());
    return absl::ResourceExhaustedError(
        "Only a batch of 1 fits. Raise the budget to compare more.");
  }
  return probes;
}

}  // namespace lowtide::core
